"""Torch's default process group: which backend it gets, and its start."""

import datetime
from collections.abc import Sequence

import torch
import torch.distributed as dist

from jtcoll import _backend
from jtcoll._bootstrap import cuda
from jtcoll.errors import JtcollError


def choose(backend: str, gpus: Sequence[str | None]) -> str:
    """Returns Torch's backend for a world with jtcoll's `backend` and these GPUs, by rank."""
    obstacle = cuda.nccl_obstacle(gpus)
    if backend == "nccl" and obstacle:
        raise JtcollError(f'backend="nccl" needs a GPU for each rank, but {obstacle}.')
    if backend in ("gloo", "nccl", "mpi", "ucc"):
        return backend
    if obstacle is None:
        return "cpu:gloo,cuda:nccl"
    # jtcoll's own takes only CPU tensors, and Torch cannot pair it with another.
    return _backend.NAME if backend == "jtcoll" and not any(gpus) else "gloo"


def start(name: str, store: dist.Store, rank: int, size: int, timeout: float) -> None:
    limit = datetime.timedelta(seconds=timeout)
    if name == "mpi":  # MPI numbers the ranks itself.
        dist.init_process_group(name, timeout=limit)
        return
    _backend.register()
    # With a device, NCCL connects now, so that a fault shows at start-up.
    device = torch.device("cuda", torch.cuda.current_device()) if "nccl" in name else None
    dist.init_process_group(
        name, store=store, rank=rank, world_size=size, timeout=limit, device_id=device
    )
