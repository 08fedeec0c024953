"""park-after: a tenant leaves the card, and its next call finds everything as it was."""

import hashlib
import os
import random
import time
from ctypes import create_string_buffer

from harness.check import check
from harness.client import Client
from harness.daemon import Daemon
from harness.frameworks import need_pytorch_for_cuda
from harness.peer import Peer
from harness.trial import Skip, Trial, exec_prefix
from harness.units import GIB, MIB, mib

PIECE = 16 * MIB


class Bytes(Client):
    """Holds seeded bytes on the card."""

    def write(self, pieces: int) -> None:
        self.pieces = [self.allocate(PIECE) for _ in range(pieces)]
        for seed, address in enumerate(self.pieces):
            self.call("cuMemcpyHtoD_v2", address, random.Random(seed).randbytes(PIECE), PIECE)

    def digest(self) -> str:
        buffer, digest = create_string_buffer(PIECE), hashlib.sha256()
        for address in self.pieces:
            self.call("cuMemcpyDtoH_v2", buffer, address, PIECE)
            digest.update(buffer.raw)
        return digest.hexdigest()


class Notebook:
    """Trains with no randomness, so that two of them give the same losses."""

    def __init__(self) -> None:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        import torch
        from harness.model import Trainer

        torch.use_deterministic_algorithms(True, warn_only=True)
        self.trainer = Trainer()

    def train(self, steps: int) -> float:
        return self.trainer.train(steps)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for weights in self.trainer.model.parameters():
            digest.update(repr(weights.detach().cpu().flatten().tolist()).encode())
        return digest.hexdigest()


def tenant(t: Trial, kind: type) -> tuple[Daemon, Peer]:
    daemon = Daemon(t, '[parking]\nhost-memory = "16Gi"')
    t.need(not daemon.card().get("unwatched"), "NVML's figures by process")
    flags = ("--park-after", "1h", "--name", "parked")
    return daemon, t.peer(kind, prefix=exec_prefix(t.card, 3 * GIB, flags))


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


def compare(t: Trial, daemon: Daemon, peer: Peer) -> None:
    before = peer.call("digest")
    park(t, daemon)
    t.expect(peer.call("digest") == before, "its memory has changed")
    share = daemon.call("POST", "/v1/shares/parked/resume")
    t.answer(f"it woke in {share['parking']['lastWakeSeconds']:.2f} s")


@check(shared=False, seconds=40)
def driver_api(t: Trial) -> None:
    """Every byte survives a park, a copy wakes the tenant, and a parked process can exit."""
    daemon, peer = tenant(t, Bytes)
    peer.call("write", 8)
    compare(t, daemon, peer)
    park(t, daemon)
    peer.close()
    t.expect(peer.process.wait() == 0, "a parked process did not exit by itself")


@check(shared=False, cap=6 * GIB, needs=("torch",), seconds=120)
def pytorch(t: Trial) -> None:
    """PyTorch wakes by itself, with its weights, and trains on like one that was never parked."""
    need_pytorch_for_cuda(t)
    daemon, parked = tenant(t, Notebook)
    plain = t.peer(Notebook, prefix=exec_prefix(t.card, 3 * GIB))
    parked.call("train", 5)
    compare(t, daemon, parked)
    park(t, daemon)
    got, want = parked.call("train", 5), plain.call("train", 10)
    t.expect(abs(got - want) <= 1e-4 * want, f"the loss is {got}, and {want} with no park")
