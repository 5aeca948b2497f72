"""How Pallas lays out the jaxpr of a kernel. None of it is public."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax._src import debugging, state
from jax.extend import core

# Primitives that only call a jaxpr, with the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
KERNEL = "mpmd_map"
OTHER_KERNELS = ("pallas_call", "core_map", "run_state", "mosaic_gpu_p")
INLINE = ("inline_mgpu_p", "inline_mgpu")  # Renamed in 0.12.

WRITES_NEED_REFS = jax.__version_info__ >= (0, 12)


def needs_refs(error: Exception) -> bool:
    """From 0.12 on, a kernel may write to an argument only if that is a jax.Ref."""
    return isinstance(error, ValueError) and "which was passed as an array" in str(error)


class Opened(NamedTuple):
    binders: Sequence[core.Var]
    constants: Sequence[Any]  # The values of the first binders.
    equations: Sequence[core.JaxprEqn]
    results: Sequence[Any]


def open_jaxpr(jaxpr: Any, arguments: int) -> Opened:
    """Opens a jaxpr, closed or not, that is given this many arguments."""
    constants = getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    binders = [*jaxpr.constvars, *jaxpr.invars]
    return Opened(
        binders, () if arguments == len(binders) else constants, jaxpr.eqns, jaxpr.outvars
    )


def kernel_of(equation: core.JaxprEqn) -> tuple[Any, Any]:
    """Returns the body and the mesh of a KERNEL. The body takes its operands, then its results."""
    [body], [mesh] = equation.params["jaxprs"], equation.params["meshes"]
    return body, mesh


def allocations_of(equation: core.JaxprEqn) -> list[Any]:
    """Returns the types of the refs that a run_scoped allocates, after its operands."""
    binders = open_jaxpr(equation.params["jaxpr"], 0).binders
    return [binder.aval for binder in binders[len(equation.invars) :]]


def loop_of(equation: core.JaxprEqn) -> tuple[Any, int, Any, int]:
    """Returns a while's condition and body, each with its count of leading constants."""
    params = equation.params
    return (
        params["cond_jaxpr"],
        params["cond_nconsts"],
        params["body_jaxpr"],
        params["body_nconsts"],
    )


def access_transforms(equation: core.JaxprEqn, leaves: Sequence[Any]) -> Sequence[Any]:
    """Returns the transforms of a get, swap or load, built around `leaves`."""
    transforms: Sequence[Any] = equation.params["tree"].unflatten(leaves)
    return transforms


def inline_of(
    equation: core.JaxprEqn, operands: Sequence[Any]
) -> tuple[Any, list[Sequence[Any] | None]]:
    """Returns an INLINE's function, and each argument's transforms (None for an array)."""
    count = equation.params["pytree_args"].num_leaves
    transforms = equation.params["pytree_ref_transforms"].unflatten(operands[count:])
    return equation.params["mgpu_fn"], transforms


def transform_kind(transform: Any) -> str:
    """Returns "index", "reshape" or "transpose", or else the name of the transform's class."""
    name = type(transform).__name__
    kinds = {"NDIndexer": "index", "ReshapeTransform": "reshape", "TransposeTransform": "transpose"}
    return kinds.get(name, name)


def format_debug_print(equation: core.JaxprEqn, operands: Sequence[Any]) -> str:
    """Returns the line that a debug_print prints."""
    params = equation.params
    args, _ = debugging.merge_callback_args(params["in_tree"], operands, params["static_args"])
    line: str = params["fmt"].format(*args)
    return line


def memory_space_of(ref: Any) -> str | None:
    """Returns "gmem", "smem" and so on, or None if this is not a ref or a view of one."""
    while isinstance(ref, state.TransformedRef):
        ref = ref.ref
    aval = getattr(ref, "aval", None)
    return str(aval.memory_space or "gmem") if isinstance(aval, state.AbstractRef) else None
