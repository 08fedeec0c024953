"""What only a card can tell, measured without gpu-shared.

A check here fails when the card breaks an assumption that gpu-shared makes.
"""

import itertools
import os
import random
import statistics
import time
from ctypes import byref, c_uint

from harness.check import check
from harness.client import BLOCK, Client
from harness.cuda import ATTACH_GLOBAL, HAS_MANAGED_MEMORY, Cuda
from harness.meter import PIECE, SLACK
from harness.native import CallError
from harness.nvml import MIG_PROFILES, MigPlacement, MigProfile, Nvml
from harness.timing import spread, timings
from harness.trial import Trial, eventually
from harness.units import GIB, KIB, MIB, mib

SAMPLE_PERIOD = 0.05
RETURN_WAIT = 2
# At 20 readings a second, eight cards then take 3% of a core.
TOTAL_BUDGET = 190e-6


@check(shared=False)
def nvml_features(t: Trial) -> None:
    """What NVML offers: figures by process, and the driver's own cgroup limit."""
    t.need_card_figures()
    nvml = Nvml(t.card.uuid)
    limit = "has" if nvml.has("nvmlDeviceSetMemoryLimits_v1") else "lacks"
    t.answer(f"NVML {limit} the cgroup limit; the driver reserves {mib(nvml.memory_v2().reserved)}")
    Cuda().start()
    listed = ", ".join(f"pid {pid} with {mib(used)}" for pid, used in nvml.processes())
    t.answer(f"for pid {os.getpid()} with a context, NVML lists {listed or 'nothing'}")
    t.need_watchable()
    t.expect(
        nvml.used_by([os.getpid()]) <= nvml.card_used(), "one process uses more than the whole card"
    )


@check(shared=False)
def context_size(t: Trial) -> None:
    """What a context and its first module cost."""
    cuda = Cuda()
    use = [t.true_use()]
    seconds = timings(cuda.start, 1)[0]
    use.append(t.true_use())
    cuda.spin(1000)
    cuda.wait()
    use.append(t.true_use())
    cuda.get("cuCtxCreate_v2", 0, cuda.device)
    use.append(t.true_use())
    first, module, second = (after - before for before, after in itertools.pairwise(use))
    t.answer(
        f"a context takes {mib(first)} and {seconds * 1e3:.0f} ms; "
        f"a kernel adds {mib(module)}, a second context {mib(second)}"
    )
    t.expect(first > 0, "NVML does not see a context")


