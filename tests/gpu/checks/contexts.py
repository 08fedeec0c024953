"""Memory that comes and goes with contexts, which no allocation call shows."""

from ctypes import byref, c_uint64

from harness import cuda as cu
from harness.check import check
from harness.cuda import Cuda
from harness.meter import PIECE, SLACK, Meter
from harness.trial import Trial
from harness.units import GIB, MIB, mib


@check()
def destroyed(t: Trial) -> None:
    """A second context is charged, and destroying it gives back all that it held."""
    t.need_watchable()
    cuda = Cuda().start()
    meter = Meter(t, cuda.memory)
    before = meter.compare("with one context")
    second = cuda.get("cuCtxCreate_v2", 0, cuda.device)
    cuda.allocate(GIB)
    meter.compare("with two, and 1Gi in the second")
    cuda.call("cuCtxDestroy_v2", second)
    left = meter.compare("with one again") - before
    t.expect(left < PIECE, f"{mib(left)} outlived its context")


@check()
def reset(t: Trial) -> None:
    """A reset of the primary context gives back plain memory, but not cuMemCreate's."""
    cuda = Cuda().start()
    t.need(cuda.supports(cu.HAS_VIRTUAL_MEMORY), "virtual memory management")
    meter = Meter(t, cuda.memory)
    before = meter.compare("at the start")
    cuda.allocate(GIB)
    handle = cuda.get(
        "cuMemCreate", PIECE, byref(cu.AllocationProperties(cu.PINNED, 0, cuda.here)), 0
    )
    cuda.call("cuDevicePrimaryCtxReset_v2", cuda.device)
    cuda.start()
    left = meter.compare("after the reset") - before
    t.expect(abs(left - PIECE) <= SLACK, f"{mib(left)} outlived the reset, not {mib(PIECE)}")
    cuda.call("cuMemRelease", handle)
    meter.compare("after the release")


@check()
def larger_stacks(t: Trial) -> None:
    """Memory that cuCtxSetLimit takes is found and charged."""
    t.need_watchable()
    cuda = Cuda().start()
    meter = Meter(t, cuda.memory)
    before = meter.compare("at the start")
    cuda.call("cuCtxSetLimit", cu.LIMIT_STACK_SIZE, 4096)
    cuda.spin(1000)
    cuda.wait()
    grown = meter.compare("with stacks of 4Ki") - before
    t.need(grown > SLACK, "a card on which larger stacks take memory")


@check(cap=32 * MIB)
def too_large(t: Trial) -> None:
    """A context that the cap cannot hold is refused as out of memory."""
    cuda = Cuda()
    status = cuda.status("cuDevicePrimaryCtxRetain", byref(c_uint64()), cuda.device)
    t.expect(
        status == (cu.OUT_OF_MEMORY if t.shared else 0),
        f"making a context gave {cuda.explain(status)}",
    )
