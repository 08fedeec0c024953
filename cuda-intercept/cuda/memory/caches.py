"""Asks the frameworks of the program's own interpreter to give back the memory that they cache.

python.c runs this text once, in a namespace of its own, and calls `ask` from a thread of ours.
It must work on Python 3.8 and later, and import nothing that a framework has not.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time

WAIT_SECONDS = 10

# A byte that the library reads too. python.c sets this name.
ending: memoryview = globals()["ending"]

# `ask` marks itself and then looks for a fork or an exit, and those do the reverse. A lock would
# not do: a forked child could inherit it held, and gevent replaces the locks.
asking: list[int] = []
forking: list[None] = []


def await_asks() -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while os.getpid() in asking and time.monotonic() < deadline:
        time.sleep(0.001)


def before_fork() -> None:
    """A child would inherit the allocator's mutex held, and hang when it drops a tensor."""
    forking.append(None)
    await_asks()


def after_fork() -> None:
    del forking[-1:]


def before_exit() -> None:
    """Python ends a thread that wants the interpreter back, and inside C++ that is an abort."""
    ending[0] = 1
    await_asks()


def is_ending() -> bool:
    # With no thread left to wait for, the exit handlers may have begun before ours was added.
    return bool(ending[0]) or not any(t.is_alive() and not t.daemon for t in threading.enumerate())


def ask_pytorch(device: int) -> None:
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized():
        cuda.set_device(device)  # or the runtime would make a context on device 0 for this thread
        cuda.empty_cache()


def ask_cupy(device: int) -> None:
    cupy = sys.modules["cupy"]
    cupy.cuda.Device(device).use()
    cupy.get_default_memory_pool().free_all_blocks()
    # The pool that the program has put in the default one's place, if it has.
    cupy.cuda.get_allocator().__self__.free_all_blocks()


# `ask` comes last, so that it cannot be called unless these are in place.
atexit.register(before_exit)
os.register_at_fork(before=before_fork, after_in_parent=after_fork, after_in_child=after_fork)


def ask(device: int) -> bool:
    """Return False if this is not the moment."""
    asking.append(os.getpid())
    try:
        if forking or is_ending():
            return False
        for framework in (ask_pytorch, ask_cupy):
            with contextlib.suppress(Exception):  # the program lacks it, or it cannot
                framework(device)
        return True
    finally:
        asking.pop()
