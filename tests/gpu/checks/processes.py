"""Several processes in one share."""

from ctypes import byref

from harness import cuda as cu
from harness.check import check
from harness.client import Client
from harness.cuda import Cuda
from harness.meter import PIECE, Meter
from harness.peer import Peer
from harness.trial import Trial, eventually
from harness.units import GIB, mib

WORD = 0x5EED


@check()
def one_cap(t: Trial) -> None:
    """A child's memory counts against the cap, and is back once the child is killed."""
    child = t.peer(Client)
    cuda = Cuda().start()
    half = t.cap // 2
    child.call("allocate", half)
    meter = Meter(t, cuda.memory)
    meter.others.append(child.process.pid)
    meter.compare(f"with {mib(half)} in a child")
    t.promise(
        cu.refused(lambda: cuda.free(cuda.allocate(half))),
        "parent and child together were let past the cap",
    )
    child.process.kill()
    child.process.wait()
    cuda.allocate(half)
    t.promise(eventually(lambda: meter.use() <= t.cap), "the cap is passed")


def charged_once(t: Trial, cuda: Cuda, importer: Peer, method: str, *args: object) -> None:
    """Check the import of 1Gi that begins with WORD."""
    importer.call("pid")
    meter = Meter(t, cuda.memory)
    meter.others.append(importer.process.pid)
    use = meter.compare("before the import")
    charge = meter.charge()
    pointer = importer.call(method, *args)
    t.expect(importer.call("first_word", pointer) == WORD, "the importer does not see the data")
    t.answer(f"importing 1Gi ({method}) adds {mib(meter.use() - use)} to NVML's figures")
    meter.compare("after the import")
    t.promise(
        meter.charge() - charge < PIECE, f"the import was charged {mib(meter.charge() - charge)}"
    )


@check()
def ipc(t: Trial) -> None:
    """Memory opened through cuIpcOpenMemHandle is charged once."""
    importer = t.peer(Client)
    cuda = Cuda().start()
    pointer, handle = cuda.allocate(GIB), cu.IpcHandle()
    cuda.fill(pointer, 4, WORD)
    cuda.call("cuIpcGetMemHandle", byref(handle), pointer)
    charged_once(t, cuda, importer, "open_ipc", bytes(handle).hex())


@check()
def exported_handle(t: Trial) -> None:
    """Memory imported from a file descriptor is charged once."""
    cuda = Cuda().start()
    t.need(cuda.supports(cu.HAS_FILE_HANDLES), "handles that can be exported")
    handle = cuda.get(
        "cuMemCreate", GIB, byref(cu.AllocationProperties(cu.PINNED, cu.FILE_HANDLE, cuda.here)), 0
    )
    descriptor = cuda.get("cuMemExportToShareableHandle", handle, cu.FILE_HANDLE, 0)
    cuda.fill(cuda.map(handle, GIB), 4, WORD)
    charged_once(t, cuda, t.peer(Client, files=[descriptor]), "open_file_handle", descriptor, GIB)
