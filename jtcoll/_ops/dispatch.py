"""Takes a user's pytree apart, and hands its leaves to the rules of their framework."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from jtcoll import _group, _tree
from jtcoll._compat import torch_state
from jtcoll._engines.protocol import Call, Collective
from jtcoll._group import Group
from jtcoll._native import cpu
from jtcoll._ops import table, targets, torch_rules

T = TypeVar("T")


def apply(collective: Collective, x: T, group: Group | None, out: Any, **arguments: Any) -> T:
    """torch.compile traces this function, and those that it calls before the Torch rules."""
    call = table.make_call(collective, _group.resolve(group).size, **arguments)
    if type(x) is dict and (out is None or out is x) and torch_state.is_unobserved():
        result = _try_flat_dict(_group.resolve(group), call, cast(Any, x), in_place=out is x)
        if result is not None:
            return cast(T, result)
    leaves, structure = _tree.flatten(x)
    paths = structure.paths()
    if not _is_flat(paths):
        call = table.tagged(call, _tag_of(paths))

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
        results = _run_eagerly(_group.resolve(group), call, leaves, outputs, paths)
    return cast(T, structure.unflatten(results) if out is None else out)


def _tag_of(paths: Sequence[str]) -> str:
    return "x" + "\nx".join(paths)


def _try_flat_dict(
    group: Group, call: Call, x: dict[Any, Any], *, in_place: bool
) -> dict[Any, Any] | None:
    """A state dict comes back at every step, and taking it apart costs more than sending it."""
    layout = _layout_of(tuple(x))
    if layout is None:
        return None
    names, tag = layout
    leaves = [x[name] for name in names]
    call = table.tagged(call, tag)
    results = cpu.shortcut_leaves(group, call, leaves, leaves if in_place else None)
    if results is None:
        return None
    return x if in_place else x | dict(zip(names, results, strict=True))


@functools.lru_cache(maxsize=32)
def _layout_of(keys: tuple[Any, ...]) -> tuple[list[str], str] | None:
    """The order and the tag of a flat dict. Other keys can be equal and yet print differently."""
    if set(map(type, keys)) != {str}:
        return None
    names, structure = _tree.flatten({key: key for key in keys})
    return names, _tag_of(structure.paths())


def _is_flat(paths: Sequence[str]) -> bool:
    """A bare array or a flat sequence has no tag, as in the native shortcut."""
    return paths == [""] or all(path == f"[{i}]" for i, path in enumerate(paths))


def _run_eagerly(
    group: Group, call: Call, leaves: list[Any], outputs: list[Any] | None, paths: Sequence[str]
) -> Sequence[Any]:
    if torch_state.is_unobserved():
        results: list[Any] | None = cpu.shortcut_leaves(group, call, leaves, outputs)
        if results is not None:
            return results
    return torch_rules.run(group, call, leaves, outputs, paths)


def _leaves_of_out(out: Any, paths: Sequence[str]) -> list[Any]:
    leaves, structure = _tree.flatten(out)
    if structure.paths() != paths:
        raise ValueError(
            f"out must have the structure of x, but its leaves are at {structure.paths()} "
            f"and those of x at {paths}."
        )
    return leaves


def _is_tracing_if_loaded() -> bool:
    global jax_is_tracing
    if "jax" not in sys.modules:
        return False
    from jtcoll._compat import jax_primitives

    jax_is_tracing = jax_primitives.is_tracing  # Later barriers skip this function.
    return jax_is_tracing()


# Whether a JAX transform is running, which must record even a call that has no arrays.
jax_is_tracing: Callable[[], bool] = _is_tracing_if_loaded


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
