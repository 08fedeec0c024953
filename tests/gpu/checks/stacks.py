"""Larger stacks take memory for every thread that the card can hold, with no allocation call."""

import time
from collections.abc import Callable

from harness import cuda as cu
from harness.check import check
from harness.cuda import Cuda, refused
from harness.kernels import with_stack
from harness.meter import PIECE, WATCHED_SECONDS, Meter
from harness.trial import Trial
from harness.units import GIB, KIB, mib

LARGEST_STACK = 500 * KIB


def refused_only_past_the_cap(t: Trial, grow: Callable[[Cuda, int], None]) -> None:
    """Check a way of growing each thread's stack to a given size."""
    t.need_watchable()
    cuda = Cuda().start()
    cuda.run(cuda.kernel)
    meter = Meter(t, cuda.memory)
    before = meter.compare("at the start")
    too_large, fitting = cuda.stack_costing(t.cap), cuda.stack_costing(PIECE)
    t.need(too_large < LARGEST_STACK, "a card with more multiprocessors")

    was_refused = refused(lambda: grow(cuda, too_large))
    t.promise(was_refused, f"stacks of {too_large} bytes were let past the cap")
    t.promise(meter.use() <= t.cap, f"{mib(meter.use())} is in use")
    if was_refused:
        time.sleep(WATCHED_SECONDS)
        grow(cuda, fitting)
        grown = meter.compare(f"with stacks of {fitting} bytes") - before
        t.expect(grown > PIECE / 2, f"stacks that fit took only {mib(grown)}")


@check(cap=2 * GIB)
def launch(t: Trial) -> None:
    """A kernel whose stacks would pass the cap gets the out-of-memory error. One that fits runs."""
    refused_only_past_the_cap(t, lambda cuda, size: cuda.run(cuda.load(with_stack(size))))


@check(cap=2 * GIB)
def library_kernel(t: Trial) -> None:
    """The same for a kernel of a library, which is how the CUDA runtime launches."""

    def grow(cuda: Cuda, size: int) -> None:
        module = with_stack(size)
        cuda.run(cuda.load_lazily(module))

    refused_only_past_the_cap(t, grow)


@check(cap=2 * GIB)
def graph(t: Trial) -> None:
    """The same for a kernel in a graph."""
    refused_only_past_the_cap(
        t, lambda cuda, size: cuda.run_graph(cuda.capture(cuda.load(with_stack(size))))
    )


@check(cap=2 * GIB)
def limit(t: Trial) -> None:
    """The same for cuCtxSetLimit."""

    def grow(cuda: Cuda, size: int) -> None:
        cuda.call("cuCtxSetLimit", cu.LIMIT_STACK_SIZE, size)
        cuda.run(cuda.kernel)

    refused_only_past_the_cap(t, grow)


@check(cap=2 * GIB)
def heap_limit(t: Trial) -> None:
    """cuCtxSetLimit refuses a heap for malloc in kernels that would pass the cap."""
    cuda = Cuda().start()
    t.promise(
        refused(lambda: cuda.call("cuCtxSetLimit", cu.LIMIT_HEAP_SIZE, t.cap)),
        "a heap as large as the cap was granted",
    )
    cuda.call("cuCtxSetLimit", cu.LIMIT_HEAP_SIZE, PIECE)
    cuda.run(cuda.kernel)
