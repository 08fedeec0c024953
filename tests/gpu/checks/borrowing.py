"""memory-limit: a borrower takes what is booked but idle, and the owner gets it back."""

import time

from harness.check import check
from harness.client import Client
from harness.cuda import ATTACH_GLOBAL, HAS_MANAGED_MEMORY, Cuda, refused
from harness.daemon import Daemon
from harness.frameworks import TORCH, choose_allocator, need_pytorch_for_cuda
from harness.peer import Peer
from harness.trial import Trial, eventually, exec_prefix
from harness.units import GIB, MIB, mib

WORD = 0x5EED


class Tensors:
    """A PyTorch program, for use as a peer."""

    def __init__(self, allocator: str = "backend:native") -> None:
        choose_allocator(allocator)
        import torch
        from harness.model import DEVICE

        self.held = [torch.ones(1, device=DEVICE)]

    def allocate(self, size: int) -> None:
        import torch

        self.held.append(torch.empty(size, dtype=torch.uint8, device=self.held[0].device))
        torch.cuda.synchronize()

    def drop(self) -> None:
        self.held.pop()


class Arrays:
    """The same for CuPy."""

    def __init__(self) -> None:
        self.held: list[object] = []

    def allocate(self, size: int) -> None:
        import cupy

        self.held.append(cupy.empty(size, dtype=cupy.uint8))

    def drop(self) -> None:
        self.held.pop()


def start_owner(t: Trial, kind: type) -> tuple[Daemon, Peer, int]:
    """Return also a size that the card cannot hold twice."""
    daemon = Daemon(t)
    t.need(not daemon.card().get("unwatched"), "NVML's figures by process")
    free = daemon.card()["free"]
    owner = t.peer(kind, prefix=exec_prefix(t.card, free - 2 * GIB))
    owner.call("allocate", GIB // 8)
    return daemon, owner, free * 5 // 8


def start_borrower(t: Trial, kind: type, *args: object) -> Peer:
    return t.peer(kind, *args, prefix=exec_prefix(t.card, GIB, ("--memory-limit", "100%")))


def give_cache_back(t: Trial, kind: type, *args: object) -> None:
    daemon, owner, most = start_owner(t, Client)
    borrower = start_borrower(t, kind, *args)
    borrower.call("allocate", most)
    borrower.call("drop")
    started = time.monotonic()
    owner.call("allocate", most)
    took, whose = time.monotonic() - started, " ".join(map(str, args)) or "CuPy"
    t.answer(f"an owner had {mib(most)} back from a cache ({whose}) in {took:.2f} s")
    t.expect(daemon.card()["kills"] == 0, "the borrower was killed for its cache")
    borrower.call("allocate", GIB // 8)
    borrower.close()
    t.expect(borrower.process.wait() == 0, "the borrower did not end well")


def borrow_and_claim(t: Trial, kind: type) -> None:
    daemon, owner, most = start_owner(t, kind)
    borrower = start_borrower(t, kind)
    borrower.call("allocate", most)
    t.expect(daemon.card()["kills"] == 0, "a process was killed while the memory was idle")

    started = time.monotonic()
    owner.call("allocate", most)
    t.answer(f"an owner had {mib(most)} back from a borrower in {time.monotonic() - started:.2f} s")
    t.expect(eventually(lambda: borrower.process.poll() is not None), "the borrower lives on")
    t.expect(daemon.card()["kills"] == 1, "more than the borrower was killed")


@check(shared=False, cap=10 * GIB, seconds=8)
def driver_api(t: Trial) -> None:
    """A borrower takes most of the card, and is killed when the owner allocates as much."""
    borrow_and_claim(t, Client)


@check(shared=False, cap=10 * GIB, needs=TORCH, seconds=30)
def pytorch(t: Trial) -> None:
    """The same with PyTorch as the borrower and as the owner."""
    need_pytorch_for_cuda(t)
    borrow_and_claim(t, Tensors)


@check(shared=False, cap=10 * GIB, needs=TORCH, seconds=20)
def cache(t: Trial) -> None:
    """A PyTorch borrower that has dropped its tensors gives the memory back, and lives."""
    need_pytorch_for_cuda(t)
    give_cache_back(t, Tensors, "backend:native")


@check(shared=False, cap=10 * GIB, needs=TORCH, seconds=20)
def expandable_cache(t: Trial) -> None:
    """The same with expandable segments."""
    need_pytorch_for_cuda(t)
    give_cache_back(t, Tensors, "expandable_segments:True")


@check(shared=False, cap=10 * GIB, needs=TORCH, seconds=20)
def async_cache(t: Trial) -> None:
    """The same with the cudaMallocAsync backend."""
    need_pytorch_for_cuda(t)
    give_cache_back(t, Tensors, "backend:cudaMallocAsync")


@check(shared=False, cap=10 * GIB, needs=("cupy",), seconds=10)
def cupy_cache(t: Trial) -> None:
    """The same with CuPy's pool."""
    give_cache_back(t, Arrays)


class Managed(Client):
    """Holds managed memory, with a word at its start."""

    def hold(self, size: int) -> None:
        self.pointer, self.size = self.get("cuMemAllocManaged", size, ATTACH_GLOBAL), size
        self.fill(self.pointer, MIB, WORD)
        self.bring_to_card()

    def bring_to_card(self) -> bool:
        self.call("cuMemPrefetchAsync", self.pointer, self.size, self.device, self.stream)
        self.wait()
        return self.first_word(self.pointer) == WORD


@check(shared=False, seconds=10)
def managed_pages(t: Trial) -> None:
    """Does an allocation push another process's managed pages out to the host, and how fast?"""
    t.need_card_figures()
    owner, borrower = Cuda().start(), t.peer(Managed)
    t.need(borrower.call("supports", HAS_MANAGED_MEMORY), "managed memory")
    owner.allocate(t.witness.call("card_free") - 3 * GIB)
    borrower.call("hold", 2 * GIB)
    t.need(t.witness.call("card_free") < 3 * GIB // 2, "managed pages that stay on the card")
    started, taken = time.monotonic(), []
    outcome = "is refused" if refused(lambda: taken.append(owner.allocate(2 * GIB))) else "succeeds"
    t.answer(
        "an allocation that needs 1Gi of another process's managed pages "
        f"{outcome} in {time.monotonic() - started:.3f} s"
    )
    for pointer in taken:
        owner.free(pointer)
    started = time.monotonic()
    t.expect(borrower.call("bring_to_card"), "the managed memory has changed")
    t.answer(f"the pages are back on the card in {time.monotonic() - started:.3f} s")
