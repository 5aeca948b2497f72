"""The signatures and documentation of messages and ragged collectives.

Like the collectives, each first offers its arguments to the native shortcut. That returns None to
decline, and a list if Python must take over.
"""

from typing import Any, Literal, TypeVar, overload

from torch.compiler import is_dynamo_compiling

from jtcoll._compat.torch_state import is_recomputing
from jtcoll._core.native import cpu
from jtcoll._group import GroupOrAxes
from jtcoll._ops.asynchronous import Work
from jtcoll._ops.transfers import dispatch, request, take_over
from jtcoll._ops.transfers.operation import Kind

T = TypeVar("T")


def send(
    x: Any, dst: int, *, tag: int = 0, group: GroupOrAxes = None, async_op: bool = False
) -> Any:
    """Sends `x` to rank `dst`, which takes it with `recv`.

    It returns once `x` may be changed. If the receiver is not ready, the message waits in a copy.
    Messages from one rank to another with one tag arrive in order.

    Args:
        x: A Torch tensor, a JAX array, or a pytree of either kind on one device. It may hold Python
            and NumPy numbers.
        dst: A rank of `group`, which may be this one.
        tag: From 0 to 2**31 - 1.
        group: As for `all_reduce`.
        async_op: Whether to return a `Work` at once, whose `wait()` gives the result.

    Returns:
        A float32 zero of the framework of `x`. Differentiating it, alone or added to a loss, gives
        `x` the gradient that the receiver sends back.

    Raises:
        TypeError, ValueError: If an argument is wrong, before anything is sent.
        PeerLostError: If `dst` has died, or has closed or aborted the group.
        WaitTimeoutError: If there is no room for a copy, and `dst` does not receive in time.

    Example:
        >>> rank = jtcoll.init_from_jax().rank
        >>> _ = jtcoll.send({"ids": torch.tensor([rank])}, 1 - rank)  # Both may send first.
        >>> assert jtcoll.recv(None, 1 - rank)["ids"].tolist() == [1 - rank]
    """
    if not (async_op or is_dynamo_compiling() or is_recomputing()):
        result = cpu.try_send(group, x, dst, tag)
        if result is not None:
            return take_over.send(group, result) if type(result) is list else result
    asked = request.for_message(Kind.SEND, dst, tag, dispatch.size_of(group))
    return dispatch.apply(asked, x, None, group, None, async_op)


def recv(
    like: Any,
    src: int,
    *,
    tag: int = 0,
    group: GroupOrAxes = None,
    out: Any = None,
    async_op: bool = False,
) -> Any:
    """Returns the next message that rank `src` sends to this one with `tag`.

    Args:
        like: Arrays, `jax.ShapeDtypeStruct`s or meta tensors with the message's structure, shapes
            and dtypes. Their values are not read. If they are differentiated, the result's gradient
            goes back to the sender, and their own is zero. None takes any message, as Torch tensors
            in dicts, lists and tuples.
        src: A rank of `group`, which may be this one.
        tag: From 0 to 2**31 - 1.
        group: As for `all_reduce`.
        out: Torch tensors to write the message into, which may be `like`.
        async_op: Whether to return a `Work` at once, whose `wait()` gives the result.

    Returns:
        `out` if it was given, or else new arrays of the framework and structure of `like`.

    Raises:
        TypeError, ValueError: If an argument is wrong, before anything is received.
        MismatchError: If the message is not like `like`. It is dropped, and the group goes on.
        PeerLostError: If `src` has died, or has closed or aborted the group.
        WaitTimeoutError: If no message comes within the group's timeout.

    Example:
        >>> rank = jtcoll.init_from_jax().rank
        >>> if rank == 0:
        ...     _ = jtcoll.send(torch.ones(2), 1, tag=5)
        ... else:
        ...     x = jtcoll.recv(jax.ShapeDtypeStruct((2,), jnp.float32), 0, tag=5)
        ...     assert isinstance(x, jax.Array) and x.tolist() == [1, 1]
    """
    if not (async_op or is_dynamo_compiling() or is_recomputing()):
        result = cpu.try_recv(group, like, src, tag, out)
        if type(result) is list:
            return take_over.recv(group, request.Request(Kind.RECV, src, tag), like, out, result)
        if result is not None:
            return result
    asked = request.for_message(Kind.RECV, src, tag, dispatch.size_of(group))
    return dispatch.apply(asked, like, None, group, out, async_op)


