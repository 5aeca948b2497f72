"""The part of a two-level collective that runs between hosts, on the lowest rank of each.

It makes the rows that the host's ranks take from those that they gave. Only the reduced, or the not
yet duplicated, form of the data crosses the network.

A call's first message to every other host opens with the call's signature. Once the signatures have
matched, each leader knows the length of all that follows, so the rest is bare data.
"""

import functools
import itertools
import struct
from collections.abc import Sequence

import torch

from jtcoll._core.call import Call, Collective, Op
from jtcoll._core.native import cpu
from jtcoll._engines import torch_reduce
from jtcoll._engines.socket_link import Message, SocketLink
from jtcoll._engines.staging_rows import Hosts, Layout, Rows

# A message of up to this size is not worth a second hop.
SMALL_BYTES = 32 * 1024
_ALIGNMENT = 16
# The signature, whether the host's own ranks agree on it, and the bytes of data in the message.
_HEADER = struct.Struct("<Q?Q")


class HostsDisagree(Exception):
    """Every leader raises it in the same call, having written nothing."""


class Leader:
    def __init__(self, link: SocketLink, hosts: Hosts, rank: int) -> None:
        self._link, self._hosts = link, hosts
        self._own = next(i for i, host in enumerate(hosts) if rank in host)
        self._others = [i for i in range(len(hosts)) if i != self._own]
        self._here, self._size = len(hosts[self._own]), sum(map(len, hosts))
        self._signature: int | None = None  # None once it has been compared.
        self._headers = [[memoryview(bytearray(_HEADER.size))] for _ in self._others]
        self._nothing: list[Message] = [[]] * len(hosts)
        self._buffer = memoryview(bytearray())
        self._partial_dtypes = functools.cache(functools.partial(_partial_dtypes, hosts))

    def begin(self, signature: int) -> None:
        """The call's first step compares this with the other hosts'."""
        self._signature = signature

    def meet(self, agreed: bool = True) -> None:
        """Takes the place of a call that has no data, or that this host's ranks disagree on."""
        self._swap(self._nothing, self._nothing, agreed)

    def close(self) -> None:
        self._link.close()

    def run(self, call: Call, dtype: torch.dtype, layout: Layout, rows: Rows) -> None:
        match call.collective:
            case Collective.ALL_REDUCE:
                self._all_reduce(call.op, dtype, layout, rows)
            case Collective.REDUCE_SCATTER:
                self._reduce_scatter(call.op, dtype, layout, rows)
            case Collective.BROADCAST:
                self._broadcast(call.root, rows[0])
            case _:
                self._swap(rows.pieces(layout.sent), rows.pieces(layout.received))

    def _all_reduce(self, op: Op, dtype: torch.dtype, layout: Layout, rows: Rows) -> None:
        partial, out = self._reduce_here(op, dtype, layout, rows)[0], rows[layout.taken[0]]
        hosts = len(self._hosts)
        dtypes = self._partial_dtypes(dtype, op)
        # Between two hosts, one hop moves the same bytes as two, unless it moves them widened.
        one_hop = len(out) <= SMALL_BYTES or dtypes == [dtype] * 2
        # Torch's division heeds a thread's flush-to-zero mode, so one host alone must do each.
        if one_hop and op is not Op.MEAN:
            self._reduce_across(op, dtype, [[partial]] * hosts, out)
            return
        parts = [[part] for part in _split(partial, hosts, dtypes[self._own].itemsize)]
        shares = [[share] for share in _split(out, hosts, dtype.itemsize)]
        self._reduce_across(op, dtype, parts, shares[self._own][0])
        self._swap([shares[self._own]] * hosts, shares)

    def _reduce_scatter(self, op: Op, dtype: torch.dtype, layout: Layout, rows: Rows) -> None:
        partials = self._reduce_here(op, dtype, layout, rows)
        out = rows.run(range(layout.taken[0], layout.taken[0] + self._here))
        self._reduce_across(op, dtype, partials.pieces(layout.sent), out)

    def _broadcast(self, root: int, data: memoryview) -> None:
        hosts, nothing = range(len(self._hosts)), self._nothing
        source = next(i for i in hosts if root in self._hosts[i])
        is_source = self._own == source
        # The other hosts each pass on a share, so that the root's link carries the data only once.
        relayed = len(hosts) > 2 and len(data) > SMALL_BYTES
        parts = [[data]] * len(hosts)
        if relayed:
            parts = [[share] for share in _split(data, len(hosts) - 1, 1)]
            parts.insert(source, [])
        if is_source:
            self._swap(parts, nothing)
            return
        self._swap(nothing, [parts[self._own] if i == source else [] for i in hosts])
        if relayed:
            self._swap([[] if i == source else parts[self._own] for i in hosts], parts)

    def _reduce_here(self, op: Op, dtype: torch.dtype, layout: Layout, rows: Rows) -> Rows:
        """Returns a row of partial results for each block. It may overwrite the leader's rows."""
        if self._here == 1:
            return rows
        blocks, wide = len(layout.given), self._partial_dtypes(dtype, op)[self._own]
        given = rows.run(range(self._here * blocks))
        if wide is not dtype:
            given = torch.frombuffer(given, dtype=dtype).to(wide).view(torch.uint8).numpy().data
        step = len(given) // self._here
        terms = [given[at : at + step] for at in range(0, len(given), step)]
        cpu.reduce_bytes(terms[0], terms, _like(wide), Op.SUM if op is Op.MEAN else op)
        return rows if wide is dtype else Rows(terms[0], step // blocks)

    def _reduce_across(
        self, op: Op, dtype: torch.dtype, parts: Sequence[Message], out: memoryview
    ) -> None:
        """Sends each host its part, and reduces all the hosts' parts for this one into `out`."""
        dtypes = self._partial_dtypes(dtype, op)
        count, own = len(out) // dtype.itemsize, parts[self._own]
        partials = self._scratch([count * each.itemsize for each in dtypes])
        self._swap(parts, [[each] for each in partials])
        if not count:
            return
        if len(own) == 1:
            partials[self._own] = own[0]
        else:
            rest = partials[self._own]
            for piece in own:
                rest[: len(piece)], rest = piece, rest[len(piece) :]
        if op is not Op.MEAN and dtypes.count(dtype) == len(dtypes):
            cpu.reduce_bytes(out, partials, _like(dtype), op)
            return
        terms = [
            torch_reduce.widen(torch.frombuffer(partial, dtype=each))
            for partial, each in zip(partials, dtypes, strict=True)
        ]
        total = torch.empty_like(terms[0])
        cpu.reduce(total, terms, Op.SUM if op is Op.MEAN else op)
        total = torch_reduce.as_real(total)
        if op is Op.MEAN:
            total = torch_reduce.divide(total, self._size)
        torch_reduce.round_into(torch_reduce.as_real(torch.frombuffer(out, dtype=dtype)), total)

    def _swap(
        self, parts: Sequence[Message], places: Sequence[Message], agreed: bool = True
    ) -> None:
        """Sends each other host its part, and writes what that host sends to its place."""
        sent, received = [parts[i] for i in self._others], [places[i] for i in self._others]
        if (signature := self._signature) is not None:
            self._signature = None
            self._open(signature, agreed, sent)
            sent = self._nothing[1:]
        self._link.exchange(sent, received)

    def _open(self, signature: int, agreed: bool, sent: Sequence[Message]) -> None:
        """Starts the messages, and reads no more of the other hosts' than their headers."""
        opened = [
            [memoryview(_HEADER.pack(signature, agreed, sum(map(len, each)))), *each]
            for each in sent
        ]
        self._link.exchange(opened, self._headers, finish_sending=False)
        headers = [_HEADER.unpack(header) for (header,) in self._headers]
        if agreed and {header[:2] for header in headers} == {(signature, True)}:
            return
        unwanted = self._scratch([length for _, _, length in headers])
        self._link.exchange(self._nothing[1:], [[each] for each in unwanted])
        raise HostsDisagree

    def _scratch(self, lengths: Sequence[int]) -> list[memoryview]:
        """Returns aligned memory of each length, which is valid until the next call."""
        stride = -(-max(lengths) // _ALIGNMENT) * _ALIGNMENT
        if len(self._buffer) < (nbytes := stride * len(lengths)):
            self._buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu").numpy().data
        return [self._buffer[i * stride : i * stride + n] for i, n in enumerate(lengths)]


def _partial_dtypes(hosts: Hosts, dtype: torch.dtype, op: Op) -> list[torch.dtype]:
    """A host's partial sum of narrow floats travels wide, so that the whole is rounded once."""
    wide = torch_reduce.accumulator(dtype) if op in (Op.SUM, Op.MEAN, Op.PROD) else dtype
    return [wide if len(host) > 1 else dtype for host in hosts]


@functools.cache
def _like(dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")


def _split(data: memoryview, parts: int, itemsize: int) -> list[memoryview]:
    """Cuts between elements, as evenly as it can."""
    count = len(data) // itemsize
    cuts = [count * i // parts * itemsize for i in range(parts + 1)]
    return [data[begin:end] for begin, end in itertools.pairwise(cuts)]
