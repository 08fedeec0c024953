"""The watchdog of a lone `exec` stops an overrun, and nothing else."""

import signal
import subprocess
import time

from harness.check import check
from harness.client import Client
from harness.meter import PIECE, SLACK, Meter, kept_back
from harness.peer import PeerError, ending
from harness.trial import Trial, exec_prefix
from harness.units import GIB, mib

PATIENCE = 5  # seconds
LEFT_ALONE = 1  # seconds


@check(cap=2 * GIB, shared=False, seconds=30)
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
