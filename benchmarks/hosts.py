"""Bytes on the links, and time, for jtcoll's two levels beside Torch's flat gloo.

    python benchmarks/hosts.py [--hosts 2] [--ranks-per-host 2] [--rate 1gbit] [--interleaved]
                               [--only small|large]

The hosts are namespaces of this machine, and share its cores. Each result is checked. The two
contestants take turns, and a call lasts until its slowest rank has finished.
"""

import argparse
import collections
import functools
import multiprocessing
import os
import pathlib
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import jtcoll

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))
from tests.hosts import cluster

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast")
TIMEOUT = 60


class Case(NamedTuple):
    name: str
    nbytes: int  # Of a rank's input.
    turns: int
    calls: int  # In a turn, back to back.


def small_cases(size):
    """8 bytes, or 8 for each rank if the collective splits its input."""
    sizes = dict.fromkeys(COLLECTIVES, 8) | {"reduce_scatter": 8 * size, "all_to_all": 8 * size}
    return [
        Case(name, nbytes, turns, calls)
        for turns, calls in ((200, 1), (9, 20))
        for name, nbytes in (sizes | {"barrier": 0}).items()
    ]


def large_cases(size):
    nbytes = (4 << 20) // (4 * size) * (4 * size)
    return [Case("all_reduce", 64 << 10, 20, 1), *(Case(n, nbytes, 15, 1) for n in COLLECTIVES)]


def through_gloo(name, x, out):
    match name:
        case "all_reduce":
            dist.all_reduce(out)
        case "broadcast":
            dist.broadcast(out, 0)
        case "all_to_all":
            dist.all_to_all_single(out, x)
        case "all_gather":
            dist.all_gather(list(out.chunk(dist.get_world_size())), x)
        case "reduce_scatter":
            dist.reduce_scatter(out, list(x.chunk(dist.get_world_size())))
        case "barrier":
            dist.barrier()
        case _:
            raise ValueError(f"This benchmark has no gloo call for {name}.")


def take_turn(call, calls, barrier):
    """Returns the seconds, and the bytes that this host sends, for a call."""
    before = cluster.bytes_sent()
    barrier.wait(TIMEOUT)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    seconds = time.perf_counter() - start
    barrier.wait(TIMEOUT)
    sent = cluster.bytes_sent() - before
    barrier.wait(TIMEOUT)
    return seconds / calls, sent / calls


def measure(case, group, barrier):
    """Returns jtcoll's turns, gloo's, and whether their results are equal."""
    x = (torch.arange(case.nbytes // 4) % 251 + group.rank).float()
    collective = functools.partial(getattr(jtcoll, case.name), group=group)
    out = x.clone() if case.name == "barrier" else collective(x)
    in_place = case.name in ("all_reduce", "broadcast")
    if case.name != "barrier":
        collective = functools.partial(collective, out if in_place else x, out=out)
    contestants = collective, functools.partial(through_gloo, case.name, x, out)
    turns, equal = ([], []), True
    for _ in range(case.turns + 1):
        results = []
        for call, its_turns in zip(contestants, turns, strict=True):
            out.copy_(x) if in_place else out.zero_()
            its_turns.append(take_turn(call, case.calls, barrier))
            results.append(out.clone())
        equal &= torch.allclose(*results, rtol=0 if case.calls == 1 else 1e-5, atol=0)
    return turns[0][1:], turns[1][1:], equal  # The first turn warms up.


def run_rank(rank, size, cases, holder, folder, barrier, results):
    cluster.enter(holder)
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", size)
    group = jtcoll.Group.from_store(store, rank, size, timeout=TIMEOUT)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    for case in cases:
        results.put((case, group.local_rank, *measure(case, group, barrier)))
    group.close()


def report(results, size, cases):
    print(f"{'':32}{'bytes on all links':^36}{'median time (ms)':^27}")
    print(f"{'':15}{'bytes':>11}{'calls':>6}{'jtcoll':>14}{'gloo':>14}{'ratio':>8}", end="")
    print(f"{'jtcoll':>10}{'gloo':>9}{'ratio':>8}")
    rows = collections.defaultdict(list)
    for case in cases:
        while len(rows[case]) < size:
            its_case, *row = results.get(timeout=TIMEOUT)
            rows[its_case].append(row)
        local_ranks, *contestants, equal = zip(*rows[case], strict=True)
        if not all(equal):
            sys.exit(f"{case.name} gave a result that differs from gloo's.")
        ms, sent = [], []
        for figures in map(np.array, contestants):  # By rank and turn, the seconds and bytes.
            ms.append(1e3 * np.median(figures[..., 0].max(axis=0)))
            sent.append(figures[np.equal(local_ranks, 0), :, 1].sum(axis=0).mean())
        print(
            f"{case.name:15}{case.nbytes:11,}{case.calls:6}"
            f"{sent[0]:14,.0f}{sent[1]:14,.0f}{sent[1] / sent[0]:8.2f}"
            f"{ms[0]:10.3f}{ms[1]:9.3f}{ms[1] / ms[0]:8.2f}"
        )
    print("A ratio is gloo's figure over jtcoll's. 'calls' are made back to back in a turn.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--ranks-per-host", type=int, default=2)
    parser.add_argument("--rate", default="1gbit", help="of each link, as tc takes it, or 'none'")
    parser.add_argument("--interleaved", action="store_true", help="deal ranks to hosts in turn")
    parser.add_argument("--only", choices=("small", "large"), help="time only these calls")
    args = parser.parse_args()
    if args.hosts < 2 or args.ranks_per_host < 1:
        parser.error("It takes at least two hosts, and a rank on each.")
    if reason := cluster.obstacle():
        sys.exit(reason)
    size = args.hosts * args.ranks_per_host
    cases = [] if args.only == "large" else small_cases(size)
    cases += [] if args.only == "small" else large_cases(size)
    places = [r % args.hosts if args.interleaved else r // args.ranks_per_host for r in range(size)]
    print(f"float32; the ranks' hosts are {places}; link rate: {args.rate}")
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(size), context.Queue()
    with cluster.Cluster(args.hosts) as hosts, tempfile.TemporaryDirectory() as folder:
        if args.rate != "none":
            hosts.limit_rate(args.rate)
        ranks = [
            context.Process(
                target=run_rank,
                args=(rank, size, cases, hosts.pids[host], folder, barrier, results),
                daemon=True,
            )
            for rank, host in enumerate(places)
        ]
        for process in ranks:
            process.start()
        report(results, size, cases)
        for process in ranks:
            process.join(TIMEOUT)


if __name__ == "__main__":
    main()
