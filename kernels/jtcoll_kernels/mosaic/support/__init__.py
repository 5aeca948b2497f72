"""What the kernels share.

An operation that Pallas lacks is a frozen dataclass passed to `plgpu.inline_mgpu`. Calling it
emits GPU code, and an interpreter recognises it by its type.
"""
