"""Takes a user's pytree apart, and hands its leaves to the rules of their framework."""

from typing import Any, TypeVar

import torch

from jtcoll import _group, _tree
from jtcoll._engines.protocol import Collective
from jtcoll._group import Group
from jtcoll._ops import table, torch_rules

T = TypeVar("T")


def apply(collective: Collective, x: T, group: Group | None, out: Any, **arguments: Any) -> T:
    group = _group.resolve(group)
    call = table.make_call(collective, group.size, **arguments)
    leaves, structure = _tree.flatten(x)
    paths = structure.paths()
    # A bare array or a flat sequence has no tag, as in the native shortcut.
    if paths != [""] and paths != [f"[{i}]" for i in range(len(paths))]:
        call = call._replace(tag="\n".join(f"x{path}" for path in paths))
    for leaf, path in zip(leaves, paths, strict=True):
        if not isinstance(leaf, torch.Tensor):
            raise TypeError(
                f"x{path} is a {type(leaf).__name__}, and {collective.name.lower()} takes arrays. "
                "Wrap it with torch.as_tensor."
            )
    if out is None:
        result: T = structure.unflatten(torch_rules.run(group, call, leaves, None, paths))
        return result

    outputs = leaves
    if out is not x:
        outputs, out_structure = _tree.flatten(out)
        if out_structure.paths() != paths:
            raise ValueError(
                f"out must have the structure of x, but its leaves are at {out_structure.paths()} "
                f"and those of x at {paths}."
            )
    torch_rules.run(group, call, leaves, outputs, paths)
    result = out
    return result
