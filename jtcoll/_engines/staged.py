"""The collectives over any library that moves bytes, a bounded range at a time.

The library never sees a layout, a dtype or an op. Reductions are local and in rank order, so the
result has the native engine's bits.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from jtcoll._engines.monitor import Monitor
from jtcoll._engines.protocol import Call, Collective, Op
from jtcoll._engines.stream import REDUCES, SPLITS, Stream, make_leaves, protect_sources

# Below this many bytes received, sending everything to everyone beats a second round.
_ONE_SHOT_BYTES = 256 * 1024

Reduce = Callable[[torch.Tensor, Sequence[torch.Tensor], Op], None]


class Wire(Protocol):
    """Moves rows of bytes among all ranks. Every tensor is contiguous, uint8 and of two axes."""

    def all_gather(self, row: torch.Tensor) -> torch.Tensor:
        """Returns each rank's row."""

    def all_to_all(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns each rank's row for this one."""

    def broadcast(self, row: torch.Tensor, root: int) -> torch.Tensor:
        """Returns the root's row. It may overwrite `row`."""

    def permute(self, row: torch.Tensor, sources: Sequence[int]) -> torch.Tensor:
        """Returns the row of this rank's source, or zeros."""


class Stager:
    """No buffer exceeds `step_bytes`, give or take an element for each rank. Four can be alive."""

    def __init__(
        self,
        wire: Wire,
        reduce: Reduce,
        rank: int,
        size: int,
        device: torch.device,
        step_bytes: int,
    ) -> None:
        self._wire, self._reduce = wire, reduce
        self._rank, self._size = rank, size
        self._device, self._step_bytes = device, step_bytes

    def run(self, call: Call, stream: Stream) -> None:
        two_shots = (
            call.collective is Collective.ALL_REDUCE
            and self._size > 2
            and stream.nbytes * self._size > min(_ONE_SHOT_BYTES, self._step_bytes)
        )
        one_row = two_shots or call.collective in (Collective.BROADCAST, Collective.PERMUTE)
        step = self._all_reduce_in_two_shots if two_shots else self._relay
        for begin, end in stream.ranges(self._step_bytes // (1 if one_row else self._size)):
            step(call, stream, begin, end)

    def _relay(self, call: Call, stream: Stream, begin: int, end: int) -> None:
        splits = call.collective in SPLITS
        rows = self._rows(self._size if splits else 1, stream.round_up(end - begin))
        if call.collective is not Collective.BROADCAST or call.root == self._rank:
            stream.pack(begin, end, rows)
            _clear_padding(rows, end - begin)
        if splits:
            rows = self._wire.all_to_all(rows)
        elif call.collective is Collective.BROADCAST:
            rows = self._wire.broadcast(rows, call.root)
        elif call.collective is Collective.PERMUTE:
            rows = self._wire.permute(rows, call.sources)
        else:
            rows = self._wire.all_gather(rows)
        if call.collective in REDUCES:
            rows = self._combine(call.op, stream, begin, end, rows)
        stream.unpack(begin, end, rows)

    def _all_reduce_in_two_shots(self, call: Call, stream: Stream, begin: int, end: int) -> None:
        share = stream.round_up(-(-(end - begin) // self._size))
        row = self._rows(1, self._size * share)
        stream.pack(begin, end, row)
        _clear_padding(row, end - begin)
        own = min(begin + self._rank * share, end)
        terms = self._wire.all_to_all(row.view(self._size, share))
        total = self._combine(call.op, stream, own, min(own + share, end), terms)
        stream.unpack(begin, end, self._wire.all_gather(total).view(1, -1))

    def _combine(
        self, op: Op, stream: Stream, begin: int, end: int, terms: torch.Tensor
    ) -> torch.Tensor:
        total = self._rows(1, terms.shape[1])
        for dtype, run in stream.runs(begin, end):
            self._reduce(total[0, run].view(dtype), terms[:, run].view(dtype).unbind(), op)
        _clear_padding(total, end - begin)
        return total

    def _rows(self, count: int, width: int) -> torch.Tensor:
        # New each time, so that a transfer that was given up has nothing of value to overwrite.
        return torch.empty((count, width), dtype=torch.uint8, device=self._device)


class CheckedEngine:
    """Compares the ranks' calls, and then waits on the host for each transfer."""

    def __init__(self, monitor: Monitor, stager: Stager) -> None:
        self._monitor, self._stager = monitor, stager

    def run(
        self, call: Call, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> None:
        monitor = self._monitor
        with monitor.guard(call.collective.name.lower()), torch.inference_mode():
            monitor.agree(call, inputs)
            leaves = protect_sources(make_leaves(call, inputs, outputs, monitor.size), monitor.rank)
            self._stager.run(call, Stream(leaves))

    def abort(self) -> None:
        self._monitor.close()

    def close(self) -> None:
        self._monitor.close()


def _clear_padding(rows: torch.Tensor, used: int) -> None:
    """Keeps old contents of this process's heap off the network."""
    if used < rows.shape[1]:
        rows[:, used:].zero_()
