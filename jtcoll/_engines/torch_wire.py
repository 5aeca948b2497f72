"""A wire on any of Torch's backends."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from jtcoll._compat import process_groups

# Starts an operation, and orders what follows after it.
Transfer = Callable[[Callable[[], Any]], None]


class TorchWire:
    """With `blocking`, it asks what torch.distributed's calls do without `async_op`.

    NCCL then works on the current stream and not on one of its own, and returns no `Work`.
    """

    def __init__(
        self,
        backend: Callable[[], Any],
        transfer: Transfer,
        rank: int,
        size: int,
        *,
        blocking: bool = False,
    ) -> None:
        self._backend, self._transfer, self._blocking = backend, transfer, blocking
        self._rank, self._size = rank, size
        self._gather_options = _options(process_groups.AllgatherOptions, blocking)
        self._exchange_options = _options(dist.AllToAllOptions, blocking)

    def all_gather(self, row: torch.Tensor, out: torch.Tensor) -> None:
        options = self._gather_options
        self._transfer(lambda: process_groups.all_gather(self._backend(), out, row, options))

    def all_to_all(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        self.exchange(rows, (), out, ())

    def exchange(
        self, rows: torch.Tensor, sent: Sequence[int], out: torch.Tensor, received: Sequence[int]
    ) -> None:
        """The counts are of the rows for each rank, and from each. With none, they are equal."""
        options = self._exchange_options
        self._transfer(lambda: self._backend().alltoall_base(out, rows, received, sent, options))

    def broadcast(self, row: torch.Tensor, root: int) -> None:
        options = _options(dist.BroadcastOptions, self._blocking, None, root)
        self._transfer(lambda: self._backend().broadcast([row], options))

    def permute(self, row: torch.Tensor, sources: Sequence[int], out: torch.Tensor) -> None:
        received = [int(peer == sources[self._rank]) for peer in range(self._size)]
        sent = [int(source == self._rank) for source in sources]
        if not any(received):
            out.zero_()
        self.exchange(row[: sum(sent)], sent, out[: sum(received)], received)

    def all_reduce(self, x: torch.Tensor, op: dist.ReduceOp.RedOpType) -> None:
        """The backend's own reduction, in place."""
        options = _options(dist.AllreduceOptions, self._blocking, op)
        self._transfer(lambda: self._backend().allreduce([x], options))

    def reduce_scatter(
        self, x: torch.Tensor, op: dist.ReduceOp.RedOpType, out: torch.Tensor
    ) -> None:
        options = _options(dist.ReduceScatterOptions, self._blocking, op)
        self._transfer(lambda: process_groups.reduce_scatter(self._backend(), out, x, options))


@functools.cache
def _options(
    kind: type, blocking: bool, op: dist.ReduceOp.RedOpType | None = None, root: int | None = None
) -> Any:
    options = kind()
    options.asyncOp = not blocking
    if op is not None:
        options.reduceOp = dist.ReduceOp(op)
    if root is not None:
        options.rootRank = root
    return options
