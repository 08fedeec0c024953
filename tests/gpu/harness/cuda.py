"""The CUDA driver API, as far as the checks use it."""

from __future__ import annotations

import ctypes
import uuid
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cached_property

from harness.kernels import SPIN
from harness.native import CallError, Library

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_SUPPORTED = 801

MULTIPROCESSORS = 16
THREADS_PER_MULTIPROCESSOR = 39
HAS_MANAGED_MEMORY = 83
HAS_COOPERATIVE_LAUNCH = 95
HAS_VIRTUAL_MEMORY = 102
HAS_FILE_HANDLES = 103
HAS_POOLS = 115
HAS_HOST_VIRTUAL_MEMORY = 141

ON_DEVICE = 1
ON_HOST_NODE = 3
ON_CURRENT_HOST_NODE = 4
PINNED = 1
MANAGED = 2
FILE_HANDLE = 1
READ_WRITE = 3
ATTACH_GLOBAL = 1
LAZY_PEER_ACCESS = 1
STREAM_NON_BLOCKING = 1
LEGACY_STREAM = 0
CAPTURE_GLOBAL = 0
POOL_RELEASE_THRESHOLD = 4
LIMIT_STACK_SIZE = 0
LIMIT_HEAP_SIZE = 2
LOCAL_SIZE = 3
RESOURCE_MULTIPROCESSORS = 1
GREEN_DEFAULT_STREAM = 1
FORMAT_FLOAT = 0x20


class Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", Location),
        ("unused", c_uint64 * 2),
    )


class PoolProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", Location),
        ("unused", c_uint64 * 9),
    )


class Access(ctypes.Structure):
    _fields_ = (("location", Location), ("flags", c_int))


class AllocationNode(ctypes.Structure):
    _fields_ = (
        ("pool", PoolProperties),
        ("accesses", c_void_p),
        ("access_count", c_size_t),
        ("size", c_size_t),
        ("pointer", c_uint64),
    )


class Array2D(ctypes.Structure):
    _fields_ = (("width", c_size_t), ("height", c_size_t), ("format", c_int), ("channels", c_uint))


class Array3D(ctypes.Structure):
    _fields_ = (
        ("width", c_size_t),
        ("height", c_size_t),
        ("depth", c_size_t),
        ("format", c_int),
        ("channels", c_uint),
        ("flags", c_uint),
    )


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_memory", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class IpcHandle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


class Resource(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("private", ctypes.c_ubyte * 92),
        ("multiprocessors", c_uint),
        ("unused", c_uint * 11),
    )


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, CallError) and error.status == OUT_OF_MEMORY


def refused(action: Callable[[], object]) -> bool:
    """Return whether the action gets CUDA's out-of-memory error. Any other error is raised."""
    try:
        action()
    except CallError as error:
        if error.status != OUT_OF_MEMORY:
            raise
        return True
    return False


def parameters(nanoseconds: int) -> object:
    """Return the parameter list of the spin kernel."""
    return ctypes.pointer(ctypes.pointer(c_uint64(nanoseconds)))


