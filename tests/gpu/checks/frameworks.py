"""JAX and CuPy under a cap."""

import os

from harness.check import check
from harness.cuda import Cuda
from harness.meter import PIECE, Meter, drive_to_cap
from harness.trial import Trial
from harness.units import GIB, mib


# JAX takes three quarters of the cap at once, and its libraries need the rest.
@check(cap=8 * GIB, needs=("jax", "jax_plugins"), seconds=30)
def with_jax(t: Trial) -> None:
    """JAX sizes its pool by the cap, trains, runs out of memory and recovers."""
    os.environ["JAX_PLATFORMS"] = "cuda"  # an error, where JAX would fall back to the CPU
    if not t.shared:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import jax.numpy as jnp

    device = jax.devices()[0]
    t.note(f"JAX {jax.__version__} on {device.device_kind}")
    inputs = jax.random.normal(jax.random.PRNGKey(1), (1024, 64))
    targets = inputs @ jnp.ones((64, 64))
    measure = jax.jit(
        jax.value_and_grad(lambda weights: jnp.mean((inputs @ weights - targets) ** 2))
    )

    def train() -> bool:
        weights, losses = jnp.zeros((64, 64)), []
        for _ in range(20):
            loss, gradient = measure(weights)
            weights -= 8 * gradient
            losses.append(float(loss))
        return losses[-1] < losses[0] / 10

    t.expect(train(), "the loss did not fall")
    limit = (device.memory_stats() or {}).get("bytes_limit", 0)
    t.note(f"its pool may grow to {mib(limit)}")
    t.promise(t.cap / 2 < limit <= t.cap, f"JAX sized its pool at {mib(limit)}")
    use = Meter(t, Cuda().start().memory).compare("after training")
    t.promise(use <= t.cap, f"{mib(use)} is in use")
    try:
        jnp.ones((t.cap // GIB + 1, GIB // 4), jnp.float32).block_until_ready()
        t.promise(False, "an array larger than the cap was granted")
    except (RuntimeError, ValueError) as error:
        t.expect("RESOURCE_EXHAUSTED" in str(error), f"not JAX's usual error: {error}")
    t.expect(train(), "training does not go on after the error")


@check(needs=("cupy",), seconds=20)
def with_cupy(t: Trial) -> None:
    """CuPy compiles and runs kernels, gets its usual error at the cap and recovers."""
    import cupy

    total = cupy.cuda.runtime.memGetInfo()[1]
    t.note(f"CuPy {cupy.__version__}: the total is {mib(total)}")
    t.promise(total == t.cap, "CuPy's total is not the cap")

    def computes() -> bool:
        return int((cupy.arange(1000, dtype=cupy.int64) * 2).sum()) == 999_000

    def give_back(arrays: list[object]) -> None:
        arrays.clear()
        cupy.get_default_memory_pool().free_all_blocks()

    t.expect(computes(), "a sum is wrong")
    drive_to_cap(
        t,
        cupy.cuda.runtime.memGetInfo,
        lambda: [cupy.empty(PIECE, dtype=cupy.uint8)],
        give_back,
        is_refusal=lambda error: isinstance(error, cupy.cuda.memory.OutOfMemoryError),
    )
    t.expect(computes(), "a sum is wrong after the error")
