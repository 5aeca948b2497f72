"""Compiles a traced kernel for a GPU, and launches it on Torch's current stream."""

import functools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from jtcoll._compat import mosaic_lowering, mosaic_plugin, mosaic_torch
from jtcoll.errors import JtcollError
from jtcoll.mosaic._cuda import lowering, offline
from jtcoll.mosaic._cuda.driver import Gpu
from jtcoll.mosaic._cuda.status import Status
from jtcoll.mosaic._tracing import Target, Traced
from jtcoll_kernels.mosaic.support import words

# For each buffer that peers reach: its number, its address on each rank, and its multicast address.
Addresses = tuple[tuple[int, tuple[int, ...], int], ...]


class Table(NamedTuple):
    """How a kernel with a mesh finds its peers. The host's copy serves for TMA descriptors."""

    on_device: torch.Tensor
    on_host: torch.Tensor


def target_of(status: Status) -> Target:
    """Returns the target for kernels that report to `status`, with no mesh."""
    return Target(
        multiprocessors=status.gpu.multiprocessors,
        capability=status.gpu.capability,
        status_address=status.address,
    )


class Launcher:
    """A launch has buffers, numbered from 0: the arguments, then the allocations."""

    def __init__(self, traced: Traced, gpu: Gpu) -> None:
        plugin = mosaic_plugin.plugin()
        lowered = lowering.lower(traced)
        if lowered.uses_multicast and not gpu.has_multicast:
            raise no_multicast(traced.name)  # The plugin would fail to load it, with no reason.
        self.name = traced.name
        self.allocations, self.results = lowered.allocations, lowered.results
        self.uses_atomics = mosaic_lowering.uses_atomics(lowered.module)
        self.remote, self.uses_multicast = lowered.remote, lowered.uses_multicast
        # They are never dropped, since a queued launch or a CUDA graph may still read one.
        self.tables: dict[Addresses, Table] = {}
        self._gpu, self._device = gpu, torch.device("cuda", gpu.index)
        self._parameters, self._result_types = lowered.parameters, traced.result_types
        shapes = [tuple(each.shape) for each in traced.argument_types]
        shapes += [tuple(shape) for shape, _, _ in self.allocations]
        self._results_need_views = any(
            shapes[number] != tuple(shape)
            for number, (shape, _) in zip(self.results, self._result_types, strict=True)
        )
        self._allocators = [_allocator(*each, self._device) for each in self.allocations]
        self._are_in_order = list(self._parameters) == list(range(len(shapes)))
        self._write_profile = lowered.write_profile
        self._table_ranks = traced.target.table_ranks
        self._pack = struct.Struct(f"{len(self._parameters) + 2 * bool(self._table_ranks)}Q").pack
        offline.note_compile(gpu.capability)
        with gpu:
            launch = plugin.compile(lowered.module, gpu.index)
        if launch is None and mosaic_lowering.uses_nvshmem(lowered.module):
            raise JtcollError(
                f"Could not load {traced.name}, which reaches its peers but has no mesh. Pass "
                "torch_kernel mesh=, or to use NVSHMEM, call jtcoll.mosaic.init_nvshmem() first. "
                "If you have, see the compiler's output above."
            )
        if launch is None:
            # The plugin's entry point drops its error, but XLA reports that of the same compiler.
            offline.compile_module(traced, lowered)
            raise JtcollError(
                f"Could not load {traced.name}. It compiles under XLA, so check that the GPU has "
                "free memory, and that its driver is as new as ptxas."
            )
        self._launch = launch

    def __call__(self, arguments: Sequence[torch.Tensor | int]) -> list[torch.Tensor]:
        """Queues a kernel with no mesh, and returns its results. An integer is passed as a word."""
        buffers: list[Any] = [*arguments]
        for allocate in self._allocators:
            buffers.append(allocate())
        self.launch([*map(pointer, buffers)])
        if self._write_profile is not None:
            self.write_profile(buffers)
        if self._results_need_views:
            return self.results_in(buffers)
        return [buffers[number] for number in self.results]

    def allocate(
        self, arguments: Sequence[torch.Tensor], placed: Mapping[int, torch.Tensor]
    ) -> list[torch.Tensor]:
        """Returns every buffer of a launch. `placed` has the bytes of those that already exist."""
        buffers = list(arguments)
        for index, allocate in enumerate(self._allocators):
            memory = placed.get(len(buffers))
            buffers.append(
                allocate() if memory is None else memory.view(self.allocations[index].dtype)
            )
        for number, memory in placed.items():
            if number < len(arguments):
                buffers[number] = memory.view(arguments[number].dtype)
        return buffers

    def results_in(self, buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [
            buffers[number] if buffers[number].shape == shape else buffers[number].view(shape)
            for number, (shape, _) in zip(self.results, self._result_types, strict=True)
        ]

    def write_profile(self, buffers: Sequence[torch.Tensor]) -> None:
        """If the kernel sets `profile_space`, waits for it and has JAX write its trace."""
        if self._write_profile is None:
            return
        if torch.cuda.is_current_stream_capturing():
            raise JtcollError(
                f"{self.name} sets profile_space, and a CUDA graph cannot capture the writing of "
                "its trace. Leave profile_space out, or call the kernel outside the graph."
            )
        self._write_profile(buffers[self._parameters[-1]].cpu().numpy())

    def add_table(self, rank: int, addresses: Addresses) -> None:
        """Puts the table for these addresses in `tables`. It waits for the current stream."""
        assert self._table_ranks is not None
        by_number = {number: (peers, multicast) for number, peers, multicast in addresses}
        rows = [by_number.get(number, ((), 0)) for number in self._parameters]
        entries = mosaic_lowering.address_table(rank, self._table_ranks, rows)
        on_host = torch.tensor(entries, dtype=torch.int64, device="cpu")
        on_device = torch.empty(len(entries), dtype=torch.int64, device=self._device)
        self.tables[addresses] = Table(on_device.copy_(on_host), on_host)

    def launch(self, pointers: Sequence[int], table: Table | None = None) -> None:
        """Queues the kernel, given the address of each buffer."""
        if not self._are_in_order:
            pointers = [pointers[number] for number in self._parameters]
        if table is not None:
            pointers = [*pointers, *[each.data_ptr() for each in table]]
        stream = mosaic_torch.current_stream(self._gpu.index)
        with self._gpu:
            self._launch(stream, self._pack(*pointers))


def _allocator(
    shape: Sequence[int], dtype: torch.dtype, zeroed: bool, device: torch.device
) -> Callable[[], torch.Tensor]:
    if zeroed:
        return functools.partial(torch.zeros, shape, dtype=dtype, device=device)
    # It takes two thirds of the time of torch.empty.
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def no_multicast(kernel: str) -> JtcollError:
    return JtcollError(
        f"{kernel} uses multimem, and these GPUs have no multicast memory. That needs a GPU for "
        "each rank, joined by an NVSwitch. Use plgpu.remote_ref in its place."
    )


def pointer(argument: torch.Tensor | int) -> int:
    return argument << words.SHIFT if isinstance(argument, int) else argument.data_ptr()
