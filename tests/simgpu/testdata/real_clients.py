"""Uses a simulated RTX 2080 Ti through cuda-bindings, numba and pynvml."""

import os

import numpy
import pynvml
from cuda.bindings import driver
from numba import cuda

GIB = 1 << 30


def listed() -> int:
    """Return the memory that NVML lists for this process."""
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    (process,) = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    assert process.pid == os.getpid()
    return int(process.usedGpuMemory)


def main() -> None:
    pynvml.nvmlInit()
    numbers = numpy.arange(1000)
    assert (cuda.to_device(numbers).copy_to_host() == numbers).all()
    managed = cuda.managed_array(1000)
    managed[:] = numbers
    cuda.synchronize()

    before = listed()
    result, address = driver.cuMemAlloc(GIB)
    assert result == driver.CUresult.CUDA_SUCCESS
    assert listed() == before + GIB
    free = cuda.current_context().get_memory_info().free
    assert free == pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).free
    assert driver.cuMemAlloc(free + 1)[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    driver.cuMemFree(address)
    assert listed() == before


if __name__ == "__main__":
    main()
