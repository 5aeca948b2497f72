"""A call's arguments, and what a kernel asks of them. A CPU run has a GPU's rules, to test them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import torch
from torch.autograd import forward_ad

from jtcoll._compat import mosaic_torch, torch_state
from jtcoll._core.native import cpu
from jtcoll.mosaic._tracing import NUMPY_DTYPES

# Mosaic tells the compiler that every argument is aligned to this, as CUDA allocations are.
ALIGNMENT = 256

_NO_TENSOR = torch.empty(0, device="cpu")
_SPECIALISE: dict[type, Any] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class BadArgument(Exception):
    """Holds the type and the text of an error, for a caller who knows the argument's name."""


class Arguments(NamedTuple):
    """The flattened `(args, kwargs)` of a call. Leaves that are not tensors are static."""

    tree: Any
    leaves: list[Any]
    tensors: list[torch.Tensor]

    @classmethod
    def flatten(cls, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
        leaves, tree = jax.tree.flatten((args, kwargs))
        return cls(tree, leaves, [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])

    @property
    def are_flat(self) -> bool:
        """Whether each leaf is a positional argument."""
        return bool(self.tree == jax.tree.structure((tuple(self.leaves), {})))

    def leaves_with(self, values: Sequence[Any]) -> list[Any]:
        """Returns the leaves, with `values` in the places of the tensors."""
        given = iter(values)
        return [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]

    def with_tensors(self, tensors: list[torch.Tensor]) -> "Arguments":
        return Arguments(self.tree, self.leaves_with(tensors), tensors)

    def without_tensors(self) -> "Arguments":
        """Returns a copy that keeps no tensor alive, for `with_tensors` to fill."""
        return self.with_tensors([_NO_TENSOR] * len(self.tensors))

    def specialised(self) -> "Arguments":
        return self._replace(leaves=list(map(specialise, self.leaves)))

    def signature(self) -> list[Hashable]:
        """Returns what a kernel is traced again for."""
        return [self.tree, *map(_signature_of, self.leaves)]

    def check(self, kernel: str, check: Callable[[torch.Tensor], None]) -> None:
        """Calls `check` on each tensor, and names the argument in any error."""
        for index, leaf in enumerate(self.leaves):
            try:
                if isinstance(leaf, torch.Tensor):
                    check(leaf)
                elif type(leaf).__hash__ is None and type(leaf) not in _SPECIALISE:
                    problem = f"is a {type(leaf).__name__}. Pass a tensor, or a hashable constant."
                    raise BadArgument(TypeError, problem)
            except BadArgument as bad:
                error_type, problem = bad.args
                kind, *path = jax.tree.leaves_with_path(self.tree.unflatten(self.leaves))[index][0]
                label = ("args", "kwargs")[kind.idx] + jax.tree_util.keystr(tuple(path))
                raise error_type(f"{label} of {kernel} {problem}") from None


def specialise(value: Any) -> Any:
    """Replaces a tracer's symbolic number with its value, which the tracer will then check."""
    return _SPECIALISE[type(value)](value) if type(value) in _SPECIALISE else value


def _signature_of(leaf: Any) -> tuple[Any, Any]:
    if type(leaf) is torch.Tensor:
        return leaf.dtype, leaf.shape
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, shape_of(leaf)
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but they are different constants.
    return type(leaf), leaf.hex() if isinstance(leaf, float) else leaf


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Fixes a tracer's symbolic lengths at their present values, since a kernel needs those."""
    return tuple(map(int, tensor.shape))


def is_scalar(tensor: torch.Tensor) -> bool:
    """Whether it is a 0-d CPU tensor, which a kernel takes on any device, as Torch's own do."""
    return tensor.is_cpu and not tensor.ndim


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


def check_layout(tensor: torch.Tensor, device: torch.device) -> None:
    """Checks what a tracer's placeholder for the tensor knows too."""
    if torch_state.wraps_other_tensors(tensor) and not torch_state.is_placeholder(tensor):
        raise BadArgument(
            TypeError, f"is a {type(tensor).__name__}. Pass a plain tensor, such as x.to_local()."
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise BadArgument(TypeError, "is sparse or nested. Pass a dense tensor.")
    if tensor.device != device and not is_scalar(tensor):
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
    if mosaic_torch.is_transformed(tensor) or (
        torch_state.carries_tangents() and forward_ad.unpack_dual(tensor).tangent is not None
    ):
        raise BadArgument(
            ValueError,
            "is inside vmap, jvp or another transform, for which a kernel has no rule. Call the "
            "kernel from a torch.autograd.Function that has one.",
        )
    if type(tensor) is not torch.Tensor and torch_state.is_placeholder(tensor):
        _check_start(int(tensor.storage_offset()) * tensor.itemsize)


def check_memory(tensor: torch.Tensor, device: torch.device) -> None:
    check_layout(tensor, device)
    _check_start(_start_of(tensor))


def describe_usual(leaves: tuple[Any, ...]) -> bytes | None:
    """Describes plain tensors, integers, bools and strings, in a fraction of a check's time.

    If two calls have one description, `check_memory` accepts both or neither, and they have one
    signature and device. Returns None for anything unusual, which may still be valid.
    """
    if torch_state.carries_tangents():
        return None
    return cpu.arguments_key(leaves, ALIGNMENT, not torch.is_grad_enabled())


def is_aligned(tensor: torch.Tensor) -> bool:
    return _start_of(tensor) % ALIGNMENT == 0


def _start_of(tensor: torch.Tensor) -> int:
    # CPU allocations are aligned to less, so there the offset into the allocation stands in.
    return int(tensor.storage_offset()) * tensor.itemsize if tensor.is_cpu else tensor.data_ptr()


def _check_start(start: int) -> None:
    if start % ALIGNMENT:
        raise BadArgument(
            ValueError,
            f"starts {start % ALIGNMENT} bytes past a {ALIGNMENT}-byte boundary. Pass the whole "
            "tensor and slice it in the kernel, or pass x.clone().",
        )
