"""The driver's rules that gpu-shared relies on, tried without gpu-shared.

A check here fails when the driver does something that gpu-shared is not built for.
"""

import os
from ctypes import byref, c_int, c_uint64

from harness import cuda as cu
from harness.check import check
from harness.client import Client, orphan
from harness.cuda import Cuda
from harness.kernels import SPIN, with_data, with_stack
from harness.meter import PIECE, SLACK
from harness.nvml import EXCLUSIVE_PROCESS, XID_EVENTS, Nvml
from harness.peer import PeerError, kill
from harness.trial import Trial, eventually
from harness.units import GIB, KIB, MIB, mib


@check(shared=False)
def stack_growth(t: Trial) -> None:
    """A launch grows the stacks by what the kernel's attribute and the card's size foretell."""
    cuda = Cuda().start()
    cuda.run(cuda.kernel)
    old, wanted = cuda.stack_limit(), cuda.stack_costing(GIB)
    before = t.true_use()
    kernel = cuda.load(with_stack(wanted))
    told = cuda.get("cuFuncGetAttribute", cu.LOCAL_SIZE, kernel)
    t.expect(told >= wanted, f"a kernel that needs {wanted} bytes of stack reports {told}")
    loaded = t.true_use()
    t.expect(loaded - before < PIECE, "the stacks grew before the launch, where nothing refuses")
    cuda.run(kernel)
    grown, new = t.true_use() - loaded, cuda.stack_limit()
    t.answer(
        f"a launch grew the stacks of {cuda.threads()} threads from {old} to {told} bytes and took "
        f"{mib(grown)}, or {mib(grown * KIB / max(told - old, 1))} for each Ki; "
        f"cuCtxGetLimit then gives {new}"
    )
    t.expect(abs(grown - GIB) < GIB / 8, f"the stacks took {mib(grown)}, not about 1024Mi")
    t.expect(new >= told, "cuCtxGetLimit does not show the growth")


@check(shared=False)
def stack_growth_in_a_graph(t: Trial) -> None:
    """A graph's kernel grows the stacks no sooner than when the graph is instantiated."""
    cuda = Cuda().start()
    cuda.run(cuda.kernel)
    kernel = cuda.load(with_stack(cuda.stack_costing(GIB)))
    before = t.true_use()
    graph = cuda.capture(kernel)
    captured = t.true_use() - before
    executable = cuda.get("cuGraphInstantiateWithFlags", graph, 0)
    instantiated = t.true_use() - before
    cuda.call("cuGraphLaunch", executable, cuda.stream)
    cuda.wait()
    t.answer(
        f"of a graph's 1024Mi of stacks, {mib(captured)} is taken by its capture, "
        f"{mib(instantiated)} by its instantiation, {mib(t.true_use() - before)} by its launch"
    )
    t.expect(captured < PIECE, "the stacks grow during the capture, where nothing refuses")
    t.expect(t.true_use() - before > GIB * 7 / 8, "a graph's launch does not grow the stacks")


@check(shared=False)
def context_limits(t: Trial) -> None:
    """What cuCtxSetLimit takes for stacks and for the heap, and when."""
    cuda = Cuda().start()
    for name, limit, value in (
        ("heap", cu.LIMIT_HEAP_SIZE, GIB),
        ("stacks", cu.LIMIT_STACK_SIZE, cuda.stack_costing(GIB)),
    ):
        before = t.true_use()
        cuda.call("cuCtxSetLimit", limit, value)
        at_once = t.true_use() - before
        cuda.run(cuda.kernel)
        taken = t.true_use() - before
        t.answer(f"1024Mi more {name} takes {mib(at_once)} at once, {mib(taken)} after a launch")
        t.expect(taken < GIB * 9 / 8, f"1024Mi more {name} took {mib(taken)}")


