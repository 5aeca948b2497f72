"""Sharing arrays and meshes between JAX and Torch. Importing this imports JAX."""

from jtcoll._interop.convert import to_jax, to_torch

__all__ = ["to_jax", "to_torch"]
