"""Sharing arrays and meshes between JAX and Torch. Importing this imports JAX, but not DTensor."""

from jtcoll._interop.convert import to_jax, to_torch
from jtcoll._interop.mesh import to_device_mesh, to_jax_mesh

__all__ = ["to_device_mesh", "to_jax", "to_jax_mesh", "to_torch"]
