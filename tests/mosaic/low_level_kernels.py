"""Kernels written against Mosaic GPU's MLIR layer. Shared with tests/gpu.

Each takes the builder to use: `mgpu.as_gpu_kernel` or `mgpu.as_torch_gpu_kernel`.
"""

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref

from jtcoll_kernels.mosaic.support.emit import i32

_ONE = jax.ShapeDtypeStruct((1,), jnp.int32)


def _build(build, body, out_shape=(), inout_shape=()):
    with mlir.make_ir_context(), ir.Location.unknown():
        return build(body, (1, 1, 1), (128, 1, 1), (), out_shape, (), inout_shape=inout_shape)


def increment(build=mgpu.as_gpu_kernel):
    def body(ctx, counter, _):
        first = [mgpu.c(0, ir.IndexType.get())]
        mgpu.warpgroup_barrier()
        value = memref.load(counter, first)
        mgpu.warpgroup_barrier()
        memref.store(arith.addi(value, i32(1)), counter, first)

    return _build(build, body, inout_shape=_ONE)


def device_id(build=mgpu.as_gpu_kernel):
    def body(ctx, out, _):
        memref.store(ctx.device_id(), out, [mgpu.c(0, ir.IndexType.get())])

    return _build(build, body, out_shape=_ONE)


def remote_semaphore(build=mgpu.as_gpu_kernel):
    """Of two devices, d is sent 10 + d and takes 1 + d, which leaves 9 only if both are right."""

    def body(ctx, counter, _):
        own = ctx.device_id()
        other = arith.xori(own, i32(1))
        theirs = mgpu.SemaphoreRef(mgpu.utils.memref_ptr(ctx.to_remote(counter, other)))
        theirs.signal(arith.addi(other, i32(10)))
        mgpu.SemaphoreRef(mgpu.utils.memref_ptr(counter)).wait(arith.addi(own, i32(1)))

    return _build(build, body, inout_shape=_ONE)
