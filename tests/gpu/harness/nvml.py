"""NVML, as far as the checks use it. They only ever read."""

from __future__ import annotations

import ctypes
import select
import sys
from ctypes import byref, c_uint, c_uint64

from harness.native import CallError, Library

UNKNOWN = 2**64 - 1
MIG_PROFILES = 18
NOT_SUPPORTED = 3
EXCLUSIVE_PROCESS = 3
RECOVERY_ACTION = 230
XID_EVENTS = 8


class Memory(ctypes.Structure):
    _fields_ = (("total", c_uint64), ("free", c_uint64), ("used", c_uint64))


class MemoryV2(ctypes.Structure):
    _fields_ = (
        ("version", c_uint),
        ("total", c_uint64),
        ("reserved", c_uint64),
        ("free", c_uint64),
        ("used", c_uint64),
    )


class Process(ctypes.Structure):
    _fields_ = (("pid", c_uint), ("used", c_uint64), ("instances", c_uint * 2))


class Field(ctypes.Structure):
    _fields_ = (
        ("id", c_uint),
        ("scope", c_uint),
        ("times", c_uint64 * 2),
        ("type", c_uint),
        ("status", c_uint),
        ("value", c_uint64),
    )


class CgroupLimits(ctypes.Structure):
    _fields_ = (
        ("path", ctypes.c_char_p),
        ("soft", c_uint64),
        ("hard", c_uint64),
        ("used", c_uint64),
    )


class MigProfile(ctypes.Structure):
    _fields_ = (
        ("id", c_uint),
        ("peer", c_uint),
        ("slices", c_uint),
        ("counts", c_uint * 7),
        ("mib", c_uint64),
    )


class MigPlacement(ctypes.Structure):
    _fields_ = (("start", c_uint), ("size", c_uint))


class Nvml(Library):
    """NVML and one card."""

    def __init__(self, uuid: str, path: str = "libnvidia-ml.so.1") -> None:
        super().__init__(path)
        self.call("nvmlInit_v2")
        self.card = self.get("nvmlDeviceGetHandleByUUID", uuid.encode())

    def explain(self, status: int) -> str:
        self.library.nvmlErrorString.restype = ctypes.c_char_p
        return str(self.library.nvmlErrorString(status).decode())

    def get(self, function: str, *args: object) -> int:
        """Call a function that answers through its last parameter."""
        answer = c_uint64()
        self.call(function, *args, byref(answer))
        return answer.value

    def text(self, function: str, *args: object) -> str:
        answer = ctypes.create_string_buffer(96)
        self.call(function, *args, answer, len(answer))
        return answer.value.decode()

    def memory(self) -> Memory:
        memory = Memory()
        self.call("nvmlDeviceGetMemoryInfo", self.card, byref(memory))
        return memory

    def memory_v2(self) -> MemoryV2:
        memory = MemoryV2(ctypes.sizeof(MemoryV2) | 2 << 24)
        self.call("nvmlDeviceGetMemoryInfo_v2", self.card, byref(memory))
        return memory

    def processes(self, kind: str = "Compute") -> list[tuple[int, int]]:
        """Return the pid and the memory of each process in one of NVML's lists."""
        room = (Process * 1024)()
        count = c_uint(len(room))
        self.call(f"nvmlDeviceGet{kind}RunningProcesses_v3", self.card, byref(count), room)
        return [(process.pid, process.used) for process in room[: count.value]]

    def record_size(self, first: int, second: int) -> int:
        """Return how many bytes apart the driver writes processes, given two pids that it lists."""
        room, count = (c_uint * 8192)(), c_uint(512)
        self.call("nvmlDeviceGetComputeRunningProcesses_v3", self.card, byref(count), room)
        for size in range(16, 65, 8):
            if {first, second} <= set(room[: count.value * size // 4 : size // 4]):
                return size
        return 0

    def keep_listing(self) -> None:
        """List the processes until the next request comes."""
        while not select.select([sys.stdin], [], [], 0.001)[0]:
            self.processes()

    def compute_mode(self) -> int:
        return self.get("nvmlDeviceGetComputeMode", self.card)

    def recovery_action(self) -> int | None:
        """Return what the card needs before it works again, 0 for nothing, or None if unknown."""
        field = Field(RECOVERY_ACTION)
        status = self.status("nvmlDeviceGetFieldValues", self.card, 1, byref(field))
        return None if status or field.status else int(field.value & 0xFFFFFFFF)

    def used_by(self, pids: list[int]) -> int:
        return sum(
            used
            for pid, used in dict(self.processes("Graphics") + self.processes()).items()
            if pid in pids and used != UNKNOWN
        )

    def card_used(self) -> int:
        return int(self.memory().used)

    def card_free(self) -> int:
        return int(self.memory().free)

    def mig_mode(self) -> tuple[int, int] | None:
        """Return the current and the pending mode, or None if NVML gives neither."""
        current, pending = c_uint(), c_uint()
        try:
            self.call("nvmlDeviceGetMigMode", self.card, byref(current), byref(pending))
        except CallError:
            return None
        return current.value, pending.value
