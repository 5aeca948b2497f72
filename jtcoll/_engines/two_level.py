"""Shared memory within each host, and TCP between hosts.

A call goes in rounds, through two areas that a host's ranks share:

    1. each rank packs a range of its inputs into `given`
    2. the host's ranks meet, which in the first round compares their calls
    3. the leader, with the other hosts' leaders, makes `taken` from `given`
    4. the host's ranks meet, and learn whether all hosts made the same call
    5. each rank unpacks its result from `taken`
"""

import ctypes
import functools
import itertools
import math
import mmap
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from jtcoll._control import shared_file
from jtcoll._control.channel import Channel
from jtcoll._core.call import JOINS, REDUCES, SPLITS, UNIFORM, Call, Collective
from jtcoll._core.deadline import Deadline
from jtcoll._core.native import cpu
from jtcoll._engines import gloo_link, socket_link
from jtcoll._engines.interface import Engine, Tensors
from jtcoll._engines.leaders import SMALL_BYTES, HostsDisagree, Leader
from jtcoll._engines.messages import Messages
from jtcoll._engines.stream import Stream, make_leaves, needs_no_leaves, protect_sources
from jtcoll.errors import MismatchError

AREA_BYTES = 8 << 20
# A follower outwaits its leader, which may wait so many times in a round and then has to find out
# who is missing. Otherwise the leader would get the blame for another host.
_LEADER_WAITS, _LEADER_SECONDS_TO_REPORT = 3, 5.0


class _Contiguous:
    """Stands in for the Stream of one contiguous tensor that fits a round. It makes no views."""

    def __init__(self, x: torch.Tensor, out: torch.Tensor) -> None:
        self._x, self._out = x, out

    def pack(self, begin: int, end: int, rows: torch.Tensor) -> None:
        ctypes.memmove(rows.data_ptr(), self._x.data_ptr(), self._x.nbytes)

    def unpack(self, begin: int, end: int, rows: torch.Tensor) -> None:
        ctypes.memmove(self._out.data_ptr(), rows.data_ptr(), self._out.nbytes)


class _Areas(NamedTuple):
    given: torch.Tensor  # This and the next have the shapes that the leader takes.
    taken: torch.Tensor
    own_given: torch.Tensor  # This and the next have the shape (blocks, bytes).
    own_taken: torch.Tensor


class _Round(NamedTuple):
    stream: Stream | _Contiguous
    areas: _Areas
    begin: int
    end: int


