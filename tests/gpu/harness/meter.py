"""Compares what gpu-shared charges with what NVML sees, and drives a route to the cap."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from harness.cuda import is_out_of_memory
from harness.trial import Trial, eventually
from harness.units import MIB, mib

Held = TypeVar("Held")

PIECE = 256 * MIB
SLACK = 16 * MIB
# Time for the watchdog to measure and to act, several times over.
WATCHED_SECONDS = 0.15


def kept_back(cap: int) -> int:
    return min(cap // 16, 128 * MIB)


class Meter:
    """memory returns the free and total memory as the program under test is told them."""

    def __init__(self, t: Trial, memory: Callable[[], tuple[int, int]]) -> None:
        self.t = t
        self.memory = memory
        self.others: list[int] = []
        # With no figures by process, contexts are charged at an estimate: only changes can agree.
        self.offset = 0 if t.card.watchable else self.charge() - self.use()

    def charge(self) -> int:
        free, total = self.memory()
        return total - free - kept_back(self.t.cap)

    def use(self) -> int:
        return self.t.true_use(*self.others)

    def compare(self, when: str, managed: int = 0, slack: int = SLACK) -> int:
        """Promise that the charge comes to NVML's figure plus managed, and return that figure."""
        if self.t.shared:
            agreed = eventually(
                lambda: abs(self.charge() - self.offset - self.use() - managed) <= slack
            )
            figures = f"{when}: charged {mib(self.charge())}, NVML {mib(self.use())}"
            figures += f", managed {mib(managed)}" if managed else ""
            self.t.note(figures)
            self.t.promise(agreed, f"the charge is not what is used; {figures}")
        else:
            self.t.note(f"{when}: NVML {mib(self.use())}")
        return self.use()


def drive_to_cap(
    t: Trial,
    memory: Callable[[], tuple[int, int]],
    take: Callable[[], Held],
    give_back: Callable[[Held], None],
    *,
    piece: int = PIECE,
    managed: bool = False,
    estimated: bool = False,
    is_refusal: Callable[[Exception], bool] = is_out_of_memory,
) -> None:
    """Check that a route is charged, refused at the cap and no sooner, and recovers.

    take allocates about `piece` bytes, and give_back returns them to the driver.
    """
    if managed:
        t.need_watchable()  # the whole card's figure counts whichever managed pages are resident
        t.need_card_figures()
        t.need(
            t.witness.call("card_free") > t.cap + 4 * piece,
            "more free memory; too much managed memory can hang a card",
        )
    give_back(take())  # first use may load code
    meter = Meter(t, memory)
    held: list[Held] = []

    def unseen_by_nvml() -> int:
        return len(held) * piece if managed else 0

    def slack() -> int:
        return SLACK + (len(held) * piece // 20 if estimated else 0)

    def try_take() -> bool:
        try:
            held.append(take())
        except Exception as error:
            if not is_refusal(error):
                raise
            return False
        return True

    before = meter.compare("at the start")
    while len(held) * piece <= t.cap and try_take():
        pass
    refused = len(held) * piece <= t.cap
    t.promise(refused, f"{mib(len(held) * piece)} was granted under a cap of {mib(t.cap)}")
    time.sleep(WATCHED_SECONDS)
    full = (
        meter.compare(f"with {len(held)} x {mib(piece)}", unseen_by_nvml(), slack())
        + unseen_by_nvml()
    )
    t.promise(full <= t.cap, f"{mib(full)} is in use under a cap of {mib(t.cap)}")
    room = t.cap - kept_back(t.cap) - meter.offset - full
    # Pools and graphs grow in steps larger than a piece's own rounding.
    t.promise(
        room < piece + 2 * SLACK + slack(),
        f"{mib(piece)} was refused with {mib(room)} of the cap left",
    )
    if not t.expect(bool(held), "nothing could be allocated"):
        return
    t.expect(
        full - before > len(held) * piece * 0.9, "NVML's figure did not rise by what was allocated"
    )

    give_back(held.pop())
    t.expect(try_take(), "a retry after a free was refused")
    while held:
        give_back(held.pop())
    eventually(lambda: meter.use() - before < piece)
    after = meter.compare("after freeing")
    t.expect(after - before < piece, f"{mib(after - before)} was not given back")
