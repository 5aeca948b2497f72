"""Takes a user's pytree apart, and hands its leaves to the rules of their framework."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from jtcoll import _group, _tree
from jtcoll._engines.protocol import Call, Collective
from jtcoll._group import Group
from jtcoll._ops import table, targets, torch_rules

T = TypeVar("T")


def apply(collective: Collective, x: T, group: Group | None, out: Any, **arguments: Any) -> T:
    """torch.compile traces this function, and those that it calls before the Torch rules."""
    call = table.make_call(collective, _group.resolve(group).size, **arguments)
    leaves, structure = _tree.flatten(x)
    paths = structure.paths()
    # A bare array or a flat sequence has no tag, as in the native shortcut.
    if paths != [""] and paths != [f"[{i}]" for i in range(len(paths))]:
        call = table.tagged(call, "\n".join([f"x{path}" for path in paths]))

    results: Sequence[Any]
    if _is_for_jax(call, leaves, paths):
        from jtcoll._ops import jax_rules

        if out is not None:
            raise TypeError(
                "out= takes Torch tensors only, as jtcoll never writes into a JAX array. Leave it "
                "unset, and use the result."
            )
        results = jax_rules.run(targets.target_of(group), call, leaves, paths)
        return cast(T, structure.unflatten(results))

    outputs = None
    if out is not None:
        outputs = leaves if out is x else _leaves_of_out(out, paths)
    if torch.compiler.is_dynamo_compiling():
        from jtcoll._ops import torch_compile

        results = torch_compile.run(targets.target_of(group), call, leaves, outputs, paths)
    else:
        results = torch_rules.run(_group.resolve(group), call, leaves, outputs, paths)
    return cast(T, structure.unflatten(results) if out is None else out)


def _leaves_of_out(out: Any, paths: Sequence[str]) -> list[Any]:
    leaves, structure = _tree.flatten(out)
    if structure.paths() != paths:
        raise ValueError(
            f"out must have the structure of x, but its leaves are at {structure.paths()} "
            f"and those of x at {paths}."
        )
    return leaves


def jax_is_tracing() -> bool:
    """Whether a JAX transform is running, which must record even a call that has no arrays."""
    return "jax" in sys.modules and _jax_trace_test()()


@functools.cache
def _jax_trace_test() -> Callable[[], bool]:
    from jtcoll._compat import jax_primitives

    return jax_primitives.is_tracing


def _is_for_jax(call: Call, leaves: Sequence[Any], paths: Sequence[str]) -> bool:
    """Raises unless the leaves are all Torch's or all JAX's."""
    if not leaves:
        return not torch.compiler.is_dynamo_compiling() and jax_is_tracing()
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