@check(shared=False)
def rounding(t: Trial) -> None:
    """Large allocations round up to 2Mi, and small ones share such a block."""
    cuda = Cuda().start()
    costs = {}
    small = (1, 513, 4 * KIB, 100 * KIB, 600 * KIB, MIB)
    large = (MIB + 1, 3 * MIB // 2, 2 * MIB, 2 * MIB + 1, 3 * MIB, 33 * MIB + 1)
    for size in small + large:
        count = min(8192, max(8, 48 * MIB // size))
        free, use = cuda.memory()[0], t.true_use()
        pointers = [cuda.allocate(size) for _ in range(count)]
        costs[size] = (t.true_use() - use) // count
        t.note(
            f"{count} x {size} bytes: {costs[size]} each by NVML, "
            f"{(free - cuda.memory()[0]) // count} by cuMemGetInfo"
        )
        for pointer in pointers:
            cuda.free(pointer)
    t.answer(
        "bytes asked for (and taken): "
        + ", ".join(f"{size} ({cost})" for size, cost in costs.items())
    )
    for size in small:
        t.expect(costs[size] < BLOCK * 0.75, f"allocations of {size} bytes do not share blocks")
    for size in large:
        rounded = -(-size // BLOCK) * BLOCK
        t.expect(
            abs(costs[size] - rounded) <= BLOCK / 8,
            f"{size} bytes take {costs[size]}, not {rounded}",
        )


@check(shared=False, seconds=6)
def nvml_latency(t: Trial) -> None:
    """NVML lists the processes well within the watchdog's period."""
    nvml = Nvml(t.card.uuid)
    client = t.peer(Client)
    client.call("work")
    for doing, request in (
        ("idle", ("pid",)),
        ("launching", ("keep_busy", 100_000)),
        ("allocating", ("churn", PIECE)),
    ):
        client.send(*request)
        seconds = []
        for _ in range(50):
            seconds += timings(nvml.processes, 1)
            time.sleep(0.002)
        client.call("pid")
        client.receive()
        t.answer(f"NVML's process list, with a process {doing}: {spread(seconds)}")
        t.expect(
            statistics.median(seconds) < SAMPLE_PERIOD, f"NVML is too slow with a process {doing}"
        )


@check(shared=False)
def nvml_total(t: Trial) -> None:
    """The card's used memory is cheaper to read than its processes, and moves with them."""
    t.need_card_figures()
    cuda, nvml = Cuda().start(), Nvml(t.card.uuid)
    total, listing = timings(nvml.memory_v2, 200), timings(nvml.processes, 50)
    t.answer(f"NVML's used memory: {spread(total)}; its process list: {spread(listing)}")
    t.expect(
        statistics.median(total) < min(statistics.median(listing), TOTAL_BUDGET),
        "reading the total first saves the watchdog too little",
    )
    missed = 0
    for _ in range(20):
        before = nvml.memory_v2().used
        pointer = cuda.allocate(PIECE)
        missed += nvml.memory_v2().used < before + PIECE - SLACK
        cuda.free(pointer)
    t.expect(missed == 0, f"the total missed {missed} of 20 allocations, so a kill would be late")

    def allocations() -> str:
        return spread(timings(lambda: cuda.free(cuda.allocate(PIECE)), 50))

    alone = allocations()
    t.witness.call("card_used")
    t.witness.send("keep_listing")
    t.answer(f"an allocation and a free alone: {alone}; while another lists: {allocations()}")


@check(shared=False)
def nvml_lag(t: Trial) -> None:
    """NVML shows an allocation, and a free, as soon as the call returns."""
    t.need_watchable()
    cuda, nvml, me = Cuda().start(), Nvml(t.card.uuid), [os.getpid()]
    late_allocations = late_frees = 0
    idle = nvml.used_by(me)
    for _ in range(50):
        pointer = cuda.allocate(PIECE)
        late_allocations += nvml.used_by(me) < idle + PIECE - SLACK
        cuda.free(pointer)
        late_frees += nvml.used_by(me) > idle + SLACK
    t.answer(
        f"of 50 each, NVML was behind on {late_allocations} allocations and {late_frees} frees"
    )
    t.expect(late_allocations + late_frees == 0, "NVML lags, so unseen memory is measured wrongly")


@check(shared=False)
def memory_return(t: Trial) -> None:
    """A killed process's memory returns within the time that an allocation waits for it."""
    t.need_card_figures()
    nvml = Nvml(t.card.uuid)
    client = t.peer(Client)
    client.call("allocate", 2 * GIB)
    held = nvml.card_used()
    client.process.kill()
    started = time.monotonic()
    unlisted = eventually(lambda: nvml.used_by([client.process.pid]) == 0, RETURN_WAIT)
    listed = time.monotonic() - started
    returned = eventually(lambda: nvml.card_used() <= held - 2 * GIB, RETURN_WAIT)
    if t.expect(unlisted and returned, f"the memory had not returned after {RETURN_WAIT} s"):
        t.answer(
            f"a killed process stays listed for {listed * 1e3:.0f} ms; "
            f"its 2Gi are back after {(time.monotonic() - started) * 1e3:.0f} ms"
        )


@check(shared=False)
def managed_memory(t: Trial) -> None:
    """Managed memory is missing from NVML's figure for a process, even once it is used."""
    t.need_card_figures()
    t.need_watchable()
    cuda = Cuda().start()
    t.need(cuda.supports(HAS_MANAGED_MEMORY), "managed memory")
    process, card = t.true_use(), t.witness.call("card_used")
    cuda.fill(cuda.get("cuMemAllocManaged", PIECE, ATTACH_GLOBAL), PIECE, 1)
    process, card = t.true_use() - process, t.witness.call("card_used") - card
    t.answer(
        f"{mib(PIECE)} of managed memory adds {mib(process)} to the process in NVML, "
        f"and {mib(card)} to the card"
    )
    t.expect(process < PIECE / 2, "NVML counts managed memory, so it would be charged twice")


@check(shared=False)
def event_cost(t: Trial) -> None:
    """What an event costs the host and the card."""
    cuda = Cuda().start()
    count = 200
    events = [cuda.get("cuEventCreate", 0) for _ in range(2 * count)]

    def median(function: str, *args: object) -> float:
        return statistics.median(timings(lambda: cuda.call(function, *args), count))

    def card_seconds(with_events: bool) -> float:
        cuda.spin(20_000_000)  # lets the host queue the rest ahead of the card
        cuda.call("cuEventRecord", events[0], cuda.stream)
        for event in events[2 : 2 + count]:
            cuda.spin(10_000)
            if with_events:
                cuda.call("cuEventRecord", event, cuda.stream)
        cuda.call("cuEventRecord", events[1], cuda.stream)
        cuda.wait()
        return cuda.seconds_between(events[0], events[1]) / count

    without, with_events = (min(card_seconds(flag) for _ in range(3)) for flag in (False, True))
    nothing = median("cuDeviceGet", byref(c_uint()), 0)
    query = median("cuEventQuery", events[0]) - nothing
    record = median("cuEventRecord", events[0], cuda.stream) - nothing
    t.answer(
        f"an event costs the host {record * 1e6:.1f} us to record "
        f"and {query * 1e6:.1f} us to query, and the card {(with_events - without) * 1e6:.1f} us"
    )
    t.expect(without > 9e-6, f"events timed a kernel of 10 us at {without * 1e6:.1f} us")


@check(shared=False, seconds=6)
def event_timestamps(t: Trial) -> None:
    """Whether the time between two events leaves out the wait for the context's turn."""
    cuda = Cuda().start()
    kernel = 200e-6
    begin, end = cuda.get("cuEventCreate", 0), cuda.get("cuEventCreate", 0)
    pauses = random.Random(1)

    def batch() -> None:
        cuda.call("cuEventRecord", begin, cuda.stream)
        cuda.spin(round(kernel * 1e9))
        cuda.call("cuEventRecord", end, cuda.stream)
        cuda.call("cuEventSynchronize", end)

    def measure(when: str) -> tuple[list[float], list[float]]:
        host, events = [], []
        for _ in range(60):
            time.sleep(pauses.uniform(0.001, 0.004))  # lets a rival take the card
            host += timings(batch, 1)
            events.append(cuda.seconds_between(begin, end))
        t.note(f"a kernel of 200 us {when}: host {spread(host)}; events {spread(events)}")
        return host, events

    batch()
    host_alone, events_alone = map(statistics.median, measure("alone"))
    t.expect(events_alone > kernel * 0.9, "the events do not span the kernel")
    rival = t.peer(Client)
    rival.call("work")
    rival.send("keep_busy", 20_000_000)
    host, events = measure("beside a busy process")
    waits = [
        (h - host_alone, e - events_alone)
        for h, e in zip(host, events, strict=True)
        if h > host_alone + 2 * kernel
    ]
    t.need(len(waits) >= 10, "a card on which contexts take turns")
    left_out = sum(included < wait / 4 for wait, included in waits)
    t.answer(
        f"a begin event leaves out the wait for the context's turn "
        f"in {left_out} of {len(waits)} batches that waited "
        f"(median wait {statistics.median(wait for wait, _ in waits) * 1e6:.0f} us)"
    )


@check(shared=False)
def turn(t: Trial) -> None:
    """Contexts take short turns, even inside a long kernel."""
    cuda = Cuda().start()
    alone = statistics.median(timings(lambda: cuda.run(cuda.kernel), 50))
    rival = t.peer(Client)
    rival.call("work")
    rival.send("keep_busy", 100_000_000)
    time.sleep(0.1)
    # Each launch comes just as the rival has got the card, and so waits for one whole turn.
    # On a busy machine the rival leaves gaps, in which many launches pass without a wait.
    waits: list[float] = []
    deadline = time.monotonic() + 5
    while len(waits) < 30 and time.monotonic() < deadline:
        took = timings(lambda: cuda.run(cuda.kernel), 10)
        waits += [s - alone for s in took if s > alone + 200e-6]
    t.need(len(waits) >= 10, "a card on which contexts take turns")
    t.answer(f"a context's turn, with the two switches around it: {spread(waits)}")
    t.expect(statistics.median(waits) < 0.02, "a long kernel keeps the card from other contexts")


@check(shared=False)
def mig(t: Trial) -> None:
    """The card's MIG mode and profiles, which are only read."""
    nvml = Nvml(t.card.uuid)
    mode = nvml.mig_mode()
    t.need(mode is not None, "a card that reports a MIG mode")
    t.answer(f"MIG mode (current, pending) is {mode}")
    t.expect(mode in ((0, 0), (0, 1)), "a whole card reports that it is in MIG mode")
    minors = "/proc/driver/nvidia-caps/mig-minors"
    t.note(f"{minors} {'exists' if os.path.exists(minors) else 'is missing'}")
    refusals = set()
    for index in range(MIG_PROFILES):
        profile, places, count = MigProfile(), (MigPlacement * 64)(), c_uint(64)
        try:
            nvml.call("nvmlDeviceGetGpuInstanceProfileInfo", nvml.card, index, byref(profile))
            t.note(f"profile {index}: id {profile.id}, {profile.slices} slices, {profile.mib}Mi")
            nvml.call(
                "nvmlDeviceGetGpuInstancePossiblePlacements_v2",
                nvml.card,
                profile.id,
                places,
                byref(count),
            )
            t.note(
                f"  (start, size): {[(place.start, place.size) for place in places[: count.value]]}"
            )
        except CallError as error:
            refusals.add(str(error))
    for refusal in sorted(refusals):
        t.note(refusal)
