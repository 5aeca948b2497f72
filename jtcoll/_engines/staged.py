"""The collectives over any library that moves bytes, a bounded range at a time.

The library never sees a layout, a dtype or an op. Reductions are local and in rank order, so the
result has the native engine's bits.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from jtcoll._control.channel import Channel
from jtcoll._core.call import REDUCES, SPLITS, Call, Collective, Op
from jtcoll._core.deadline import Deadline
from jtcoll._core.native import cpu
from jtcoll._engines.interface import Engine, Launch, Tensors, unknown_collective
from jtcoll._engines.messages import Messages
from jtcoll._engines.stream import Stream, make_leaves, protect_sources

# Below this many bytes received, sending everything to everyone beats a second round.
_ONE_SHOT_BYTES = 256 * 1024

Reduce = Callable[[torch.Tensor, Sequence[torch.Tensor], Op], None]


class Wire(Protocol):
    """Moves rows of bytes among all ranks. Tensors are contiguous, 2-d, uint8 and disjoint."""

    def all_gather(self, row: torch.Tensor, out: torch.Tensor) -> None:
        """Writes each rank's row."""

    def all_to_all(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        """Writes each rank's row for this one."""

    def broadcast(self, row: torch.Tensor, root: int) -> None:
        """Overwrites the row with the root's."""

    def permute(self, row: torch.Tensor, sources: Sequence[int], out: torch.Tensor) -> None:
        """Writes the row of this rank's source, or zeros."""


class _Buffer:
    """Memory for the steps of one call, of which the first is the largest.

    No later call uses it, so a transfer that was given up has nothing of value to overwrite.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bytes: torch.Tensor | None = None

    def rows(self, count: int, width: int) -> torch.Tensor:
        if self._bytes is None:
            self._bytes = torch.empty((count, width), dtype=torch.uint8, device=self._device)
            return self._bytes
        return self._bytes.view(-1)[: count * width].view(count, width)


class Stager:
    """A call takes two buffers of at most `step_bytes`, give or take an element for each rank."""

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

    def run(self, call: Call, stream: Stream) -> str:
        """Returns the name of the algorithm."""
        two_shots = self._takes_two_shots(call, stream.nbytes)
        one_row = two_shots or call.collective in (Collective.BROADCAST, Collective.PERMUTE)
        step = self._all_reduce_in_two_shots if two_shots else self._relay
        outbox, inbox = _Buffer(self._device), _Buffer(self._device)
        for begin, end in stream.ranges(self._step_bytes // (1 if one_row else self._size)):
            step(call, stream, begin, end, outbox, inbox)
        return "two-shot" if two_shots else "one-shot"

    def without_packing(self, call: Call, x: torch.Tensor) -> Launch | None:
        """Returns what makes a reduction straight from a contiguous tensor like `x` into another.

        It asks of the wire just what `run` would, so other ranks may use that. None means that the
        call needs padding or several steps.
        """
        size, wire, dtype = self._size, self._wire, x.dtype
        two_shots = self._takes_two_shots(call, x.nbytes)
        rows = size if two_shots or call.collective in SPLITS else 1
        count, left = divmod(x.numel(), rows)
        if left or size * count * dtype.itemsize > self._step_bytes:
            return None
        gather = wire.all_gather if rows == 1 else wire.all_to_all

        def in_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
            return tensor.as_strided((rows, count), (count, 1)).view(torch.uint8)

        def launch(x: torch.Tensor, out: torch.Tensor) -> None:
            with torch.inference_mode():
                received = x.new_empty((size, count))
                gather(in_rows(x, rows), received.view(torch.uint8))
                terms = received.unbind()
                self._reduce(terms[0] if two_shots else out.view(count), terms, call.op)
                if two_shots:
                    wire.all_gather(in_rows(received, 1), in_rows(out, size))

        return launch

    def all_equal(self, value: int) -> bool:
        """Returns whether every rank has given the same 64-bit value."""
        sent = torch.tensor([[value]] * self._size, dtype=torch.uint64, device="cpu")
        received = torch.empty((self._size, sent.itemsize), dtype=torch.uint8, device=self._device)
        # Straight from each rank, so that none depends on a third to pass it on.
        self._wire.all_to_all(sent.view(torch.uint8).to(self._device), received)
        return len(set(received.view(torch.int64).view(-1).tolist())) == 1

    def _takes_two_shots(self, call: Call, nbytes: int) -> bool:
        return (
            call.collective is Collective.ALL_REDUCE
            and self._size > 2
            and nbytes * self._size > min(_ONE_SHOT_BYTES, self._step_bytes)
        )

    def _relay(
        self, call: Call, stream: Stream, begin: int, end: int, outbox: _Buffer, inbox: _Buffer
    ) -> None:
        splits, width = call.collective in SPLITS, stream.round_up(end - begin)
        sent = received = outbox.rows(self._size if splits else 1, width)
        if call.collective is not Collective.BROADCAST or call.root == self._rank:
            stream.pack(begin, end, sent)
            _clear_padding(sent, end - begin)
        match call.collective:
            case Collective.BROADCAST:
                self._wire.broadcast(sent, call.root)
            case Collective.PERMUTE:
                self._wire.permute(sent, call.sources, received := inbox.rows(1, width))
            case Collective.ALL_REDUCE | Collective.ALL_GATHER:
                self._wire.all_gather(sent, received := inbox.rows(self._size, width))
            case Collective.REDUCE_SCATTER | Collective.ALL_TO_ALL:
                self._wire.all_to_all(sent, received := inbox.rows(self._size, width))
            case _:
                raise unknown_collective(call)
        if call.collective in REDUCES:
            received = self._combine(call.op, stream, begin, end, received)
        stream.unpack(begin, end, received)

    def _all_reduce_in_two_shots(
        self, call: Call, stream: Stream, begin: int, end: int, outbox: _Buffer, inbox: _Buffer
    ) -> None:
        share = stream.round_up(-(-(end - begin) // self._size))
        shares, terms = outbox.rows(self._size, share), inbox.rows(self._size, share)
        row = shares.view(1, -1)
        stream.pack(begin, end, row)
        _clear_padding(row, end - begin)
        self._wire.all_to_all(shares, terms)
        own = min(begin + self._rank * share, end)
        total = self._combine(call.op, stream, own, min(own + share, end), terms)
        self._wire.all_gather(total, shares)
        stream.unpack(begin, end, row)

    def _combine(
        self, op: Op, stream: Stream, begin: int, end: int, terms: torch.Tensor
    ) -> torch.Tensor:
        """Reduces the rows into the first, and returns that."""
        for dtype, run in stream.runs(begin, end):
            rows = terms[:, run].view(dtype).unbind()
            self._reduce(rows[0], rows, op)
        return terms[:1]


class CheckedEngine(Engine):
    """Compares the ranks' calls, and then waits on the host for each transfer."""

    def __init__(
        self,
        channel: Channel,
        messages: Messages,
        stager: Stager,
        close_wire: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(channel, messages)
        self._stager, self._close_wire = stager, close_wire

    def run(self, call: Call, inputs: Tensors, outputs: Tensors, deadline: Deadline | None) -> str:
        channel, name = self._channel, call.collective.name.lower()
        with channel.calling(name, deadline, self.abort), torch.inference_mode():
            # First, so that no peer is inside the library yet if there is no memory for a copy.
            leaves = protect_sources(make_leaves(call, inputs, outputs, channel.size), channel.rank)
            # Between hosts the wire is quicker than the channel, which then only words the error.
            if len(channel.hosts) == 1 or not self._stager.all_equal(cpu.signature(call, inputs)):
                channel.agree(call, inputs)
            return self._stager.run(call, Stream(leaves))

    def close(self) -> None:
        self._close_wire()


def _clear_padding(rows: torch.Tensor, used: int) -> None:
    """Keeps old contents of this process's heap off the network."""
    if used < rows.shape[1]:
        rows[:, used:].zero_()
