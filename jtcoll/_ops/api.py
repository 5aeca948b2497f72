"""The collectives' signatures and documentation.

`x` is an array or a pytree of arrays, which travel as one exchange. It is left alone. `out` holds
Torch tensors that take the result, and may be `x` itself. All of them can be differentiated and
compiled in both frameworks: see docs/transforms.md.

Each function first offers its arguments, unread, to the native shortcut. That takes about a
microsecond, so these lines are spelled out: one more Python call would add a tenth to it.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch.distributed as dist

from jtcoll import _group
from jtcoll._compat.torch_state import is_unobserved
from jtcoll._engines.protocol import Collective
from jtcoll._group import Group
from jtcoll._native import cpu
from jtcoll._ops import dispatch

T = TypeVar("T")
ReduceOp = str | dist.ReduceOp | dist.ReduceOp.RedOpType

_shortcut = cpu.shortcut
_BARRIER = int(Collective.BARRIER)
_ALL_REDUCE = int(Collective.ALL_REDUCE)
_REDUCE_SCATTER = int(Collective.REDUCE_SCATTER)
_ALL_GATHER = int(Collective.ALL_GATHER)
_ALL_TO_ALL = int(Collective.ALL_TO_ALL)
_BROADCAST = int(Collective.BROADCAST)


def all_reduce(x: T, op: ReduceOp = "sum", *, group: Group | None = None, out: Any = None) -> T:
    """Gives every rank the element-wise reduction of all ranks' `x`.

    `op` is "sum", "mean", "prod", "min", "max", "and", "or", "xor", or the matching ReduceOp.
    """
    if is_unobserved():
        chosen = _group.current if group is None else group
        result = _shortcut(chosen, _ALL_REDUCE, x, out, op, 0, 0, 0)
        if result is not None:
            return result  # type: ignore[return-value]
    return dispatch.apply(Collective.ALL_REDUCE, x, group, out, op=op)


def reduce_scatter(
    x: T, op: ReduceOp = "sum", *, axis: int = 0, group: Group | None = None, out: Any = None
) -> T:
    """Reduces as `all_reduce` does, and gives rank r the r-th equal part along `axis`."""
    if is_unobserved():
        chosen = _group.current if group is None else group
        result = _shortcut(chosen, _REDUCE_SCATTER, x, out, op, 0, axis, 0)
        if result is not None:
            return result  # type: ignore[return-value]
    return dispatch.apply(Collective.REDUCE_SCATTER, x, group, out, op=op, split_axis=axis)


def all_gather(x: T, *, axis: int = 0, group: Group | None = None, out: Any = None) -> T:
    """Concatenates every rank's `x` along `axis`. A 0-d array gives shape (size,)."""
    if is_unobserved():
        chosen = _group.current if group is None else group
        result = _shortcut(chosen, _ALL_GATHER, x, out, "sum", 0, 0, axis)
        if result is not None:
            return result  # type: ignore[return-value]
    return dispatch.apply(Collective.ALL_GATHER, x, group, out, concat_axis=axis)


def all_to_all(
    x: T, *, split_axis: int = 0, concat_axis: int = 0, group: Group | None = None, out: Any = None
) -> T:
    """Sends rank r the r-th part along `split_axis`, and joins what comes along `concat_axis`."""
    if is_unobserved():
        chosen = _group.current if group is None else group
        result = _shortcut(chosen, _ALL_TO_ALL, x, out, "sum", 0, split_axis, concat_axis)
        if result is not None:
            return result  # type: ignore[return-value]
    return dispatch.apply(
        Collective.ALL_TO_ALL, x, group, out, split_axis=split_axis, concat_axis=concat_axis
    )


def broadcast(x: T, root: int = 0, *, group: Group | None = None, out: Any = None) -> T:
    """Gives every rank the `x` of rank `root`. The others' gives only the shape and dtype."""
    if is_unobserved():
        chosen = _group.current if group is None else group
        result = _shortcut(chosen, _BROADCAST, x, out, "sum", root, 0, 0)
        if result is not None:
            return result  # type: ignore[return-value]
    return dispatch.apply(Collective.BROADCAST, x, group, out, root=root)


def permute(
    x: T, pairs: Iterable[tuple[int, int]], *, group: Group | None = None, out: Any = None
) -> T:
    """Sends `x` along each (source, target) pair, which every rank lists in full.

    As in `jax.lax.ppermute`, a rank that is no pair's target gets zeros.
    """
    return dispatch.apply(Collective.PERMUTE, x, group, out, pairs=pairs)


def barrier(*, group: Group | None = None) -> None:
    """Returns once every rank has called it."""
    if is_unobserved() and not dispatch.jax_is_tracing():
        chosen = _group.current if group is None else group
        if _shortcut(chosen, _BARRIER, None, None, "sum", 0, 0, 0) is not None:
            return
    dispatch.apply(Collective.BARRIER, None, group, None)
