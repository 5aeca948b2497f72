"""What it costs to hand an array to the other framework, beside each framework's own DLPack import.

python benchmarks/sharing.py
"""

import gc
import statistics
import time

import jax
import torch

import jtcoll

SIZES = {"4 B": 4, "1 KiB": 1 << 10, "1 MiB": 1 << 20, "64 MiB": 1 << 26}
ROUNDS = 100
CALLS = 50


def microseconds(convert, inputs):
    """The mean cost of a call, including the release of its result."""
    start = time.perf_counter()
    for value in inputs:
        convert(value)
    return (time.perf_counter() - start) / len(inputs) * 1e6


def compare(case, size, ours, peer, make_inputs):
    # The two take turns, so that a change in the machine's load falls on both.
    rounds = [[microseconds(f, make_inputs()) for f in (ours, peer)] for _ in range(ROUNDS)]
    our_time, peer_time = map(statistics.median, zip(*rounds, strict=True))
    print(f"{case:<24}{size:>8}{our_time:>11.2f}{peer_time:>16.2f}{peer_time / our_time:>9.1f}x")


def measure(device, size, nbytes):
    def new_tensor():
        return torch.empty(nbytes // 4, device=device)

    tensor = new_tensor().zero_()
    array = jtcoll.to_jax(tensor) + 1
    if jtcoll.to_torch(jtcoll.to_jax(tensor)).data_ptr() != tensor.data_ptr():
        raise SystemExit("jtcoll copied the tensor, so the comparison would mean nothing.")
    to_jax = jtcoll.to_jax, jax.dlpack.from_dlpack
    compare("to_jax", size, *to_jax, lambda: [tensor] * CALLS)
    # The first call on a storage also guards its memory against resizing.
    compare("to_jax, a new tensor", size, *to_jax, lambda: [new_tensor() for _ in range(CALLS)])
    to_torch = jtcoll.to_torch, torch.from_dlpack
    compare("to_torch", size, *to_torch, lambda: [array] * CALLS)
    compare("to_torch, a new array", size, *to_torch, lambda: jtcoll.to_jax([tensor] * CALLS))


def main():
    on_gpu = torch.cuda.is_available() and jax.default_backend() == "gpu"
    gc.disable()
    for device in ("cpu", "cuda") if on_gpu else ("cpu",):
        print(f"{device}, jax {jax.__version__}, torch {torch.__version__}; median µs a call")
        print(f"{'':<24}{'size':>8}{'jtcoll':>11}{'from_dlpack':>16}{'speed-up':>10}")
        for size, nbytes in SIZES.items():
            measure(device, size, nbytes)


if __name__ == "__main__":
    main()
