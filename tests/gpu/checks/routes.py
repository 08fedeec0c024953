"""Each way of allocating is charged as NVML sees it, refused at the cap, and given back."""

import contextlib
from ctypes import CFUNCTYPE, byref, c_int, c_size_t, c_uint64, c_void_p
from functools import partial

from harness import cuda as cu
from harness.check import check
from harness.cuda import Cuda, refused
from harness.meter import PIECE, SLACK, Meter, drive_to_cap
from harness.native import CallError
from harness.trial import Skip, Trial
from harness.units import GIB, KIB, MIB, mib


def start(t: Trial, attribute: int, what: str) -> Cuda:
    cuda = Cuda().start()
    t.need(cuda.supports(attribute), what)
    return cuda


def drive_many(t: Trial, count: int, size: int) -> None:
    """Drive allocations of one size, of which `count` should take up a piece."""
    cuda = Cuda().start()

    def give_back(pointers: list[int]) -> None:
        for pointer in pointers:
            cuda.free(pointer)

    def take() -> list[int]:
        pointers: list[int] = []
        try:
            while len(pointers) < count:
                pointers.append(cuda.allocate(size))
        except CallError:
            give_back(pointers)
            raise
        return pointers

    drive_to_cap(t, cuda.memory, take, give_back)


@check()
def plain(t: Trial) -> None:
    """cuMemAlloc."""
    drive_many(t, 1, PIECE)


