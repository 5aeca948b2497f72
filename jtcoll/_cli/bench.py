"""`jtcoll bench`: a sweep over sizes, in the manner of nccl-tests."""

import argparse
import functools
import json
import math
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch

from jtcoll import _launch
from jtcoll._cli import bench_cases, stopwatch
from jtcoll._core import kernel_rules
from jtcoll._core.call import Collective
from jtcoll._core.native import cpu

_FORMAT_VERSION = 1
_DTYPES = ("float32", "bfloat16", "float16", "float64", "int32", "int64", "uint8")
_MOST_WIDTH = 1 << 16  # A square of these in 16 bits is 8 GiB.
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names = [collective.name.lower() for collective in Collective]
    add("-n", "--nproc-per-node", type=int, default=2, metavar="N", help="ranks (default: 2)")
    add("--collective", nargs="+", choices=names + bench_cases.FUSED, metavar="NAME",
        help=f"any of {', '.join(names)} (default: all_reduce). --tune takes four of those, "
        f"and {', '.join(bench_cases.FUSED)} (default: all seven)")  # fmt: skip
    add("--sizes", nargs="+", type=_size, default=[8 * 4**i for i in range(12)] + [64 << 20],
        metavar="BYTES", help="such as 8 16K 4M (default: 8 B to 64 MiB)")  # fmt: skip
    add("--dtype", choices=_DTYPES, default="float32")
    add("--backend", help="as for init_from_jax")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--symmetric", action="store_true", help="use tensors from symmetric_empty")
    add("--tune", action="store_true",
        help=f"time the Mosaic kernels, and print the best {kernel_rules.VARIABLE}")  # fmt: skip
    add("--width", type=_width, default=4096,
        help="with --tune, the features of a fused call's layer (default: 4096)")  # fmt: skip
    add("--seconds", type=_seconds, default=0.2, help="about how long to time each size")
    add("--json", type=Path, metavar="FILE", help="also write the results there")


def run(args: argparse.Namespace) -> int:
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        return _refuse(f"Cannot write {args.json}. Name a file in a folder that exists.")
    if args.device == "cuda" and not torch.cuda.is_available():
        return _refuse("--device cuda needs a GPU, and Torch sees none.")
    if args.tune:
        return _tune(args)
    args.collective = args.collective or ["all_reduce"]
    if fused := [name for name in args.collective if name in bench_cases.FUSED]:
        return _refuse(f"{fused[0]} is timed only beside its separate calls. Add --tune.")
    try:
        rows = _launch.spawn(
            _sweep, (args,), nproc_per_node=args.nproc_per_node, backend=args.backend
        )[0]
    except ValueError as error:
        return _refuse(str(error))

    settings = {
        "ranks": args.nproc_per_node,
        "backend": args.backend or "jtcoll",
        "device": args.device,
        "dtype": args.dtype,
        "symmetric": args.symmetric,
        "vector_path": cpu.vector_path(),
    }
    print(", ".join(f"{name}: {value}" for name, value in settings.items()))
    print(f"{'collective':<15}{'size':>11}{'time µs':>12}{'alg GB/s':>10}{'bus GB/s':>10}  result")
    for row in rows:
        print(
            f"{row['collective']:<15}{stopwatch.format_bytes(row['bytes']):>11}"
            f"{row['seconds'] * 1e6:>12.2f}{row['algorithm_bytes_per_second'] / 1e9:>10.2f}"
            f"{row['bus_bytes_per_second'] / 1e9:>10.2f}  {'right' if row['right'] else 'WRONG'}"
        )
    if args.json:
        report = {"version": _FORMAT_VERSION, **settings, "results": rows}
        partial = args.json.with_name(f".{args.json.name}.{os.getpid()}")
        partial.write_text(json.dumps(report, indent=2) + "\n")
        partial.replace(args.json)
    return 0 if all(row["right"] for row in rows) else 1


def _tune(args: argparse.Namespace) -> int:
    # These import JAX.
    from jtcoll._cli import tune
    from jtcoll._engines.mosaic import MOST_RANKS

    ranks, tunable = args.nproc_per_node, tune.tunable()
    args.collective = args.collective or tunable
    if args.backend not in (None, "mosaic") or args.json:
        return _refuse(
            '--tune uses backend="mosaic", and only prints. Leave out --backend and --json.'
        )
    if not 2 <= ranks <= MOST_RANKS:
        return _refuse(f"--tune takes 2 to {MOST_RANKS} ranks, got {ranks}.")
    if not set(args.collective) <= set(tunable):
        return _refuse(f"Only these have kernels to choose from: {', '.join(tunable)}.")
    measured = _launch.spawn(tune.measure, (args,), nproc_per_node=ranks, backend="mosaic")[0]
    print(f"ranks: {ranks}, device: {args.device}, dtype: {args.dtype}")
    if args.device == "cpu":
        print("These are the interpreter's times. To tune for GPUs, pass --device cuda.")
    print(f"{'kernel':<25}{'input':>11}{'time µs':>12}")
    rules, right = [], True
    for name, times in measured.items():
        if not times:
            print(f"{name} has no kernel for any of these --sizes at --width {args.width}.")
        for nbytes, by_kernel in sorted(times.items()):
            for kernel, seconds in by_kernel.items():
                shown = f"{seconds * 1e6:.2f}" if seconds < math.inf else "WRONG"
                print(f"{kernel:<25}{stopwatch.format_bytes(nbytes):>11}{shown:>12}")
                right &= seconds < math.inf
        rules += tune.rules(times, ranks)
    print(f"export {kernel_rules.VARIABLE}={','.join(map(str, rules))}")
    return 0 if right else 1


def _sweep(_: int, args: argparse.Namespace) -> list[dict[str, Any]]:
    slowest = functools.partial(bench_cases.slowest, device=args.device)
    finish = torch.cuda.synchronize if args.device == "cuda" else lambda: None
    rows = []
    for collective in args.collective:
        for nbytes in [0] if collective == "barrier" else args.sizes:
            dtype = getattr(torch, args.dtype)
            case = bench_cases.Case(collective, nbytes, dtype, args.device, args.symmetric)
            right_before = case.is_right()
            seconds = stopwatch.seconds_per_call(case.call, slowest, args.seconds, finish=finish)
            wrong = not (case.is_right() and right_before)
            rows.append(
                {
                    "collective": collective,
                    "bytes": case.nbytes,
                    "seconds": seconds,
                    "algorithm_bytes_per_second": case.nbytes / seconds,
                    "bus_bytes_per_second": case.nbytes / seconds * case.bus_factor(),
                    "right": slowest(float(wrong)) == 0,
                }
            )
    return rows


def _size(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d*)([KMG]?)(I?B)?", text.upper())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 8, 16K or 4M")
    return int(match[1]) * _UNITS[match[2]]


def _width(text: str) -> int:
    if not 0 < int(text) <= _MOST_WIDTH:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0 and at most {_MOST_WIDTH}")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 3600:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0 and at most 3600")
    return float(text)


def _refuse(message: str) -> int:
    print(f"jtcoll bench: error: {message}", file=sys.stderr)
    return 2
