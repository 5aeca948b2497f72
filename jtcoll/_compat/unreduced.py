"""How JAX stores partial results.

Up to 0.11 they are an ordinary array's shards. From 0.12 a private class wraps an array that has a
leading dimension for each unreduced mesh axis.
"""

from typing import Any

import jax
from jax._src import array as _array
from jax.sharding import NamedSharding, PartitionSpec

_Wrapper: Any = getattr(_array, "UnreducedArray", None)


def extra_dims(sharding: NamedSharding) -> int:
    """How many leading dimensions of size 1 a stored shard has."""
    return 0 if _Wrapper is None else len(sharding.spec.unreduced)


def stored_shard(array: Any) -> jax.Array:
    """This process's shard as it is stored. The wrapper's own `addressable_data` copies it."""
    stored = array._lo_val if type(array) is _Wrapper else array
    shard: jax.Array = stored.addressable_data(0)
    return shard


def assemble(
    shape: tuple[int, ...], dtype: Any, sharding: NamedSharding, shards: list[jax.Array]
) -> jax.Array:
    """The inverse of `stored_shard`. A process outside the mesh gives no shard."""
    if not extra_dims(sharding):
        return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=dtype)
    mesh, spec = sharding.mesh, sharding.spec
    axes = [name for name in mesh.axis_names if name in spec.unreduced]
    stored = jax.make_array_from_single_device_arrays(
        (*(mesh.shape[name] for name in axes), *shape),
        NamedSharding(mesh, PartitionSpec(*axes, *spec.partitions)),
        shards,
        dtype=dtype,
    )
    aval = jax.core.ShapedArray(shape, dtype, sharding=NamedSharding(mesh.abstract_mesh, spec))
    array: jax.Array = _Wrapper(aval, stored)
    return array
