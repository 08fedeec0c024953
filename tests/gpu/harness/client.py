"""A plain CUDA program, for use as a peer."""

from __future__ import annotations

import os
import select
import sys

from harness.cuda import FILE_HANDLE, LAZY_PEER_ACCESS, Cuda, IpcHandle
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

    def open_ipc(self, handle: str) -> int:
        return self.get(
            "cuIpcOpenMemHandle_v2",
            IpcHandle.from_buffer_copy(bytes.fromhex(handle)),
            LAZY_PEER_ACCESS,
        )

    def open_file_handle(self, descriptor: int, size: int) -> int:
        return self.map(self.get("cuMemImportFromShareableHandle", descriptor, FILE_HANDLE), size)
