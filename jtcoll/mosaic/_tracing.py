"""Traces a kernel. The interpreter and the compiler start from the same jaxpr."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jtcoll._compat import mosaic_jaxpr

_NAMES = """
    bool uint8 uint16 uint32 uint64 int8 int16 int32 int64
    float8_e4m3fn float8_e5m2 float16 bfloat16 float32 float64
"""
NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): jnp.dtype(name) for name in _NAMES.split()
}
TORCH_DTYPES = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}


class Traced(NamedTuple):
    name: str
    jaxpr: Any
    argument_types: Sequence[jax.ShapeDtypeStruct]
    result_tree: Any


def trace(
    name: str,
    function: Callable[..., Any],
    types: Sequence[jax.ShapeDtypeStruct],
    *,
    as_refs: bool = False,
) -> Traced:
    """Traces a function of arrays. Its kernel may write to them, as it could to tensors."""

    def with_refs(*arguments: jax.Array) -> Any:
        return function(*map(jax.new_ref, arguments))

    try:
        staged = jax.make_jaxpr(with_refs if as_refs else function, return_shape=True)
        jaxpr, results = staged(*types)
    except ValueError as error:
        if as_refs or not mosaic_jaxpr.needs_refs(error):
            raise
        return trace(name, function, types, as_refs=True)
    return Traced(name, jaxpr, types, jax.tree.structure(results))


def not_one_kernel(name: str, problem: str) -> ValueError:
    return ValueError(
        f"{name} must launch exactly one Mosaic GPU kernel on its arguments and do nothing else, "
        f"but it {problem}. Do any other work in Torch, before or after the call."
    )
