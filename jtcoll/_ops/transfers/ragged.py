"""Carries out a ragged collective.

First the ranks gather each other's sizes, in an ordinary collective that also compares their calls.
Every rank can then see any rank's mistake, and all raise together. Then only the real rows travel.
"""

import itertools
from collections.abc import Sequence

import torch

from jtcoll._core import table, tensors
from jtcoll._core.call import Call, Collective
from jtcoll._core.dtypes import aligned, with_known_dtype
from jtcoll._group import Group
from jtcoll._ops.operands import default_device
from jtcoll._ops.transfers.operation import UNKNOWN_ROWS, Kind, Operation, Outcome, Receipt, Role


def run(
    group: Group,
    operation: Operation,
    context: Sequence[int],
    inputs: Sequence[torch.Tensor],
    out: Sequence[torch.Tensor] | None,
) -> Outcome:
    """`out`, if given, has the operation's shapes, and does not overlap the inputs."""
    sent, origin = list(context), table.NO_CALL
    if operation.role is not Role.VALUES:
        origin, there, back = Receipt.from_words(context)
        sent = list(there if operation.role is Role.TANGENTS else back)
    elif operation.kind is Kind.GATHER:
        sent *= group.size
    capacity = operation.results[0].shape[0]
    agreed = False
    try:
        facts = _gather_facts(group, operation, origin, [len(inputs[0]), capacity, *sent], inputs)
        check(operation, facts)
        agreed = True
        return _move_rows(group, operation, facts, inputs, out)
    except BaseException as error:
        group._channel.raise_if_exhausted(operation.name, error)
        # Peers may have sent their rows, which this rank's next call would take for its own.
        if agreed or not isinstance(error, Exception):
            group._channel.give_up(operation.name)
        raise


def _move_rows(
    group: Group,
    operation: Operation,
    facts: Sequence[Sequence[int]],
    inputs: Sequence[torch.Tensor],
    out: Sequence[torch.Tensor] | None,
) -> Outcome:
    number, capacity = group._executor.last_number(), operation.results[0].shape[0]
    sent, received = facts[group.rank][2:], [each[2 + group.rank] for each in facts]
    total = sum(received)
    if out is None:
        rows = total if capacity == UNKNOWN_ROWS else capacity
        specs = [each._replace(shape=(rows, *each.shape[1:])) for each in operation.results]
        out = [each.empty(inputs[0].device) for each in specs]
    landing = out
    if operation.kind is Kind.SUM:
        landing = [each.new_empty((total, *each.shape[1:])) for each in out]

    gathers = operation.kind is Kind.GATHER
    used = [aligned(x[: sent[0] if gathers else sum(sent)]).contiguous() for x in inputs]
    sources = [[x] * group.size if gathers else _cut(x, sent) for x in used]
    group._executor.exchange(sources, [_cut(with_known_dtype(y), received) for y in landing])

    if operation.kind is Kind.SUM:
        total = received[0]
        for result, terms in zip(out, landing, strict=True):
            result[:total] = _sum(terms.unflatten(0, (group.size, total)))
    for result in out:
        if total < len(result):
            tensors.as_bytes(result[total:]).zero_()
    return Outcome(Receipt(number, sent, received), out)


def _gather_facts(
    group: Group, operation: Operation, origin: int, own: list[int], leaves: Sequence[torch.Tensor]
) -> list[list[int]]:
    device = default_device(group)
    # Leaves with no rows add their dtypes and their other axes to what the ranks compare.
    inputs = [torch.empty((0, *x.shape[1:]), dtype=x.dtype, device=device) for x in leaves]
    inputs.append(torch.tensor([own], device=device))
    outputs = [*inputs[:-1], inputs[-1].new_empty((group.size, len(own)))]
    call = Call(Collective.ALL_GATHER, tag=f"the sizes for {operation.name}")
    if operation.names:
        call = table.tagged(call, operation.names)
    group._run(table.of_call(call, origin), inputs, outputs)
    return outputs[-1].tolist()


def check(operation: Operation, facts: Sequence[Sequence[int]]) -> None:
    """`facts` has, for each rank, its rows, its capacity, and the rows that it sends to each."""
    gathers, problem = operation.kind is Kind.GATHER, None
    for rank, (rows, capacity, *sizes) in reversed(list(enumerate(facts))):
        given = f"size={sizes[0]}" if gathers else f"sizes={sizes}"
        arriving = sum(each[2 + rank] for each in facts)
        if min(sizes) < 0:
            problem = f"rank {rank} gave {given}. No size may be negative."
        elif (sizes[0] if gathers else sum(sizes)) > rows:
            problem = f"rank {rank} gave {given}, but its x has only {rows} rows."
        elif problem is None and UNKNOWN_ROWS < capacity < arriving and operation.kind != Kind.SUM:
            problem = (
                f"{arriving} rows are sent to rank {rank}, whose capacity is {capacity}. Raise "
                "it, or send fewer."
            )
    if problem is not None:
        raise ValueError(f"In {operation.name}, {problem} No rows were sent.")


def _cut(tensor: torch.Tensor, sizes: Sequence[int]) -> list[torch.Tensor]:
    ends = itertools.accumulate(sizes)
    return [tensor[end - size : end] for size, end in zip(sizes, ends, strict=True)]


def _sum(terms: torch.Tensor) -> torch.Tensor:
    # Torch cannot add 8-bit floats.
    return (terms.float() if terms.element_size() == 1 else terms).sum(0)
