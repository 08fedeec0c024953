"""Checks that fail, each in its own way, and one after them that does not."""

import ctypes
import os

from harness.check import check
from harness.cuda import Cuda
from harness.trial import Trial


@check()
def only_under_a_cap(t: Trial) -> None:
    Cuda().start().allocate(t.cap)


@check()
def wrong(t: Trial) -> None:
    t.expect(False, "first")
    t.expect(False, "second")
    t.need(False, "what cannot turn a failure into a skip")


@check()
def crashes(t: Trial) -> None:
    t.note("noted before the crash")
    ctypes.string_at(0)


@check()
def leaves_early(t: Trial) -> None:
    os._exit(0)


@check()
def sound(t: Trial) -> None:
    t.expect(Cuda().start().memory()[1] == t.cap, "not capped")
