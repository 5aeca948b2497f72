"""Runs a Mosaic GPU kernel on CPU tensors, with a thread for each block.

A jaxpr is translated once into Python closures over NumPy arrays, so whatever is missing is
refused before anything runs. A ref is a view of the tensor's own memory.
"""

from jtcoll.mosaic._interpreter.grid import Interpreter

__all__ = ["Interpreter"]
