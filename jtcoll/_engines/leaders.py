"""The part of a two-level collective that runs between hosts, on the lowest rank of each.

Each collective maps what the host's ranks gave to what they take. Both have the shape (ranks,
blocks, width), without the first axis if all take the same, or the second if nothing is split or
joined. Only the reduced, or the not yet duplicated, form of the data crosses the network.

Each step opens with one short message to every other host, which holds the call's signature. Small
data travels in that message. Large data follows through gloo.
"""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from jtcoll._core.call import Call, Collective, Op
from jtcoll._core.native import cpu
from jtcoll._engines import torch_reduce
from jtcoll._engines.gloo_link import GlooLink
from jtcoll._engines.interface import unknown_collective
from jtcoll._engines.socket_link import SocketLink

# A message of up to this size travels with the call's signature, and is not worth a second hop.
SMALL_BYTES = 32 * 1024
_ALIGNMENT = 16
_HEADER = struct.Struct("<QQ")  # The signature, and one of these:
_DATA_IS_HERE, _DATA_FOLLOWS, _HOST_DISAGREES = range(3)


class HostsDisagree(Exception):
    """Every leader raises it in the same call, having written nothing."""


class _Expected(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.uint8

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Leader:
    def __init__(
        self, sockets: SocketLink, gloo: GlooLink, hosts: Sequence[Sequence[int]], rank: int
    ) -> None:
        self._sockets, self._gloo = sockets, gloo
        self._hosts = [list(host) for host in hosts]
        self._own = next(i for i, host in enumerate(hosts) if rank in host)
        self._others = [i for i in range(len(hosts)) if i != self._own]
        self._size = sum(map(len, hosts))
        self._signature = 0
        self._nothing = self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        # Views take longer to make than a small message does to travel, so they are kept.
        rows = self._buffer.new_empty((len(hosts), _HEADER.size + SMALL_BYTES))
        self._inboxes = [rows[i].numpy().data for i in self._others]
        self._small_data = functools.lru_cache(maxsize=64 * len(hosts))(
            lambda host, like: _typed(rows[host, _HEADER.size :], like)
        )

    def begin(self, signature: int) -> None:
        """The call's first step compares this with the other hosts'."""
        self._signature = signature

    def report_disagreement(self) -> None:
        """Takes the place of a call on which this host's own ranks disagree."""
        self._open(_HOST_DISAGREES)

    def meet(self) -> None:
        self._open(_DATA_IS_HERE)

    def close(self) -> None:
        self._sockets.close()
        self._gloo.close()

    def run(self, call: Call, given: torch.Tensor, taken: torch.Tensor) -> None:
        """The tensors have the call's dtype in a reduction, and hold bytes otherwise."""
        match call.collective:
            case Collective.ALL_REDUCE:
                self._all_reduce(given, taken, call.op)
            case Collective.REDUCE_SCATTER:
                self._reduce_scatter(given, taken, call.op)
            case Collective.ALL_GATHER:
                self._all_gather(given, taken)
            case Collective.ALL_TO_ALL:
                self._all_to_all(given, taken)
            case Collective.BROADCAST:
                self._broadcast(given, taken, call.root)
            case Collective.PERMUTE:
                self._permute(given, taken, call.sources)
            case _:
                raise unknown_collective(call)

    def _all_reduce(self, given: torch.Tensor, out: torch.Tensor, op: Op) -> None:
        count, hosts = out.numel(), len(self._hosts)
        partial = self._reduce_here(given, op)
        dtypes = [_partial_dtype(out.dtype, op, host) for host in self._hosts]
        # Between two hosts, one hop moves the same bytes as two, unless it moves them widened.
        one_hop = out.nbytes <= SMALL_BYTES or dtypes == [out.dtype] * 2
        # Torch's division heeds a thread's flush-to-zero mode, so one host alone must do each.
        if one_hop and op is not Op.MEAN:
            expected = [_Expected((count,), dtype) for dtype in dtypes]
            self._finish(out, self._swap([partial] * hosts, expected), op)
            return
        shares = out.tensor_split(hosts)
        own = shares[self._own]
        expected = [_Expected((own.numel(),), dtype) for dtype in dtypes]
        self._finish(own, self._swap(partial.tensor_split(hosts), expected), op)
        self._swap_into([own] * hosts, shares)

    def _reduce_scatter(self, given: torch.Tensor, out: torch.Tensor, op: Op) -> None:
        partial = self._reduce_here(given, op)
        parts = [_select(partial, 0, host) for host in self._hosts]
        expected = [_Expected(out.shape, _partial_dtype(out.dtype, op, h)) for h in self._hosts]
        self._finish(out, self._swap(parts, expected), op)

    def _all_gather(self, given: torch.Tensor, out: torch.Tensor) -> None:
        expected = [_Expected((len(host), out.shape[1])) for host in self._hosts]
        arrived = self._swap([given] * len(self._hosts), expected)
        for host, rows in zip(self._hosts, arrived, strict=True):
            _assign(out, 0, host, rows)

    def _all_to_all(self, given: torch.Tensor, out: torch.Tensor) -> None:
        here, _, width = given.shape
        by_target = given.transpose(0, 1)
        parts = [_select(by_target, 0, host) for host in self._hosts]
        expected = [_Expected((here, len(host), width)) for host in self._hosts]
        for host, rows in zip(self._hosts, self._swap(parts, expected), strict=True):
            _assign(out, 1, host, rows)

    def _broadcast(self, given: torch.Tensor, out: torch.Tensor, root: int) -> None:
        hosts, nothing = range(len(self._hosts)), self._nothing
        source = next(i for i in hosts if root in self._hosts[i])
        is_source = self._own == source
        data = given[self._hosts[source].index(root)] if is_source else nothing
        if len(hosts) == 2 or out.nbytes <= SMALL_BYTES:
            expected = [_Expected(out.shape if i == source else (0,)) for i in hosts]
            out.copy_(self._swap([data] * len(hosts), expected)[source])
            return
        # The other hosts each pass on a share, so that the root's link carries the data only once.
        if is_source:
            out.copy_(data)
        shares = list(out.tensor_split(len(hosts) - 1))
        shares.insert(source, nothing)
        own, none = shares[self._own], [nothing] * len(hosts)
        self._swap_into(
            shares if is_source else none, [own if i == source else nothing for i in hosts]
        )
        self._swap_into(
            [nothing if i == source else own for i in hosts], none if is_source else shares
        )

    def _permute(self, given: torch.Tensor, out: torch.Tensor, sources: Sequence[int]) -> None:
        here = self._hosts[self._own]
        leaving = [
            [here.index(sources[target]) for target in host if sources[target] in here]
            for host in self._hosts
        ]
        arriving = [
            [i for i, target in enumerate(here) if sources[target] in host] for host in self._hosts
        ]
        arrived = self._swap(
            [_select(given, 0, rows) for rows in leaving],
            [_Expected((len(rows), out.shape[1])) for rows in arriving],
        )
        for places, rows in zip(arriving, arrived, strict=True):
            _assign(out, 0, places, rows)
        for i, target in enumerate(here):
            if sources[target] < 0:
                out[i].zero_()

    def _reduce_here(self, given: torch.Tensor, op: Op) -> torch.Tensor:
        """It may overwrite the first row of `given`."""
        dtype = _partial_dtype(given.dtype, op, self._hosts[self._own])
        terms = (given if given.dtype is dtype else given.to(dtype)).unbind()
        if len(terms) > 1:
            cpu.reduce(terms[0], terms, Op.SUM if op is Op.MEAN else op)
        return terms[0]

    def _finish(self, out: torch.Tensor, partials: Sequence[torch.Tensor], op: Op) -> None:
        if op is not Op.MEAN and all(partial.dtype is out.dtype for partial in partials):
            cpu.reduce(out, [partial.contiguous() for partial in partials], op)
            return
        terms = [torch_reduce.widen(partial).contiguous() for partial in partials]
        total = torch.empty_like(terms[0])
        cpu.reduce(total, terms, Op.SUM if op is Op.MEAN else op)
        total = torch_reduce.as_real(total)
        if op is Op.MEAN:
            total = torch_reduce.divide(total, self._size)
        torch_reduce.round_into(torch_reduce.as_real(out), total)

    def _swap_into(self, parts: Sequence[torch.Tensor], places: Sequence[torch.Tensor]) -> None:
        arrived = self._swap(parts, [_Expected(place.shape, place.dtype) for place in places])
        for i, place in enumerate(places):
            if i != self._own:
                place.copy_(arrived[i])

    def _swap(
        self, parts: Sequence[torch.Tensor], expected: Sequence[_Expected]
    ) -> list[torch.Tensor]:
        """Sends each host its part, and returns each host's for this one, valid until the next."""
        if all(parts[i].nbytes <= SMALL_BYTES for i in self._others):
            has_arrived = self._open(_DATA_IS_HERE, parts)
        else:
            has_arrived = self._open(_DATA_FOLLOWS)
        arrived = list(parts)
        if has_arrived:
            for i in self._others:
                arrived[i] = self._small_data(i, expected[i])
        else:
            messages = self._send_in_bulk(parts, [each.nbytes for each in expected])
            for i in self._others:
                arrived[i] = _typed(messages[i], expected[i])
        return arrived

    def _open(self, state: int, parts: Sequence[torch.Tensor] = ()) -> bool:
        """Compares signatures. Returns whether every host's data was small enough to come along."""
        header = _HEADER.pack(self._signature, state)
        self._sockets.exchange(
            [header + _to_bytes(parts[i]) if parts else header for i in self._others], self._inboxes
        )
        headers = [(self._signature, state), *map(_HEADER.unpack_from, self._inboxes)]
        signatures, states = map(set, zip(*headers, strict=True))
        if state != _HOST_DISAGREES and (len(signatures) > 1 or _HOST_DISAGREES in states):
            raise HostsDisagree
        return states == {_DATA_IS_HERE}

    def _send_in_bulk(
        self, parts: Sequence[torch.Tensor], room: Sequence[int]
    ) -> list[torch.Tensor]:
        lengths = [0 if i == self._own else _aligned(nbytes) for i, nbytes in enumerate(room)]
        places = self._inbox(sum(lengths)).split_with_sizes(lengths)
        received = [place[:nbytes] for place, nbytes in zip(places, room, strict=True)]
        sent = [part if i == self._own else part.contiguous() for i, part in enumerate(parts)]
        self._gloo.exchange(sent, received)
        return received

    def _inbox(self, nbytes: int) -> torch.Tensor:
        if self._buffer.numel() < nbytes:
            self._buffer = self._buffer.new_empty(nbytes)
        return self._buffer[:nbytes]


def _partial_dtype(dtype: torch.dtype, op: Op, host: Sequence[int]) -> torch.dtype:
    """A host's partial sum of narrow floats travels wide, so that the whole is rounded once."""
    rounds = len(host) > 1 and op in (Op.SUM, Op.MEAN, Op.PROD)
    return torch_reduce.accumulator(dtype) if rounds else dtype


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _to_bytes(x: torch.Tensor) -> bytes:
    x = x.contiguous()
    return ctypes.string_at(x.data_ptr(), x.nbytes)


def _typed(raw: torch.Tensor, like: _Expected) -> torch.Tensor:
    if not like.nbytes:
        return raw.new_empty(like.shape, dtype=like.dtype)
    return raw[: like.nbytes].view(like.dtype).view(like.shape)


def _as_view(x: torch.Tensor, axis: int, indices: Sequence[int]) -> torch.Tensor | None:
    """The rows at `indices`, if they are evenly spaced, as the ranks of a host usually are."""
    if len(indices) < 2:
        return x.narrow(axis, indices[0] if indices else 0, len(indices))
    first, last, step = indices[0], indices[-1], indices[1] - indices[0]
    if step < 1 or list(indices) != list(range(first, last + 1, step)):
        return None
    return x[(*[slice(None)] * axis, slice(first, last + 1, step))]


def _select(x: torch.Tensor, axis: int, indices: Sequence[int]) -> torch.Tensor:
    view = _as_view(x, axis, indices)
    if view is not None:
        return view
    raw = x.view(torch.uint8)
    return torch.stack([raw.select(axis, index) for index in indices], axis).view(x.dtype)


def _assign(x: torch.Tensor, axis: int, indices: Sequence[int], rows: torch.Tensor) -> None:
    if (view := _as_view(x, axis, indices)) is not None:
        view.copy_(rows)
        return
    for index, row in zip(indices, rows.unbind(axis), strict=True):
        x.select(axis, index).copy_(row)