class Cuda(Library):
    """The driver and its first device. Handles and device pointers are integers."""

    def __init__(self, path: str = "libcuda.so.1") -> None:
        super().__init__(path)
        self.call("cuInit", 0)
        self.device = self.get("cuDeviceGet", 0)
        self.here = Location(ON_DEVICE, self.device)

    def explain(self, status: int) -> str:
        name = ctypes.c_char_p()
        self.status("cuGetErrorName", status, byref(name))
        return (name.value or b"unknown").decode()

    def get(self, function: str, *args: object) -> int:
        """Call a function that answers through its first parameter."""
        answer = c_uint64()
        self.call(function, byref(answer), *args)
        return answer.value

    def start(self) -> Cuda:
        """Make the primary context current."""
        self.call("cuCtxSetCurrent", self.get("cuDevicePrimaryCtxRetain", self.device))
        return self

    def attribute(self, attribute: int) -> int:
        """Return an attribute of the device, or 0 if the driver does not know it."""
        answer = c_int()
        status = self.status("cuDeviceGetAttribute", byref(answer), attribute, self.device)
        return answer.value if status == 0 else 0

    def supports(self, attribute: int) -> bool:
        return self.attribute(attribute) != 0

    def threads(self) -> int:
        """Return how many threads the card can hold. The driver keeps a stack for each."""
        return self.attribute(MULTIPROCESSORS) * self.attribute(THREADS_PER_MULTIPROCESSOR)

    def stack_limit(self) -> int:
        return self.get("cuCtxGetLimit", LIMIT_STACK_SIZE)

    def stack_costing(self, size: int) -> int:
        """Return the stack size for each thread that takes `size` more of the card than today's."""
        return self.stack_limit() + -(-size // (16 * self.threads())) * 16

    def uuid(self) -> str:
        raw = ctypes.create_string_buffer(16)
        self.call("cuDeviceGetUuid", raw, self.device)
        return f"GPU-{uuid.UUID(bytes=raw.raw)}"

    def memory(self) -> tuple[int, int]:
        """Return the free and the total memory."""
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def allocate(self, size: int) -> int:
        return self.get("cuMemAlloc_v2", size)

    def free(self, pointer: int) -> None:
        self.call("cuMemFree_v2", pointer)

    def fill(self, pointer: int, size: int, word: int) -> None:
        self.call("cuMemsetD32_v2", pointer, word, size // 4)
        self.wait()

    def first_word(self, pointer: int) -> int:
        return self.get("cuMemcpyDtoH_v2", pointer, 4)

    def map(self, handle: int, size: int) -> int:
        """Map a handle, and release it so that only the mapping keeps its memory."""
        pointer = self.get("cuMemAddressReserve", size, 0, 0, 0)
        self.call("cuMemMap", pointer, size, 0, handle, 0)
        self.call("cuMemRelease", handle)
        self.call("cuMemSetAccess", pointer, size, byref(Access(self.here, READ_WRITE)), 1)
        return pointer

    def unmap(self, pointer: int, size: int) -> None:
        self.call("cuMemUnmap", pointer, size)
        self.call("cuMemAddressFree", pointer, size)

    def wait(self) -> None:
        self.call("cuCtxSynchronize")

    @cached_property
    def stream(self) -> int:
        return self.get("cuStreamCreate", STREAM_NON_BLOCKING)

    @cached_property
    def kernel(self) -> int:
        return self.load(SPIN)

    def load(self, module: bytes) -> int:
        """Load a module of harness.kernels, and return its kernel."""
        return self.get("cuModuleGetFunction", self.get("cuModuleLoadData", module), b"spin")

    def load_lazily(self, module: bytes) -> int:
        """Like load, as the runtime does it: the module reaches the card at its first launch.

        The caller must keep `module` until then.
        """
        library = self.get("cuLibraryLoadData", module, 0, 0, 0, 0, 0, 0)
        return self.get("cuLibraryGetKernel", library, b"spin")

    def launch(self, kernel: int, stream: int, nanoseconds: int = 1000) -> None:
        shape = (1, 1, 1, 1, 1, 1)
        self.call("cuLaunchKernel", kernel, *shape, 0, stream, parameters(nanoseconds), 0)

    def spin(self, nanoseconds: int) -> None:
        self.launch(self.kernel, self.stream, nanoseconds)

    def run(self, kernel: int) -> None:
        self.launch(kernel, self.stream)
        self.wait()

    def capture(self, kernel: int) -> int:
        """Return a graph that launches the kernel."""
        self.call("cuStreamBeginCapture_v2", self.stream, CAPTURE_GLOBAL)
        try:
            self.launch(kernel, self.stream)
        finally:
            graph = self.end_capture()
        return graph

    def has_green_contexts(self) -> bool:
        return self.has("cuGreenCtxStreamCreate") and not self.status(
            "cuDeviceGetDevResource", self.device, byref(Resource()), RESOURCE_MULTIPROCESSORS
        )

    def green_context(self) -> tuple[int, int]:
        """Return a green context with about half of the multiprocessors, and a stream of it."""
        whole, part, groups = Resource(), Resource(), c_uint(1)
        self.call("cuDeviceGetDevResource", self.device, byref(whole), RESOURCE_MULTIPROCESSORS)
        split = (byref(part), byref(groups), byref(whole), 0, 0, whole.multiprocessors // 2)
        self.call("cuDevSmResourceSplitByCount", *split)
        description = self.get("cuDevResourceGenerateDesc", byref(part), 1)
        green = self.get("cuGreenCtxCreate", description, self.device, GREEN_DEFAULT_STREAM)
        return green, self.get("cuGreenCtxStreamCreate", green, STREAM_NON_BLOCKING, 0)

    def end_capture(self) -> int:
        graph = c_uint64()
        self.call("cuStreamEndCapture", self.stream, byref(graph))
        return graph.value

    def run_graph(self, graph: int) -> None:
        """Launch a graph once, wait for it, and destroy it."""
        executable = self.get("cuGraphInstantiateWithFlags", graph, 0)
        try:
            self.call("cuGraphLaunch", executable, self.stream)
            self.wait()
        finally:
            self.call("cuGraphExecDestroy", executable)
            self.call("cuGraphDestroy", graph)

    def seconds_between(self, begin: int, end: int) -> float:
        milliseconds = ctypes.c_float()
        self.call("cuEventElapsedTime", byref(milliseconds), begin, end)
        return milliseconds.value / 1e3
