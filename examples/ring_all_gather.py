"""A ring all-gather in one Mosaic GPU kernel, with remote semaphores.

    jtcoll run -n 2 examples/ring_all_gather.py

It runs on GPUs if there are any, and otherwise on CPU tensors. docs/kernels.md explains it.
"""

import jax
import torch
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import jtcoll
from jtcoll import mosaic

BLOCKS = 2  # Each block runs a ring of its own, over its share of the columns.
TILE = 256  # The elements that a block moves at a time. A multiple of its 128 lanes.
FILLED, EMPTIED = 0, 1  # A block's two counters.


@mosaic.torch_kernel
def ring_kernel(x, own_rows, right_rows, counters, *, rank):
    size, share = len(counters), x.shape[0] // BLOCKS
    left, right = (rank - 1) % size, (rank + 1) % size

    def body(x, own_rows, right_rows, counters, out):
        block = lax.axis_index("block")

        def counter(owner, which):
            return counters[owner].at[block, which]

        def copy(source, target):
            @pl.loop(0, share // TILE)
            def _(tile):
                columns = pl.ds(block * share + tile * TILE, TILE)
                target[columns] = source[columns]

        # Each step passes the newest row to the right, and takes one from the left.
        copy(x, out.at[rank])
        for step in range(size - 1):
            sent, received = (rank - step) % size, (left - step) % size
            copy(out.at[sent], right_rows.at[sent])
            mosaic.signal(counter(right, FILLED))
            mosaic.wait(counter(rank, FILLED), timeout=60)
            copy(own_rows.at[received], out.at[received])

        # The next call must not overwrite rows that the right neighbour is still reading.
        mosaic.signal(counter(left, EMPTIED))
        mosaic.wait(counter(rank, EMPTIED), timeout=60)

    out_type = jax.ShapeDtypeStruct(own_rows.shape, x.dtype)
    kernel = plgpu.kernel(body, out_type=out_type, grid=(BLOCKS,), grid_names=("block",))
    return kernel(x, own_rows, right_rows, counters)


class RingAllGather:
    """Gathers every rank's vector of `length` elements into the rows of a matrix."""

    def __init__(self, length, dtype, device):
        if length % (BLOCKS * TILE):
            raise ValueError(f"length must be a multiple of {BLOCKS * TILE}, got {length}.")
        self.rank, size = jtcoll.world().rank, jtcoll.world().size
        self.own_rows = jtcoll.symmetric_empty((size, length), dtype, device=device)
        self.right_rows = jtcoll.peer_view(self.own_rows, (self.rank + 1) % size)
        counters = jtcoll.Semaphore(BLOCKS * 2, device=device).tensor.view(BLOCKS, 2)
        self.counters = [jtcoll.peer_view(counters, rank) for rank in range(size)]

    def __call__(self, x):
        return ring_kernel(x, self.own_rows, self.right_rows, self.counters, rank=self.rank)


def main():
    group = jtcoll.init_from_jax()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    all_gather = RingAllGather(1024, torch.float32, device)
    rows = all_gather(torch.full((1024,), float(group.rank), device=device))
    mosaic.synchronize()  # On a GPU, this is where a timeout is raised.
    assert all((rows[rank] == rank).all() for rank in range(group.size))
    print(f"rank {group.rank} gathered {rows[:, 0].tolist()} on {device}")
    jtcoll.shutdown()


if __name__ == "__main__":
    main()
