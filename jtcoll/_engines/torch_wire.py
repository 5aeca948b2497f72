"""A wire on any of Torch's backends."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from jtcoll._compat import process_groups

# Starts an operation, and orders what follows after it.
Transfer = Callable[[Callable[[], dist.Work]], None]


class TorchWire:
    """A result goes to `out`, if there is one. That must not overlap the input."""

    def __init__(
        self, backend: Callable[[], Any], transfer: Transfer, rank: int, size: int
    ) -> None:
        self._backend, self._transfer = backend, transfer
        self._rank, self._size = rank, size

    def all_gather(self, row: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        rows = row.new_empty((self._size, row.shape[1])) if out is None else out
        self._transfer(lambda: process_groups.all_gather(self._backend(), rows, row))
        return rows

    def all_to_all(self, rows: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        result = torch.empty_like(rows) if out is None else out
        self._transfer(lambda: self._backend().alltoall_base(result, rows, [], []))
        return result

    def broadcast(self, row: torch.Tensor, root: int) -> torch.Tensor:
        self._transfer(lambda: self._backend().broadcast(row, root))
        return row

    def permute(
        self, row: torch.Tensor, sources: Sequence[int], out: torch.Tensor | None = None
    ) -> torch.Tensor:
        received = [int(peer == sources[self._rank]) for peer in range(self._size)]
        sent = [int(source == self._rank) for source in sources]
        result = torch.empty_like(row) if out is None else out
        if not any(received):
            result.zero_()
        into, source = result[: sum(received)], row[: sum(sent)]
        self._transfer(lambda: self._backend().alltoall_base(into, source, received, sent))
        return result

    def all_reduce(self, x: torch.Tensor, op: dist.ReduceOp.RedOpType) -> None:
        """The backend's own reduction, in place."""
        self._transfer(lambda: self._backend().allreduce(x, op))

    def reduce_scatter(
        self, x: torch.Tensor, op: dist.ReduceOp.RedOpType, out: torch.Tensor
    ) -> None:
        self._transfer(lambda: process_groups.reduce_scatter(self._backend(), out, x, op))
