"""An eager call on one ordinary JAX array, which needs none of JAX's rules.

It is a plain call on a view. Whatever is unusual or wrong is declined, as `plain_calls` does.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jtcoll._compat import versions
from jtcoll._core.call import Call
from jtcoll._group import Group
from jtcoll._interop import local
from jtcoll._ops import operands, plain_calls

# Those that the engines know, and that JAX has whatever `jax_enable_x64` says.
_DTYPES = frozenset(map(jnp.dtype, ("float32", "bfloat16", "float16", "int32", "uint8", "bool")))

versions.warn_if_untested()  # JAX may have been imported after the program first used jtcoll.


def attempt(group: Group, call: Call, x: Any) -> jax.Array | None:
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer) or operands.jax_is_tracing():
        return None
    if x.dtype not in _DTYPES or x.is_deleted() or len(devices := x.sharding.device_set) > 1:
        return None
    (device,) = devices
    results = plain_calls.attempt_leaves(group, call, (local.view_of(x, device),), None)
    # Nothing else has the result, so nothing can resize it.
    return None if results is None else local.tensor_to_array(results[0], None, device, hold=False)
