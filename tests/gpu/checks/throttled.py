"""PyTorch under a ceiling, where our own events and thread work between its launches."""

import time
from collections.abc import Callable

from harness.check import check
from harness.frameworks import COMPILER, TORCH, need_pytorch_for_cuda, need_pytorchs_compiler
from harness.trial import Trial

CEILING = ("--compute-limit", "30%")
# About 2 ms. torch.cuda._sleep keeps the card busy for so many of its cycles.
CYCLES = 3_000_000


def check_ceiling(t: Trial, what: str, step: Callable[[], object]) -> None:
    """step must keep the card busy with one sleep of CYCLES, and with little else."""
    import torch

    def alone() -> float:
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        time.sleep(0.02)  # earns the time, so that the launch is not held
        begin.record()
        torch.cuda._sleep(CYCLES)
        end.record()
        end.synchronize()
        return float(begin.elapsed_time(end)) / 1e3

    def steps_a_second(seconds: float) -> float:
        began, count = time.monotonic(), 0
        while time.monotonic() - began < seconds:
            for _ in range(5):
                step()
            torch.cuda.synchronize()
            count += 5
        return count / (time.monotonic() - began)

    steps_a_second(1)
    got = 100 * steps_a_second(2) * min(alone() for _ in range(10))
    t.answer(f"under a compute-limit of 30%, {what} got {got:.1f}% of the time")
    t.promise(15 <= got <= 36, f"a compute-limit of 30% gave {what} {got:.1f}%")


@check(flags=CEILING, needs=TORCH, seconds=25)
def training(t: Trial) -> None:
    """PyTorch trains under a ceiling, and is held to it."""
    need_pytorch_for_cuda(t)
    import torch
    from harness.model import Trainer

    trainer = Trainer()
    first, last = trainer.train(1), trainer.train(60)
    t.computed(last < first / 2, f"the loss went from {first:.2f} only to {last:.2f}")
    check_ceiling(t, "PyTorch", lambda: torch.cuda._sleep(CYCLES))


@check(flags=CEILING, needs=TORCH, seconds=25)
def cuda_graphs(t: Trial) -> None:
    """Graphs are captured in the midst of throttled work, and their replays are throttled."""
    need_pytorch_for_cuda(t)
    import torch
    from harness.model import DEVICE

    count = torch.zeros(1, device=DEVICE)
    for _ in range(10):
        torch.cuda._sleep(CYCLES)
        graph = torch.cuda.CUDAGraph()
        # Unlike torch.cuda.graph, this does not wait for the queued work first.
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            count.add_(1)
            time.sleep(0.01)  # our thread collects the earlier work meanwhile
            torch.cuda._sleep(CYCLES)
            graph.capture_end()
        graph.replay()
    t.computed(count.item() == 10, f"ten replays counted to {count.item()}")
    check_ceiling(t, "a graph", graph.replay)


@check(flags=CEILING, needs=COMPILER, seconds=50)
def compiled(t: Trial) -> None:
    """torch.compile works under a ceiling, with the graphs that it captures by itself."""
    need_pytorchs_compiler(t)
    import torch
    from harness.model import DEVICE

    def gate(x: torch.Tensor) -> torch.Tensor:
        return torch.sin(x) * torch.sigmoid(x)

    x = torch.randn(256, 1024, device=DEVICE)
    fast = torch.compile(gate, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        torch.cuda._sleep(CYCLES)
        t.computed(torch.allclose(fast(x), gate(x), atol=1e-5), "the compiled result is wrong")
    check_ceiling(t, "compiled code", lambda: (fast(x), torch.cuda._sleep(CYCLES)))
