"""The collectives' signatures and documentation.

Each function first offers its arguments to the native shortcut, which returns None unless they are
plain CPU tensors, or repeat an earlier call on a GPU. That path takes under a microsecond, and a
shared helper function would add a tenth to it, so each function repeats the few lines.
"""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar, overload

import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

import jtcoll._group.group
from jtcoll._control.symmetric import gpus as gpus_with_symmetric_memory
from jtcoll._core.call import Collective
from jtcoll._core.native import cpu
from jtcoll._group import GroupOrAxes
from jtcoll._ops import dispatch
from jtcoll._ops.asynchronous import Work

T = TypeVar("T")
ReduceOp = str | dist.ReduceOp | dist.ReduceOp.RedOpType

cpu.watch_world(jtcoll._group.group, "current")


@overload
def all_reduce(
    x: T,
    op: ReduceOp = ...,
    *,
    group: GroupOrAxes = ...,
    out: Any = ...,
    async_op: Literal[False] = ...,
    exact: bool = ...,
) -> T: ...
@overload
def all_reduce(
    x: T,
    op: ReduceOp = ...,
    *,
    group: GroupOrAxes = ...,
    out: Any = ...,
    async_op: Literal[True],
    exact: bool = ...,
) -> Work[T]: ...
def all_reduce(
    x: T,
    op: ReduceOp = "sum",
    *,
    group: GroupOrAxes = None,
    out: Any = None,
    async_op: bool = False,
    exact: bool = True,
) -> Any:
    """Gives every rank the element-wise reduction of all ranks' `x`.

    Every rank of the group must make the same call, with the same shapes and dtypes. It can be
    differentiated and compiled in both frameworks.

    Args:
        x: A Torch tensor, a JAX array, or a pytree of either kind on one device. A pytree travels
            as one exchange, its dicts pair by key, and it may hold Python and NumPy numbers.
        op: "sum", "mean", "prod", "min", "max", "and", "or", "xor", or the matching
            `torch.distributed.ReduceOp`.
        group: The ranks that take part: None for the world, a `Group`, a 1-D `DeviceMesh`, a
            `ProcessGroup` or, inside `jax.shard_map`, the name of a mesh axis or a tuple of them.
        out: Torch tensors to write the result into, with the structure of `x` and the result's
            shapes and dtypes. Pass `out=x` to work in place. By default the result is new,
            and `x` is unchanged. JAX arrays cannot be written.
        async_op: Whether to return a `Work` at once, whose `wait()` gives the result.
        exact: Whether floats must be combined in a fixed order, and rounded once. With False, NCCL
            reduces them by itself, which can use an NVSwitch. Other backends need not change.

    Returns:
        `out` if it was given, or else arrays of the framework and structure of `x`.
        Each has the shape of its input, and the same bits on every rank.

    Raises:
        TypeError, ValueError: If an argument is wrong, before anything is sent.
        MismatchError: If the ranks' calls differ. The group stays usable. On NCCL, calls are
            compared only on request.
        PeerLostError: If a rank has died, or has closed or aborted the group.
        WaitTimeoutError: If a rank does not come within the group's timeout.

    Example:
        >>> rank = jtcoll.init_from_jax().rank
        >>> jtcoll.all_reduce(torch.tensor([1.0, 10.0]) * (rank + 1))
        tensor([ 3., 30.])
        >>> jax.jit(lambda x: jtcoll.all_reduce(x, "max"))(jnp.array([rank, -rank])).tolist()
        [1, 0]
    """
    if (
        async_op
        or is_dynamo_compiling()
        or (result := cpu.try_all_reduce(group, x, out, op, exact)) is None
    ):
        return dispatch.apply(Collective.ALL_REDUCE, x, group, out, async_op, op=op, exact=exact)
    return result


