"""The watchdog of a standalone `exec` stops an overrun, and nothing else."""

import contextlib
import signal
import subprocess
import time

from harness.check import check
from harness.client import Client
from harness.cuda import refused
from harness.kernels import with_data
from harness.meter import PIECE, SLACK, Meter, kept_back
from harness.peer import PeerError, ending, kill
from harness.trial import Trial, eventually, exec_prefix
from harness.units import GIB, MIB, mib

PATIENCE = 5  # seconds
LEFT_ALONE = 1  # seconds
LATE_CODE = 360 * MIB


@check(cap=2 * GIB, shared=False, seconds=6)
def overrun(t: Trial) -> None:
    """A process that loads the driver by its path and overruns is killed, and told why."""
    t.need_watchable()
    log = t.folder / "stderr"
    with log.open("w") as stderr:
        offender = t.peer(
            Client, t.card.cuda_path, prefix=exec_prefix(t.card, t.cap), stderr=stderr
        )
    t.cleanup.callback(lambda: print(log.read_text()))
    neighbour = t.peer(Client, prefix=exec_prefix(t.card, t.cap))
    neighbour.call("work")
    t.expect(offender.call("memory")[1] > t.cap, "the offender did not get around our library")
    offender.call("allocate", PIECE)
    time.sleep(LEFT_ALONE / 4)
    offender.call("work")  # it is left alone while within the cap

    started = time.monotonic()
    try:
        offender.call("allocate", t.cap)
    except PeerError as error:  # the kill may come before the reply
        t.note(str(error))
    try:
        status = offender.process.wait(PATIENCE)
    except subprocess.TimeoutExpired:
        t.expect(False, f"the offender is alive after {PATIENCE} s over its cap")
        return
    if t.expect(
        status in (-signal.SIGKILL, 128 + signal.SIGKILL), f"the offender {ending(status)}"
    ):
        t.answer(
            f"from an overrun to the end of `exec`: {(time.monotonic() - started) * 1e3:.0f} ms"
        )
    said = [
        line
        for line in log.read_text().splitlines()
        if line.startswith("gpu-shared") and "kill" in line.lower()
    ]
    if t.expect(bool(said), "gpu-shared did not explain the kill on stderr"):
        t.note(said[0])
    t.expect(neighbour.call("take_all", t.cap) > 0, "the neighbour has no memory")
    neighbour.call("work")


@check()
def full_share(t: Trial) -> None:
    """A process that takes all that is reported free, and then loads a kernel, lives."""
    client = Client()
    meter = Meter(t, client.memory)
    taken = client.take_all(t.cap)  # at once, before the context has been measured
    meter.compare(f"after taking {mib(taken)}", slack=kept_back(t.cap))
    if t.shared:
        client.take_all(t.cap)
    t.promise(client.memory()[0] < SLACK, f"{mib(client.memory()[0])} is still reported free")
    client.work()
    time.sleep(LEFT_ALONE)
    client.work()
    use = meter.use()
    t.note(f"alive with {mib(use)} of {mib(t.cap)}")
    t.promise(use <= t.cap, "what was reported free leads past the cap")


@check(cap=2 * GIB)
def late_code(t: Trial) -> None:
    """A full share that loads 360Mi of code lives, and can allocate again once it has room."""
    t.need_watchable()
    client = Client()
    client.work()
    module = with_data(LATE_CODE)
    kernel = client.load_lazily(module)
    spare = client.allocate(2 * LATE_CODE)
    Meter(t, client.memory).compare("before filling the share")
    client.take_all(t.cap)
    before = t.true_use()
    client.run(kernel)
    t.need(t.true_use() - before > LATE_CODE / 2, "a driver that loads modules at their first use")
    time.sleep(2 * LEFT_ALONE)
    t.note(f"alive with {mib(t.true_use())} of {mib(t.cap)}")
    t.promise(refused(lambda: client.allocate(SLACK)), "it can still allocate, past its cap")
    client.free(spare)
    t.expect(
        eventually(lambda: not refused(lambda: client.allocate(SLACK))),
        "it cannot allocate, though it is under its cap again",
    )


@check(cap=GIB)
def pinned_memory(t: Trial) -> None:
    """A process that pins more host memory than its cap and the allowance together lives."""
    client = Client()
    client.get("cuMemHostAlloc", t.cap + 3 * GIB // 2, 0)
    time.sleep(2 * LEFT_ALONE)
    client.work()
    t.note(f"alive, with {mib(t.true_use())} in NVML")


@check(cap=2 * GIB, seconds=8)
def forked_workers(t: Trial) -> None:
    """The memory of a killed process comes back, though it had forked a worker."""
    t.need_watchable()
    t.need_card_figures()
    t.need(t.shared, "a watchdog")
    idle = t.witness.call("card_used")
    offender = t.peer(Client, t.card.cuda_path)
    worker = offender.call("fork_worker")
    t.cleanup.callback(kill, worker)
    with contextlib.suppress(PeerError):  # the kill may come before the reply
        offender.call("allocate", t.cap)
    t.expect(offender.process.wait(PATIENCE) == -signal.SIGKILL, "the offender was not killed")
    started = time.monotonic()
    back = eventually(lambda: t.witness.call("card_used") < idle + PIECE, 2 * PATIENCE)
    if t.expect(back, "the offender is dead, but its worker still keeps the memory"):
        t.answer(
            f"with a forked worker, a kill frees the memory in {time.monotonic() - started:.1f} s"
        )
