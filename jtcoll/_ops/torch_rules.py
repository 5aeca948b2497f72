"""Collectives on Torch values: one autograd function, and its rule for each transform."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from jtcoll._compat import torch_state
from jtcoll._core import table
from jtcoll._core.call import Call, Op
from jtcoll._core.tensors import aliases
from jtcoll._core.work import Work
from jtcoll._group import Group
from jtcoll._ops import targets, torch_runtime
from jtcoll._ops.targets import Target
from jtcoll.errors import JtcollError

_EXTREMES = {Op.MIN: torch.amin, Op.MAX: torch.amax}


def run(
    group: Group,
    call: Call,
    tensors: Sequence[torch.Tensor],
    out: Sequence[Any] | None,
    paths: Sequence[str],
) -> Sequence[torch.Tensor]:
    """Returns each tensor's result, written to `out` if there is one. `paths` is for errors."""
    if torch.jit.is_tracing():
        raise JtcollError(
            f"torch.jit.trace cannot record {call.collective.name.lower()}, so the traced function "
            "would leave it out. Use torch.compile."
        )
    call = torch_runtime.check(call, tensors, out, paths, group.size)
    # Under a transform or a tracer, a tensor may have no memory.
    if not (torch_state.is_in_transform() or torch_state.is_intercepted()):
        if not is_differentiated([*tensors, *(out or ())]):
            return torch_runtime.run(group, call, tensors, out)
        if out is not None:
            torch_runtime.check_addresses(group, call, tensors, out)
    return run_recorded(targets.target_of(group), call, tensors, out)


def start(
    group: Group,
    call: Call,
    tensors: Sequence[torch.Tensor],
    out: Sequence[Any] | None,
    paths: Sequence[str],
) -> tuple[Work | None, Callable[[], Sequence[torch.Tensor]]]:
    """Starts what `run` does. Returns the transfer, and a function to call once it has ended."""
    if torch.jit.is_tracing() or torch_state.is_intercepted():
        # A dispatch mode belongs to this thread, and must see the whole call.
        finished = run(group, call, tensors, out, paths)
        return None, lambda: finished
    call, name = torch_runtime.check(call, tensors, out, paths, group.size), call.collective.name
    if not is_differentiated([*tensors, *(out or ())]):
        results, action = torch_runtime.prepare(group, call, aliases(tensors), out and aliases(out))
        if out is not None:
            results = list(out)
            torch_state.increment_version(results)
        return group._submit(name.lower(), action, tensors), lambda: results

    if out is not None:
        torch_runtime.check_addresses(group, call, tensors, out)
    tensors = _safe_from(out, call, tensors)
    results, action = torch_runtime.prepare(group, call, aliases(tensors))
    number = np.zeros((), np.int64)

    def numbered_action() -> None:
        action()
        number[()] = group._executor.last_number()

    unwritten = [torch.from_numpy(number), *(result.detach() for result in results)]
    _, *recorded = _Started.apply(targets.target_of(group), call, unwritten, *tensors)
    work = group._submit(name.lower(), numbered_action, tensors)
    return work, torch.enable_grad()(lambda: copied_to(out, recorded))


def is_differentiated(tensors: Sequence[torch.Tensor]) -> bool:
    return torch_state.carries_tangents() or (
        torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    )


def run_recorded(
    target: Target,
    call: Call,
    tensors: Sequence[torch.Tensor],
    out: Sequence[Any] | None = None,
    *,
    origin: torch.Tensor | None = None,
) -> Sequence[torch.Tensor]:
    """Runs a checked call where autograd, transforms and tracers can see it."""
    return copied_to(
        out, _Collective.apply(target, call, origin, *_safe_from(out, call, tensors))[1:]
    )


def _safe_from(
    out: Sequence[Any] | None, call: Call, tensors: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor]:
    """Copies the inputs if the backward pass needs them and `out` may overwrite them."""
    return tensors if out is None or table.is_linear(call) else [each.clone() for each in tensors]


