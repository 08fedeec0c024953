"""Does a real driver work with our library standing in front of it?"""

from ctypes import byref

from harness.check import check
from harness.cuda import CAPTURE_GLOBAL, HAS_COOPERATIVE_LAUNCH, Cuda, LaunchConfig, parameters
from harness.frameworks import need_pytorch_for_cuda
from harness.meter import Meter
from harness.native import mapped
from harness.trial import Trial
from harness.units import MIB, mib


@check(seconds=8)
def driver(t: Trial) -> None:
    """The driver starts behind our library, holds data and runs a kernel."""
    cuda = Cuda()
    loaded = mapped("libcuda.so")
    t.note(f"cuInit works, with {' and '.join(loaded)}")
    t.promise(len(loaded) == 2, "expected our library and the driver to be loaded")
    t.expect(cuda.uuid() == t.card.uuid, f"the device is {cuda.uuid()}, not {t.card.uuid}")
    cuda.start()
    total = cuda.memory()[1]
    t.note(f"a context works, and the total is {mib(total)}")
    t.promise(total == t.cap, f"the total is {mib(total)}, not the cap")
    pointer = cuda.allocate(MIB)
    cuda.fill(pointer, MIB, 0x5EED)
    t.expect(cuda.first_word(pointer) == 0x5EED, "memory did not keep what was written")
    cuda.spin(1000)
    cuda.wait()
    if t.shared:
        t.answer("the driver initialises and runs a kernel under gpu-shared")


@check(needs=("torch",), seconds=80)  # the first import reads gigabytes and compiles bytecode
def pytorch(t: Trial) -> None:
    """PyTorch trains a small model, and sees the cap as its total."""
    need_pytorch_for_cuda(t)
    import torch
    from harness.model import Trainer

    t.note(f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}")
    totals = {torch.cuda.mem_get_info()[1], torch.cuda.get_device_properties(0).total_memory}
    t.note(f"the runtime starts, and the total is {' or '.join(map(mib, totals))}")
    t.promise(totals == {t.cap}, "PyTorch's total is not the cap")
    meter = Meter(t, torch.cuda.mem_get_info)
    before = meter.compare("before training")

    trainer = Trainer()
    first, last = trainer.train(1), trainer.train(60)
    learnt = t.computed(last < first / 2, f"the loss went from {first:.2f} only to {last:.2f}")
    if learnt and t.shared:
        t.answer(
            f"PyTorch {torch.__version__} trains under gpu-shared: loss {first:.2f} to {last:.2f}"
        )
    # Code that loads lazily can be charged only from NVML's figures by process.
    after = meter.compare("after training") if t.card.watchable else meter.use()
    lazy = after - before - torch.cuda.memory_reserved()
    t.answer(f"training loads {mib(lazy)} beside PyTorch's own allocations")


@check()
def launches(t: Trial) -> None:
    """Each way of launching runs the kernel."""
    cuda = Cuda().start()
    nanoseconds = 2_000_000
    kernel, stream, one = cuda.kernel, cuda.stream, (1, 1, 1)
    config = LaunchConfig(one, one, 0, stream)

    def launch(function: str, *last: int) -> None:
        cuda.call(function, kernel, *one, *one, 0, stream, parameters(nanoseconds), *last)

    def graph() -> None:
        cuda.call("cuStreamBeginCapture_v2", stream, CAPTURE_GLOBAL)
        cuda.spin(nanoseconds)
        cuda.run_graph(cuda.end_capture())

    ways = {
        "plain": lambda: launch("cuLaunchKernel", 0),
        "per-thread": lambda: launch("cuLaunchKernel_ptsz", 0),
        "extended": lambda: cuda.call(
            "cuLaunchKernelEx", byref(config), kernel, parameters(nanoseconds), 0
        ),
        "graph": graph,
    }
    if cuda.supports(HAS_COOPERATIVE_LAUNCH):
        ways["cooperative"] = lambda: launch("cuLaunchCooperativeKernel")
    begin, end = cuda.get("cuEventCreate", 0), cuda.get("cuEventCreate", 0)
    for name, way in ways.items():
        cuda.call("cuEventRecord", begin, stream)
        way()
        cuda.call("cuEventRecord", end, stream)
        cuda.wait()
        took = cuda.seconds_between(begin, end) * 1e9
        t.expect(took > nanoseconds * 0.9, f"a {name} launch of {nanoseconds} ns took {took:.0f}")
