"""Allocates 3 GiB and then 2 GiB more through a real client, and prints what became of it."""

import json
import sys
from collections.abc import Callable

import pynvml

GIB = 1 << 30

# A client returns the total that it sees, and a function that tells whether an allocation fitted.
Client = tuple[int, Callable[[int], bool]]


def cuda_bindings() -> Client:
    from cuda.bindings import driver

    driver.cuInit(0)
    _, device = driver.cuDeviceGet(0)
    _, context = driver.cuDevicePrimaryCtxRetain(device)
    driver.cuCtxSetCurrent(context)

    def fits(size: int) -> bool:
        result, _ = driver.cuMemAlloc(size)
        if result not in (driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY):
            raise RuntimeError(result)
        return bool(result == driver.CUresult.CUDA_SUCCESS)

    return driver.cuMemGetInfo()[2], fits


def numba() -> Client:
    from numba import cuda
    from numba.cuda.cudadrv.driver import CudaAPIError

    kept = []

    def fits(size: int) -> bool:
        try:
            kept.append(cuda.device_array(size, dtype="uint8"))
        except CudaAPIError as error:
            if "OUT_OF_MEMORY" not in str(error):
                raise
            return False
        return True

    return cuda.current_context().get_memory_info().total, fits


def main() -> None:
    total, fits = {"cuda-bindings": cuda_bindings, "numba": numba}[sys.argv[1]]()
    pynvml.nvmlInit()
    nvml_total = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total
    report = {"Total": total, "NVML": nvml_total, "Below": fits(3 * GIB), "Above": fits(2 * GIB)}
    json.dump(report, sys.stdout)


if __name__ == "__main__":
    main()
