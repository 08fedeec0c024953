"""Compute shares, with the load generator that the benchmarks use on the simulator."""

import contextlib
import statistics
import subprocess
import time
from collections.abc import Sequence

from harness.check import check
from harness.cuda import LEGACY_STREAM, Cuda
from harness.daemon import Daemon
from harness.kernels import SPIN
from harness.peer import BUNDLE
from harness.trial import Trial, exec_prefix
from harness.units import GIB

CAP = 2 * GIB
MICROSECOND = 1000
MILLISECOND = 1_000_000
WARM_UP = 1
WINDOW = 5


class Load:
    """A tenant that launches kernels of a known length. With no flags it has no share."""

    def __init__(
        self, t: Trial, flags: str, kernel_ns: int, options: str = "", cap: int = CAP
    ) -> None:
        prefix = exec_prefix(t.card, cap, flags.split()) if flags else []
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


@check(shared=False, seconds=10)
def ceiling(t: Trial) -> None:
    """A compute-limit of 30, alone on the card, holds within 2 points."""
    (got,) = parts([Load(t, "--compute-limit 30%", MILLISECOND)])
    t.answer(f"a compute-limit of 30% gave {got:.1f}%")
    t.expect(abs(got - 30) <= 2, f"a compute-limit of 30% gave {got:.1f}%")


@check(shared=False, cap=2 * CAP, seconds=15)
def guarantees(t: Trial) -> None:
    """30 and 70 hold within 2 points with unlike kernels, at 97% of the work done unthrottled."""
    kernels = (100 * MICROSECOND, MILLISECOND)
    daemon = Daemon(t)
    got = parts([Load(t, "--compute 30%", kernels[0]), Load(t, "--compute 70%", kernels[1])])
    daemon.stop()
    first = 100 * got[0] / sum(got)
    kept = 100 * sum(got) / sum(parts([Load(t, "", kernel) for kernel in kernels], 2))
    t.answer(
        f"30 and 70 gave {first:.1f} and {100 - first:.1f}, at {kept:.1f}% of unthrottled work"
    )
    t.expect(abs(first - 30) <= 2, f"the tenant at 30% did {first:.1f}% of the work")
    t.expect(kept >= 97, f"together they did {kept:.1f}% of what they do unthrottled")


@check(shared=False, cap=2 * CAP, seconds=18)
def throughput(t: Trial) -> None:
    """Throttling costs a tenant with 20 µs kernels at most 1% beside an idle neighbour."""
    rates: dict[str, list[float]] = {"--compute 50%": [], "": []}
    Daemon(t)
    Load(t, "--compute 50%", MILLISECOND)  # the idle neighbour
    # This order cancels a steady drift of the card's clock.
    for flags in (*rates, *reversed(rates)):
        rates[flags] += parts([Load(t, flags, 20 * MICROSECOND)], 1.5)
    throttled, plain = (statistics.mean(figures) for figures in rates.values())
    lost = 100 * (1 - throttled / plain)
    t.answer(f"throttling costs {lost:.2f}% of the throughput of 20 µs kernels")
    t.expect(lost <= 1, f"throttling costs {lost:.2f}% of throughput; the target is 1%")


