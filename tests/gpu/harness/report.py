"""What a run prints, and its JSON report."""

from __future__ import annotations

import json
import platform
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from harness.attempt import FAILED, PASSED, SKIPPED, Result
from harness.survey import Card
from harness.units import mib

SHOWN_LINES = 30
SUMMARY_WIDTH = 200


def say(text: str, indent: int = 0) -> None:
    for line in text.splitlines() or [""]:
        print(" " * indent + "".join(c if c.isprintable() else " " for c in line), flush=True)


def detail(text: str) -> None:
    say(text, indent=4)


def verdict(result: Result) -> None:
    if result.status == FAILED:
        for line in result.output.splitlines()[-SHOWN_LINES:]:
            detail(f"| {line}")
    say(f"{result.status} in {result.seconds:.1f} s", indent=2)
    for reason in result.reasons:
        detail(reason)


class Report:
    def __init__(self, path: Path | None, version: str, card: Card) -> None:
        self.path = path
        self.version = version
        self.card = card
        self.machine = f"{platform.platform()}, Python {platform.python_version()}"
        self.results: list[Result] = []

    def introduce(self) -> None:
        card = self.card
        say(f"{self.version} on {self.machine} ({sys.executable})")
        say(
            f"{card.name}, {mib(card.free)} free of {mib(card.total)}, "
            f"driver {card.driver} ({card.cuda_path})"
        )
        if not card.computes:
            say("The results of kernels are left unchecked.")
        if not card.watchable:
            say(
                "NVML gives no figures by process here, so the whole card's use stands in for them."
            )

    def counts(self) -> dict[str, int]:
        found = Counter(result.status for result in self.results)
        return {status: found[status] for status in (PASSED, FAILED, SKIPPED)}

    def save(self) -> None:
        """Write the report so far, so that a run that is cut short leaves one."""
        if self.path:
            checks = [asdict(result) for result in self.results]
            head = {"version": self.version, "machine": self.machine, "card": asdict(self.card)}
            self.path.write_text(
                json.dumps({**head, **self.counts(), "checks": checks}, indent=1) + "\n"
            )

    def summarise(self) -> None:
        say(f"\nSummary for {self.card.name}, driver {self.card.driver}")
        for result in self.results:
            for answer in result.answers:
                say(answer, indent=2)
        for status in (SKIPPED, FAILED):
            for result in (r for r in self.results if r.status == status):
                without = (
                    f" [without gpu-shared: {result.baseline.status}]" if result.baseline else ""
                )
                reason = " ".join(result.reasons[0].split())[:SUMMARY_WIDTH]
                say(f"{status} {result.name}: {reason}{without}")
        say(", ".join(f"{count} {status}" for status, count in self.counts().items()))
