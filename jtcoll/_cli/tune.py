"""`jtcoll bench --tune`: times the Mosaic kernels, and turns the times into rules."""

import argparse
import contextlib
import functools
import itertools
import math
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from jtcoll import _group, _ops, mosaic
from jtcoll._cli import bench_cases, stopwatch
from jtcoll._compat import mosaic_torch
from jtcoll._core import kernel_rules
from jtcoll._core.call import Fused
from jtcoll._core.kernel_rules import Rule
from jtcoll._engines.mosaic_table import KERNELS

# The seconds that each kernel took, by the bytes of a rank's input. A wrong result has infinity.
Times = dict[int, dict[str, float]]

SEPARATE = "separate calls"  # In `Times`, what a fused call makes with no kernel.

_QUEUED_CALLS, _BATCHES = 20, 5
_STALL_CYCLES = 20_000_000  # About 10 ms, in which the host queues a batch.


def tunable() -> list[str]:
    """Returns the collectives that have more than one kernel, and then the fused calls."""
    names = [entry.collective.name.lower() for entry in KERNELS.values()]
    return [name for name in dict.fromkeys(names) if names.count(name) > 1] + bench_cases.FUSED


def measure(_: int, args: argparse.Namespace) -> dict[str, Times]:
    """Runs on every rank. Returns each call's times."""
    times: dict[str, Times] = {name: {} for name in args.collective}
    dtype = getattr(torch, args.dtype)
    for kernel, entry in KERNELS.items():
        collective = entry.collective.name.lower()
        if collective not in times or (entry.in_place and not args.symmetric):
            continue
        with _group_with([kernel], args.device) as group:
            for nbytes in args.sizes:
                case = bench_cases.Case(
                    collective, nbytes, dtype, args.device, entry.in_place, group
                )
                seconds = _time(case.call, case.is_right, args)
                times[collective].setdefault(case.x.nbytes, {})[kernel] = seconds
    # A fused kernel must beat the separate calls at their best.
    best = [rule for each in times.values() for rule in rules(each, _group.world().size)]
    for fused in Fused:
        if fused.value in times:
            times[fused.value] = _measure_fused(fused, best, args)
    return times


def _measure_fused(fused: Fused, best: Sequence[Rule], args: argparse.Namespace) -> Times:
    """Leaves out the sizes that the kernel does not fit."""
    times: Times = {}
    dtype = getattr(torch, args.dtype)
    with (
        _group_with(best, args.device) as without,
        _group_with([fused.value, *best], args.device) as group,
    ):
        for nbytes in args.sizes:
            case = bench_cases.FusedCase(fused, nbytes, args.width, dtype, args.device)
            if case.nbytes not in times and case.has_kernel(group):
                separate, kernel = case.call_on(without), case.call_on(group)
                times[case.nbytes] = {
                    fused.value: _time(kernel, functools.partial(_agree, kernel, separate), args),
                    SEPARATE: _time(separate, lambda: True, args),
                }
    return times


def _agree(*calls: Callable[[], object]) -> bool:
    try:
        torch.testing.assert_close(*[call() for call in calls])
    except AssertionError:
        return False
    return True


@contextlib.contextmanager
def _group_with(setting: Sequence[Rule | str], device: str) -> Iterator[_group.Group]:
    """A group of all ranks that chooses its kernels so."""
    os.environ[kernel_rules.VARIABLE] = ",".join(map(str, setting))
    group = _group.world().split(0)
    assert group is not None
    with contextlib.closing(group):
        _ops.all_reduce(torch.zeros(0, device=device), group=group)  # It reads the variable now.
        yield group


def rules(times: Times, ranks: int) -> list[Rule]:
    """Gives each size its fastest kernel, down to the size before it. Larger ones get no rule.

    Kernels that work in place come first, where they beat all others, since plain tensors pass
    them by.
    """
    sizes = sorted(times)
    starts = dict(zip(sizes, [0, *[size + 1 for size in sizes]], strict=False))
    found = []
    for in_place in (True, False):
        fastest = {size: _fastest(times[size], in_place) for size in sizes}
        for kernel, run in itertools.groupby(sizes, fastest.__getitem__):
            if kernel is not None and kernel != SEPARATE and _is_in_place(kernel) == in_place:
                covered = list(run)
                found.append(Rule(kernel, ranks, starts[covered[0]], covered[-1]))
    return found


def _fastest(times: Mapping[str, float], allow_in_place: bool) -> str | None:
    allowed = [name for name in times if allow_in_place or not _is_in_place(name)]
    return min(
        filter(lambda name: times[name] < math.inf, allowed), key=times.__getitem__, default=None
    )


def _is_in_place(kernel: str) -> bool:
    return kernel in KERNELS and KERNELS[kernel].in_place


def _time(
    call: Callable[[], object], is_right: Callable[[], bool], args: argparse.Namespace
) -> float:
    slowest = functools.partial(bench_cases.slowest, device=args.device)
    right_before = is_right()
    if args.device == "cuda":
        seconds = statistics.median(slowest(_gpu_seconds(call)) for _ in range(_BATCHES))
    else:
        seconds = stopwatch.seconds_per_call(call, slowest, args.seconds)
    return math.inf if slowest(float(not (is_right() and right_before))) else seconds


def _gpu_seconds(call: Callable[[], object]) -> float:
    """Queues the calls behind a stall, since the host takes longer than a small kernel does."""
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    mosaic_torch.stall(_STALL_CYCLES)
    call()  # Lines the ranks up.
    start.record()
    for _ in range(_QUEUED_CALLS):
        call()
    end.record()
    mosaic.synchronize()
    return start.elapsed_time(end) / 1e3 / _QUEUED_CALLS