@check(shared=False)
def lazy_loading(t: Trial) -> None:
    """When a library's module reaches the card, and how its kernel tells its stack size."""
    cuda = Cuda().start()
    cuda.run(cuda.kernel)
    module, before = with_data(360 * MIB), t.true_use()
    kernel = cuda.load_lazily(module)
    loaded = t.true_use() - before
    cuda.run(kernel)
    launched = t.true_use() - before
    t.answer(f"a library of 360Mi takes {mib(loaded)} when loaded, {mib(launched)} once launched")
    t.expect(launched >= 360 * MIB - SLACK, "NVML does not see loaded modules")

    # A launch may name either kind, so gpu-shared asks about it as a function first.
    module, size = with_stack(2 * KIB), c_int()
    kernel = cuda.load_lazily(module)
    status = cuda.status("cuFuncGetAttribute", byref(size), cu.LOCAL_SIZE, kernel)
    t.answer(f"cuFuncGetAttribute on a library's kernel gives {cuda.explain(status)}")
    if status != 0:
        cuda.call("cuKernelGetAttribute", byref(size), cu.LOCAL_SIZE, kernel, cuda.device)
    t.expect(size.value >= 2 * KIB, f"a kernel that needs 2048 bytes of stack reports {size.value}")
    cuda.run(kernel)


@check(shared=False)
def forked_children(t: Trial) -> None:
    """A dead process's memory returns at the latest when its forked children have ended."""
    t.need_card_figures()
    nvml = Nvml(t.card.uuid)
    parent = t.peer(Client)
    parent.call("allocate", GIB)
    worker = parent.call("fork_worker")
    t.cleanup.callback(kill, worker)
    held = nvml.card_used()

    def returned() -> bool:
        return nvml.card_used() <= held - GIB

    parent.process.kill()
    parent.process.wait()
    if eventually(returned, 2):
        t.answer("a forked child does not keep its dead parent's memory")
        return
    t.answer(
        f"a forked child keeps its dead parent's memory; NVML gives "
        f"{mib(nvml.used_by([parent.process.pid]))} to the parent and "
        f"{mib(nvml.used_by([worker]))} to the child"
    )
    kill(worker)
    t.expect(eventually(returned, 5), "the memory stays after the child has ended too")


@check(shared=False)
def exported_memory(t: Trial) -> None:
    """Memory that outlives its creator is still in the card's used memory."""
    t.need_card_figures()
    cuda, nvml = Cuda().start(), Nvml(t.card.uuid)
    t.need(cuda.supports(cu.HAS_FILE_HANDLES), "handles that can be exported")

    def figures() -> tuple[int, int]:
        return nvml.card_used(), nvml.used_by([pid for pid, _ in nvml.processes()])

    used, listed = figures()
    t.answer(f"{mib(nvml.memory_v2().used - listed)} of the used memory is in no process's figure")
    descriptor = orphan(t, GIB)
    eventually(lambda: nvml.card_used() - used < GIB + SLACK)  # the creator's context goes
    for when in ("held by a descriptor", "imported"):
        if when == "imported":
            cuda.map(cuda.get("cuMemImportFromShareableHandle", descriptor, cu.FILE_HANDLE), GIB)
        used_now, listed_now = figures()
        t.answer(
            f"1024Mi whose creator has ended, {when}, adds {mib(used_now - used)} to the card "
            f"and {mib(listed_now - listed)} to the listed processes"
        )
        t.expect(used_now - used > GIB - SLACK, f"the card's used memory leaves out what is {when}")


@check(shared=False)
def pinned_memory(t: Trial) -> None:
    """Pinned host memory is in no process's figure, on a card that has memory of its own."""
    t.need_watchable()
    cuda = Cuda().start()
    before = t.true_use()
    cuda.get("cuMemHostAlloc", GIB, 0)
    counted = t.true_use() - before
    t.answer(f"1024Mi of pinned host memory adds {mib(counted)} to the process in NVML")
    t.expect(counted < PIECE or not t.card.sized, "it counts, so the watchdog would kill for it")


