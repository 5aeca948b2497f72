"""Calls with `async_op=True`.

The caller's thread checks the arguments, allocates the results and records the call for autograd,
so errors and gradients come in program order. Only the transfer happens elsewhere.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from jtcoll._compat import torch_state
from jtcoll._core import work
from jtcoll._core.call import Call
from jtcoll._core.deadline import Deadline, Timeout, to_seconds
from jtcoll._core.native import cpu
from jtcoll._core.tensors import aliases
from jtcoll._group import GroupOrAxes, resolve
from jtcoll._ops import plain_calls, torch_rules
from jtcoll._ops.operands import Operands, jax_is_tracing

T = TypeVar("T")


class Work(Generic[T]):
    """A call that `async_op=True` has started. The constructor is private.

    Until `wait` has returned, do not write to the call's inputs, or touch its `out`.

    Example:
        >>> rank = jtcoll.init_from_jax().rank
        >>> work = jtcoll.all_reduce(torch.tensor([rank + 1]), async_op=True)
        >>> work.wait()
        tensor([3])
        >>> work.done()
        True
    """

    def __init__(self, transfer: work.Work | None, collect: Callable[[], T]) -> None:
        self._transfer = transfer
        self._collect: Callable[[], T] | None = collect
        self._collecting = threading.Lock()
        self._for_inference = torch.is_inference_mode_enabled()

    @torch_state.never_compiled
    def wait(self, timeout: Timeout = None) -> T:
        """Waits for the call to end. It can be called any number of times.

        Args:
            timeout: Seconds or a timedelta. By default only the group's timeout holds.

        Returns:
            What the call would have returned without `async_op`.

        Raises:
            WaitTimeoutError: If `timeout` passes. The call goes on, and can be waited for again.
            JtcollError: If the call has failed. It is the error that a blocking call would raise.
        """
        deadline = None if timeout is None else Deadline(to_seconds(timeout))
        if self._transfer is not None:
            self._transfer.wait(deadline)
        with self._collecting:
            if (collect := self._collect) is not None:
                if self._for_inference != torch.is_inference_mode_enabled():
                    collect = torch.inference_mode(self._for_inference)(collect)
                self._result, self._collect = collect(), None
        return self._result

    @torch_state.never_compiled
    def done(self) -> bool:
        """Checks on the call without waiting.

        Returns:
            Whether `wait` would return at once.

        Raises:
            JtcollError: If the call has failed.
        """
        return self._transfer is None or self._transfer.done()


def outside_graphs(start: Callable[..., Work[T]], *arguments: Any) -> Work[T]:
    """Calls `start`. torch.compile ends its graph there, as it cannot hold a call in flight."""
    if torch.compiler.is_dynamo_compiling():
        from jtcoll._ops import torch_compile

        return torch_compile.run_eagerly(start, *arguments)  # type: ignore[no-any-return]
    return start(*arguments)


def require_eager(operands: Operands) -> None:
    if operands.for_jax:
        transformed = jax_is_tracing()
    else:
        transformed = torch_state.is_in_transform() or torch_state.carries_tangents()
    if transformed:
        raise TypeError(
            "async_op=True is for eager calls, and this one is inside jit, grad, vmap or another "
            "transform. Leave async_op unset there."
        )


def start_collective(given: GroupOrAxes, call: Call, x: Any, out: Any) -> Work[Any]:
    group, name = resolve(given), call.collective.name.lower()
    if isinstance(x, torch.Tensor) and not torch_state.is_in_transform():
        plain = cpu.try_outputs(call, (x,), None if out is None else (out,), group.rank, group.size)
        if plain is not None:
            inputs, targets = aliases((x,)), plain
            if out is not None:
                torch_state.increment_version(plain)
                targets = aliases(plain)
            action = functools.partial(group._run, call, inputs, targets)
            return Work(group._submit(name, action, inputs), lambda: plain[0])

    operands = Operands(x, name)
    require_eager(operands)
    call = plain_calls.tagged(call, operands.tag)
    outputs, arrays = operands.outputs(out), operands.arrays(call, group)
    transfer: work.Work | None
    collect: Callable[[], Sequence[Any]]
    if operands.for_jax:
        from jtcoll._ops import jax_rules

        transfer, collect = jax_rules.start(group, call, arrays, operands.paths)
    else:
        transfer, collect = torch_rules.start(group, call, arrays, outputs, operands.paths)

    def result() -> Any:
        results = collect()
        return operands.rebuild(results) if out is None else out

    return Work(transfer, result)
