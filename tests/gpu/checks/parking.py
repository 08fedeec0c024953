"""park-after: a tenant leaves the card, and its next call finds everything as it was."""

import hashlib
import random
import select
import time
from ctypes import byref, c_void_p, create_string_buffer

from harness.check import check
from harness.client import Client, Watcher
from harness.daemon import Daemon
from harness.frameworks import ALLOCATORS, TORCH, choose_allocator, need_pytorch_for_cuda
from harness.peer import Peer
from harness.trial import Skip, Trial, eventually, exec_prefix
from harness.units import GIB, MIB, mib

PIECE = 16 * MIB


class Bytes(Watcher):
    """Holds seeded bytes on the card."""

    def write(self, pieces: int) -> None:
        self.pieces = [self.allocate(PIECE) for _ in range(pieces)]
        for seed, address in enumerate(self.pieces):
            self.call("cuMemcpyHtoD_v2", address, random.Random(seed).randbytes(PIECE), PIECE)

    def ask_version(self) -> None:
        self.get("cuDriverGetVersion")
        self.explain(0)
        self.status("cuGetProcAddress", b"cuInit", byref(c_void_p()), 12000, 0)
        self.status("cuGetExportTable", byref(c_void_p()), create_string_buffer(16))

    def digest(self) -> str:
        buffer, digest = create_string_buffer(PIECE), hashlib.sha256()
        for address in self.pieces:
            self.call("cuMemcpyDtoH_v2", buffer, address, PIECE)
            digest.update(buffer.raw)
        return digest.hexdigest()


class Notebook:
    def __init__(self, allocator: str = "backend:native") -> None:
        choose_allocator(allocator)
        from harness.model import Trainer

        self.trainer = Trainer()

    def train(self, steps: int) -> float:
        return self.trainer.train(steps)

    def digest(self) -> str:
        """Return a hash of all that training has left on the card."""
        tensors = list(self.trainer.model.parameters())
        tensors += [x for state in self.trainer.optimiser.state.values() for x in state.values()]
        digest = hashlib.sha256()
        for tensor in tensors:
            digest.update(repr(tensor.detach().cpu().flatten().tolist()).encode())
        return digest.hexdigest()

    def begin_with(self, call: str) -> None:
        import torch

        tokens = self.trainer.tokens
        calls = {
            "a launch": lambda: tokens.add_(0),
            "a copy": tokens.cpu,
            "an allocation": lambda: torch.empty(GIB, dtype=torch.uint8, device=tokens.device),
            "a synchronisation": torch.cuda.synchronize,
            "a memory report": torch.cuda.mem_get_info,
        }
        calls[call]()


def start_daemon(t: Trial) -> Daemon:
    daemon = Daemon(t, '[parking]\nhost-memory = "16Gi"')
    t.need(not daemon.card().get("unwatched"), "NVML's figures by process")
    return daemon


def tenant(t: Trial, kind: type, *args: object) -> Peer:
    flags = ("--park-after", "1h", "--name", "parked")
    return t.peer(kind, *args, prefix=exec_prefix(t.card, 3 * GIB, flags))


def park(t: Trial, daemon: Daemon) -> None:
    started = time.monotonic()
    try:
        share = daemon.call("POST", "/v1/shares/parked/park")
    except RuntimeError as error:
        if "cannot move it" in str(error):
            raise Skip("needs driver 570") from error
        raise
    t.expect(share["state"] == "parked", f"after a park it is {share['state']}")
    size = mib(share["parking"]["hostMemory"])
    t.answer(f"{size} was parked in {time.monotonic() - started:.2f} s")


def answers(peer: Peer, seconds: float, method: str, *args: object) -> bool:
    """Return whether a call returns in time. If not, its answer is still to be received."""
    peer.send(method, *args)
    if not select.select([peer.replies], [], [], seconds)[0]:
        return False
    peer.receive()
    return True


def check_exit(t: Trial, daemon: Daemon, peer: Peer) -> None:
    """Park the tenant, and have it exit while another share has its room."""
    park(t, daemon)
    other = t.peer(Client, prefix=exec_prefix(t.card, daemon.card()["free"] - GIB))
    other.call("pid")
    peer.requests.close()
    ended = eventually(lambda: peer.process.poll() is not None, 20)
    t.expect(ended and peer.process.returncode == 0, "a parked process did not exit by itself")
    peer.close()
    other.close()
    eventually(lambda: not daemon.call("GET", "/v1/status")["shares"], 10)


def compare(t: Trial, daemon: Daemon, peer: Peer) -> None:
    before = peer.call("digest")
    park(t, daemon)
    t.expect(peer.call("digest") == before, "its memory has changed")
    share = daemon.call("POST", "/v1/shares/parked/resume")
    t.answer(f"it woke in {share['parking']['lastWakeSeconds']:.2f} s")


@check(shared=False, seconds=60)
def driver_api(t: Trial) -> None:
    """Every byte survives a park, a copy wakes the tenant, and a parked process can exit."""
    daemon, peer = start_daemon(t), tenant(t, Bytes)
    peer.call("write", 8)
    compare(t, daemon, peer)
    check_exit(t, daemon, peer)


@check(shared=False, seconds=60)
def watching(t: Trial) -> None:
    """NVML, and the CUDA calls that it makes, neither block in a parked process nor wake it."""
    daemon, peer = start_daemon(t), tenant(t, Bytes)
    peer.call("write", 1)
    for method, what in {"ask_version": "CUDA's stateless calls", "processes": "NVML"}.items():
        park(t, daemon)
        returns = answers(peer, 5, method)
        (share,) = daemon.call("GET", "/v1/status")["shares"]
        t.answer(f"in a parked process, {what} {'can be used' if returns else 'must wait'}")
        t.expect(returns and share["state"] == "parked", f"{what}: the share is {share['state']}")
        daemon.call("POST", "/v1/shares/parked/resume")
        if not returns:
            peer.receive()


@check(shared=False, cap=6 * GIB, needs=TORCH, seconds=130)
def first_calls(t: Trial) -> None:
    """The runtime's private calls do not block before a public one can wake the tenant."""
    need_pytorch_for_cuda(t)
    daemon, peer = start_daemon(t), tenant(t, Notebook)
    peer.call("train", 1)
    for call in ("a launch", "a copy", "an allocation", "a synchronisation", "a memory report"):
        park(t, daemon)
        if t.expect(answers(peer, 10, "begin_with", call), f"{call} blocks, and wakes nobody"):
            t.answer(f"{call} of PyTorch's wakes its tenant")
        else:
            daemon.call("POST", "/v1/shares/parked/resume")
            peer.receive()


@check(shared=False, cap=6 * GIB, needs=TORCH, seconds=240)
def pytorch(t: Trial) -> None:
    """With each allocator, PyTorch wakes with every byte, learns on, and can exit while parked."""
    need_pytorch_for_cuda(t)
    daemon = start_daemon(t)
    for allocator in ALLOCATORS:
        t.note(allocator)
        peer = tenant(t, Notebook, allocator)
        before = peer.call("train", 5)
        compare(t, daemon, peer)
        park(t, daemon)
        # Training is not deterministic, so this is no comparison with another process.
        after = peer.call("train", 60)
        t.computed(after < before / 2, f"the loss went from {before:.2f} only to {after:.2f}")
        check_exit(t, daemon, peer)
