"""Where a host keeps the blocks of one round of a two-level collective.

Each block has a numbered row, and the rows of a round are equally wide. An input that is split,
or an output that is joined, has a block for each rank. Any other tensor is one block.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from jtcoll._core.call import REDUCES, SPLITS, Call, Collective
from jtcoll._engines.interface import unknown_collective

Hosts = Sequence[Sequence[int]]


class Layout(NamedTuple):
    """One rank's part in a round.

    Attributes:
        given: The row for each block of its input.
        taken: The row for each block of its output.
        aliases: For a taken row whose data comes from this host, the row that it is given in.
        private: Those of its rows that no other process touches, so that they may lie anywhere.
        sent: For each host, the rows that the leader sends to it, in a reduce-scatter once reduced.
        received: For each host, the rows that the leader fills from it.
    """

    given: range
    taken: range
    aliases: dict[int, int]
    private: frozenset[int]
    sent: list[list[range]]
    received: list[list[range]]


class Rows:
    """The memory of a round's rows, which lie end to end in `area` unless they are `elsewhere`."""

    def __init__(self, area: memoryview, width: int) -> None:
        self._area, self.width = area, width
        self.elsewhere: dict[int, memoryview] = {}

    def __getitem__(self, row: int) -> memoryview:
        return self.run(range(row, row + 1))

    def run(self, rows: range) -> memoryview:
        """Consecutive rows. One that is elsewhere must be alone."""
        width = self.width
        return self.elsewhere.get(rows.start) or self._area[rows.start * width : rows.stop * width]

    def pieces(self, runs_by_host: Iterable[Iterable[range]]) -> list[list[memoryview]]:
        return [list(map(self.run, runs)) for runs in runs_by_host]


def most_rows(collective: Collective, size: int, most_here: int) -> int:
    """How many rows a layout can have, if no host has more than `most_here` ranks."""
    if collective is Collective.ALL_GATHER:
        return size
    return 2 * most_here * (size if collective in SPLITS else 1)


def lay_out(
    hosts: Hosts, rank: int, collective: Collective, root: int, sources: Sequence[int]
) -> Layout:
    own = next(host for host in hosts if rank in host)
    here, size, places = len(own), sum(map(len, hosts)), {r: i for i, r in enumerate(own)}
    blocks = size if collective in SPLITS else 1
    # By place on the host. Unless a case says otherwise, the outputs follow all the inputs.
    given = [range(i * blocks, (i + 1) * blocks) for i in range(here)]
    first = here * blocks
    taken = [range(first + i, first + i + 1) for i in range(here)]
    moves: list[tuple[int, int, int, int]] = []  # From which rank and block, to which.
    sent: list[list[int]] = [[] for _ in hosts]
    received: list[list[int]] = [[] for _ in hosts]

    match collective:
        case Collective.REDUCE_SCATTER:
            sent = [list(host) for host in hosts]
        case Collective.ALL_REDUCE:
            taken = [taken[0]] * here
        case Collective.BROADCAST:
            given, taken = [range(1 if r == root else 0) for r in own], [range(1)] * here
        case Collective.ALL_GATHER:
            given, taken = [range(r, r + 1) for r in own], [range(size)] * here
            sent = [[] if host is own else list(own) for host in hosts]
            received = [[] if host is own else list(host) for host in hosts]
        case Collective.ALL_TO_ALL:
            # By source and then by target, as they travel, so that a host's part has few gaps.
            taken = [range(first + i, 2 * first, here) for i in range(here)]
            moves = [
                (s, t, t, s) for s in range(size) for t in (range(size) if s in places else own)
            ]
        case Collective.PERMUTE:
            moves = [(s, 0, t, 0) for t, s in enumerate(sources) if s >= 0]
        case _:
            raise unknown_collective(Call(collective))

    host_of = {r: i for i, host in enumerate(hosts) for r in host}
    aliases: list[dict[int, int]] = [{} for _ in own]
    for source, its_block, target, block in moves:
        if source in places and target in places:
            aliases[places[target]][taken[places[target]][block]] = given[places[source]][its_block]
        elif source in places:
            sent[host_of[target]].append(given[places[source]][its_block])
        elif target in places:
            received[host_of[source]].append(taken[places[target]][block])

    touched = [{*given[i], *taken[i], *aliases[i].values()} for i in range(here)]
    touched[0].update(*sent, *received)
    place = places[rank]
    private = frozenset({*given[place], *taken[place]}).difference(
        *touched[:place], *touched[place + 1 :]
    )
    if collective in REDUCES and here > 1:
        private = frozenset()  # The leader reduces all the ranks' rows as one array.
    sent_runs, received_runs = (
        [_runs(rows, private) for rows in each] for each in (sent, received)
    )
    return Layout(given[place], taken[place], aliases[place], private, sent_runs, received_runs)


def _runs(rows: Iterable[int], alone: Collection[int]) -> list[range]:
    """Joins consecutive rows."""
    runs: list[range] = []
    for row in rows:
        if runs and runs[-1].stop == row and row not in alone and row - 1 not in alone:
            runs[-1] = range(runs[-1].start, row + 1)
        else:
            runs.append(range(row, row + 1))
    return runs
