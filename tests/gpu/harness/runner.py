"""Chooses the checks and runs them within the time allowed."""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from harness.attempt import FAILED, Result, attempt
from harness.check import Check, all_checks
from harness.nvml import Nvml
from harness.peer import PROGRAM, Peer, PeerError
from harness.report import Report, detail, say, verdict
from harness.survey import Card, Survey
from harness.units import GIB, MIB, mib

# For each run. It leaves time, within 10 minutes, to stop the last check and print the summary.
SECONDS = 540
# A check that hangs is stopped after this many times its own seconds, whatever is to spare.
STRETCH = 6
SURVEY_SECONDS = 60
# A check goes a little past its cap when it is repeated without gpu-shared.
HEADROOM = 2 * GIB
# The beginnings of the names of variables that would change what a check sees.
SETTINGS = (
    "GPU_SHARED_",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "XLA_PYTHON_CLIENT_",
    "XLA_CLIENT_",
    "CUPY_GPU_MEMORY_LIMIT",
)


class CannotRun(Exception):
    pass


def choose(names: list[str], run: int | None) -> list[Check]:
    def named(check: Check, name: str) -> bool:
        return name in (check.name, check.name.partition(".")[0])

    checks = all_checks()
    for name in names:
        if not any(named(check, name) for check in checks):
            raise CannotRun(f"there is no check or group named {name!r}; see --list")
    chosen = [
        check
        for check in checks
        if run in (None, check.run) and (not names or any(named(check, name) for name in names))
    ]
    if not chosen:
        raise CannotRun(f"run {run} has none of those checks; see --list")
    return chosen


def isolate(scratch: Path) -> None:
    """Keep a daemon, a config, a request or an allocator's settings out of the checks."""
    for name in list(os.environ):
        if name.startswith(SETTINGS) and name != "GPU_SHARED_DRIVER_ROOT":
            del os.environ[name]
    config = scratch / "config.toml"
    config.touch()
    os.environ.update(
        GPU_SHARED_CONFIG=str(config),
        GPU_SHARED_STATE_DIR=str(scratch / "state"),
        TMPDIR=str(scratch),
    )
    tempfile.tempdir = str(scratch)
    # A framework that is read-only and has no bytecode is then compiled once, not for each check.
    os.environ["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def find_card(seconds: float) -> Card:
    with tempfile.TemporaryFile("w+") as output:
        survey = Peer(Survey, stderr=output)
        try:
            survey.send("card")
            return Card(**survey.receive(seconds))
        except PeerError as error:
            raise CannotRun(
                f"no usable NVIDIA card: {error}. Run the checks where `nvidia-smi` lists one; "
                "CUDA_VISIBLE_DEVICES chooses among several"
            ) from error
        finally:
            survey.close()


def product_version() -> str:
    try:
        done = subprocess.run(
            [PROGRAM, "version"], capture_output=True, text=True, timeout=20, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CannotRun(
            f"cannot run {PROGRAM}: {error}. Unpack the whole bundle, or use `make test-gpu`"
        ) from error
    if done.returncode != 0:
        raise CannotRun(f"cannot run {PROGRAM}: {done.stderr.strip()}")
    return done.stdout.strip()


def run_check(check: Check, card: Card, seconds: float) -> Result:
    result = Result(check.name)
    missing = [module for module in check.needs if importlib.util.find_spec(module) is None]
    if missing:
        result.skip(f"not run: {missing[0]} is not installed")
    elif card.free < check.cap + HEADROOM:
        result.skip(f"not run: needs {mib(check.cap + HEADROOM)} free on the card")
    elif seconds < 1:
        result.fail("not run: no time was left")
    else:
        return attempt(check, card, check.shared, seconds, detail)
    return result


def run_all(checks: list[Check], report: Report, deadline: float) -> None:
    def allowed(check: Check, later: list[Check]) -> float:
        left = deadline - time.monotonic()
        spare = left - sum(other.seconds for other in later)
        return min(max(spare, check.seconds), STRETCH * check.seconds, left)

    for i, check in enumerate(checks):
        say(check.name)
        result = run_check(check, report.card, allowed(check, checks[i + 1 :]))
        verdict(result)
        report.results.append(result)
        report.save()
    for check, result in zip(checks, report.results, strict=True):
        if result.status == FAILED and check.shared and allowed(check, []) >= 1:
            say(f"{check.name}, without gpu-shared")
            result.baseline = attempt(check, report.card, False, allowed(check, []), detail)
            verdict(result.baseline)
            report.save()


def run(checks: list[Check], json_path: Path | None, seconds: float, computes: bool) -> int:
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory(prefix="gpu-checks-", ignore_cleanup_errors=True) as scratch:
        isolate(Path(scratch))
        version = product_version()
        report = Report(json_path, version, replace(find_card(SURVEY_SECONDS), computes=computes))
        os.environ["CUDA_VISIBLE_DEVICES"] = report.card.uuid
        if not report.card.sized:
            Path(os.environ["GPU_SHARED_CONFIG"]).write_text(
                f'capacity = "{report.card.total // MIB}Mi"'
            )
        report.save()
        report.introduce()
        # Without persistence mode, a card that nobody has open takes seconds to wake.
        holder = Peer(Nvml, report.card.uuid)
        try:
            run_all(checks, report, deadline)
        except KeyboardInterrupt:
            for check in checks[len(report.results) :]:
                report.results.append(
                    Result(check.name, FAILED, reasons=["the run was interrupted"])
                )
            report.save()
        finally:
            holder.close()
        report.summarise()
    return 1 if report.counts()[FAILED] else 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Check gpu-shared on a real card, changing none of its settings."
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="a check or a group of checks (default: all)"
    )
    parser.add_argument("--list", action="store_true", help="list the checks and run none")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write a report to FILE")
    parser.add_argument(
        "--run", type=int, choices=(1, 2, 3), help="only one run's checks; each run fits 9 minutes"
    )
    parser.add_argument(
        "--seconds", type=int, help=f"time for all (default: {SECONDS} for each run)"
    )
    parser.add_argument(
        "--no-results",
        action="store_true",
        help="kernels compute nothing, as on the simulator, so leave their results unchecked",
    )
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        checks = choose(args.names, args.run)
        if args.list:
            for check in checks:
                say(
                    f"{check.run} {check.seconds:3.0f} s  {check.name:32}{check.body.__doc__ or ''}"
                )
            return 0
        seconds = SECONDS * len({c.run for c in checks}) if args.seconds is None else args.seconds
        return run(checks, args.json, seconds, not args.no_results)
    except (CannotRun, OSError) as error:
        print(f"gpu-shared checks: {error}", file=sys.stderr)
        return 2
