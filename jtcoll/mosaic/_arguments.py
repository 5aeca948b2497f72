"""What a kernel asks of its tensors. CPU has the same rules, so that a CPU run tests them."""

import jax
import torch

from jtcoll._compat import torch_state
from jtcoll.mosaic._tracing import NUMPY_DTYPES

# Mosaic tells the compiler that every argument is aligned to this, as CUDA allocations are.
ALIGNMENT = 256


class BadArgument(Exception):
    """Holds the type and the text of an error, for a caller who knows the argument's name."""


def check_type(tensor: torch.Tensor) -> None:
    """Checks what is part of a signature, and so needs checking only once."""
    if tensor.dtype not in NUMPY_DTYPES:
        raise BadArgument(TypeError, f"is {tensor.dtype}, which Mosaic GPU lacks. Pass a view.")
    if tensor.dtype.itemsize == 8 and not jax.enable_x64.value:
        raise BadArgument(
            TypeError,
            f"is {tensor.dtype}, which JAX would read as 32 bits. Convert it, or call "
            'jax.config.update("jax_enable_x64", True).',
        )


def check_memory(tensor: torch.Tensor, device: torch.device) -> None:
    if torch_state.wraps_other_tensors(tensor):
        raise BadArgument(
            TypeError, f"is a {type(tensor).__name__}. Pass a plain tensor, such as x.to_local()."
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise BadArgument(TypeError, "is sparse or nested. Pass a dense tensor.")
    if tensor.device != device:
        raise BadArgument(ValueError, f"is on {tensor.device}, but the kernel runs on {device}.")
    if not tensor.is_contiguous():
        raise BadArgument(
            ValueError,
            f"has shape {tuple(tensor.shape)} and strides {tensor.stride()}, so it is not "
            "contiguous. Pass x.contiguous().",
        )
    if tensor.is_neg():
        raise BadArgument(ValueError, "is a negated view. Pass x.resolve_neg().")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise BadArgument(
            ValueError,
            "requires a gradient, and a kernel has none. Pass x.detach(), or call the kernel from "
            "a torch.autograd.Function.",
        )
    # CPU allocations are aligned to less, so there the offset into the allocation stands in.
    start = tensor.storage_offset() * tensor.itemsize if tensor.is_cpu else tensor.data_ptr()
    if start % ALIGNMENT:
        raise BadArgument(
            ValueError,
            f"starts {start % ALIGNMENT} bytes past a {ALIGNMENT}-byte boundary. Pass the whole "
            "tensor and slice it in the kernel, or pass x.clone().",
        )
