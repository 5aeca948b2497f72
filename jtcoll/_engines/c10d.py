"""Torch's backends, given the meaning of the native engine."""

from typing import Any

import torch
import torch.distributed as dist

from jtcoll import _shared_file
from jtcoll._compat import process_groups
from jtcoll._engines import nccl
from jtcoll._engines.monitor import Monitor
from jtcoll._engines.protocol import Engine
from jtcoll._engines.staged import CheckedEngine, Stager
from jtcoll._engines.torch_wire import TorchWire
from jtcoll._membership import Membership
from jtcoll._native import cpu

STEP_BYTES = 4 << 20
_CPU = torch.device("cpu")


def create(membership: Membership, backend: str, device: torch.device) -> Engine:
    """Except with NCCL, CUDA tensors pass through the host's memory."""
    if backend in ("jtcoll", "nccl"):
        return nccl.create(membership, device)
    rank, size = membership.rank, membership.size
    monitor = Monitor(membership, backend)
    if backend == "gloo":
        wire = TorchWire(lambda: monitor.link.backend, monitor.transfer, rank, size)
    else:
        connected = _connect(membership, backend, monitor.store)
        wire = TorchWire(lambda: connected, monitor.transfer_by_polling, rank, size)
    return CheckedEngine(monitor, Stager(wire, cpu.reduce, rank, size, _CPU, STEP_BYTES))


def _connect(membership: Membership, backend: str, store: dist.Store) -> Any:
    rank, size = membership.rank, membership.size
    if backend == "ucc":
        return process_groups.new_ucc_backend(store, rank, size, membership.timeout)

    def check_ranks() -> None:
        if (place := process_groups.mpi_place()) != (rank, size):
            raise ValueError(
                f"it is rank {rank} of {size} in the group, but {place[0]} of {place[1]} to MPI. "
                "Start the job with mpirun."
            )

    _shared_file.together(membership.exchange, "use MPI", check_ranks)
    return process_groups.new_mpi_backend(size)
