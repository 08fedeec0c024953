"""memory-limit: a borrower takes what is booked but idle, and the owner gets it back."""

import time

from harness.check import check
from harness.client import Client
from harness.daemon import Daemon
from harness.frameworks import need_pytorch_for_cuda
from harness.trial import Trial, eventually, exec_prefix
from harness.units import GIB, mib


class Tensors:
    """A PyTorch program, for use as a peer."""

    def __init__(self) -> None:
        import torch
        from harness.model import DEVICE

        self.held = [torch.ones(1, device=DEVICE)]

    def allocate(self, size: int) -> None:
        import torch

        self.held.append(torch.ones(size, dtype=torch.uint8, device=self.held[0].device))
        torch.cuda.synchronize()


def borrow_and_claim(t: Trial, kind: type) -> None:
    daemon = Daemon(t)
    t.need(not daemon.card().get("unwatched"), "NVML's figures by process")
    free = daemon.card()["free"]
    most = free * 5 // 8
    owner = t.peer(kind, prefix=exec_prefix(t.card, free - 2 * GIB))
    owner.call("allocate", GIB // 8)
    borrower = t.peer(kind, prefix=exec_prefix(t.card, GIB, ("--memory-limit", "100%")))
    borrower.call("allocate", most)
    t.expect(daemon.card()["kills"] == 0, "a process was killed while the memory was idle")

    started = time.monotonic()
    owner.call("allocate", most)
    t.answer(f"an owner had {mib(most)} back from a borrower in {time.monotonic() - started:.2f} s")
    t.expect(eventually(lambda: borrower.process.poll() is not None), "the borrower lives on")
    t.expect(daemon.card()["kills"] == 1, "more than the borrower was killed")


@check(shared=False, cap=10 * GIB, seconds=30)
def driver_api(t: Trial) -> None:
    """A borrower takes most of the card, and is killed when the owner allocates as much."""
    borrow_and_claim(t, Client)


@check(shared=False, cap=10 * GIB, needs=("torch",), seconds=90)
def pytorch(t: Trial) -> None:
    """The same with PyTorch as the borrower and as the owner."""
    need_pytorch_for_cuda(t)
    borrow_and_claim(t, Tensors)
