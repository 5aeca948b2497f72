"""Shared memory within each host, and TCP between hosts.

A call goes in rounds, through rows of memory that a host's ranks share:

    1. each rank packs a range of its inputs into the rows that it gives
    2. the host's ranks meet, which in the first round compares their calls
    3. the leader, with the other hosts' leaders, fills the rows that need other hosts' data
    4. the host's ranks meet, and learn whether all hosts made the same call
    5. each rank unpacks its result from the rows that it takes

Rounds alternate between two areas, since one rank may pack while another still unpacks.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from jtcoll._control import shared_file
from jtcoll._control.channel import Channel
from jtcoll._core.call import REDUCES, UNIFORM, Call, Collective
from jtcoll._core.deadline import Deadline
from jtcoll._core.dtypes import is_misaligned
from jtcoll._core.native import cpu
from jtcoll._engines import socket_link
from jtcoll._engines.interface import Engine, Tensors
from jtcoll._engines.leaders import HostsDisagree, Leader
from jtcoll._engines.messages import Messages
from jtcoll._engines.staging_rows import Layout, Rows, lay_out, most_rows
from jtcoll._engines.stream import Stream, make_leaves, needs_no_leaves, protect_sources
from jtcoll.errors import MismatchError

AREA_BYTES = 8 << 20
# Where hosts pass a broadcast on, short rounds let them do so while the root sends the next.
_RELAYED_BYTES = 1 << 20
_WIDEST_ELEMENT = 16
# A follower outwaits its leader, which may wait so many times in a round and then has to find out
# who is missing. Otherwise the leader would get the blame for another host.
_LEADER_WAITS, _LEADER_SECONDS_TO_REPORT = 3, 5.0


class _Memory(ctypes.Array[ctypes.c_ubyte]):
    """A tensor's bytes as a buffer. `Tensor.numpy` would leave its storage unable to be resized."""

    _type_, _length_ = ctypes.c_ubyte, sys.maxsize
    owner: torch.Tensor


class _Strided(NamedTuple):
    """A round of any tensors. It passes all their bytes through the area."""

    dtype: torch.dtype
    layout: Layout
    rows: Rows
    stream: Stream
    begin: int
    end: int

    def pack(self) -> None:
        if self.layout.given:
            self.stream.pack(self.begin, self.end, self._tensor(self.layout.given))

    def unpack(self) -> None:
        for row, source in self.layout.aliases.items():
            self.rows[row][:] = self.rows[source]
        self.stream.unpack(self.begin, self.end, self._tensor(self.layout.taken))

    def _tensor(self, rows: range) -> torch.Tensor:
        whole = torch.frombuffer(self.rows.run(rows), dtype=torch.uint8)
        return whole.as_strided((len(rows), self.rows.width), (rows.step * self.rows.width, 1))


class _Contiguous(NamedTuple):
    """A round of one contiguous input and output. Rows that are private stay in those tensors."""

    dtype: torch.dtype
    layout: Layout
    rows: Rows
    sources: dict[int, memoryview]  # This and the next have this round's part of a block, by row.
    targets: dict[int, memoryview]
    in_place: bool
    fills_targets: bool  # Whether the leader may write to the targets while it sends the sources.

    def pack(self) -> None:
        rows, private = self.rows, self.layout.private
        if self.fills_targets:
            rows.elsewhere = {row: view for row, view in self.targets.items() if row in private}
        for row, view in self.sources.items():
            if row in private:
                rows.elsewhere[row] = view
            else:
                rows[row][:] = view

    def unpack(self) -> None:
        rows, aliases = self.rows, self.layout.aliases
        for row, view in self.targets.items():
            source = aliases.get(row, row)
            if source in self.sources:
                if not self.in_place:
                    view[:] = self.sources[source]
            elif rows.elsewhere.get(source) is not view:
                view[:] = rows[source]


_Round = _Strided | _Contiguous


