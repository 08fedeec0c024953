"""Finds the card, without gpu-shared, before any check runs."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass

from harness.cuda import Cuda
from harness.native import CallError, mapped
from harness.nvml import NOT_SUPPORTED, Nvml


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str
    driver: str
    cuda_version: int
    total: int
    free: int
    idle_use: int  # the whole card's use before the checks began
    sized: bool  # NVML gives the whole card's memory, as it does on all but a GB10
    watchable: bool  # NVML gives a process's memory under the pid that the process knows
    cuda_path: str
    nvml_path: str
    computes: bool = True  # its kernels do, unless the user says otherwise


class Survey:
    """Runs as a peer, so that a driver that hangs or crashes spares the runner."""

    def card(self) -> dict[str, object]:
        cuda = Cuda()
        nvml = Nvml(cuda.uuid())
        mode = nvml.mig_mode()
        if mode and mode[0]:
            raise RuntimeError("the card is in MIG mode, and the checks need a whole card")
        try:
            idle = nvml.memory()
            sized, free, total, used = True, idle.free, idle.total, idle.used
        except CallError as error:
            if error.status != NOT_SUPPORTED:
                raise
            sized, (free, total), used = False, cuda.start().memory(), 0
        cuda.start()
        try:
            watchable = nvml.used_by([os.getpid()]) > 0
        except CallError:
            watchable = False
        # Root's `exec` mounts our libraries over the driver's. The runner sees the real ones.
        outside = f"/proc/{os.getppid()}/root" if os.geteuid() == 0 else ""
        card = Card(
            name=nvml.text("nvmlDeviceGetName", nvml.card),
            uuid=cuda.uuid(),
            driver=nvml.text("nvmlSystemGetDriverVersion"),
            cuda_version=cuda.get("cuDriverGetVersion"),
            total=total,
            free=free,
            idle_use=used,
            sized=sized,
            watchable=watchable,
            cuda_path=outside + mapped("libcuda.so")[0],
            nvml_path=outside + mapped("libnvidia-ml.so")[0],
        )
        return asdict(card)
