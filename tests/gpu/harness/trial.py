"""One run of one check, as the check sees it."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO

from harness.nvml import Nvml
from harness.peer import PROGRAM, Peer
from harness.survey import Card
from harness.units import MIB


class Skip(Exception):
    """This machine cannot run the check, for the reason given."""


def exec_prefix(card: Card, cap: int, flags: Sequence[str] = ()) -> list[str]:
    """Return the words that put a command in a share of its own."""
    return [PROGRAM, "exec", "--memory", f"{cap // MIB}Mi", "--devices", card.uuid, *flags, "--"]


def eventually(condition: Callable[[], bool], seconds: float = 3) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


class Trial:
    """What a check finds is written at once, so that it survives a crash or a kill."""

    def __init__(self, card: Card, cap: int, shared: bool, folder: Path) -> None:
        self.card = card
        self.cap = cap
        self.shared = shared  # false also when a failed check is repeated without gpu-shared
        self.folder = folder
        self.cleanup = contextlib.ExitStack()

    def record(self, kind: str, text: str) -> None:
        with (self.folder / "findings").open("a") as findings:
            findings.write(json.dumps([kind, text]) + "\n")

    def note(self, text: str) -> None:
        self.record("note", text)

    def answer(self, text: str) -> None:
        """Note something that only a card can tell. The summary repeats it."""
        self.record("answer", text)

    def expect(self, holds: bool, otherwise: str) -> bool:
        """Fail unless something holds, with gpu-shared or without. The check goes on."""
        if not holds:
            self.record("failure", otherwise)
        return holds

    def promise(self, holds: bool, otherwise: str) -> None:
        """Like expect, for what holds only under gpu-shared."""
        self.expect(holds or not self.shared, otherwise)

    def computed(self, holds: bool, otherwise: str) -> bool:
        """Like expect, for what rests on the results of kernels."""
        return self.card.computes and self.expect(holds, otherwise)

    def peer(
        self,
        kind: type,
        *args: object,
        prefix: Sequence[str] = (),
        stderr: IO[str] | None = None,
        files: Sequence[int] = (),
    ) -> Peer:
        """Start a peer that ends with the check."""
        peer = Peer(kind, *args, prefix=prefix, stderr=stderr, files=files)
        self.cleanup.callback(peer.close)
        return peer

    @cached_property
    def witness(self) -> Peer:
        """The real NVML. Loaded in this process, it would take the place of ours."""
        return self.peer(Nvml, self.card.uuid, self.card.nvml_path)

    def true_use(self, *others: int) -> int:
        """Return NVML's figure for this process and the other pids.

        Where NVML has none by process, it is what the whole card's use has risen by.
        """
        if self.card.watchable:
            return int(self.witness.call("used_by", [os.getpid(), *others]))
        return int(self.witness.call("card_used")) - self.card.idle_use

    def need(self, present: bool, what: str) -> None:
        if not present:
            raise Skip(f"needs {what}")

    def need_watchable(self) -> None:
        self.need(self.card.watchable, "NVML's figures by process")

    def need_card_figures(self) -> None:
        self.need(self.card.sized, "NVML's figures for the whole card")
