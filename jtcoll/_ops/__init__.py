"""The public collectives."""

from jtcoll._ops.api import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    permute,
    reduce_scatter,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "permute",
    "reduce_scatter",
]
