"""Times calls on the host."""

import statistics
import time
from collections.abc import Callable


def timings(action: Callable[[], object], count: int) -> list[float]:
    seconds = []
    for _ in range(count):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return seconds


def spread(seconds: list[float]) -> str:
    return f"median {statistics.median(seconds) * 1e6:.1f} us, worst {max(seconds) * 1e6:.0f} us"
