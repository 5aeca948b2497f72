"""Holds the stream until a counter reaches a value, or a deadline passes.

The arguments are the counters, and the words `slot`, `value` and `timeout_ms`.
"""

import jax
import jax.numpy as jnp

from jtcoll_kernels.mosaic.support import kernel, sync, words
from jtcoll_kernels.mosaic.support.emit import Ref


def build(slots: int, decrement: bool) -> kernel.Kernel:
    def body(counters: Ref, slot: Ref, value: Ref, timeout_ms: Ref) -> None:
        sync.wait(
            counters.at[words.read(slot)],
            words.read(value),
            decrement=decrement,
            timeout_ms=words.read(timeout_ms),
        )

    counters = jax.ShapeDtypeStruct((slots,), jnp.int32)
    return kernel.define("semaphore_wait", body, [counters, *[words.TYPE] * 3])
