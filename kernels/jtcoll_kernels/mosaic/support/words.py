"""Integers passed to a kernel by value.

Every argument of a Mosaic kernel is a pointer. A word is a pointer that is never followed: its
bits are the integer. So a new length or address needs neither a compile nor a copy to the GPU.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith

from jtcoll_kernels.mosaic.support import emit
from jtcoll_kernels.mosaic.support.emit import REF, SCALAR, Ref, Value

TYPE = jax.ShapeDtypeStruct((1,), jnp.int32)

# The compiler takes the low 8 bits of every argument to be zero.
SHIFT = 8


def read(word: Ref, *, unit: int = 1) -> jax.Array:
    """Returns a word as an int32, in whole `unit`s, rounded up."""
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR)
    value: jax.Array = plgpu.inline_mgpu(arg_types=(REF,), return_type=result)(Read(unit))(word)
    return value


def emit_value(word: Value) -> Value:
    """Emits the 64 bits of a word."""
    return arith.shrui(emit.address_of(word), emit.i64(SHIFT))


@dataclasses.dataclass(frozen=True)
class Read:
    unit: int

    def __call__(self, _: Any, word: Value) -> Any:
        rounded = arith.addi(emit_value(word), emit.i64(self.unit - 1))
        units = emit.narrow(arith.divui(rounded, emit.i64(self.unit)))
        return mgpu.FragmentedArray.splat(units, (), is_signed=True)