@overload
def reduce_scatter(
    x: T,
    op: ReduceOp = ...,
    *,
    axis: int = ...,
    group: GroupOrAxes = ...,
    out: Any = ...,
    async_op: Literal[False] = ...,
    exact: bool = ...,
) -> T: ...
@overload
def reduce_scatter(
    x: T,
    op: ReduceOp = ...,
    *,
    axis: int = ...,
    group: GroupOrAxes = ...,
    out: Any = ...,
    async_op: Literal[True],
    exact: bool = ...,
) -> Work[T]: ...
def reduce_scatter(
    x: T,
    op: ReduceOp = "sum",
    *,
    axis: int = 0,
    group: GroupOrAxes = None,
    out: Any = None,
    async_op: bool = False,
    exact: bool = True,
) -> Any:
    """Reduces all ranks' `x` element-wise, and gives rank r the r-th equal part of the result.

    Every rank of the group must make the same call, with the same shapes and dtypes. It can be
    differentiated and compiled in both frameworks.

    Args:
        x: A Torch tensor, a JAX array, or a pytree of either kind on one device. A pytree travels
            as one exchange, its dicts pair by key, and it may hold Python and NumPy numbers.
        op: "sum", "mean", "prod", "min", "max", "and", "or", "xor", or the matching
            `torch.distributed.ReduceOp`.
        axis: The axis to cut. The group's size must divide its length.
        group: The ranks that take part: None for the world, a `Group`, a 1-D `DeviceMesh`, a
            `ProcessGroup` or, inside `jax.shard_map`, the name of a mesh axis or a tuple of them.
        out: Torch tensors to write the result into, with the structure of `x` and the result's
            shapes and dtypes. They may overlap `x` in any way. By default the result is new,
            and `x` is unchanged. JAX arrays cannot be written.
        async_op: Whether to return a `Work` at once, whose `wait()` gives the result.
        exact: Whether floats must be combined in a fixed order, and rounded once. With False, NCCL
            reduces them by itself, which can use an NVSwitch. Other backends need not change.

    Returns:
        `out` if it was given, or else arrays of the framework and structure of `x`.
        `axis` is shorter by a factor of the group's size.

    Raises:
        TypeError, ValueError: If an argument is wrong, before anything is sent.
        MismatchError: If the ranks' calls differ. The group stays usable. On NCCL, calls are
            compared only on request.
        PeerLostError: If a rank has died, or has closed or aborted the group.
        WaitTimeoutError: If a rank does not come within the group's timeout.

    Example:
        >>> rank = jtcoll.init_from_jax().rank
        >>> part = jtcoll.reduce_scatter(torch.tensor([1, 2, 3, 4]))
        >>> assert part.tolist() == ([2, 4] if rank == 0 else [6, 8])
    """
    if (
        async_op
        or is_dynamo_compiling()
        or (result := cpu.try_reduce_scatter(group, x, out, op, axis, exact)) is None
    ):
        return dispatch.apply(
            Collective.REDUCE_SCATTER, x, group, out, async_op, op=op, exact=exact, split_axis=axis
        )
    return result


@overload
def all_gather(
    x: T,
    *,
    axis: int = ...,
    group: GroupOrAxes = ...,
    out: Any = ...,
    async_op: Literal[False] = ...,
) -> T: ...
@overload
def all_gather(
    x: T, *, axis: int = ..., group: GroupOrAxes = ..., out: Any = ..., async_op: Literal[True]
) -> Work[T]: ...
def all_gather(
    x: T, *, axis: int = 0, group: GroupOrAxes = None, out: Any = None, async_op: bool = False
) -> Any:
    """Gives every rank all ranks' `x`, concatenated in rank order.

    Every rank of the group must make the same call, with the same shapes and dtypes. It can be
    differentiated and compiled in both frameworks.

    Args:
        x: A Torch tensor, a JAX array, or a pytree of either kind on one device. A pytree travels
            as one exchange, its dicts pair by key, and it may hold Python and NumPy numbers.
        axis: The axis to concatenate along.
        group: The ranks that take part: None for the world, a `Group`, a 1-D `DeviceMesh`, a
            `ProcessGroup` or, inside `jax.shard_map`, the name of a mesh axis or a tuple of them.
        out: Torch tensors to write the result into, with the structure of `x` and the result's
            shapes and dtypes. They may overlap `x` in any way. By default the result is new,
            and `x` is unchanged. JAX arrays cannot be written.
        async_op: Whether to return a `Work` at once, whose `wait()` gives the result.

    Returns:
        `out` if it was given, or else arrays of the framework and structure of `x`.
        `axis` is longer by a factor of the group's size. A 0-d input gives shape `(size,)`.

    Raises:
        TypeError, ValueError: If an argument is wrong, before anything is sent.
        MismatchError: If the ranks' calls differ. The group stays usable. On NCCL, calls are
            compared only on request.
        PeerLostError: If a rank has died, or has closed or aborted the group.
        WaitTimeoutError: If a rank does not come within the group's timeout.

    Example:
        >>> rank = jtcoll.init_from_jax().rank
        >>> jtcoll.all_gather(torch.tensor([rank, rank]))
        tensor([0, 0, 1, 1])
    """
    if (
        async_op
        or is_dynamo_compiling()
        or (result := cpu.try_all_gather(group, x, out, axis)) is None
    ):
        return dispatch.apply(Collective.ALL_GATHER, x, group, out, async_op, concat_axis=axis)
    return result


