"""All-reduce, add a residual, and normalise each row, in one launch.

A block takes a whole row in one of `staging`'s rounds, so a row may have at most `plan.depth`
tiles. The sum of the last tile stays in registers until the block has the row's norm. Earlier ones
are read back from `total`, since with eight ranks they would spill.

The words are `x`, `residual`, `weight`, `normed`, `total`, the number of rows, the number of
elements in a row, and `signature`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jtcoll_kernels.mosaic.support import kernel, reduction, staging, tiles, words
from jtcoll_kernels.mosaic.support.emit import Ref
from jtcoll_kernels.mosaic.support.plan import Plan, Section, repeat
from jtcoll_kernels.mosaic.support.tiles import Rows

_WORDS = 8


def build(plan: Plan, dtype: np.dtype[Any], eps: float) -> kernel.Kernel:
    length = tiles.length(dtype)

    def body(*refs: Ref) -> None:
        *addresses, rows, count, signature = refs[:_WORDS]
        x, residual, weight, normed, total = (Rows(word, count, dtype) for word in addresses)
        mailboxes, counters = plan.by_section(refs[_WORDS:])
        block, width = lax.axis_index(kernel.BLOCK_AXIS), words.read(count)
        last = words.read(count, unit=length) - 1  # The number of a row's last tile.

        def run_row(number: jax.Array) -> None:
            row = number * plan.blocks + block

            def send(tile: jax.Array) -> None:
                step, value = staging.Step(row, plan, mailboxes, block, tile), x.load(tile, row)
                for peer in plan.peers:
                    step.send(value, peer)

            def add_up(tile: jax.Array) -> jax.Array:
                step = staging.Step(row, plan, mailboxes, block, tile)
                parts = staging.contributions(plan, step, x.load(tile, row))
                reduced = reduction.reduce("sum", parts)
                value = reduction.reduce("sum", [reduced, residual.load(tile, row)])
                total.store(value, tile, row)
                return value

            def add_squares(tile: jax.Array, earlier: jax.Array) -> jax.Array:
                return earlier + _square_sum(add_up(tile), None)

            repeat(last + 1, send)
            plan.meet(counters, block, signature)
            squares = lax.fori_loop(jnp.int32(0), last, add_squares, jnp.float32(0))
            kept = add_up(last)
            squares += _square_sum(kept, width - last * length)
            scale = lax.rsqrt(squares / width.astype(jnp.float32) + eps)

            def normalise(tile: jax.Array, value: jax.Array) -> None:
                scaled = value.astype(jnp.float32) * scale * weight.load(tile).astype(jnp.float32)
                normed.store(scaled.astype(dtype), tile, row)

            normalise(last, kept)
            repeat(last, lambda tile: normalise(tile, total.load(tile, row)))
            plan.meet(counters, block, signature)

        repeat(plan.own_steps(words.read(rows), block), run_row)

    sections = [Section.MAILBOXES, Section.COUNTERS]
    return plan.define("all_reduce_rms_norm", body, [words.TYPE] * _WORDS, sections, dtype)


def _square_sum(tile: jax.Array, valid: jax.Array | None) -> jax.Array:
    """Returns the sum of the squares of a tile's first `valid` elements, or of them all."""
    values = tile.astype(jnp.float32)
    if valid is not None:
        index = plgpu.broadcasted_iota(jnp.int32, tile.shape, 0, layout=tiles.layout_of(tile))
        values = jnp.where(index < valid, values, 0)
    return jnp.sum(values * values)
