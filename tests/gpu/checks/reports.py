"""Every report of the card's memory tells of the share."""

import os
import shutil
import subprocess
from pathlib import Path

from harness.check import check
from harness.client import Watcher
from harness.cuda import Cuda
from harness.meter import PIECE, SLACK, Meter
from harness.nvml import Nvml
from harness.trial import Skip, Trial, exec_prefix
from harness.units import MIB, mib


@check()
def cuda_and_nvml(t: Trial) -> None:
    """CUDA and both of NVML's calls give the cap as the total, and follow an allocation."""
    cuda, nvml = Cuda().start(), Nvml(t.card.uuid)
    total = cuda.get("cuDeviceTotalMem_v2", cuda.device)
    t.promise(total == t.cap, f"cuDeviceTotalMem gives {mib(total)}")
    meter = Meter(t, cuda.memory)
    meter.compare("with a context")
    before = nvml.memory(), nvml.memory_v2()
    cuda.allocate(PIECE)
    after = nvml.memory(), nvml.memory_v2()
    for version, (old, new) in enumerate(zip(before, after, strict=True), 1):
        figures = (
            f"NVML v{version}: total {mib(new.total)}, free {mib(new.free)}, used {mib(new.used)}"
        )
        t.note(figures)
        t.promise(new.total == t.cap and new.free + new.used <= t.cap, figures)
        t.expect(
            abs(new.used - old.used - PIECE) <= SLACK,
            f"{mib(PIECE)} raised NVML v{version} by {mib(new.used - old.used)}",
        )


@check(shared=False, seconds=6)
def own_processes(t: Trial) -> None:
    """NVML lists a tenant's own process, and not a neighbour's."""
    t.need_watchable()
    Cuda().start().allocate(PIECE)
    tenant = t.peer(Watcher, prefix=exec_prefix(t.card, t.cap))
    tenant.call("allocate", PIECE)
    listed, pid = dict(tenant.call("processes")), tenant.call("pid")
    t.expect(list(listed) == [pid] and PIECE <= listed[pid] <= t.cap, f"pid {pid} sees {listed}")


@check(seconds=6)
def nvidia_smi(t: Trial) -> None:
    """nvidia-smi works, and shows the cap and the share's use."""
    beside_driver = Path(t.card.nvml_path).parent.parent / "bin"
    program = shutil.which(
        "nvidia-smi", path=os.pathsep.join([*os.get_exec_path(), str(beside_driver)])
    )
    if not program:
        raise Skip("not run: nvidia-smi is not installed")
    Cuda().start().allocate(PIECE)

    def output(*args: str) -> str:
        text = subprocess.run([program, *args], stdout=subprocess.PIPE, text=True, check=False)
        print(text.stdout)
        text.check_returncode()
        return text.stdout

    t.promise(f"{t.cap // MIB}MiB" in output(), "the table does not show the cap")
    line = output(
        "-i", t.card.uuid, "--query-gpu=memory.total,memory.used", "--format=csv,noheader,nounits"
    )
    total, used = (int(field) * MIB for field in line.split(","))
    t.note(f"total {mib(total)}, used {mib(used)}")
    t.promise(total == t.cap, f"the total is {mib(total)}")
    t.expect(PIECE <= used <= total, f"the use is {mib(used)} with {mib(PIECE)} allocated")