@check(shared=False)
def record_size(t: Trial) -> None:
    """NVML writes each process as the 24 bytes that its header declares."""
    Cuda().start()
    other = t.peer(Client).call("pid")
    size = Nvml(t.card.uuid).record_size(os.getpid(), other)
    t.need(size > 0, "an NVML that lists our processes")
    t.answer(f"driver {t.card.driver} writes process records of {size} bytes")
    t.expect(size == 24, f"records of {size} bytes leave the watchdog blind; upgrade the driver")


@check(shared=False)
def compute_mode(t: Trial) -> None:
    """A second process gets a context unless the compute mode is EXCLUSIVE_PROCESS."""
    mode = Nvml(t.card.uuid).compute_mode()
    Cuda().start()
    try:
        second = bool(t.peer(Client).call("pid"))
    except PeerError as error:
        t.note(str(error))
        second = False
    t.answer(f"in compute mode {mode}, a second process {'gets' if second else 'gets no'} context")
    t.expect(
        second == (mode != EXCLUSIVE_PROCESS), "the mode does not tell if the card can be shared"
    )


@check(shared=False)
def recovery_action(t: Trial) -> None:
    """NVML can tell that a card needs a reset, and does not say so of one that works."""
    cuda, nvml = Cuda().start(), Nvml(t.card.uuid)
    cuda.run(cuda.kernel)
    action = nvml.recovery_action()
    events = nvml.get("nvmlEventSetCreate")
    xids = nvml.status("nvmlDeviceRegisterEvents", nvml.card, XID_EVENTS, events)
    nvml.call("nvmlEventSetFree", events)
    t.answer(f"the recovery action is {action}; asking for Xid events gives {nvml.explain(xids)}")
    t.expect(not action, "a card that works would get no shares")
    t.expect(action is not None or xids == 0, "nothing would tell that the card needs a reset")


@check(shared=False)
def legacy_stream(t: Trial) -> None:
    """An event on the legacy stream makes blocking streams wait for each other; others do not."""
    cuda = Cuda().start()
    slow, quick = cuda.get("cuStreamCreate", 0), cuda.get("cuStreamCreate", 0)
    event = cuda.get("cuEventCreate", 0)

    def overtakes(event_on: int | None) -> bool:
        cuda.launch(cuda.kernel, slow, 200_000_000)
        if event_on is not None:
            cuda.call("cuEventRecord", event, event_on)
        cuda.launch(cuda.kernel, quick)
        cuda.call("cuStreamSynchronize", quick)
        overtook = cuda.status("cuStreamQuery", slow) != 0
        cuda.wait()
        return overtook

    cuda.run(cuda.kernel)
    t.need(overtakes(None), "streams that overlap")
    ordered = not overtakes(cu.LEGACY_STREAM)
    t.answer(
        f"an event on the legacy stream {'orders' if ordered else 'does not order'} the others"
    )
    t.expect(overtakes(slow), "an event on a program's own stream holds up its other streams")


@check(shared=False)
def green_contexts(t: Trial) -> None:
    """A green context's stream tells its context, and events of the primary context time it."""
    cuda = Cuda().start()
    t.need(cuda.has_green_contexts(), "green contexts (driver 555 or later)")
    primary = cuda.get("cuCtxGetCurrent")
    green, stream = cuda.green_context()
    context, its_green = c_uint64(), c_uint64()
    status = cuda.status("cuStreamGetCtx", stream, byref(context))
    t.answer(f"cuStreamGetCtx on a green context's stream gives {cuda.explain(status)}")
    cuda.call("cuStreamGetCtx_v2", stream, byref(context), byref(its_green))
    t.expect(
        (context.value, its_green.value) == (primary, green),
        "cuStreamGetCtx_v2 does not give the primary and the green context",
    )
    kernel = cuda.load_lazily(SPIN)
    begin, end = cuda.get("cuEventCreate", 0), cuda.get("cuEventCreate", 0)
    cuda.call("cuEventRecord", begin, stream)
    cuda.launch(kernel, stream, 2_000_000)
    cuda.call("cuEventRecord", end, stream)
    cuda.call("cuEventSynchronize", end)
    t.expect(cuda.seconds_between(begin, end) > 0.0018, "the events do not span the kernel")
