"""Adds to a counter, after the stream's earlier work.

The arguments are the counters, which may be a peer's, and the words `slot` and `inc`.
"""

import jax
import jax.numpy as jnp

from jtcoll_kernels.mosaic.support import kernel, sync, words
from jtcoll_kernels.mosaic.support.emit import Ref


def build(slots: int) -> kernel.Kernel:
    def body(counters: Ref, slot: Ref, inc: Ref) -> None:
        sync.signal(counters.at[words.read(slot)], words.read(inc))

    counters = jax.ShapeDtypeStruct((slots,), jnp.int32)
    return kernel.define("semaphore_signal", body, [counters, *[words.TYPE] * 2])
