"""Torch's current CUDA stream, without building a Stream object for it."""

import torch


def current_stream(device: int) -> int:
    """Returns the CUstream that Torch would launch on now."""
    return int(torch._C._cuda_getCurrentRawStream(device))