@overload
def all_to_all(
    x: T,
    *,
    split_axis: int = ...,
    concat_axis: int = ...,
    group: GroupOrAxes = ...,
    out: Any = ...,
    async_op: Literal[False] = ...,
) -> T: ...
@overload
def all_to_all(
    x: T,
    *,
    split_axis: int = ...,
    concat_axis: int = ...,
    group: GroupOrAxes = ...,
    out: Any = ...,
    async_op: Literal[True],
) -> Work[T]: ...
def all_to_all(
    x: T,
    *,
    split_axis: int = 0,
    concat_axis: int = 0,
    group: GroupOrAxes = None,
    out: Any = None,
    async_op: bool = False,
) -> Any:
    """Sends rank r the r-th equal part of `x`, and concatenates what arrives in rank order.

    Every rank of the group must make the same call, with the same shapes and dtypes. It can be
    differentiated and compiled in both frameworks.

    Args:
        x: A Torch tensor, a JAX array, or a pytree of either kind on one device. A pytree travels
            as one exchange, its dicts pair by key, and it may hold Python and NumPy numbers.
        split_axis: The axis to cut. The group's size must divide its length.
        concat_axis: The axis to concatenate along.
        group: The ranks that take part: None for the world, a `Group`, a 1-D `DeviceMesh`, a
            `ProcessGroup` or, inside `jax.shard_map`, the name of a mesh axis or a tuple of them.
        out: Torch tensors to write the result into, with the structure of `x` and the result's
            shapes and dtypes. They may overlap `x` in any way. By default the result is new,
            and `x` is unchanged. JAX arrays cannot be written.
        async_op: Whether to return a `Work` at once, whose `wait()` gives the result.

    Returns:
        `out` if it was given, or else arrays of the framework and structure of `x`.
        `split_axis` is shorter, and `concat_axis` longer, by a factor of the group's size.

    Raises:
        TypeError, ValueError: If an argument is wrong, before anything is sent.
        MismatchError: If the ranks' calls differ. The group stays usable. On NCCL, calls are
            compared only on request.
        PeerLostError: If a rank has died, or has closed or aborted the group.
        WaitTimeoutError: If a rank does not come within the group's timeout.

    Example:
        >>> rank = jtcoll.init_from_jax().rank
        >>> y = jtcoll.all_to_all(torch.tensor([0, 1]) + 10 * rank)
        >>> assert y.tolist() == ([0, 10] if rank == 0 else [1, 11])
    """
    if (
        async_op
        or is_dynamo_compiling()
        or (result := cpu.try_all_to_all(group, x, out, split_axis, concat_axis)) is None
    ):
        return dispatch.apply(
            Collective.ALL_TO_ALL,
            x,
            group,
            out,
            async_op,
            split_axis=split_axis,
            concat_axis=concat_axis,
        )
    return result


@overload
def broadcast(
    x: T,
    root: int = ...,
    *,
    group: GroupOrAxes = ...,
    out: Any = ...,
    async_op: Literal[False] = ...,
) -> T: ...
@overload
def broadcast(
    x: T, root: int = ..., *, group: GroupOrAxes = ..., out: Any = ..., async_op: Literal[True]
) -> Work[T]: ...
def broadcast(
    x: T, root: int = 0, *, group: GroupOrAxes = None, out: Any = None, async_op: bool = False
) -> Any:
    """Gives every rank the `x` of rank `root`.

    Every rank of the group must make the same call, with the same shapes and dtypes. It can be
    differentiated and compiled in both frameworks.

    Args:
        x: A Torch tensor, a JAX array, or a pytree of either kind on one device. A pytree travels
            as one exchange, its dicts pair by key, and it may hold Python and NumPy numbers.
        root: The rank of `group` that sends. On the others, `x` gives only shapes and dtypes.
        group: The ranks that take part: None for the world, a `Group`, a 1-D `DeviceMesh`, a
            `ProcessGroup` or, inside `jax.shard_map`, the name of a mesh axis or a tuple of them.
        out: Torch tensors to write the result into, with the structure of `x` and the result's
            shapes and dtypes. Pass `out=x` to work in place. By default the result is new,
            and `x` is unchanged. JAX arrays cannot be written.
        async_op: Whether to return a `Work` at once, whose `wait()` gives the result.

    Returns:
        `out` if it was given, or else arrays of the framework and structure of `x`.
        Each has the shape of its input.

    Raises:
        TypeError, ValueError: If an argument is wrong, before anything is sent.
        MismatchError: If the ranks' calls differ. The group stays usable. On NCCL, calls are
            compared only on request.
        PeerLostError: If a rank has died, or has closed or aborted the group.
        WaitTimeoutError: If a rank does not come within the group's timeout.

    Example:
        >>> rank = jtcoll.init_from_jax().rank
        >>> x = torch.full((2,), 7 * rank)
        >>> jtcoll.broadcast(x, root=1, out=x)
        tensor([7, 7])
    """
    if (
        async_op
        or is_dynamo_compiling()
        or (result := cpu.try_broadcast(group, x, out, root)) is None
    ):
        return dispatch.apply(Collective.BROADCAST, x, group, out, async_op, root=root)
    return result