@check(seconds=6)
def rounded(t: Trial) -> None:
    """cuMemAlloc of a size that the driver doubles."""
    drive_many(t, PIECE // (4 * MIB), 2 * MIB + 1)


@check(seconds=6)
def small(t: Trial) -> None:
    """cuMemAlloc of a size that fits three times in a block."""
    drive_many(t, 3 * PIECE // (2 * MIB), 600 * KIB)


@check()
def looked_up(t: Trial) -> None:
    """cuMemAlloc as the runtime gets it, from cuGetProcAddress."""
    cuda = Cuda().start()
    signatures = {"cuMemAlloc": (c_void_p, c_uint64), "cuMemFree": (c_uint64,)}
    for name, parameters in signatures.items():
        address = c_uint64()
        cuda.call("cuGetProcAddress", name.encode(), byref(address), 11030, 0)
        setattr(cuda.library, f"{name}_v2", CFUNCTYPE(c_int, *parameters)(address.value))
    drive_to_cap(t, cuda.memory, lambda: cuda.allocate(PIECE), cuda.free)


@check()
def pitched(t: Trial) -> None:
    """cuMemAllocPitch of rows that the driver pads to 1024 bytes."""
    cuda = Cuda().start()
    drive_to_cap(
        t,
        cuda.memory,
        lambda: cuda.get("cuMemAllocPitch_v2", byref(c_size_t()), 772, PIECE // 1024, 4),
        cuda.free,
    )


@check()
def managed(t: Trial) -> None:
    """cuMemAllocManaged."""
    cuda = start(t, cu.HAS_MANAGED_MEMORY, "managed memory")
    drive_to_cap(
        t,
        cuda.memory,
        lambda: cuda.get("cuMemAllocManaged", PIECE, cu.ATTACH_GLOBAL),
        cuda.free,
        managed=True,
    )


def drive_pool(
    t: Trial, cuda: Cuda, pool: int, function: str, *args: int, is_managed: bool = False
) -> None:
    def take() -> int:
        pointer = cuda.get(function, PIECE, *args, cuda.stream)
        cuda.wait()
        return pointer

    def give_back(pointer: int) -> None:
        cuda.call(
            "cuMemFreeAsync_ptsz" if function.endswith("_ptsz") else "cuMemFreeAsync",
            pointer,
            cuda.stream,
        )
        cuda.wait()
        cuda.call("cuMemPoolTrimTo", pool, 0)

    drive_to_cap(t, cuda.memory, take, give_back, managed=is_managed)


@check()
def default_pool(t: Trial) -> None:
    """cuMemAllocAsync."""
    cuda = start(t, cu.HAS_POOLS, "memory pools")
    drive_pool(t, cuda, cuda.get("cuDeviceGetDefaultMemPool", cuda.device), "cuMemAllocAsync")


@check()
def own_pool(t: Trial) -> None:
    """cuMemAllocFromPoolAsync, in its per-thread variant."""
    cuda = start(t, cu.HAS_POOLS, "memory pools")
    pool = cuda.get("cuMemPoolCreate", byref(cu.PoolProperties(cu.PINNED, 0, cuda.here)))
    drive_pool(t, cuda, pool, "cuMemAllocFromPoolAsync_ptsz", pool)
    cuda.call("cuMemPoolDestroy", pool)


@check()
def managed_pool(t: Trial) -> None:
    """A pool of managed memory."""
    cuda = start(t, cu.HAS_POOLS, "memory pools")
    try:
        pool = cuda.get("cuMemPoolCreate", byref(cu.PoolProperties(cu.MANAGED, 0, cuda.here)))
    except CallError as error:
        if error.status in (cu.INVALID_VALUE, cu.NOT_SUPPORTED):
            raise Skip(f"needs managed pools: {error}") from error
        raise
    drive_pool(t, cuda, pool, "cuMemAllocFromPoolAsync", pool, is_managed=True)


@check()
def idle_pool(t: Trial) -> None:
    """What a pool keeps stays charged, and is given up for an allocation that needs it."""
    cuda = start(t, cu.HAS_POOLS, "memory pools")
    pool = cuda.get("cuDeviceGetDefaultMemPool", cuda.device)
    cuda.call("cuMemPoolSetAttribute", pool, cu.POOL_RELEASE_THRESHOLD, byref(c_uint64(2**64 - 1)))
    meter = Meter(t, cuda.memory)
    before = meter.compare("at the start")
    half = t.cap // 2
    cuda.call("cuMemFreeAsync", cuda.get("cuMemAllocAsync", half, cuda.stream), cuda.stream)
    cuda.wait()
    kept = meter.compare("with the pool idle") - before
    t.expect(kept >= half - SLACK, f"the pool kept only {mib(kept)}")
    cuda.allocate(half)
    t.promise(meter.compare("after a plain allocation") <= t.cap, "the cap is passed")


@check()
def virtual(t: Trial) -> None:
    """cuMemCreate, with each handle released while it is still mapped."""
    cuda = start(t, cu.HAS_VIRTUAL_MEMORY, "virtual memory management")
    properties = cu.AllocationProperties(cu.PINNED, 0, cuda.here)

    def take() -> int:
        return cuda.map(cuda.get("cuMemCreate", PIECE, byref(properties), 0), PIECE)

    drive_to_cap(t, cuda.memory, take, lambda pointer: cuda.unmap(pointer, PIECE))


@check()
def virtual_on_host(t: Trial) -> None:
    """cuMemCreate of host memory costs nothing."""
    cuda = start(t, cu.HAS_HOST_VIRTUAL_MEMORY, "virtual memory on the host")
    meter = Meter(t, cuda.memory)
    before = meter.compare("at the start")
    properties = cu.AllocationProperties(cu.PINNED, 0, cu.Location(cu.ON_HOST_NODE, 0))
    cuda.get("cuMemCreate", PIECE, byref(properties), 0)
    t.expect(meter.compare("with host memory") - before <= SLACK, "NVML counts host memory")


def drive_array(t: Trial, create: str, destroy: str, *args: object, piece: int = PIECE) -> None:
    cuda = Cuda().start()
    drive_to_cap(
        t,
        cuda.memory,
        lambda: cuda.get(create, *args),
        lambda array: cuda.call(destroy, array),
        piece=piece,
        estimated=True,
    )


@check()
def array_2d(t: Trial) -> None:
    """cuArrayCreate of a shape that the driver must pad."""
    drive_array(
        t, "cuArrayCreate_v2", "cuArrayDestroy", byref(cu.Array2D(8190, 8190, cu.FORMAT_FLOAT, 1))
    )


@check()
def array_3d(t: Trial) -> None:
    """cuArray3DCreate of a shape that the driver must pad."""
    drive_array(
        t,
        "cuArray3DCreate_v2",
        "cuArrayDestroy",
        byref(cu.Array3D(510, 510, 255, cu.FORMAT_FLOAT, 1, 0)),
    )


@check()
def array_mipmapped(t: Trial) -> None:
    """cuMipmappedArrayCreate, with all 14 levels."""
    shape = cu.Array3D(8192, 8192, 0, cu.FORMAT_FLOAT, 1, 0)
    drive_array(
        t,
        "cuMipmappedArrayCreate",
        "cuMipmappedArrayDestroy",
        byref(shape),
        14,
        piece=PIECE * 4 // 3,
    )


def drive_graph(t: Trial, captured: bool) -> None:
    cuda = start(t, cu.HAS_POOLS, "memory pools")

    def capture() -> tuple[int, int]:
        cuda.call("cuStreamBeginCapture_v2", cuda.stream, cu.CAPTURE_GLOBAL)
        try:
            pointer = cuda.get("cuMemAllocAsync", PIECE, cuda.stream)
        finally:
            graph = cuda.end_capture()
        return graph, pointer

    def build() -> tuple[int, int]:
        graph = cuda.get("cuGraphCreate", 0)
        node = cu.AllocationNode(cu.PoolProperties(cu.PINNED, 0, cuda.here), size=PIECE)
        cuda.get("cuGraphAddMemAllocNode", graph, 0, 0, byref(node))
        return graph, node.pointer

    def take() -> int:
        graph, pointer = capture() if captured else build()
        cuda.run_graph(graph)
        return pointer

    def give_back(pointer: int) -> None:
        cuda.call("cuMemFreeAsync", pointer, cuda.stream)
        cuda.wait()
        cuda.call("cuDeviceGraphMemTrim", cuda.device)

    drive_to_cap(t, cuda.memory, take, give_back)


@check()
def graph_captured(t: Trial) -> None:
    """cuMemAllocAsync under capture, in graphs that leave their memory allocated."""
    drive_graph(t, captured=True)


@check()
def graph_built(t: Trial) -> None:
    """cuGraphAddMemAllocNode."""
    drive_graph(t, captured=False)


@check(cap=2 * GIB)
def newer_locations(t: Trial) -> None:
    """cuMemCreate is capped in each kind of device memory that came after CUDA 13.2."""
    cuda = start(t, cu.HAS_VIRTUAL_MEMORY, "virtual memory management")

    def create(kind: int, size: int) -> int:
        properties = cu.AllocationProperties(cu.PINNED, 0, cu.Location(kind, 0))
        return cuda.get("cuMemCreate", size, byref(properties), 0)

    on_the_card = []
    for kind in range(cu.ON_CURRENT_HOST_NODE + 1, 16):
        before = t.true_use()
        with contextlib.suppress(CallError):
            handle = create(kind, PIECE)
            if t.true_use() - before > PIECE / 2:
                on_the_card.append(kind)
            cuda.call("cuMemRelease", handle)
    t.need(bool(on_the_card), "a driver with a newer kind of device memory (CUDA 13.4)")
    for kind in on_the_card:
        t.promise(refused(partial(create, kind, t.cap)), f"location type {kind} passed the cap")
