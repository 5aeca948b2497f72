"""Mosaic GPU kernels, one a file. `support/` holds what they share.

Each file has a function `build`, which returns one rank's `Kernel`. The same kernel is compiled
for CUDA tensors and interpreted for CPU tensors.
"""