@overload
def ragged_all_to_all(
    x: T,
    sizes: Any,
    *,
    capacity: int | None = ...,
    group: GroupOrAxes = ...,
    async_op: Literal[False] = ...,
) -> tuple[T, Any]: ...
@overload
def ragged_all_to_all(
    x: T,
    sizes: Any,
    *,
    capacity: int | None = ...,
    group: GroupOrAxes = ...,
    async_op: Literal[True],
) -> Work[tuple[T, Any]]: ...
def ragged_all_to_all(
    x: T,
    sizes: Any,
    *,
    capacity: int | None = None,
    group: GroupOrAxes = None,
    async_op: bool = False,
) -> Any:
    """Sends the next `sizes[r]` rows of `x` to each rank r in turn, and joins what arrives.

    Every rank of the group must call it. It can be differentiated and compiled in both frameworks.

    Args:
        x: An array, or a pytree of arrays with one number of rows. Ranks may differ in that number
            alone. Rows past `sum(sizes)` are not sent.
        sizes: An integer for each rank, in a list or an array. Under `jit` they may be traced.
        capacity: The rows of the result, which is padded with zeros. Compiled functions need it. By
            default the result has exactly the rows that arrive.
        group: As for `all_reduce`.
        async_op: Whether to return a `Work` at once, whose `wait()` gives the result.

    Returns:
        `(y, sizes)`, where `sizes[r]` rows of `y` came from rank r, in rank order. Passing both to
        this function again sends each row back.

    Raises:
        ValueError: On every rank, if any has a negative size, has too few rows, or would receive
            more than its capacity. The group stays usable. Other errors are `all_reduce`'s.

    Example:
        >>> rank = jtcoll.init_from_jax().rank
        >>> y, sizes = jtcoll.ragged_all_to_all(torch.arange(3) + 10 * rank, [1, 2])
        >>> assert y.tolist() == ([0, 10] if rank == 0 else [1, 2, 11, 12])
        >>> assert sizes.tolist() == ([1, 1] if rank == 0 else [2, 2])
    """
    if not (async_op or is_dynamo_compiling()):
        result = cpu.try_ragged_all_to_all(group, x, sizes, capacity)
        if result is not None:
            return take_over.ragged_all_to_all(result) if type(result) is list else result
    return dispatch.apply(request.for_rows(Kind.TO_ALL, capacity), x, sizes, group, None, async_op)


@overload
def ragged_all_gather(
    x: T,
    size: Any = ...,
    *,
    capacity: int | None = ...,
    group: GroupOrAxes = ...,
    async_op: Literal[False] = ...,
) -> tuple[T, Any]: ...
@overload
def ragged_all_gather(
    x: T,
    size: Any = ...,
    *,
    capacity: int | None = ...,
    group: GroupOrAxes = ...,
    async_op: Literal[True],
) -> Work[tuple[T, Any]]: ...
def ragged_all_gather(
    x: T,
    size: Any = None,
    *,
    capacity: int | None = None,
    group: GroupOrAxes = None,
    async_op: bool = False,
) -> Any:
    """Gives every rank all ranks' rows, when the ranks have different numbers of them.

    Every rank of the group must call it. It can be differentiated and compiled in both frameworks.

    Args:
        x: An array, or a pytree of arrays with one number of rows. Ranks may differ in that number
            alone.
        size: How many of the first rows to send, by default all. Under `jit` it may be traced.
        capacity: The rows of the result, which is padded with zeros. Compiled functions need it. By
            default the result has exactly the rows that arrive.
        group: As for `all_reduce`.
        async_op: Whether to return a `Work` at once, whose `wait()` gives the result.

    Returns:
        `(y, sizes)`, where `sizes[r]` rows of `y` came from rank r, in rank order.

    Raises:
        ValueError: On every rank, if any has a negative size, has too few rows, or would receive
            more than its capacity. The group stays usable. Other errors are `all_reduce`'s.

    Example:
        >>> rank = jtcoll.init_from_jax().rank
        >>> jtcoll.ragged_all_gather(torch.full((1 + rank,), rank))
        (tensor([0, 1, 1]), tensor([1, 2]))
    """
    return dispatch.apply(request.for_rows(Kind.GATHER, capacity), x, size, group, None, async_op)
