"""An object in another process. Arguments and results travel as lines of JSON."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import os
import select
import signal
import subprocess
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

BUNDLE = Path(__file__).resolve().parent.parent
PROGRAM = str(BUNDLE / "bin" / "gpu-shared")


class PeerError(Exception):
    pass


def python(module: str, *args: str) -> list[str]:
    """Return the command that runs a module's main. Its working folder must be BUNDLE."""
    return [sys.executable, "-u", "-c", f"import {module}; {module}.main()", *args]


def ending(status: int) -> str:
    """Describe an exit status, given that `exec` reports a signal as a shell does."""
    if status < 0 or status > 128:
        return f"was ended by signal {-status if status < 0 else status - 128}"
    return f"exited with status {status}"


def kill(pid: int) -> None:
    """End a peer's child, unless it has ended."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


class Peer:
    """Holds kind(*args) in a new process, which is started through prefix."""

    def __init__(
        self,
        kind: type,
        *args: object,
        prefix: Sequence[str] = (),
        stderr: IO[str] | None = None,
        files: Sequence[int] = (),
    ) -> None:
        self.name = kind.__name__
        self.process = subprocess.Popen(
            [*prefix, *python(__name__, kind.__module__, self.name, json.dumps(args))],
            cwd=BUNDLE,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            pass_fds=files,
            bufsize=0,
        )
        assert self.process.stdin and self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout

    def send(self, method: str, *args: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # receive says how the peer ended
            self.requests.write(json.dumps([method, args]).encode() + b"\n")

    def receive(self, seconds: float | None = None) -> Any:
        if not select.select([self.replies], [], [], seconds)[0]:
            raise PeerError(f"{self.name} gave no answer in {seconds:g} s")
        line = self.replies.readline()
        if not line:
            raise PeerError(f"{self.name} {ending(self.process.wait())}")
        error, result = json.loads(line)
        if error:
            raise PeerError(error)
        return result

    def call(self, method: str, *args: object) -> Any:
        self.send(method, *args)
        return self.receive()

    def close(self) -> None:
        self.requests.close()
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self.replies.close()


def show_stack_at_death() -> None:
    """Show which call crashed, or was hanging when the runner stopped this process."""
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)


def main() -> None:
    show_stack_at_death()
    # What a library prints must not be taken for a reply.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # A forked child must not hide this process's death by keeping the pipe open.
    os.register_at_fork(after_in_child=replies.close)
    module, kind, args = sys.argv[1:]
    try:
        held = getattr(importlib.import_module(module), kind)(*json.loads(args))
        for line in sys.stdin:
            method, arguments = json.loads(line)
            print(json.dumps([None, getattr(held, method)(*arguments)]), file=replies, flush=True)
    except Exception as error:
        traceback.print_exc()
        print(json.dumps([str(error) or repr(error), None]), file=replies, flush=True)
        sys.exit(1)
