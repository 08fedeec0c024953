"""PyTorch's allocators, compiler and graphs under a cap."""

import os
import re
import time

from harness.check import check
from harness.frameworks import (
    ALLOCATORS,
    COMPILER,
    TORCH,
    choose_allocator,
    need_pytorch_for_cuda,
    need_pytorchs_compiler,
)
from harness.meter import PIECE, WATCHED_SECONDS, drive_to_cap
from harness.trial import Trial
from harness.units import MIB, mib


def run_out_and_recover(t: Trial, settings: str) -> None:
    choose_allocator(settings)
    need_pytorch_for_cuda(t)
    import torch
    from harness.model import DEVICE, Trainer

    def take() -> list[torch.Tensor]:
        tensor = torch.ones(PIECE, dtype=torch.uint8, device=DEVICE)
        torch.cuda.synchronize()
        return [tensor]

    def give_back(tensors: list[torch.Tensor]) -> None:
        tensors.clear()
        torch.cuda.empty_cache()

    def is_refusal(error: Exception) -> bool:
        print(error)
        return isinstance(error, torch.cuda.OutOfMemoryError)

    trainer = Trainer()
    first = trainer.train(1)
    in_use = torch.cuda.get_allocator_backend()
    t.expect(in_use == ALLOCATORS[settings], f"the allocator is {in_use}")
    drive_to_cap(t, torch.cuda.mem_get_info, take, give_back, is_refusal=is_refusal)
    t.computed(trainer.train(10) < first, "training does not go on after the error")
    if "expandable" in settings:
        expandable = any(segment.get("is_expandable") for segment in torch.cuda.memory_snapshot())
        t.need(expandable, "a PyTorch that uses expandable segments here")


@check(needs=TORCH, seconds=20)
def out_of_memory(t: Trial) -> None:
    """PyTorch gets its usual error at the cap, and trains on afterwards."""
    run_out_and_recover(t, "backend:native")


@check(needs=TORCH, seconds=20)
def expandable_segments(t: Trial) -> None:
    """The same with expandable segments, which use virtual memory handles."""
    run_out_and_recover(t, "expandable_segments:True")


@check(needs=TORCH, seconds=20)
def malloc_async(t: Trial) -> None:
    """The same with the cudaMallocAsync backend, which uses a pool."""
    run_out_and_recover(t, "backend:cudaMallocAsync")


@check(cap=32 * MIB, needs=TORCH, seconds=12)
def context_too_large(t: Trial) -> None:
    """The runtime's own context is refused with an error, not a kill, if it cannot fit."""
    need_pytorch_for_cuda(t)
    import torch
    from harness.model import DEVICE

    try:
        torch.ones(1, device=DEVICE).item()
        t.promise(False, "the context was granted")
    except RuntimeError as error:
        t.expect(t.shared and "out of memory" in str(error), str(error))
    time.sleep(WATCHED_SECONDS)


@check(needs=TORCH, seconds=20)
def cuda_graphs(t: Trial) -> None:
    """A graph that allocates while it is captured replays on new input."""
    need_pytorch_for_cuda(t)
    import torch
    from harness.model import DEVICE

    model = torch.nn.Sequential(
        torch.nn.Conv2d(8, 32, 3), torch.nn.ReLU(), torch.nn.Linear(62, 16)
    ).to(DEVICE)
    batch = torch.randn(16, 8, 64, 64, device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                model(batch)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            result = model(batch)
        for _ in range(3):
            batch.normal_()
            graph.replay()
            same = torch.allclose(result, model(batch), rtol=1e-2, atol=1e-2)
            t.computed(same, "a replay gave a wrong result")
    t.promise(torch.cuda.mem_get_info()[1] == t.cap, "PyTorch's total is not the cap")


@check(needs=COMPILER, seconds=50)
def compiled(t: Trial) -> None:
    """torch.compile builds, links against libcuda and runs, forwards and backwards."""
    need_pytorchs_compiler(t)
    import torch
    from harness.model import DEVICE

    def loss(x: torch.Tensor) -> torch.Tensor:
        return (torch.sin(x) * torch.sigmoid(x)).sum(dim=1).mean()

    x = torch.randn(256, 1024, device=DEVICE, requires_grad=True)
    (got,) = torch.autograd.grad(torch.compile(loss, fullgraph=True)(x), x)
    (wanted,) = torch.autograd.grad(loss(x), x)
    t.computed(torch.allclose(got, wanted, rtol=1e-3, atol=1e-6), "the gradient is wrong")
    t.promise(torch.cuda.mem_get_info()[1] == t.cap, "PyTorch's total is not the cap")


@check(needs=TORCH, seconds=25)
def nccl(t: Trial) -> None:
    """NCCL starts in a share that is nearly full, or runs out of memory. It is not killed."""
    need_pytorch_for_cuda(t)
    import torch
    from harness.model import DEVICE

    distributed = torch.distributed
    t.need(distributed.is_available() and distributed.is_nccl_available(), "a PyTorch with NCCL")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    store = f"file://{t.folder}/store"
    distributed.init_process_group("nccl", init_method=store, rank=0, world_size=1)
    values = torch.ones(1024, device=DEVICE)
    time.sleep(WATCHED_SECONDS)
    room = min(torch.cuda.mem_get_info()[0], t.cap) - 64 * MIB
    filler = torch.empty(room, dtype=torch.uint8, device=DEVICE)
    before = t.true_use()
    try:
        distributed.all_reduce(values)
        t.computed(values.sum().item() == 1024, "the collective gave a wrong sum")
        outcome = "works"
    except RuntimeError as error:
        print(error)
        t.expect(t.shared, f"NCCL fails with room to spare: {error}")
        for_memory = re.search("out of memory|Failed to CUDA (m|c)alloc", str(error))
        t.expect(bool(for_memory), f"NCCL fails, and not for want of memory: {error}")
        outcome = "gets an error"
    time.sleep(2)
    t.answer(
        f"with 64Mi free, NCCL's first collective {outcome}, and takes {mib(t.true_use() - before)}"
    )
    del filler
    distributed.destroy_process_group()