@check(shared=False, cap=2 * CAP, seconds=37)
def priority(t: Trial) -> None:
    """A high service keeps its p99 within 1.10 of alone; a trainer uses 80% of the idle time."""
    Daemon(t)

    def serve(*trainers: Load) -> tuple[int, float]:
        """Serve requests of 20 ms at 30% load. Return their p99, and the idle time's use."""
        service = Load(t, "--priority high", 500 * MICROSECOND, "--burst 40 --every 66666666")
        loads = (service, *trainers)
        for load in loads:
            load.do("run")
        began = time.monotonic_ns()
        time.sleep(3 * WINDOW)
        own, *theirs = (int(load.do("launched")) for load in loads)
        idle = time.monotonic_ns() - began - own
        latencies = sorted(map(int, service.do("latencies").split()))
        for load in loads:
            load.close()
        return latencies[len(latencies) * 99 // 100], 100 * sum(theirs) / idle

    alone, _ = serve()
    beside, used = serve(Load(t, "--priority normal", MILLISECOND))
    t.answer(f"a high service had {beside / alone:.2f} of its p99 alone; {used:.0f}% of idle used")
    t.expect(beside <= 1.10 * alone, f"its p99 was {beside / alone:.2f} times that alone")
    t.expect(used >= 80, f"the trainer used {used:.0f}% of the idle time")


@check(shared=False, cap=2 * CAP, seconds=14)
def limited_by_python(t: Trial) -> None:
    """A loop that launches slowly takes no guarantee, and is charged only for its kernels."""

    def loop(flags: str) -> Load:
        return Load(t, flags, 10 * MICROSECOND, "--pace 40000")

    daemon = Daemon(t)
    got = parts([Load(t, "--compute 50%", MILLISECOND), loop("--compute 50%")], 3)
    (limited,) = parts([loop("--compute-limit 40%")], 3)
    daemon.stop()
    free = parts([Load(t, "", MILLISECOND), loop("")], 3)
    kept = 100 * sum(got) / sum(free)
    t.answer(f"beside a slow loop, 50 gave {got[0]:.1f}%, at {kept:.1f}% of unthrottled work")
    t.expect(got[0] >= 50, f"a guarantee of 50% gave {got[0]:.1f}% beside a slow loop")
    t.expect(kept >= 95, f"together they did {kept:.1f}% of what they do unthrottled")
    t.expect(limited >= 23, f"a loop that needs 25% got {limited:.1f}% under a ceiling of 40%")


@check(shared=False, seconds=8)
def work_on_the_cpu(t: Trial) -> None:
    """Under a ceiling of 99, the card works on through 25 ms that the program spends elsewhere."""
    (got,) = parts([Load(t, "--compute-limit 99%", MILLISECOND, "--burst 50 --overlap 25000000")])
    t.answer(f"with work on the CPU in each step, a compute-limit of 99% gave {got:.1f}%")
    t.expect(got >= 97, f"the card was {got:.1f}% busy, and could be 99%")


@check(shared=False, cap=2 * CAP + 8 * GIB, seconds=14)
def many_processes(t: Trial) -> None:
    """Eight processes get what one gets, within 2 points, by a guarantee and under a ceiling."""

    def eight(flags: str) -> Load:
        return Load(t, flags, MILLISECOND, "--processes 8", cap=CAP + 8 * GIB)

    Daemon(t)
    got = parts([Load(t, "--compute 50%", MILLISECOND), eight("--compute 50%")])
    first = 100 * got[0] / sum(got)
    (limited,) = parts([eight("--compute-limit 30%")])
    t.answer(f"one process against eight did {first:.1f}%; eight under 30% got {limited:.1f}%")
    t.expect(abs(first - 50) <= 2, f"one process did {first:.1f}% of the work against eight")
    t.expect(abs(limited - 30) <= 2, f"a compute-limit of 30% gave eight {limited:.1f}%")


@check(flags=("--compute-limit", "30%"), seconds=9)
def green_context(t: Trial) -> None:
    """Launches on a green context's stream are throttled, whichever context is current."""
    cuda = Cuda().start()
    t.need(cuda.has_green_contexts(), "green contexts (driver 555 or later)")
    green, stream = cuda.green_context()
    kernel = cuda.load_lazily(SPIN)  # belongs to no context

    def part(seconds: float) -> float:
        began, count = time.monotonic(), 0
        while time.monotonic() - began < seconds:
            for _ in range(5):
                cuda.launch(kernel, stream, 2 * MILLISECOND)
            cuda.call("cuStreamSynchronize", stream)
            count += 5
        return 100 * count * 0.002 / (time.monotonic() - began)

    part(WARM_UP)
    for current in ("primary", "green"):
        if current == "green":
            cuda.call("cuCtxSetCurrent", cuda.get("cuCtxFromGreenCtx", green))
        got = part(2)
        t.answer(f"with the {current} context current, a green stream got {got:.1f}% of the time")
        t.promise(got <= 36, f"a compute-limit of 30% gave {got:.1f}% ({current} context current)")


@check(flags=("--compute-limit", "90%"), seconds=6)
def stream_order(t: Trial) -> None:
    """Throttling a launch on the legacy stream does not make two other streams wait in turn."""
    cuda = Cuda().start()
    slow, quick = cuda.get("cuStreamCreate", 0), cuda.get("cuStreamCreate", 0)

    def overtakes() -> bool:
        """Return whether a short kernel ends before a long one that was launched earlier."""
        cuda.launch(cuda.kernel, slow, 100 * MILLISECOND)
        time.sleep(0.04)  # lets the library's helper thread record what it will
        cuda.launch(cuda.kernel, quick)
        cuda.call("cuStreamSynchronize", quick)
        overtook = cuda.status("cuStreamQuery", slow) != 0
        cuda.wait()
        time.sleep(0.1)  # earns back the time
        return overtook

    cuda.run(cuda.kernel)
    t.need(sum(overtakes() for _ in range(5)) >= 4, "streams that overlap")
    held_up = 0
    for _ in range(5):
        for _ in range(3):
            cuda.launch(cuda.kernel, LEGACY_STREAM)
        held_up += not overtakes()
    t.expect(held_up <= 1, f"after a launch on the legacy stream, {held_up} of 5 kernels waited")
