"""Starts a check's process, bounds its time and gathers what it found."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from harness.check import Check
from harness.peer import BUNDLE, ending, python
from harness.survey import Card
from harness.trial import exec_prefix

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
KEPT_OUTPUT = 64 * 1024


@dataclass
class Result:
    name: str
    status: str = PASSED
    seconds: float = 0
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    output: str = ""
    baseline: Result | None = None

    def fail(self, reason: str) -> None:
        self.status = FAILED
        self.reasons.append(reason)

    def skip(self, reason: str) -> None:
        if self.status != FAILED:
            self.status = SKIPPED
        self.reasons.append(reason)


def stop(process: subprocess.Popen[bytes]) -> None:
    """End the process group that process leads. One stuck in the driver is left behind."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)


def attempt(
    check: Check, card: Card, shared: bool, seconds: float, show: Callable[[str], None]
) -> Result:
    """Run a check once, passing each finding to show as it is made."""
    result = Result(check.name)
    folder = Path(tempfile.mkdtemp(prefix="check-"))
    order = {"name": check.name, "card": asdict(card), "shared": shared}
    (folder / "order").write_text(json.dumps(order))
    (folder / "findings").touch()
    prefix = exec_prefix(card, check.cap, check.flags) if shared else []
    handlers: dict[str, Callable[[str], None]] = {
        "note": result.notes.append,
        "answer": result.answers.append,
        "failure": result.fail,
        "skip": result.skip,
    }
    ended = False
    started = time.monotonic()
    # Files, not pipes: a stray child that keeps one open must not hold the runner up.
    with (folder / "output").open("wb") as output, (folder / "findings").open() as findings:
        process = subprocess.Popen(
            [*prefix, *python("harness.worker", str(folder))],
            cwd=BUNDLE,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            unread = ""
            while True:
                status = process.poll()
                *lines, unread = (unread + findings.read()).split("\n")
                for kind, text in map(json.loads, lines):
                    if kind == "end":
                        ended = True
                        continue
                    handlers[kind](text)
                    if kind in ("note", "answer"):
                        show(text)
                if status is not None or time.monotonic() - started > seconds:
                    break
                time.sleep(0.01)
        finally:
            stop(process)

    when = "after its last step" if ended else "before its last step"
    if status is None:
        result.fail(f"still running after {seconds:.0f} s, {when}")
    elif status != 0 or not ended:
        result.fail(f"{ending(status)} {when}")
    result.seconds = round(time.monotonic() - started, 2)
    result.output = (folder / "output").read_text(errors="replace")[-KEPT_OUTPUT:]
    return result
