"""A plain CUDA program, for use as a peer."""

from __future__ import annotations

import os
import select
import socket
import sys
import time
from ctypes import byref

from harness.cuda import (
    FILE_HANDLE,
    LAZY_PEER_ACCESS,
    PINNED,
    AllocationProperties,
    Cuda,
    IpcHandle,
)
from harness.nvml import Nvml
from harness.trial import Trial
from harness.units import MIB

BLOCK = 2 * MIB


class Client(Cuda):
    def __init__(self, path: str = "libcuda.so.1") -> None:
        super().__init__(path)
        self.start()

    def pid(self) -> int:
        return os.getpid()

    def take_all(self, at_most: int) -> int:
        """Allocate the whole blocks that are reported free, and return how much that was."""
        size = min(self.memory()[0], at_most) // BLOCK * BLOCK
        if size:
            self.allocate(size)
        return size

    def work(self) -> None:
        self.spin(1000)
        self.wait()

    def keep_busy(self, nanoseconds: int) -> None:
        """Run kernels of that length until the next request comes."""
        while not select.select([sys.stdin], [], [], 0)[0]:
            self.spin(nanoseconds)
            self.spin(nanoseconds)
            self.wait()

    def churn(self, size: int) -> None:
        """Allocate and free until the next request comes."""
        while not select.select([sys.stdin], [], [], 0)[0]:
            self.free(self.allocate(size))

    def fork_worker(self) -> int:
        """Fork a child that only sleeps, as an idle DataLoader worker does, and return its pid."""
        pid = os.fork()
        if pid == 0:
            time.sleep(60)
            os._exit(0)
        return pid

    def give_away(self, size: int, channel: int) -> None:
        """Export memory, send its descriptor through a socket, and release it."""
        properties = AllocationProperties(PINNED, FILE_HANDLE, self.here)
        handle = self.get("cuMemCreate", size, byref(properties), 0)
        descriptor = self.get("cuMemExportToShareableHandle", handle, FILE_HANDLE, 0)
        with socket.socket(fileno=channel) as sender:
            socket.send_fds(sender, [b"."], [descriptor])
        os.close(descriptor)
        self.call("cuMemRelease", handle)

    def open_ipc(self, handle: str) -> int:
        return self.get(
            "cuIpcOpenMemHandle_v2",
            IpcHandle.from_buffer_copy(bytes.fromhex(handle)),
            LAZY_PEER_ACCESS,
        )

    def open_file_handle(self, descriptor: int, size: int) -> int:
        return self.map(self.get("cuMemImportFromShareableHandle", descriptor, FILE_HANDLE), size)


class Watcher(Client):
    """One that also looks at its card, as a monitor inside a training script does."""

    def __init__(self) -> None:
        super().__init__()
        self.card_uuid = self.uuid()

    def processes(self) -> list[tuple[int, int]]:
        nvml = Nvml(self.card_uuid)
        nvml.memory()
        return nvml.processes()


def orphan(t: Trial, size: int) -> int:
    """Return a descriptor that keeps memory whose creator has ended."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        creator = t.peer(Client, files=[theirs.fileno()])
        creator.call("give_away", size, theirs.fileno())
        descriptor = socket.recv_fds(ours, 1, 1)[1][0]
    creator.close()
    t.cleanup.callback(os.close, descriptor)
    return descriptor
