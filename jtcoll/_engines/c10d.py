"""Torch's backends, given the meaning of the native engine."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from jtcoll._compat import process_groups
from jtcoll._engines.monitor import Monitor
from jtcoll._engines.protocol import Call, Engine
from jtcoll._engines.staged import Stager
from jtcoll._engines.stream import Stream, make_leaves, protect_sources
from jtcoll._membership import Membership
from jtcoll._native import cpu
from jtcoll.errors import JtcollError

STEP_BYTES = 4 << 20

# Starts an operation, and orders what follows after it.
Transfer = Callable[[Callable[[], dist.Work]], None]


class TorchWire:
    def __init__(
        self, backend: Callable[[], Any], transfer: Transfer, rank: int, size: int
    ) -> None:
        self._backend, self._transfer = backend, transfer
        self._rank, self._size = rank, size

    def all_gather(self, row: torch.Tensor) -> torch.Tensor:
        out = row.new_empty((self._size, row.shape[1]))
        self._transfer(lambda: process_groups.all_gather(self._backend(), out, row))
        return out

    def all_to_all(self, rows: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(rows)
        self._transfer(lambda: self._backend().alltoall_base(out, rows, [], []))
        return out

    def broadcast(self, row: torch.Tensor, root: int) -> torch.Tensor:
        self._transfer(lambda: self._backend().broadcast(row, root))
        return row

    def permute(self, row: torch.Tensor, sources: Sequence[int]) -> torch.Tensor:
        received = [int(peer == sources[self._rank]) for peer in range(self._size)]
        sent = [int(source == self._rank) for source in sources]
        out = torch.empty_like(row) if any(received) else torch.zeros_like(row)
        into, source = out[: sum(received)], row[: sum(sent)]
        self._transfer(lambda: self._backend().alltoall_base(into, source, received, sent))
        return out


class CheckedEngine:
    """Compares the ranks' calls, and then waits on the host for each transfer."""

    def __init__(self, monitor: Monitor, stager: Stager, rank: int, size: int) -> None:
        self._monitor, self._stager = monitor, stager
        self._rank, self._size = rank, size

    def run(
        self, call: Call, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> None:
        with self._monitor.guard(call), torch.inference_mode():
            self._monitor.agree(call, inputs)
            leaves = protect_sources(make_leaves(call, inputs, outputs, self._size), self._rank)
            self._stager.run(call, Stream(leaves))

    def abort(self) -> None:
        self._monitor.close()

    def close(self) -> None:
        self._monitor.close()


def create(membership: Membership, backend: str, device: torch.device) -> Engine:
    if backend != "gloo" or device.type != "cpu":
        raise JtcollError(f"backend={backend!r} cannot yet take a tensor on {device}.")
    rank, size = membership.rank, membership.size
    monitor = Monitor(membership, f"{backend}/{device.type}")
    wire = TorchWire(lambda: monitor.link.backend, monitor.transfer, rank, size)
    return CheckedEngine(
        monitor, Stager(wire, cpu.reduce, rank, size, device, STEP_BYTES), rank, size
    )
