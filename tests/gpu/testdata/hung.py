"""A check that never ends, with a child that ignores SIGTERM."""

import os
import signal
import time

from harness.check import check
from harness.trial import Trial


@check(shared=False, seconds=6)
def forever(t: Trial) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = os.fork()
    if child:
        t.note(str(child))
    time.sleep(600)
