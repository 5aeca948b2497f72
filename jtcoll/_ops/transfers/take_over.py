"""Carries on with a call that the native shortcut has begun, and that is slow or has gone wrong.

See kernels/cpu/python/transfer_shortcut.cc.
"""

from typing import Any

import torch

from jtcoll import _group
from jtcoll._core.native import cpu
from jtcoll._core.work import AllOf
from jtcoll._engines.messages import Message
from jtcoll._group import Group, GroupOrAxes
from jtcoll._ops.transfers import dispatch, ragged
from jtcoll._ops.transfers.operation import Kind, Operation
from jtcoll._ops.transfers.request import Request

cpu.use_examples(
    torch.empty((), dtype=torch.float32, device="cpu"),
    torch.empty(0, dtype=torch.int64, device="cpu"),
)


def send(given: GroupOrAxes, handed: list[Any]) -> torch.Tensor:
    group = _group.resolve(given)
    group._executor.outbox.track(_adopt(group, handed)).wait()
    return torch.zeros((), dtype=torch.float32, device="cpu")


def recv(group: GroupOrAxes, asked: Request, like: Any, out: Any, so_far: list[Any]) -> Any:
    result, handed = so_far
    if isinstance(result, bytes):  # It is the header of some other kind of message.
        return dispatch.apply(asked, like, None, group, out, False, arrived=result)
    AllOf(_adopt(_group.resolve(group), handed)).wait()
    return result


def ragged_all_to_all(facts: list[list[int]]) -> None:
    """Raises the error in the ranks' sizes."""
    ragged.check(Operation(Kind.TO_ALL, ()), facts)


def _adopt(group: Group, handed: list[Any]) -> list[Message]:
    return [group._executor.messages.adopt(*each) for each in handed]
