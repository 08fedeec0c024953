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
from pathlib import Path

from harness.attempt import FAILED, Result, attempt
from harness.check import Check, all_checks
from harness.nvml import Nvml
from harness.peer import PROGRAM, Peer, PeerError
from harness.report import Report, detail, say, verdict
from harness.survey import Card, Survey
from harness.units import GIB, MIB, mib

# Leaves time, within 10 minutes, to stop the last check and to print the summary.
SECONDS = 570
SURVEY_SECONDS = 60
# A check goes a little past its cap when it is repeated without gpu-shared.
HEADROOM = 2 * GIB


class CannotRun(Exception):
    pass


def choose(names: list[str]) -> list[Check]:
    def named(check: Check, name: str) -> bool:
        return name in (check.name, check.name.partition(".")[0])

    checks = all_checks()
    for name in names:
        if not any(named(check, name) for check in checks):
            raise CannotRun(f"there is no check or group named {name!r}; see --list")
    return [check for check in checks if not names or any(named(check, name) for name in names)]


def isolate(scratch: Path) -> None:
    """Keep a daemon, a config or a request that this machine has out of the checks."""
    for name in list(os.environ):
        if name.startswith("GPU_SHARED_") and name != "GPU_SHARED_DRIVER_ROOT":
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


def run_check(check: Check, card: Card, seconds_left: float) -> Result:
    result = Result(check.name)
    missing = [module for module in check.needs if importlib.util.find_spec(module) is None]
    if missing:
        result.skip(f"not run: {missing[0]} is not installed")
    elif card.free < check.cap + HEADROOM:
        result.skip(f"not run: needs {mib(check.cap + HEADROOM)} free on the card")
    elif seconds_left < 1:
        result.fail("not run: no time was left")
    else:
        return attempt(check, card, check.shared, min(check.seconds, seconds_left), detail)
    return result


def run_all(checks: list[Check], report: Report, deadline: float) -> None:
    def left() -> float:
        return deadline - time.monotonic()

    def repeat(check: Check, result: Result) -> float:
        say(f"{check.name}, without gpu-shared")
        result.baseline = attempt(check, report.card, False, min(check.seconds, left()), detail)
        verdict(result.baseline)
        report.save()
        return result.baseline.seconds

    # Past this allowance, repeats wait until every check has had its turn.
    allowance = left() / 6
    postponed = []
    for check in checks:
        say(check.name)
        result = run_check(check, report.card, left())
        verdict(result)
        report.results.append(result)
        report.save()
        if result.status == FAILED and check.shared:
            if allowance > 0 and left() >= 1:
                allowance -= repeat(check, result)
            else:
                postponed.append((check, result))
    for check, result in postponed:
        if left() >= 1:
            repeat(check, result)


def run(names: list[str], json_path: Path | None, seconds: float) -> int:
    deadline = time.monotonic() + seconds
    checks = choose(names)
    with tempfile.TemporaryDirectory(prefix="gpu-checks-", ignore_cleanup_errors=True) as scratch:
        isolate(Path(scratch))
        report = Report(json_path, product_version(), find_card(SURVEY_SECONDS))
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
        "--seconds", type=int, default=SECONDS, help="time for the whole run (default: %(default)s)"
    )
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if args.list:
            for check in choose(args.names):
                say(f"{check.name:36}{check.body.__doc__ or ''}")
            return 0
        return run(args.names, args.json, args.seconds)
    except (CannotRun, OSError) as error:
        print(f"gpu-shared checks: {error}", file=sys.stderr)
        return 2
