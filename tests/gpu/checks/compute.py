"""Compute shares, with the load generator that the benchmarks use on the simulator."""

import contextlib
import os
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence

from harness.check import check
from harness.peer import BUNDLE
from harness.trial import Trial, eventually, exec_prefix
from harness.units import GIB

CAP = 2 * GIB
MICROSECOND = 1000
MILLISECOND = 1_000_000
WARM_UP = 1
WINDOW = 5


class Load:
    """A tenant that launches kernels of a known length. With no flags it has no share."""

    def __init__(self, t: Trial, flags: str, kernel_ns: int, options: str = "") -> None:
        prefix = exec_prefix(t.card, CAP, flags.split()) if flags else []
        program = [str(BUNDLE / "test" / "load"), "--kernel", str(kernel_ns), *options.split()]
        self.process = subprocess.Popen(
            [*prefix, *program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        t.cleanup.callback(self.close)
        self.reply()

    def reply(self) -> str:
        assert self.process.stdout
        line: str = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"the load ended with status {self.process.wait()}")
        return line

    def do(self, command: str) -> str:
        print(command, file=self.process.stdin, flush=True)
        return self.reply()

    def close(self) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.wait()


def parts(loads: Sequence[Load], seconds: float = WINDOW) -> list[float]:
    """Run loads to their end, and return each one's work in percent of the time.

    Once a queue is as long as it gets, work is launched as fast as it is done.
    """
    for load in loads:
        load.do("run")
    time.sleep(WARM_UP)
    began, before = time.monotonic_ns(), [int(load.do("launched")) for load in loads]
    time.sleep(seconds)
    ended, after = time.monotonic_ns(), [int(load.do("launched")) for load in loads]
    for load in loads:
        load.close()
    return [100 * (b - a) / (ended - began) for a, b in zip(before, after, strict=True)]


@contextlib.contextmanager
def daemon() -> Iterator[None]:
    """Run a daemon in the checks' own state folder."""
    with subprocess.Popen([BUNDLE / "bin" / "gpu-shared", "daemon"]) as process:
        try:
            socket = os.path.join(os.environ["GPU_SHARED_STATE_DIR"], "daemon.sock")
            if not eventually(lambda: os.path.exists(socket), 20):
                raise RuntimeError("the daemon did not start")
            yield
        finally:
            process.terminate()


@check(shared=False, seconds=25)
def ceiling(t: Trial) -> None:
    """A compute-limit of 30, alone on the card, holds within 2 points."""
    (got,) = parts([Load(t, "--compute-limit 30%", MILLISECOND)])
    t.answer(f"a compute-limit of 30% gave {got:.1f}%")
    t.expect(abs(got - 30) <= 2, f"a compute-limit of 30% gave {got:.1f}%")


@check(shared=False, cap=2 * CAP, seconds=45)
def guarantees(t: Trial) -> None:
    """30 and 70 hold within 2 points with unlike kernels, at 97% of the work done unpaced."""
    kernels = (100 * MICROSECOND, MILLISECOND)
    with daemon():
        got = parts([Load(t, "--compute 30%", kernels[0]), Load(t, "--compute 70%", kernels[1])])
    first = 100 * got[0] / sum(got)
    kept = 100 * sum(got) / sum(parts([Load(t, "", kernel) for kernel in kernels], 2))
    t.answer(f"30 and 70 gave {first:.1f} and {100 - first:.1f}, at {kept:.1f}% of unpaced work")
    t.expect(abs(first - 30) <= 2, f"the tenant at 30% did {first:.1f}% of the work")
    t.expect(kept >= 97, f"together they did {kept:.1f}% of what they do unpaced")


@check(shared=False, cap=2 * CAP, seconds=45)
def throughput(t: Trial) -> None:
    """Pacing costs a tenant with 20 µs kernels at most 1% beside an idle neighbour."""
    rates: dict[str, list[float]] = {"--compute 50%": [], "": []}
    with daemon():
        neighbour = Load(t, "--compute 50%", MILLISECOND)
        # This order cancels a steady drift of the card's clock.
        for flags in (*rates, *reversed(rates)):
            rates[flags] += parts([Load(t, flags, 20 * MICROSECOND)], 1.5)
        neighbour.close()
    paced, plain = (statistics.mean(figures) for figures in rates.values())
    lost = 100 * (1 - paced / plain)
    t.answer(f"pacing costs {lost:.2f}% of the throughput of 20 µs kernels")
    t.expect(lost <= 1, f"pacing costs {lost:.2f}% of throughput; the target is 1%")
