"""Torch's bookkeeping around a tensor operation."""

import torch
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

# What torch.autograd.graph.increment_version calls, at a third of the cost.
increment_version = torch._C._increment_version


def is_unobserved() -> bool:
    """Whether an operation may bypass Torch: nothing compiles, profiles or carries tangents."""
    return not (
        is_dynamo_compiling() or profiler._is_profiler_enabled or forward_ad._current_level >= 0
    )


def wraps_other_tensors(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass, such as DTensor, whose memory need not hold its values."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
