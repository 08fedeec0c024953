"""A PyTorch notebook that answers as tests/probe does. Each line of stdin is a cell."""

import ctypes
import os
import random
import sys
import threading
import time
from collections.abc import Callable

import pynvml
import torch

MiB, GiB = 1 << 20, 1 << 30
pid = os.getpid()
being_asked: list[None] = []


def tensor(size: int, device: int = 0) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def peak(gibibytes: int, device: int = 0) -> None:
    """Make that much of tensors, and drop them."""
    tensors = [tensor(GiB, device).add_(1) for _ in range(gibibytes)]
    del tensors


def marked(size: int) -> torch.Tensor:
    """Copies work on the simulator, though kernels compute nothing."""
    result = tensor(size)
    result[:200].copy_(torch.arange(200, dtype=torch.uint8))
    return result


def is_marked(held: torch.Tensor) -> bool:
    return bool(held[:200].tolist() == list(range(200)))


def in_background(work: Callable[[], object]) -> None:
    def loop() -> None:
        while True:
            work()

    threading.Thread(target=loop, daemon=True).start()


def hold_interpreter_until(path: str) -> None:
    """Answer, and then keep the interpreter's lock until someone opens a named pipe."""
    keeps_lock = ctypes.PyDLL(None)
    keeps_lock.write(1, b"ok\n", 3)
    keeps_lock.open(path.encode(), os.O_RDONLY)


def capture(during: Callable[[], object] = lambda: None) -> None:
    graph, values = torch.cuda.CUDAGraph(), tensor(MiB)
    with torch.cuda.stream(torch.cuda.Stream()):
        # torch.cuda.graph would empty the cache by itself.
        graph.capture_begin()
        values.add_(1)
        during()
        values.add_(1)
        graph.capture_end()
    graph.replay()


def fork() -> None:
    """The child drops a tensor, which takes the native allocator's lock."""
    values = tensor(64 * MiB)
    child = os.fork()
    if child == 0:
        del values
        os._exit(len(being_asked))
    assert os.waitpid(child, 0)[1] == 0


def count_asks(seconds: float = 0) -> list[None]:
    """Return a list that grows whenever the cache is emptied, which takes that much longer."""
    asks: list[None] = []
    real = torch.cuda.empty_cache

    def counted() -> None:
        being_asked.append(None)
        time.sleep(seconds)
        real()
        asks.append(being_asked.pop())

    torch.cuda.empty_cache = counted
    return asks


def while_asked(times: int, work: Callable[[], object]) -> None:
    asks = count_asks(0.001)
    while len(asks) < times:
        tensor(512 * MiB)
        work()
        time.sleep(0.001)


class LastWord:
    """Fails the process if the interpreter is taken apart while a thread is in PyTorch."""

    def __del__(
        self, asked: list[None] = being_asked, end: Callable[[int], None] = os._exit
    ) -> None:
        if asked:
            end(1)


def nvml() -> tuple[int, ...]:
    """Return the total, the use, the free memory, and each process's pid and memory."""
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    memory = pynvml.nvmlDeviceGetMemoryInfo(card)
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    listed = [figure for p in processes for figure in (p.pid, p.usedGpuMemory)]
    return memory.total, memory.used, memory.free, *listed


def small_operations(count: int) -> int:
    """Return the nanoseconds that they took."""
    values = torch.ones(16, device="cuda")
    began = time.perf_counter_ns()
    for _ in range(count):
        values = values * 2 + 1
    torch.cuda.synchronize()
    return time.perf_counter_ns() - began


def mlp(layers: int) -> torch.nn.Module:
    parts = [(torch.nn.Linear(64, 64), torch.nn.ReLU()) for _ in range(layers)]
    return torch.nn.Sequential(*(part for pair in parts for part in pair)).cuda()


steps: list[None] = []


def train(long_kernels: int) -> None:
    """Train a model of tiny kernels for good. Each step also has that many kernels of 1 ms."""
    model, data = mlp(8), torch.ones(32, 64, device="cuda")
    optimiser = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimiser.zero_grad()
        loss = model(data).sum()
        for _ in range(long_kernels):
            torch.cuda._sleep(1_000_000)
        loss.backward()
        optimiser.step()
        loss.item()
        steps.append(None)

    step()
    in_background(step)


def serve(requests: int, passes: int, kernel_ns: int) -> tuple[int, ...]:
    """Return the nanoseconds that each request took. The rests between them are random."""
    model, data, rests = mlp(8), torch.ones(1, 64, device="cuda"), random.Random(1)
    latencies = []
    with torch.inference_mode():
        for _ in range(requests):
            time.sleep(rests.expovariate(1 / 0.02))
            began = time.perf_counter_ns()
            for _ in range(passes):
                answer = model(data)
                if kernel_ns:
                    torch.cuda._sleep(kernel_ns)
            answer.cpu()
            latencies.append(time.perf_counter_ns() - began)
    return tuple(latencies)


for cell in sys.stdin:
    try:
        code = compile(cell, "cell", "eval")
    except SyntaxError:
        code = compile(cell, "cell", "exec")
    try:
        answer = eval(code)
        figures = answer if isinstance(answer, tuple) else [answer]
        print("ok", *(int(figure) for figure in figures if isinstance(figure, int)), flush=True)
        del answer, figures
    except torch.OutOfMemoryError as error:
        print(error, file=sys.stderr, flush=True)
        print("error 2", flush=True)
