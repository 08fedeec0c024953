"""Tells a framework that was built without CUDA from one that cannot reach the card."""

from harness.trial import Trial


def need_pytorch_for_cuda(t: Trial) -> None:
    import torch

    t.need(torch.version.cuda is not None, "a PyTorch that is built for CUDA")
