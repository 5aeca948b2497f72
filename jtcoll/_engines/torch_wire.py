"""A wire on any of Torch's backends."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from jtcoll._compat import process_groups

# Starts an operation, and orders what follows after it.
Transfer = Callable[[Callable[[], dist.Work]], None]


class TorchWire:
    """With `on_current_stream`, NCCL skips its own stream and two events, and returns no Work."""

    def __init__(
        self,
        backend: Callable[[], Any],
        transfer: Transfer,
        rank: int,
        size: int,
        *,
        on_current_stream: bool = False,
    ) -> None:
        self._backend, self._transfer = backend, transfer
        self._rank, self._size = rank, size
        self._options = functools.partial(_options, not on_current_stream)

    def all_gather(self, row: torch.Tensor, out: torch.Tensor) -> None:
        options = self._options(process_groups.AllgatherOptions)
        self._transfer(lambda: process_groups.all_gather(self._backend(), out, row, options))

    def all_to_all(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        options = self._options(dist.AllToAllOptions)
        self._transfer(lambda: self._backend().alltoall_base(out, rows, [], [], options))

    def broadcast(self, row: torch.Tensor, root: int) -> None:
        options = self._options(dist.BroadcastOptions, root=root)
        self._transfer(lambda: self._backend().broadcast([row], options))

    def permute(self, row: torch.Tensor, sources: Sequence[int], out: torch.Tensor) -> None:
        received = [int(peer == sources[self._rank]) for peer in range(self._size)]
        sent = [int(source == self._rank) for source in sources]
        if not any(received):
            out.zero_()
        into, source = out[: sum(received)], row[: sum(sent)]
        options = self._options(dist.AllToAllOptions)
        self._transfer(lambda: self._backend().alltoall_base(into, source, received, sent, options))

    def all_reduce(self, x: torch.Tensor, op: dist.ReduceOp.RedOpType) -> None:
        """The backend's own reduction, in place."""
        options = self._options(dist.AllreduceOptions, op)
        self._transfer(lambda: self._backend().allreduce([x], options))

    def reduce_scatter(
        self, x: torch.Tensor, op: dist.ReduceOp.RedOpType, out: torch.Tensor
    ) -> None:
        options = self._options(dist.ReduceScatterOptions, op)
        self._transfer(lambda: process_groups.reduce_scatter(self._backend(), out, x, options))


@functools.cache
def _options(asynchronous: bool, kind: Any, op: Any = None, root: int | None = None) -> Any:
    options = kind()
    options.asyncOp = asynchronous
    if op is not None:
        options.reduceOp = dist.ReduceOp(op)
    if root is not None:
        options.rootRank = root
    return options
