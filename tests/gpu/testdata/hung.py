"""A check that never ends, with a child that ignores SIGTERM."""

import os
import signal
import time

from harness.check import check
from harness.trial import Trial


@check(shared=False, seconds=1)
def forever(t: Trial) -> None:
    child = os.fork()
    if child:
        t.note(str(child))
    else:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)
