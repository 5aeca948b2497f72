"""torch.distributed on "jtcoll" beside gloo, on 2 ranks: plain calls, a DDP step, an FSDP2 step.

python benchmarks/torch_backend.py
"""

import functools
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

SIZES = {
    "8 B": 8,
    "1 KiB": 1 << 10,
    "16 KiB": 1 << 14,
    "256 KiB": 1 << 18,
    "4 MiB": 1 << 22,
    "64 MiB": 1 << 26,
}
WIDTHS = (32, 256, 1024, 2048)
LAYERS = 4
BATCH = 16
ROUNDS = 7
ROUND_SECONDS = 0.03


def seconds_each(call, count):
    """The slower rank's mean."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    spent = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(spent, dist.ReduceOp.MAX)
    return spent.item() / count


def compare(case, size, calls):
    counts = []
    for call in calls:
        seconds_each(call, 2)
        counts.append(1)
        while seconds_each(call, counts[-1]) * counts[-1] < ROUND_SECONDS:
            counts[-1] *= 2
    # The two take turns, so that a change in the machine's load falls on both.
    rounds = [list(map(seconds_each, calls, counts)) for _ in range(ROUNDS)]
    ours, gloos = (statistics.median(each) * 1e6 for each in zip(*rounds, strict=True))
    if dist.get_rank() == 0:
        print(f"{case:<24}{size:>18}{ours:>12,.1f}{gloos:>12,.1f}{gloos / ours:>9.2f}x", flush=True)


def all_reduce_async(x, group):
    dist.all_reduce(x, group=group, async_op=True).wait()


def round_trip(x, group):
    calls = (dist.send, dist.recv)
    for call in calls if dist.get_rank() == 0 else reversed(calls):
        call(x, 1 - dist.get_rank(), group)


def ddp(model, group):
    return DistributedDataParallel(model, process_group=group)


def fsdp2(model, group):
    mesh = DeviceMesh.from_group(group, "cpu")
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def training_step(wrap, width, group):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS))), group)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(BATCH, width) + dist.get_rank()

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def measure(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("jtcoll", f"file://{folder}/store", rank=rank, world_size=2)
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    for group in groups:
        dist.all_reduce(x := torch.tensor([rank + 1.0]), group=group)
        if x.item() != 3:
            raise SystemExit(f"{group.name()} gave {x.item()} for 1 + 2.")
    if rank == 0:
        print(f"2 ranks, float32, torch {torch.__version__}; median µs")
        print(f"{'':<24}{'size':>18}{'jtcoll':>12}{'gloo':>12}{'speed-up':>10}")
    for case, function, sizes in [
        ("all_reduce", dist.all_reduce, SIZES),
        ("async all_reduce, wait", all_reduce_async, ("1 KiB", "4 MiB")),
        ("send and recv, and back", round_trip, ("1 KiB", "4 MiB")),
    ]:
        for size in sizes:
            x = torch.zeros(SIZES[size] // 4)
            compare(case, size, [functools.partial(function, x, group=group) for group in groups])
    for case, wrap in [("DDP step", ddp), ("FSDP2 step", fsdp2)]:
        for width in WIDTHS:
            size = f"{LAYERS * (width + 1) * width:,} params"
            compare(case, size, [training_step(wrap, width, group) for group in groups])
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(measure, (folder,), 2, start_method="fork")
