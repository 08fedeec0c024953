"""Tells a machine that lacks a tool from one on which a framework cannot reach the card."""

import os
import shutil
import sysconfig

from harness.trial import Skip, Trial

TORCH = ("torch",)
COMPILER = ("torch", "triton")

# Each of PyTorch's allocators, by its setting, with the name that it then gives.
ALLOCATORS = {
    "backend:native": "native",
    "expandable_segments:True": "native",
    "backend:cudaMallocAsync": "cudaMallocAsync",
}


def choose_allocator(setting: str) -> None:
    """This is read when torch is imported. The shorter name is the newer."""
    os.environ["PYTORCH_ALLOC_CONF"] = os.environ["PYTORCH_CUDA_ALLOC_CONF"] = setting


def need_pytorch_for_cuda(t: Trial) -> None:
    import torch

    t.need(torch.version.cuda is not None, "a PyTorch that is built for CUDA")


def need_pytorchs_compiler(t: Trial) -> None:
    """Triton builds a Python module in C for each kernel."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    t.need(any(map(shutil.which, compilers)), "a C compiler")
    t.need(os.path.exists(sysconfig.get_path("include") + "/Python.h"), "Python's headers")
    need_pytorch_for_cuda(t)
    import torch
    import triton

    # Some builds of Triton bring no assembler. From 3.4 on, asking for it tells.
    try:
        _ = hasattr(triton, "knobs") and triton.knobs.nvidia.ptxas
    except RuntimeError as error:
        raise Skip("needs ptxas, on PATH or as TRITON_PTXAS_PATH") from error
    t.need(torch.cuda.get_device_capability() >= (7, 0), "a card that Triton supports")
