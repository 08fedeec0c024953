"""What the daemon reads from the card, and what it then grants."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from ctypes import byref
from pathlib import Path

from harness.check import check
from harness.client import Client, orphan
from harness.cuda import HAS_FILE_HANDLES, Cuda
from harness.daemon import Daemon
from harness.meter import PIECE, SLACK
from harness.nvml import EXCLUSIVE_PROCESS, CgroupLimits, Nvml
from harness.trial import Skip, Trial, eventually, exec_prefix
from harness.units import GIB, mib


def granted(t: Trial, size: int, prefix: Sequence[str] = ()) -> bool:
    """Return whether `exec` starts a command with that cap. Its refusal goes to the output."""
    command = [*prefix, *exec_prefix(t.card, size), "/bin/sh", "-c", ":"]
    return subprocess.run(command, check=False).returncode == 0


@check(shared=False)
def reads_the_card(t: Trial) -> None:
    """The status agrees with NVML on the card's health, its compute mode and its process list."""
    nvml, daemon = Nvml(t.card.uuid), Daemon(t)
    tenant = t.peer(Client, prefix=exec_prefix(t.card, GIB))
    tenant.call("work")
    card = daemon.card()
    t.expect(card["healthy"], f"a card that works is withheld: {card.get('problem')}")
    t.expect(
        not (t.card.watchable and card.get("unwatched")),
        f"NVML lists the processes, but the card is unwatched: {card.get('unwatched')}",
    )
    exclusive = nvml.compute_mode() == EXCLUSIVE_PROCESS
    t.expect(card.get("exclusive", False) == exclusive, "the status has the wrong compute mode")
    t.expect(
        granted(t, GIB) != exclusive,
        "a second share was " + ("granted in EXCLUSIVE_PROCESS mode" if exclusive else "refused"),
    )


@check(shared=False, seconds=10)
def cost_at_rest(t: Trial) -> None:
    """With a tenant at rest, the daemon takes at most 3% of a core."""
    daemon = Daemon(t)
    t.peer(Client, prefix=exec_prefix(t.card, GIB)).call("work")
    time.sleep(1)
    before, seconds = daemon.cpu_seconds(), 4
    time.sleep(seconds)
    part = 100 * (daemon.cpu_seconds() - before) / seconds
    t.answer(f"at rest the daemon takes {part:.1f}% of a core")
    t.expect(part <= 3, f"at rest the daemon takes {part:.1f}% of a core")


@check(shared=False, seconds=6)
def room_after_a_death(t: Trial) -> None:
    """A killed tenant's room goes to the next only once the driver has taken its memory back."""
    t.need_card_figures()
    nvml, daemon = Nvml(t.card.uuid), Daemon(t)
    idle, all_of_it = nvml.card_used(), daemon.card()["free"] - PIECE
    tenant = t.peer(Client, prefix=exec_prefix(t.card, t.cap))
    tenant.call("allocate", 2 * GIB)
    t.expect(not granted(t, all_of_it), "the card was booked past its size")
    os.kill(tenant.call("pid"), 9)
    started = time.monotonic()
    if t.expect(eventually(lambda: granted(t, all_of_it), 15), "the room never came back"):
        held = nvml.card_used() - idle
        t.answer(f"a killed tenant's room is granted again in {time.monotonic() - started:.2f} s")
        t.expect(held < PIECE, f"the next tenant started while the driver held {mib(held)}")


@check(shared=False, seconds=6)
def unlisted_memory(t: Trial) -> None:
    """Memory that NVML gives to no process that we can see is not granted."""
    t.need_card_figures()
    t.need(Cuda().supports(HAS_FILE_HANDLES), "handles that can be exported")
    nvml = Nvml(t.card.uuid)
    orphan(t, 2 * GIB)
    eventually(lambda: nvml.card_used() - t.card.idle_use < 2 * GIB + SLACK)

    def ask(who: str, prefix: Sequence[str] = ()) -> None:
        free = nvml.card_free()
        t.expect(granted(t, free - GIB, prefix), f"{who} refused memory that is free")
        t.expect(not granted(t, free + GIB, prefix), f"{who} granted memory that is in use")

    ask("a standalone exec")
    # As in a container, where NVML lists none of the host's processes.
    unshare = shutil.which("unshare", path=os.defpath) or "/bin/false"
    container = [unshare, "--map-current-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*container, "/bin/sh", "-c", ":"], check=False).returncode == 0:
        t.peer(Client).call("allocate", 2 * GIB)
        ask("a standalone exec in a pid namespace", container)
    else:
        t.note("no pid namespace can be made here")
    Daemon(t)
    ask("the daemon")


def own_cgroup(t: Trial) -> tuple[int, Path]:
    """Start a process in new cgroups, as a container's is. Return it and its cgroup v2."""
    root = Path("/sys/fs/cgroup")
    roots = (
        [root] if (root / "cgroup.controllers").exists() else [root / "unified", root / "devices"]
    )
    groups = [hierarchy / f"gpu-shared-check-{os.getpid()}" for hierarchy in roots]
    try:
        for group in groups:
            group.mkdir()
            t.cleanup.callback(group.rmdir)
    except OSError as error:
        raise Skip(f"needs root and cgroup v2 ({error})") from error
    command = ["/bin/sh", "-c", "read line"]
    process = t.cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
    for group in groups:
        (group / "cgroup.procs").write_text(str(process.pid))
    return process.pid, groups[0]


@check(shared=False)
def cgroup_limit(t: Trial) -> None:
    """A container's cgroup gets a hard limit in the driver, and no soft one (dmem.min)."""
    nvml = Nvml(t.card.uuid)
    t.need(nvml.has("nvmlDeviceGetMemoryLimits_v1"), "a driver with cgroup limits")
    daemon = Daemon(t)
    pid, group = own_cgroup(t)
    ask = {
        "owner": {"kind": "container", "id": "check"},
        "request": {"memory": "1Gi", "devices": t.card.uuid},
        "bare": True,
    }
    share = daemon.call("POST", "/v1/shares", ask)["share"]["id"]
    daemon.call("POST", f"/v1/shares/{share}/bindings", {"pid": pid})
    limits = CgroupLimits(bytes(group))
    status = nvml.status("nvmlDeviceGetMemoryLimits_v1", nvml.card, byref(limits))
    t.need(status == 0, f"cgroup limits that work here ({nvml.explain(status)})")
    t.answer(
        f"a cap of 1024Mi sets a hard limit of {mib(limits.hard)}, a soft one of {limits.soft}"
    )
    t.expect(GIB <= limits.hard <= 2 * GIB, f"the hard limit is {mib(limits.hard)}")
    t.expect(
        limits.soft == 0, f"the soft limit is {mib(limits.soft)}, which can outlive the tenant"
    )
    with contextlib.suppress(FileNotFoundError):
        protected = (group / "dmem.min").read_text()
        t.note(f"dmem.min: {protected}")
        t.expect(all(line.endswith(" 0") for line in protected.splitlines()), "dmem.min is set")