class TwoLevelEngine(Engine):
    def __init__(self, channel: Channel, messages: Messages) -> None:
        super().__init__(channel, messages)
        self._rank, self._size, hosts = channel.rank, channel.size, channel.hosts
        rows = {each: most_rows(each, self._size, max(map(len, hosts))) for each in Collective}
        nbytes = max(AREA_BYTES, _WIDEST_ELEMENT * max(rows.values()))
        # Whole elements of any dtype, so that both kinds of round cut a call at the same bytes.
        self._widths = {
            each: nbytes // count // _WIDEST_ELEMENT * _WIDEST_ELEMENT
            for each, count in rows.items()
        }
        if len(hosts) > 2:
            widest = self._widths[Collective.BROADCAST]
            self._widths[Collective.BROADCAST] = min(widest, _RELAYED_BYTES)
        shared = _share(channel, 2 * nbytes + 1)
        self._areas, self._hosts_disagree = [shared[:nbytes], shared[nbytes:-1]], shared[-1:]
        self._layout = functools.lru_cache(64)(functools.partial(lay_out, hosts, self._rank))
        link = socket_link.connect(channel, [host[0] for host in hosts])
        self._leader = None if link is None else Leader(link, hosts, self._rank)

    def run(self, call: Call, inputs: Tensors, outputs: Tensors, deadline: Deadline | None) -> str:
        name = call.collective.name.lower()
        plain = not inputs or _is_contiguous(call, inputs, outputs)
        # Entering the mode is slow, and only strided rounds run Torch's operations on the tensors.
        mode = contextlib.nullcontext() if plain else torch.inference_mode()
        with self._channel.calling(name, deadline, self.abort), mode:
            if self._leader is not None:
                self._leader.begin(cpu.signature(call, inputs))
            plan = self._plan_contiguous if plain else self._plan_strided
            rounds = plan(call, inputs, outputs) if inputs else iter(())
            # A call with no data has one round too, in which to compare the calls.
            for each in itertools.chain([next(rounds, None)], rounds):
                if not self._run_round(call, inputs, each):
                    self._channel.agree(call, inputs)  # It finds the difference, and words it.
                    raise MismatchError(f"The ranks disagree on their call of {name}.")
        return "two-level"

    def close(self) -> None:
        if self._leader is not None:
            self._leader.close()

    def _plan_contiguous(self, call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[_Round]:
        layout = self._layout(call.collective, call.root, call.sources)
        (x,), (out,), most = inputs, outputs, self._widths[call.collective]
        in_place = x.data_ptr() == out.data_ptr()
        # An all-reduce or a broadcast has sent a byte by the time that it writes over it.
        fills_targets = not in_place or call.collective in UNIFORM
        source = _bytes_of(x)
        target = source if in_place else _bytes_of(out)
        length = len(target) // len(layout.taken)  # Of a block.
        for begin in range(0, length, most):
            rows = Rows(self._areas[0], min(most, length - begin))
            sources = _blocks(source[begin:], layout.given, length, rows.width)
            targets = _blocks(target[begin:], layout.taken, length, rows.width)
            yield _Contiguous(x.dtype, layout, rows, sources, targets, in_place, fills_targets)

    def _plan_strided(self, call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[_Round]:
        layout = self._layout(call.collective, call.root, call.sources)
        leaves = protect_sources(make_leaves(call, inputs, outputs, self._size), self._rank)
        by_dtype = {torch.uint8: leaves}
        if call.collective in REDUCES:
            dtypes = dict.fromkeys(leaf.dtype for leaf in leaves)
            by_dtype = {dtype: [leaf for leaf in leaves if leaf.dtype is dtype] for dtype in dtypes}
        for dtype, its_leaves in by_dtype.items():
            stream = Stream(its_leaves)
            for begin, end in stream.ranges(self._widths[call.collective]):
                rows = Rows(self._areas[0], stream.round_up(end - begin))
                yield _Strided(dtype, layout, rows, stream, begin, end)

    def _run_round(self, call: Call, inputs: Tensors, part: _Round | None) -> bool:
        """Returns whether the ranks agree on the call."""
        meet, timeout = self._channel.communicator.agree, self._channel.timeout
        self._areas.reverse()  # The next round, which is not planned yet, gets the other.
        if part is not None:
            part.pack()
        try:
            meet(call, inputs, timeout)
        except MismatchError:
            if self._leader is not None:
                with contextlib.suppress(HostsDisagree):
                    self._leader.meet(agreed=False)
            return False

        if self._leader is None:
            meet(call, inputs, _LEADER_WAITS * timeout + _LEADER_SECONDS_TO_REPORT)
        else:
            self._hosts_disagree[0] = False
            try:
                if part is None:
                    self._leader.meet()
                else:
                    self._leader.run(call, part.dtype, part.layout, part.rows)
            except HostsDisagree:
                self._hosts_disagree[0] = True
            meet(call, inputs, timeout)
        if self._hosts_disagree[0]:
            return False
        if part is not None:
            if call.sources and call.sources[self._rank] < 0:
                part.rows[part.layout.taken[0]][:] = bytes(part.rows.width)
            part.unpack()
        return True


def _is_contiguous(call: Call, inputs: Tensors, outputs: Tensors) -> bool:
    return needs_no_leaves(call, inputs, outputs) and not (
        is_misaligned(inputs[0]) or is_misaligned(outputs[0])
    )


def _bytes_of(x: torch.Tensor) -> memoryview:
    memory = _Memory.from_address(x.data_ptr())
    memory.owner = x
    return memoryview(memory).cast("B")[: x.nbytes]


def _blocks(data: memoryview, rows: range, length: int, width: int) -> dict[int, memoryview]:
    """For each row in turn, the first `width` bytes of the next block of `length` bytes."""
    return {row: data[i * length : i * length + width] for i, row in enumerate(rows)}


def _share(channel: Channel, nbytes: int) -> memoryview:
    """Returns this host's zeroed bytes."""
    mappings = []

    def attach(fd: int) -> None:
        os.posix_fallocate(fd, 0, nbytes)  # Fails here, and not later with a SIGBUS.
        mappings.append(mmap.mmap(fd, nbytes))

    shared_file.share(channel, "attach to shared memory", nbytes, attach)
    return memoryview(mappings[0])


def create(channel: Channel, messages: Messages, device: torch.device) -> Engine:
    return TwoLevelEngine(channel, messages)