@overload
def permute(
    x: T,
    pairs: Iterable[tuple[int, int]],
    *,
    group: GroupOrAxes = ...,
    out: Any = ...,
    async_op: Literal[False] = ...,
) -> T: ...
@overload
def permute(
    x: T,
    pairs: Iterable[tuple[int, int]],
    *,
    group: GroupOrAxes = ...,
    out: Any = ...,
    async_op: Literal[True],
) -> Work[T]: ...
def permute(
    x: T,
    pairs: Iterable[tuple[int, int]],
    *,
    group: GroupOrAxes = None,
    out: Any = None,
    async_op: bool = False,
) -> Any:
    """Sends `x` from the source to the target of each pair, as `jax.lax.ppermute` does.

    Every rank of the group must make the same call, with the same shapes and dtypes. It can be
    differentiated and compiled in both frameworks.

    Args:
        x: A Torch tensor, a JAX array, or a pytree of either kind on one device. A pytree travels
            as one exchange, its dicts pair by key, and it may hold Python and NumPy numbers.
        pairs: (source, target) ranks of `group`. Every rank lists all of them. A rank may be the
            source of one pair and the target of one.
        group: The ranks that take part: None for the world, a `Group`, a 1-D `DeviceMesh`, a
            `ProcessGroup` or, inside `jax.shard_map`, the name of a mesh axis or a tuple of them.
        out: Torch tensors to write the result into, with the structure of `x` and the result's
            shapes and dtypes. Pass `out=x` to work in place. By default the result is new,
            and `x` is unchanged. JAX arrays cannot be written.
        async_op: Whether to return a `Work` at once, whose `wait()` gives the result.

    Returns:
        `out` if it was given, or else arrays of the framework and structure of `x`.
        Each has the shape of its input, and is zero on a rank that is no pair's target.

    Raises:
        TypeError, ValueError: If an argument is wrong, before anything is sent.
        MismatchError: If the ranks' calls differ. The group stays usable. On NCCL, calls are
            compared only on request.
        PeerLostError: If a rank has died, or has closed or aborted the group.
        WaitTimeoutError: If a rank does not come within the group's timeout.

    Example:
        >>> rank = jtcoll.init_from_jax().rank
        >>> swapped = jtcoll.permute(torch.tensor(rank), [(0, 1), (1, 0)])
        >>> assert swapped == 1 - rank
    """
    return dispatch.apply(Collective.PERMUTE, x, group, out, async_op, pairs=pairs)


@overload
def barrier(*, group: GroupOrAxes = ..., async_op: Literal[False] = ...) -> None: ...
@overload
def barrier(*, group: GroupOrAxes = ..., async_op: Literal[True]) -> Work[None]: ...
def barrier(*, group: GroupOrAxes = None, async_op: bool = False) -> Any:
    """Returns once every rank of the group has called it.

    A process that holds symmetric CUDA tensors first waits for its current stream, so that the
    barrier orders reads and writes of peers' views. Otherwise it does not wait for the GPU.

    Args:
        group: The ranks that take part: None for the world, a `Group`, a 1-D `DeviceMesh`, a
            `ProcessGroup` or, inside `jax.shard_map`, the name of a mesh axis or a tuple of them.
        async_op: Whether to return a `Work` at once.

    Returns:
        None, or a `Work` with `async_op=True`.

    Raises:
        MismatchError: If a rank makes another call. The group stays usable.
        PeerLostError: If a rank has died, or has closed or aborted the group.
        WaitTimeoutError: If a rank does not come within the group's timeout.

    Example:
        >>> rank = jtcoll.init_from_jax().rank
        >>> flag = jtcoll.symmetric_empty(1, torch.int32).fill_(rank)
        >>> jtcoll.barrier()  # Rank 1 has now filled its flag.
        >>> jtcoll.peer_view(flag, 1).item()
        1
    """
    if (
        async_op
        or is_dynamo_compiling()
        or gpus_with_symmetric_memory
        or not cpu.try_barrier(group)
    ):
        return dispatch.apply(Collective.BARRIER, None, group, None, async_op)
    return None
