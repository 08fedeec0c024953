"""What gpu-shared adds to a training step."""

import contextlib
import os
import signal
import statistics
import time

from harness.check import check
from harness.frameworks import need_pytorch_for_cuda
from harness.peer import Peer
from harness.trial import Skip, Trial, exec_prefix

TARGET = 0.003
# Width, layers, batch and length: 28 million weights, and 4,096 tokens a step.
SHAPE = (768, 4, 16, 256)
STEPS = 4
# Two processes differ a little however long they are timed, so the sample is of pairs.
PAIRS = 4
STUDENT_T = 2.353  # one-sided 95%, for PAIRS - 1 degrees of freedom
PAIR_SECONDS = 6


def added_time(t: Trial, kind: type) -> float:
    """Time a new pair of trainers by turns, and return the fraction by which ours is slower."""
    with contextlib.ExitStack() as cleanup:
        ours = cleanup.enter_context(
            contextlib.closing(Peer(kind, *SHAPE, prefix=exec_prefix(t.card, t.cap)))
        )
        plain = cleanup.enter_context(contextlib.closing(Peer(kind, *SHAPE)))
        for trainer in (ours, plain):
            trainer.send("train", 10)
        t.note(f"loss {ours.receive():.4f} under gpu-shared, {plain.receive():.4f} without")
        t.expect(ours.call("total_memory") == t.cap, "the trainer under gpu-shared is not capped")

        def with_us() -> float:
            return float(ours.call("step_seconds", STEPS))

        def without_us() -> float:
            # The watchdog's polling is part of our cost, so it must not go on in the other's turn.
            os.kill(ours.process.pid, signal.SIGSTOP)
            try:
                return float(plain.call("step_seconds", STEPS))
            finally:
                os.kill(ours.process.pid, signal.SIGCONT)

        rounds: list[tuple[float, float]] = []
        deadline = time.monotonic() + PAIR_SECONDS
        while time.monotonic() < deadline:
            # This order cancels a steady drift of the card's clock.
            a, b, c, d = with_us(), without_us(), without_us(), with_us()
            rounds.append(((a + d) / 2, (b + c) / 2))
    added = statistics.median(ours / plain for ours, plain in rounds) - 1
    step = statistics.median(plain for _, plain in rounds)
    t.note(f"{added:+.3%} on a step of {step * 1e3:.2f} ms, over {len(rounds)} rounds")
    return added


@check(shared=False, needs=("torch",), seconds=90)
def pytorch(t: Trial) -> None:
    """A PyTorch training step is at most 0.3% slower than the same step without us."""
    need_pytorch_for_cuda(t)
    from harness.model import Trainer

    samples = [added_time(t, Trainer) for _ in range(PAIRS)]
    mean = statistics.mean(samples)
    margin = STUDENT_T * statistics.stdev(samples) / PAIRS**0.5
    figure = f"{mean:+.2%} (from {mean - margin:+.2%} to {mean + margin:+.2%})"
    t.answer(f"gpu-shared adds {figure} to a training step")
    if mean - margin <= TARGET < mean + margin:
        raise Skip(f"too noisy to tell {figure} from {TARGET:.1%}")
    t.expect(mean <= TARGET, f"a step is slower by {figure}; the target is {TARGET:.1%}")
