"""Each collective kernel, with inputs for it and the right results. Shared with tests/gpu."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from jtcoll_kernels.mosaic import (
    all_gather,
    all_reduce_one_shot,
    all_reduce_two_shot,
    all_to_all,
    broadcast,
    permute,
    reduce_scatter,
)

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int32)

_COMBINE = {
    "sum": torch.add,
    "mean": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "xor": torch.bitwise_xor,
}


def reduce(values, op):
    """In rank order, with narrow floats in float32."""
    dtype = values[0].dtype
    wide = [value.float() for value in values] if dtype in (torch.half, torch.bfloat16) else values
    total = functools.reduce(_COMBINE[op], wide)
    return (total / torch.full_like(total, len(values)) if op == "mean" else total).to(dtype)


@dataclasses.dataclass(frozen=True)
class Case:
    build: Callable
    expect: Callable  # expect(inputs, rank, *options), on tensors of shape (rows, count).
    options: Callable = lambda size, op: ()
    splits: bool = False  # Whether the input has a row for each rank.

    def inputs(self, size, count, dtype, seed):
        """Returns every rank's input."""
        generator = torch.Generator().manual_seed(seed)
        shape = (size, size if self.splits else 1, count)
        if dtype.is_floating_point:
            return list(torch.randn(shape, generator=generator).to(dtype))
        return list(torch.randint(-(2**40), 2**40, shape, generator=generator).to(dtype))

    def expected(self, inputs, rank, op="sum"):
        return self.expect(inputs, rank, *self.options(len(inputs), op))

    def load(self, team, dtype, op="sum"):
        team.load(self.build, dtype, *self.options(team.plan.size, op))

    def run(self, team, x, out, op="sum"):
        team.run(self.build, x, out, x.shape[1], x.dtype, *self.options(team.plan.size, op))


def _op(size, op):
    return (op,)


def _shift(size, op):
    return (tuple(range(-1, size - 1)),)  # Rank 0 has no source, and the last rank no target.


CASES = {
    "all_reduce_one_shot": Case(all_reduce_one_shot.build, lambda xs, r, op: reduce(xs, op), _op),
    "all_reduce_two_shot": Case(all_reduce_two_shot.build, lambda xs, r, op: reduce(xs, op), _op),
    "reduce_scatter": Case(
        reduce_scatter.build, lambda xs, r, op: reduce(xs, op)[r : r + 1], _op, splits=True
    ),
    "all_gather": Case(all_gather.build, lambda xs, r: torch.cat(xs)),
    "all_to_all": Case(all_to_all.build, lambda xs, r: torch.stack(xs)[:, r], splits=True),
    "broadcast": Case(broadcast.build, lambda xs, r, root: xs[root], lambda size, op: (1,)),
    "permute": Case(
        permute.build,
        lambda xs, r, sources: xs[sources[r]] if sources[r] >= 0 else torch.zeros_like(xs[0]),
        _shift,
    ),
}
NAMED = [(name, name) for name in CASES]
