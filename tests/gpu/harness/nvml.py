"""NVML, as far as the checks use it. They only ever read."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_uint, c_uint64

from harness.native import CallError, Library

UNKNOWN = 2**64 - 1
MIG_PROFILES = 17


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

    def processes(self) -> list[tuple[int, int]]:
        """Return the pid and the memory of each compute process."""
        room = (Process * 1024)()
        count = c_uint(len(room))
        self.call("nvmlDeviceGetComputeRunningProcesses_v3", self.card, byref(count), room)
        return [(process.pid, process.used) for process in room[: count.value]]

    def used_by(self, pids: list[int]) -> int:
        return sum(used for pid, used in self.processes() if pid in pids and used != UNKNOWN)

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
