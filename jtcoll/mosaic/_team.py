"""One rank's side of the collective kernels, over symmetric memory that the caller provides."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from jtcoll.errors import JtcollError
from jtcoll.mosaic import _loading
from jtcoll.mosaic._arguments import ALIGNMENT
from jtcoll.mosaic._cuda.status import Status
from jtcoll.mosaic._interpreter import Interpreter
from jtcoll.mosaic._tracing import NUMPY_DTYPES, TORCH_DTYPES
from jtcoll_kernels.mosaic import barrier, device_id
from jtcoll_kernels.mosaic.support import sync, turns, words
from jtcoll_kernels.mosaic.support.kernel import Kernel
from jtcoll_kernels.mosaic.support.plan import Plan, Section

Build = Callable[..., Kernel]

# A block is one warpgroup, so an SM holds two whatever their registers. With no more blocks than
# SMs, they are all resident, even if two ranks share the GPU.
_MOST_BLOCKS = 128
# A block sends each peer this many tiles between two barriers. With 128 blocks that is 4 MiB, so
# that with few ranks it is still in the L2 cache when it is read.
_DEPTH = 4


def make_plan(rank: int, size: int, *, multiprocessors: int, timeout: float) -> Plan:
    blocks = min(multiprocessors, _MOST_BLOCKS)
    return Plan(rank, size, blocks, _DEPTH, sync.milliseconds(timeout))


def buffer_bytes(plan: Plan) -> int:
    """Returns the size of a rank's buffer, which holds every `Section`."""
    return sum(_section_bytes(plan))


def _section_bytes(plan: Plan) -> list[int]:
    types = [plan.section_type(each, np.dtype(np.uint8)) for each in Section]
    sizes = [math.prod(each.shape) * each.dtype.itemsize for each in types]
    return [-(-each // ALIGNMENT) * ALIGNMENT for each in sizes]


class _Loaded(NamedTuple):
    program: _loading.Program
    shared: list[torch.Tensor]  # The kernel's last arguments,
    pointers: list[int]  # and their addresses.


class Team:
    """Every rank must run the same kernels in the same order, each after the last has finished."""

    def __init__(self, plan: Plan, buffers: Sequence[torch.Tensor], status: Status | None) -> None:
        """Takes every rank's zeroed uint8 buffer. `status` is None for CPU tensors."""
        if status is not None and any(buffer.data_ptr() % ALIGNMENT for buffer in buffers):
            raise JtcollError(
                f"Torch's symmetric memory is not aligned to {ALIGNMENT} bytes, as Mosaic GPU "
                "needs. If you have set the size of its signal pad, use a multiple of that."
            )
        self.plan = plan
        self._status = status
        self.sections = [*zip(*[each.split(_section_bytes(plan)) for each in buffers], strict=True)]
        self._loaded: dict[Hashable, _Loaded] = {}

    def load(self, build: Build, *options: Any) -> _Loaded:
        """Loads `build(plan, *options)`, if it is new. Options may include Torch dtypes."""
        loaded = self._loaded.get((build, options))
        if loaded is None:
            kernel = build(self.plan, *[NUMPY_DTYPES.get(each, each) for each in options])
            shared = _typed(kernel, [part for n in kernel.sections for part in self.sections[n]])
            program, pointers = _loading.load(kernel, self._status), [t.data_ptr() for t in shared]
            loaded = self._loaded[build, options] = _Loaded(program, shared, pointers)
        return loaded

    def run(
        self,
        build: Build,
        operands: Sequence[torch.Tensor | int],
        count: int,
        *options: Any,
        signature: int = 0,
    ) -> None:
        """Runs a collective on contiguous tensors, which hold rows of `count` elements.

        Args:
            operands: Usually `x` and `out`. A kernel that works in place takes every rank's.
            signature: A hash of the call. The kernel fails unless every rank gives the same.
        """
        program, shared, pointers = self.load(build, *options)
        signature %= turns.SIGNATURES
        if isinstance(program, Interpreter):
            given = [each if isinstance(each, int) else _bytes_of(each) for each in operands]
            program([*given, count, signature, *shared])
        else:
            values = [each if isinstance(each, int) else each.data_ptr() for each in operands]
            values += count, signature
            program.launch([value << words.SHIFT for value in values] + pointers)

    def launch_for(
        self, build: Build, count: int, *options: Any, signature: int
    ) -> Callable[[torch.Tensor, torch.Tensor], None]:
        """Returns `run` on a GPU, as a function of `x` and `out` alone."""
        program, _, pointers = self.load(build, *options)
        assert not isinstance(program, Interpreter)
        shift = words.SHIFT
        rest = count << shift, (signature % turns.SIGNATURES) << shift, *pointers
        return lambda x, out: program.launch(
            (x.data_ptr() << shift, out.data_ptr() << shift, *rest)
        )

    def barrier(self, signature: int = 0) -> None:
        program, shared, _ = self.load(barrier.build)
        program([signature % turns.SIGNATURES, *shared])

    def gather_ids(self, own: int, out: torch.Tensor) -> None:
        """Writes every rank's `own` to `out`, an int32 tensor with an element for each."""
        program, shared, _ = self.load(device_id.build)
        program([own, out, *shared])


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _typed(kernel: Kernel, sections: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Views sections of the buffers as a kernel's last arguments."""
    return [
        section.view(TORCH_DTYPES[each.dtype])[: each.size].view(each.shape)
        for section, each in zip(sections, kernel.argument_types[-len(sections) :], strict=True)
    ]
