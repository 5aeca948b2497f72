"""Seeded random calls, and random layouts for their tensors."""

import math

import torch

from tests.conformance import reference

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "permute")
REDUCING = ("all_reduce", "reduce_scatter")
SPLITTING = ("reduce_scatter", "all_to_all")
_FILLER = 0x55


def plain_arguments(collective, size):
    if collective == "permute":
        return {"pairs": [(rank, (rank + 1) % size) for rank in range(size)]}
    return {"root": size - 1} if collective == "broadcast" else {}


def random_call(rng, collective, size):
    """Returns a shape and the keyword arguments, apart from the op."""
    dims = rng.randint(collective in SPLITTING, 4)
    shape = [rng.choice((0, *[1, 2, 3, 5, 8, 17] * 4)) for _ in range(dims)]
    axis, other = (rng.randrange(-max(dims, 1), max(dims, 1)) for _ in range(2))
    if collective in SPLITTING:
        shape[axis] *= size
    count = rng.randint(0, size)
    arguments = {
        "all_reduce": {},
        "reduce_scatter": {"axis": axis},
        "all_gather": {"axis": axis},
        "all_to_all": {"split_axis": axis, "concat_axis": other},
        "broadcast": {"root": rng.randrange(size)},
        "permute": {
            "pairs": list(zip(*(rng.sample(range(size), count) for _ in range(2)), strict=True))
        },
    }
    return tuple(shape), arguments[collective]


class Embedded:
    """A tensor's values in a random view of a larger buffer: offset, stepped and permuted."""

    def __init__(self, values, rng):
        order = rng.sample(range(values.dim()), values.dim())
        strides, span = [0] * values.dim(), 1
        for dim in order if rng.random() < 0.7 else reversed(range(values.dim())):
            strides[dim] = span * rng.choice((1, 1, 1, 2)) + rng.choice((0, 0, 0, 3))
            span = strides[dim] * max(values.shape[dim], 1)
        offset = rng.randrange(4)
        self._bytes = torch.full(
            ((offset + span + 2) * values.element_size(),), _FILLER, dtype=torch.uint8
        )
        self.tensor = self._bytes.view(values.dtype).as_strided(values.shape, strides, offset)
        reference.as_integers(self.tensor).copy_(reference.as_integers(values))

    def surroundings_are_intact(self):
        """Overwrites the view, so that only what lies outside it can differ from the filler."""
        inside = reference.as_integers(self.tensor)
        count = math.prod(inside.shape) * inside.element_size()
        filler = torch.full((count + 16,), _FILLER, dtype=torch.uint8)[:count]
        inside.copy_(filler.view(inside.dtype).view(inside.shape))
        return bool((self._bytes == _FILLER).all())
