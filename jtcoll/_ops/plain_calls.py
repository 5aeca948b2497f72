"""Calls on plain Torch tensors that nothing observes, which need none of Torch's rules.

C++ checks them. Whatever is unusual or wrong is declined, with None, before anything is sent.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jtcoll._compat import torch_state
from jtcoll._core import table
from jtcoll._core.call import Call
from jtcoll._core.native import cpu
from jtcoll._core.tree import flatten
from jtcoll._group import Group
from jtcoll._ops import pairing

Leaves = tuple[Any, ...]


class _Layout(NamedTuple):
    to_travel: Callable[[Sequence[Any]], Leaves]  # Reorders leaves from the outline's order.
    to_outline: Callable[[Sequence[Any]], Leaves]
    tag: str


def attempt(group: Group, call: Call, x: Any, out: Any) -> Any:
    """Takes a tensor, or a pytree of them in built-in containers, such as a state dict."""
    if isinstance(x, torch.Tensor):
        results = attempt_leaves(group, call, (x,), None if out is None else (out,))
        return results and results[0]
    opened = cpu.open_tree(x)
    if opened is None or not opened[1]:  # With no leaves, it may be for JAX.
        return None
    outline, leaves = opened
    layout = _layout_of(outline, len(leaves))
    inputs = layout.to_travel(leaves)
    outputs = inputs if out is x else None
    if out is not None and out is not x:
        opened = cpu.open_tree(out)
        if opened is None or opened[0] != outline:
            return None
        outputs = layout.to_travel(opened[1])
    results = attempt_leaves(group, tagged(call, layout.tag), inputs, outputs)
    if results is None:
        return None
    if out is not None:
        return out
    return cpu.build_tree(outline, layout.to_outline(results))


def attempt_leaves(
    group: Group, call: Call, inputs: Leaves, out: Leaves | None
) -> Sequence[Any] | None:
    results = None
    if group._shortcut is not None and not (inputs and getattr(inputs[0], "is_cuda", False)):
        results = cpu.try_leaves(group, call, inputs, out)
    if results is not None or not inputs or torch_state.is_in_transform():
        return results
    is_single = len(inputs) == 1
    if is_single and group._repeats:
        result = cpu.try_repeat(group, call, inputs[0], out and out[0])
        if result is not None:
            return (result,)
    outputs = cpu.try_outputs(call, inputs, out, group.rank, group.size)
    if outputs is not None:
        group._run(call, inputs, outputs)
        if out is not None:
            torch_state.increment_version(outputs)
        if is_single:
            group._executor.remember(call, inputs[0], outputs[0])
    return outputs


def tagged(call: Call, tag: str) -> Call:
    return table.tagged(call, tag) if tag else call


@functools.lru_cache(maxsize=32)
def _layout_of(outline: tuple[object, ...], count: int) -> _Layout:
    """A pytree comes back at every step, and Python takes longer to open it than C++ to send it."""
    order, structure = flatten(cpu.build_tree(outline, list(range(count))))
    inverse = sorted(range(count), key=order.__getitem__)
    return _Layout(_picker(order), _picker(inverse), pairing.tag_of(structure, structure.paths()))


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Leaves]:
    return operator.itemgetter(*indices) if len(indices) > 1 else tuple