def copied_to(out: Sequence[Any] | None, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if out is None:
        return results
    return [tensor.copy_(result) for tensor, result in zip(out, results, strict=True)]


class _Collective(torch.autograd.Function):
    """Its derivatives are collectives too, so it can be differentiated any number of times.

    For `origin` and the first result, see `torch_runtime.run_numbered`.
    """

    @staticmethod
    def forward(
        target: Target, call: Call, origin: torch.Tensor | None, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        if torch_state.is_intercepted():
            from jtcoll._ops import torch_operator

            return tuple(torch_operator.run(target, call, origin, tensors))
        return tuple(torch_runtime.run_numbered(targets.find(target), call, origin, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[torch.Tensor]) -> None:
        ctx.target, ctx.call, _, *tensors = inputs
        # Not a saved tensor, which torch.utils.checkpoint would replace by a later call's number.
        ctx.number, *output = output
        ctx.group = targets.find(ctx.target)  # Keeps it alive for the backward pass.
        ctx.shapes = [tensor.shape for tensor in tensors]
        if not table.is_linear(ctx.call):
            ctx.save_for_backward(*tensors)
            ctx.save_for_forward(*tensors)
        if any(ctx.needs_input_grad) and not torch_state.carries_tangents():
            constant = [not tensor.requires_grad for tensor in tensors]
            ctx.mark_non_differentiable(*itertools.compress(output, constant))

    @staticmethod
    def backward(
        ctx: Any, _number: Any, *gradients: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        chosen = ctx.needs_input_grad[3:]
        call = table.for_derivatives(ctx.call, chosen)
        moved: Sequence[torch.Tensor] = list(itertools.compress(gradients, chosen))
        origin = ctx.number
        if not table.is_linear(call):
            partials, origin = _partials(ctx, call, chosen)
            moved = [partial.conj() * each for partial, each in zip(partials, moved, strict=True)]
            call = table.for_derivatives(table.gather_terms(call), [True])
        steps, divisor = table.transpose(call, ctx.target.size)
        for step in steps:
            moved = run_recorded(ctx.target, step, moved, origin=origin)
        shapes = itertools.compress(ctx.shapes, chosen)
        moved = [
            (each if divisor == 1 else each / divisor).reshape(shape)
            for each, shape in zip(moved, shapes, strict=True)
        ]
        return None, None, None, *scatter(moved, chosen)

    @staticmethod
    def jvp(ctx: Any, _target: None, _call: None, _origin: Any, *tangents: Any) -> tuple[Any, ...]:
        chosen = [tangent is not None for tangent in tangents]
        call = table.for_derivatives(ctx.call, chosen)
        moved = list(itertools.compress(tangents, chosen))
        if table.is_linear(call):
            return None, *scatter(run_recorded(ctx.target, call, moved, origin=ctx.number), chosen)
        partials, origin = _partials(ctx, call, chosen)
        _, *terms = _gather_terms(ctx.target, table.for_derivatives(call, [True]), origin, moved)
        sums = [(partial * term).sum(0) for partial, term in zip(partials, terms, strict=True)]
        return None, *scatter(sums, chosen)

    @staticmethod
    def vmap(
        info: Any,
        dims: Sequence[Any],
        target: Target,
        call: Call,
        origin: Any,
        *tensors: torch.Tensor,
    ) -> tuple[tuple[torch.Tensor, ...], tuple[int | None, ...]]:
        """Sends the whole batch as one exchange, with its axis first on every rank."""
        row = table.TABLE[call.collective]
        operands, new_dims = [], []
        for tensor, dim in zip(tensors, dims[3:], strict=True):
            # One `axis` serves all of a call's tensors, so if it is used all must be batched.
            if dim is None and (row.splits or row.joins):
                tensor, dim = tensor.expand(info.batch_size, *tensor.shape), 0
            if dim is not None:
                tensor, dim = tensor.movedim(dim, 0), 0
            operands.append(tensor[:, None] if row.joins and tensor.ndim == 1 else tensor)
            new_dims.append(dim)
        return _Collective.apply(target, table.batched(call), origin, *operands), (None, *new_dims)


class _Started(_Collective):
    """Records a call whose results another thread will write. They take the origin's place."""

    @staticmethod
    def forward(
        target: Target, call: Call, results: Any, *tensors: torch.Tensor
    ) -> tuple[Any, ...]:
        return tuple(results)


def scatter(values: Sequence[torch.Tensor], chosen: Sequence[bool]) -> tuple[Any, ...]:
    """Puts `values` where `chosen` is true, and None elsewhere."""
    remaining = iter(values)
    return tuple(next(remaining) if one else None for one in chosen)


def _gather_terms(
    target: Target, call: Call, origin: torch.Tensor, tensors: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor]:
    """Returns the gather's number, and then a stack for each tensor."""
    terms = [tensor[None] for tensor in tensors]
    results: Sequence[torch.Tensor] = _Collective.apply(
        target, table.gather_terms(call), origin, *terms
    )
    return results


def _partials(
    ctx: Any, call: Call, chosen: Sequence[bool]
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The derivative of this rank's result by each rank's term, stacked by rank.

    Also returns the number of the call that gathered the terms, whose derivatives travel next.
    """
    saved = list(itertools.compress(ctx.saved_tensors, chosen))
    number, *stacks = _gather_terms(ctx.target, call, ctx.number, saved)
    if call.op is Op.PROD:
        return [_products_before(s) * _products_before(s.flip(0)).flip(0) for s in stacks], number
    if call.op not in _EXTREMES:
        raise TypeError(f"The {call.op.name.lower()!r} of the ranks has no derivative.")
    pick = _EXTREMES[call.op]
    winners = [(stack == pick(stack, 0)).to(stack.dtype) for stack in stacks]
    return [winner / winner.sum(0) for winner in winners], number


def _products_before(stack: torch.Tensor) -> torch.Tensor:
    """Each term's product of the earlier ones. Dividing the whole product would fail at zeros."""
    return torch.cat([torch.ones_like(stack[:1]), stack[:-1]]).cumprod(0)
