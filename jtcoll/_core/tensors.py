"""Writing to a caller's tensor as a communication library does, unseen by autograd."""

import contextlib
from collections.abc import Sequence

import torch

from jtcoll._core.dtypes import with_known_dtype


def check_writable(name: str, outputs: Sequence[torch.Tensor]) -> None:
    if any(map(is_expanded, outputs)):
        raise ValueError(
            f"{name} got an output in which several elements share one address, as after "
            "expand(). Pass a tensor with memory of its own."
        )


def aliases(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For a call that outlives its caller's statement.

    The caller may point its own tensors at other memory, as `x.data = y` and `Module.to` do. That
    would free the old memory, or change the arguments after they were checked.
    """
    return [tensor.detach() for tensor in tensors]


def is_expanded(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    return any(step == 0 and n > 1 for step, n in zip(tensor.stride(), tensor.shape, strict=True))


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory lacks a sign or a conjugation that its values have."""
    return tensor.is_neg() or tensor.is_conj()


def allow_writes(targets: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
    """The thread that runs a call need not be in the mode in which its tensors were made."""
    needed = any(target.is_inference() for target in targets)
    return torch.inference_mode() if needed else contextlib.nullcontext()


def copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies in row-major order."""
    with allow_writes([target]):
        with_known_dtype(target.data).copy_(with_known_dtype(source).reshape(target.shape))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Views a contiguous tensor as a row of bytes."""
    # Torch calls a tensor contiguous whatever the stride of an axis of length 1.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
