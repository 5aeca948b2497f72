"""Pytrees of Torch tensors in built-in containers, such as state dicts, by the native shortcut.

One comes back at every step, and taking it apart in Python costs more than sending it. So the
order and the paths of its leaves are worked out once for each outline.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jtcoll import _tree
from jtcoll._engines.protocol import Call
from jtcoll._group import Group
from jtcoll._native import cpu
from jtcoll._ops import table


class _Layout(NamedTuple):
    order: list[int]  # For each leaf in the order of travel, its place in the outline.
    inverse: list[int]
    tag: str


def attempt(group: Group, call: Call, x: Any, out: Any) -> Any:
    """Returns the result, or None to decline, having sent nothing."""
    opened = cpu.open_tree(x)
    if opened is None or not opened[1]:  # With no leaves, it may be for JAX.
        return None
    outline, leaves = opened
    layout = _layout_of(outline, len(leaves))
    inputs = [leaves[index] for index in layout.order]
    outputs = inputs if out is x else None
    if out is not None and out is not x:
        opened = cpu.open_tree(out)
        if opened is None or opened[0] != outline:
            return None
        outputs = [opened[1][index] for index in layout.order]
    results = cpu.try_leaves(group, tagged(call, layout.tag), inputs, outputs)
    if results is None:
        return None
    if out is not None:
        return out
    return cpu.build_tree(outline, [results[index] for index in layout.inverse])


def tag_of(paths: Sequence[str]) -> str:
    """What ranks compare of a pytree. A bare array or a flat sequence has nothing, as in C++."""
    if paths == [""] or all(path == f"[{i}]" for i, path in enumerate(paths)):
        return ""
    return "x" + "\nx".join(paths)


def tagged(call: Call, tag: str) -> Call:
    return table.tagged(call, tag) if tag else call


@functools.lru_cache(maxsize=32)
def _layout_of(outline: tuple[object, ...], count: int) -> _Layout:
    order, structure = _tree.flatten(cpu.build_tree(outline, list(range(count))))
    return _Layout(order, sorted(range(count), key=order.__getitem__), tag_of(structure.paths()))
