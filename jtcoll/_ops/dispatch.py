"""Takes a user's pytree apart, and hands its leaves to the rules of their framework."""

import sys
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch

from jtcoll import _group, _tree
from jtcoll._engines.protocol import Call, Collective
from jtcoll._group import Group
from jtcoll._ops import table, targets, torch_rules

T = TypeVar("T")


def apply(collective: Collective, x: T, group: Group | None, out: Any, **arguments: Any) -> T:
    given, group = group, _group.resolve(group)
    call = table.make_call(collective, group.size, **arguments)
    leaves, structure = _tree.flatten(x)
    paths = structure.paths()
    # A bare array or a flat sequence has no tag, as in the native shortcut.
    if paths != [""] and paths != [f"[{i}]" for i in range(len(paths))]:
        call = call._replace(tag="\n".join(f"x{path}" for path in paths))
    if _is_for_jax(call, leaves, paths):
        from jtcoll._ops import jax_rules

        if out is not None:
            raise TypeError(
                "out= takes Torch tensors only, as jtcoll never writes into a JAX array. Leave it "
                "unset, and use the result."
            )
        results = jax_rules.run(targets.target_of(given), call, leaves, paths)
        return cast(T, structure.unflatten(results))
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


def jax_is_tracing() -> bool:
    """Whether a JAX transform is running, which must record even a call that has no arrays."""
    if "jax" not in sys.modules:
        return False
    from jtcoll._compat import jax_primitives

    return jax_primitives.is_tracing()


def _is_for_jax(call: Call, leaves: Sequence[Any], paths: Sequence[str]) -> bool:
    """Raises unless the leaves are all Torch's or all JAX's."""
    if not leaves:
        return not torch.compiler.is_compiling() and jax_is_tracing()
    of_torch = [isinstance(leaf, torch.Tensor) for leaf in leaves]
    if all(of_torch):
        return False
    jax = sys.modules.get("jax")
    for leaf, path, is_tensor in zip(leaves, paths, of_torch, strict=True):
        if not is_tensor and (jax is None or not isinstance(leaf, jax.Array)):
            raise TypeError(
                f"x{path} is a {type(leaf).__name__}, and {call.collective.name.lower()} takes "
                "arrays. Wrap it with torch.as_tensor or jax.numpy.asarray."
            )
    if any(of_torch):
        raise TypeError(
            f"x{paths[of_torch.index(True)]} is a Torch tensor and x{paths[of_torch.index(False)]} "
            "a JAX array. Make a call for each, or pass jtcoll.to_jax(x) or jtcoll.to_torch(x)."
        )
    return True
