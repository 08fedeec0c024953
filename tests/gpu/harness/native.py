"""Calls into a library whose functions all return a status."""

from __future__ import annotations

import ctypes
from pathlib import Path


class CallError(Exception):
    def __init__(self, function: str, status: int, meaning: str) -> None:
        super().__init__(f"{function} returned {status} ({meaning})")
        self.status = status


class Library:
    """Needs no prototypes: on 64-bit Linux any integer may be passed as 64 bits."""

    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)

    def explain(self, status: int) -> str:
        raise NotImplementedError

    def has(self, function: str) -> bool:
        return hasattr(self.library, function)

    def status(self, function: str, *args: object) -> int:
        words = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in args)
        return int(getattr(self.library, function)(*words))

    def call(self, function: str, *args: object) -> None:
        status = self.status(function, *args)
        if status != 0:
            raise CallError(function, status, self.explain(status))


def mapped(prefix: str) -> list[str]:
    """Return the files in this process's memory whose names begin with prefix."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = {line.split(maxsplit=5)[-1] for line in lines}
    return sorted(path for path in paths if Path(path).name.startswith(prefix))
