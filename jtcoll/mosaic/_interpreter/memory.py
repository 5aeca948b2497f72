"""Refs: reads and writes with bounds checks, and memory that has not been written yet."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.extend import core

from jtcoll._compat import mosaic_jaxpr
from jtcoll.mosaic._interpreter.jaxprs import Block, Step, unsupported

Array = np.ndarray[Any, Any]
# view(ref, operands) returns the part of a ref that an equation's transforms select.
View = Callable[[Array, Sequence[Any]], Array]


def read(view: Array) -> Array:
    """Every read of a ref comes through here, so that tests can delay it."""
    return view.copy()


def write(view: Array, value: Any) -> None:
    """Every write to a ref comes through here, so that tests can delay it."""
    view[...] = value


def uninitialised(aval: Any) -> Callable[[], Array]:
    """Returns a maker of refs. They hold NaN or a large integer, so that an early read shows."""
    if not isinstance(aval.dtype, np.dtype):
        raise unsupported(f"refs of type {aval.dtype}")
    if jnp.issubdtype(aval.dtype, jnp.integer):
        junk: Any = jnp.iinfo(aval.dtype).max
    else:
        junk = np.nan
    return lambda: np.full(aval.shape, junk, aval.dtype)


class Operand(NamedTuple):
    """Stands for one of an equation's operands while its transforms are translated."""

    position: int
    shape: tuple[int, ...]


def placeholders(equation: core.JaxprEqn) -> list[Operand]:
    return [Operand(index, atom.aval.shape) for index, atom in enumerate(equation.invars)]  # type: ignore[attr-defined]


def translate_load(equation: core.JaxprEqn) -> Step:
    view = translate_view(mosaic_jaxpr.access_transforms(equation, placeholders(equation)[1:]))
    return lambda _, *operands: read(view(operands[0], operands))


def translate_swap(equation: core.JaxprEqn) -> Step:
    view = translate_view(mosaic_jaxpr.access_transforms(equation, placeholders(equation)[2:]))

    def swap(_: Block, *operands: Any) -> Array:
        target = view(operands[0], operands)
        old = target.copy()
        write(target, operands[1])
        return old

    return swap


def translate_view(transforms: Sequence[Any]) -> View:
    views = [_translate_transform(transform) for transform in transforms]

    def view(ref: Array, operands: Sequence[Any]) -> Array:
        for step in views:
            ref = step(ref, operands)
        return ref

    return view


def _translate_transform(transform: Any) -> View:
    kind = mosaic_jaxpr.transform_kind(transform)
    if kind == "reshape":
        return lambda ref, _: _reshape(ref, transform.shape)
    if kind == "transpose":
        return lambda ref, _: ref.transpose(transform.permutation)
    if kind != "index":
        raise unsupported(f"the ref transform {kind}")
    indices = transform.indices
    for index in indices:
        if isinstance(index, Operand) and index.shape:
            raise unsupported("indexing a ref with an array")

    def view(ref: Array, operands: Sequence[Any]) -> Array:
        return ref[(*[_resolve(ref, axis, i, operands) for axis, i in enumerate(indices)], ...)]

    return view


def _reshape(ref: Array, shape: tuple[int, ...]) -> Array:
    view = ref.reshape(shape)
    if view.size and not np.may_share_memory(view, ref):
        raise unsupported("reshaping a strided ref")
    return view


def _resolve(ref: Array, axis: int, index: Any, operands: Sequence[Any]) -> int | slice:
    if isinstance(index, pl.Slice):
        first, size = _integer(index.start, operands), _integer(index.size, operands)
        if size == 0:
            return slice(0, 0)
        last = first + (size - 1) * index.stride
        if 0 <= first <= last < ref.shape[axis]:
            return slice(first, last + 1, index.stride)
        what = f"Slice {first}:{last + 1}"
    else:
        position = _integer(index, operands)
        if 0 <= position < ref.shape[axis]:
            return position
        what = f"Index {position}"
    raise IndexError(f"{what} is out of bounds for axis {axis} of a ref of shape {ref.shape}.")


def _integer(value: Any, operands: Sequence[Any]) -> int:
    return int(operands[value.position] if isinstance(value, Operand) else value)
