"""Carries out an operation on plain tensors, now or in the background, for either framework."""

from collections.abc import Callable, Sequence

import torch

from jtcoll._core import work
from jtcoll._core.call import Call, Collective
from jtcoll._core.native import cpu
from jtcoll._core.tensors import aliases
from jtcoll._group import Group
from jtcoll._ops import torch_runtime
from jtcoll._ops.operands import default_device
from jtcoll._ops.transfers import messages, ragged
from jtcoll._ops.transfers.operation import Kind, Operation, Outcome

Tensors = Sequence[torch.Tensor]

_ANY_CALL = Call(Collective.ALL_GATHER)


def run(
    group: Group,
    operation: Operation,
    context: Sequence[int],
    inputs: Tensors,
    out: Tensors | None = None,
    *,
    anything: bool = False,
    arrived: bytes | None = None,
) -> Outcome:
    """A receive takes only its device from `inputs`. See `messages.receive` for its options."""
    with torch_runtime.named_in_profile(operation.name):
        if operation.kind is Kind.SEND:
            return _send(group, operation, context, inputs, out)[1]()
        if operation.kind is Kind.RECV:
            return work.run_steps(
                _receive(group, operation, context, inputs, out, anything, arrived)
            )
        return ragged.run(group, operation, context, _readable(inputs), out)


def begin(
    group: Group,
    operation: Operation,
    context: Sequence[int],
    inputs: Tensors,
    out: Tensors | None = None,
    *,
    blocking: bool,
    anything: bool = False,
    arrived: bytes | None = None,
) -> tuple[work.Work | None, Callable[[], Outcome]]:
    """Returns the transfer, unless it has ended, and a function that then gives its outcome."""
    if blocking:
        outcome = run(group, operation, context, inputs, out, anything=anything, arrived=arrived)
        return None, lambda: outcome
    if operation.kind is Kind.SEND:
        return _send(group, operation, context, aliases(inputs), out)
    if operation.kind is Kind.RECV:
        steps = work.Steps(_receive(group, operation, context, inputs, out, anything, None))
        return steps, lambda: steps.result
    readable, outcomes = aliases(_readable(inputs)), []
    for_inference = torch.is_inference_mode_enabled()

    def action() -> None:
        with torch.inference_mode(for_inference):  # It decides what kind of tensors are made.
            outcomes.append(ragged.run(group, operation, context, readable, out))

    return group._submit(operation.name, action, inputs), outcomes.pop


def _send(
    group: Group, operation: Operation, context: Sequence[int], inputs: Tensors, out: Tensors | None
) -> tuple[work.Work, Callable[[], Outcome]]:
    group._usable_channel()
    _require_memory(inputs)
    executor = group._executor
    receipt, parts = messages.post(executor.messages, operation, context, inputs)
    sending = executor.outbox.track(parts)

    def collect() -> Outcome:
        sending.wait()
        zeros = out or [operation.results[0].empty(_device(group, inputs))]
        return Outcome(receipt, [zeros[0].zero_()])

    return sending, collect


def _receive(
    group: Group,
    operation: Operation,
    context: Sequence[int],
    inputs: Tensors,
    out: Tensors | None,
    anything: bool,
    arrived: bytes | None,
) -> messages.Steps:
    group._usable_channel()
    device = _device(group, inputs)
    if out is not None:
        _require_memory(out)
    if device.type == "cuda":
        # Any thread may copy the message in, so earlier kernels must have finished with its memory.
        torch.cuda.current_stream(device).synchronize()
    return messages.receive(
        group._executor.messages,
        operation,
        context,
        out,
        device,
        anything=anything,
        arrived=arrived,
    )


def _device(group: Group, inputs: Tensors) -> torch.device:
    return inputs[0].device if inputs else default_device(group)


def _readable(inputs: Tensors) -> list[torch.Tensor]:
    _require_memory(inputs)
    return [torch_runtime.readable(tensor) for tensor in inputs]


def _require_memory(tensors: Tensors) -> None:
    """Raises for a tensor whose storage has been freed, before any peer counts on this call."""
    cpu.signature(_ANY_CALL, [torch_runtime.stored(tensor) for tensor in tensors])