class TwoLevelEngine(Engine):
    def __init__(self, channel: Channel, messages: Messages) -> None:
        super().__init__(channel, messages)
        self._rank, self._size, self._hosts = channel.rank, channel.size, channel.hosts
        self._here = len(channel.local_ranks)
        self._place = channel.local_ranks.index(self._rank)
        self._most_here = max(map(len, self._hosts))

        shared = _share(channel, 2 * AREA_BYTES + 1)
        given, taken, verdict = shared.split(AREA_BYTES)
        cut = functools.partial(_cut, given, taken, self._size, self._here, self._place)
        self._areas = functools.lru_cache(maxsize=64)(cut)
        self._hosts_disagree = verdict.numpy()
        self._leader = _connect_leaders(channel)

    def run(self, call: Call, inputs: Tensors, outputs: Tensors, deadline: Deadline | None) -> str:
        name = call.collective.name.lower()
        with self._channel.calling(name, deadline, self.abort), torch.inference_mode():
            if self._leader is not None:
                self._leader.begin(cpu.signature(call, inputs))
            rounds = self._plan(call, inputs, outputs)
            # A call with no data has one round too, in which to compare the calls.
            for each in itertools.chain([next(rounds, None)], rounds):
                if not self._run_round(call, inputs, each):
                    self._channel.agree(call, inputs)  # It finds the difference, and words it.
                    raise MismatchError(f"The ranks disagree on their call of {name}.")
        return "two-level"

    def close(self) -> None:
        if self._leader is not None:
            self._leader.close()

    def _plan(self, call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[_Round]:
        if not inputs:
            return
        collective, rows = call.collective, self._most_here
        if collective in SPLITS:
            rows *= self._size
        elif collective in JOINS:
            rows *= len(self._hosts)
        most = AREA_BYTES // rows
        if needs_no_leaves(call, inputs, outputs):
            x = inputs[0]
            width = x.nbytes // self._size if collective in SPLITS else x.nbytes
            if 0 < width <= min(SMALL_BYTES, most):
                dtype = x.dtype if collective in REDUCES else torch.uint8
                areas = self._areas(collective, dtype, width)
                yield _Round(_Contiguous(x, outputs[0]), areas, 0, width)
                return
        leaves = protect_sources(make_leaves(call, inputs, outputs, self._size), self._rank)
        by_dtype = {torch.uint8: leaves}
        if collective in REDUCES:
            dtypes = dict.fromkeys(leaf.dtype for leaf in leaves)
            by_dtype = {dtype: [leaf for leaf in leaves if leaf.dtype is dtype] for dtype in dtypes}
        for dtype, its_leaves in by_dtype.items():
            stream = Stream(its_leaves)
            for begin, end in stream.ranges(most):
                areas = self._areas(collective, dtype, stream.round_up(end - begin))
                yield _Round(stream, areas, begin, end)

    def _run_round(self, call: Call, inputs: Tensors, part: _Round | None) -> bool:
        """Returns whether the ranks agree on the call."""
        meet, timeout = self._channel.communicator.agree, self._channel.timeout
        if part is not None and (
            call.collective is not Collective.BROADCAST or call.root == self._rank
        ):
            part.stream.pack(part.begin, part.end, part.areas.own_given)
        try:
            meet(call, inputs, timeout)
        except MismatchError:
            if self._leader is not None:
                self._leader.report_disagreement()
            return False

        if self._leader is None:
            meet(call, inputs, _LEADER_WAITS * timeout + _LEADER_SECONDS_TO_REPORT)
        else:
            self._hosts_disagree[0] = False
            try:
                if part is None:
                    self._leader.meet()
                else:
                    self._leader.run(call, part.areas.given, part.areas.taken)
            except HostsDisagree:
                self._hosts_disagree[0] = True
            meet(call, inputs, timeout)
        if self._hosts_disagree[0]:
            return False
        if part is not None:
            part.stream.unpack(part.begin, part.end, part.areas.own_taken)
        return True


def _cut(
    given: torch.Tensor,
    taken: torch.Tensor,
    size: int,
    here: int,
    place: int,
    collective: Collective,
    dtype: torch.dtype,
    width: int,
) -> _Areas:
    """Shapes both areas for blocks of `width` bytes. This rank is at `place` of those `here`."""

    def shaped(area: torch.Tensor, has_ranks: bool, has_blocks: bool) -> tuple[torch.Tensor, ...]:
        shape = [*[here] * has_ranks, *[size] * has_blocks, width]
        whole = area[: math.prod(shape)].view(shape)
        return whole.view(dtype), (whole[place] if has_ranks else whole).view(-1, width)

    given, own_given = shaped(given, True, collective in SPLITS)
    taken, own_taken = shaped(taken, collective not in UNIFORM, collective in JOINS)
    return _Areas(given, taken, own_given, own_taken)


def _connect_leaders(channel: Channel) -> Leader | None:
    """Returns None on a rank that is not the lowest of its host."""
    ranks = [host[0] for host in channel.hosts]
    gloo = gloo_link.connect(channel, ranks)
    try:
        sockets = socket_link.connect(channel, ranks)
    except BaseException:
        if gloo is not None:
            gloo.close()
        raise
    return Leader(sockets, gloo, channel.hosts, channel.rank) if sockets and gloo else None


def _share(channel: Channel, nbytes: int) -> torch.Tensor:
    """Returns this host's zeroed bytes."""
    mappings = []

    def attach(fd: int) -> None:
        os.posix_fallocate(fd, 0, nbytes)  # Fails here, and not later with a SIGBUS.
        mappings.append(mmap.mmap(fd, nbytes))

    shared_file.share(channel, "attach to shared memory", nbytes, attach)
    return torch.frombuffer(mappings[0], dtype=torch.uint8)


def create(channel: Channel, messages: Messages, device: torch.device) -> Engine:
    return TwoLevelEngine(channel, messages)
