"""Gloo, MPI and UCC, with the native engine's results. CUDA tensors pass through the host."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from jtcoll._compat import process_groups
from jtcoll._control.channel import Channel
from jtcoll._core.deadline import for_library, polling
from jtcoll._core.native import cpu
from jtcoll._engines import gloo_link
from jtcoll._engines.gloo_link import GlooLink
from jtcoll._engines.interface import Engine
from jtcoll._engines.messages import Messages
from jtcoll._engines.staged import CheckedEngine, Stager
from jtcoll._engines.torch_wire import TorchWire

STEP_BYTES = 4 << 20
_BULK_FROM_BYTES = 8 << 10
_CPU = torch.device("cpu")


class _GlooWire(TorchWire):
    """Sends long rows itself. Gloo's all-gather allocates, which fragments the heap."""

    def __init__(self, link: GlooLink, rank: int, size: int) -> None:
        super().__init__(lambda: link.backend, link.run, rank, size)
        self._link = link

    def all_gather(self, row: torch.Tensor, out: torch.Tensor) -> None:
        if row.shape[1] < _BULK_FROM_BYTES:
            super().all_gather(row, out)
        else:
            self.all_to_all(row.expand(self._size, -1), out)

    def all_to_all(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        if rows.shape[1] < _BULK_FROM_BYTES:
            super().all_to_all(rows, out)
        else:
            out[self._rank].copy_(rows[self._rank])
            self._link.exchange(rows.unbind(), out.unbind())


def create_gloo(channel: Channel, messages: Messages, device: torch.device) -> Engine:
    link = gloo_link.connect(channel)
    wire = _GlooWire(link, channel.rank, channel.size)
    return CheckedEngine(channel, messages, _stager(channel, wire), link.close)


def create_mpi(channel: Channel, messages: Messages, device: torch.device) -> Engine:
    def check_ranks() -> None:
        if (place := process_groups.mpi_place()) != (channel.rank, channel.size):
            raise ValueError(
                f"it is rank {channel.rank} of {channel.size} in the group, but {place[0]} of "
                f"{place[1]} to MPI. Start the job with mpirun."
            )

    channel.together("use MPI", check_ranks)
    return _polled_engine(channel, messages, process_groups.new_mpi_backend(channel.size))


def create_ucc(channel: Channel, messages: Messages, device: torch.device) -> Engine:
    store, limit = channel.new_store("start UCC"), for_library(channel.timeout)
    backend = process_groups.new_ucc_backend(store, channel.rank, channel.size, limit)
    return _polled_engine(channel, messages, backend)


def _polled_engine(channel: Channel, messages: Messages, backend: Any) -> Engine:
    """For a backend whose own wait may ignore a timeout."""
    transfer = functools.partial(_run_by_polling, channel)
    wire = TorchWire(lambda: backend, transfer, channel.rank, channel.size)
    process_groups.leak_in_forked_children(wire)
    return CheckedEngine(channel, messages, _stager(channel, wire))


def _run_by_polling(channel: Channel, start: Callable[[], dist.Work]) -> None:
    try:
        work = start()
    except RuntimeError as error:
        channel.raise_cause(error)
    channel.wait(polling(lambda: work.is_completed() and (work.wait(), True)))


def _stager(channel: Channel, wire: TorchWire) -> Stager:
    return Stager(wire, cpu.reduce, channel.rank, channel.size, _CPU, STEP_BYTES)
