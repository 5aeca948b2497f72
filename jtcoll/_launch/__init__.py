"""Starts ranks and watches over them. Importing this loads neither Torch nor JAX."""

from jtcoll._launch.call import spawn

__all__ = ["spawn"]
