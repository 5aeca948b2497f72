"""Chooses the kernel for a collective call, and gives it the contiguous rows that it takes."""

from collections.abc import Sequence
from typing import Any

import torch

from jtcoll._control import symmetric
from jtcoll._control.channel import Channel
from jtcoll._core import kernel_rules
from jtcoll._core.call import REDUCES, SPLITS, Call, Collective, Fused, Op
from jtcoll._core.native import cpu
from jtcoll._engines import mosaic_table
from jtcoll._engines.interface import Launch, Tensors, unknown_collective
from jtcoll._engines.stream import make_leaves, needs_no_leaves, protect_sources
from jtcoll._engines.torch_reduce import ON_BOOL
from jtcoll.mosaic._team import Team

_REDUCIBLE = frozenset(
    [
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool),
        *(torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    ]
)
# Kernels that only move data see it as these, by element size, so that there are few to compile.
_MOVED_AS = {1: torch.uint8, 2: torch.int16}


def check(call: Call, inputs: Sequence[torch.Tensor]) -> None:
    """Refuses what no kernel does, before any has run."""
    if call.collective in REDUCES:
        for x in inputs:
            if _reduced_as(x.dtype, call.op) not in _REDUCIBLE:
                raise TypeError(
                    f'backend="mosaic" cannot take the {call.op.name.lower()!r} of {x.dtype}. '
                    "Convert the tensor, or leave backend unset."
                )


class Dispatcher:
    """Constructing one is collective, since the ranks must choose the same kernels."""

    def __init__(self, channel: Channel) -> None:
        setting = kernel_rules.setting()
        channel.require_same("choose Mosaic kernels", setting, kernel_rules.VARIABLE)
        self._channel, self._rules = channel, mosaic_table.rules_for(setting, channel.size)

    def wants(self, fused: Fused, x: torch.Tensor) -> bool:
        return any(rule.covers(x.nbytes) for rule in self._rules.get(fused, ()))

    def run(self, team: Team, call: Call, inputs: Tensors, outputs: Tensors) -> str:
        """Launches a kernel for each leaf, and returns their names.

        Each reads a tile before it writes it, as leaves require.
        """
        rank, size = team.plan.rank, team.plan.size
        signature = cpu.signature(call, inputs)
        if not any(map(torch.Tensor.numel, inputs)):
            team.barrier(signature)  # Empty tensors need no kernel, but a peer's may not be empty.
            return "barrier"
        if size > 1 and needs_no_leaves(call, inputs, outputs):
            return self._launch(team, call, inputs[0], outputs[0], inputs[0].dtype, signature)
        names = set()
        with torch.inference_mode():  # An output may be an inference tensor.
            leaves = protect_sources(make_leaves(call, inputs, outputs, size), rank)
            for source, target, dtype in leaves:
                if size == 1:
                    _run_alone(call, source, target)
                    continue
                out = target if target.is_contiguous() else target.new_empty(target.shape)
                names.add(self._launch(team, call, source.contiguous(), out, dtype, signature))
                if out is not target:
                    target.copy_(out)
        return ", ".join(sorted(names)) or "copy"

    def launch_for(
        self, team: Team, call: Call, x: torch.Tensor, out: torch.Tensor
    ) -> Launch | None:
        """See `Engine.launch_for`. Whether a kernel can work in place is asked at every call."""
        if team.plan.size == 1 or not x.numel() or not needs_no_leaves(call, [x], [out]):
            return None
        entry = mosaic_table.KERNELS[self._kernels_for(call, x)[0]]
        if entry.in_place:
            return None
        arguments = _arguments(call, x, x.dtype, team.plan.size)
        return team.launch_for(entry.build, *arguments, signature=cpu.signature(call, [x]))

    def _kernels_for(self, call: Call, x: torch.Tensor) -> list[str]:
        """Returns the names of those to try, in order."""
        rules = self._rules.get(call.collective, ())
        return [rule.kernel for rule in rules if rule.covers(x.nbytes)]

    def _launch(
        self,
        team: Team,
        call: Call,
        x: torch.Tensor,
        out: torch.Tensor,
        dtype: torch.dtype,
        signature: int,
    ) -> str:
        """Runs a kernel for `dtype` on contiguous tensors, whatever dtype they are viewed as."""
        arguments = _arguments(call, x, dtype, team.plan.size)
        for kernel in self._kernels_for(call, x):
            entry, tensors = mosaic_table.KERNELS[kernel], [x, out]
            if entry.in_place:
                if (shared := self._on_every_rank(entry, x, out)) is None:
                    continue
                tensors, places = shared
                signature = hash((signature, *places))  # Peers assume that theirs are in the same.
            team.run(entry.build, tensors, *arguments, signature=signature)
            return kernel
        raise unknown_collective(call)

    def _on_every_rank(
        self, entry: mosaic_table.Entry, x: torch.Tensor, out: torch.Tensor
    ) -> tuple[list[torch.Tensor], list[int]] | None:
        """Returns an in-place kernel's tensors and where they lie, or None if they do not suit."""
        if entry.collective is Collective.ALL_TO_ALL and x.data_ptr() == out.data_ptr():
            return None  # A peer would write a row before this rank had read it.
        tensors, places = [], []
        for tensor, is_shared in ((x, entry.shares_x), (out, entry.shares_out)):
            if not is_shared:
                tensors += [tensor] * self._channel.size
            elif (found := symmetric.locate(tensor, self._channel)) is None:
                return None
            else:
                start, end = found.offset, found.offset + tensor.nbytes
                tensors += [buffer[start:end] for buffer in found.buffers]
                places += [found.number, start]
        return tensors, places


def _arguments(call: Call, x: torch.Tensor, dtype: torch.dtype, size: int) -> tuple[Any, ...]:
    """Returns the number of elements in a row, and then the options."""
    dtype, *others = _options(call, dtype)
    row_bytes = x.nbytes // size if call.collective in SPLITS else x.nbytes
    return row_bytes // dtype.itemsize, dtype, *others


def _options(call: Call, dtype: torch.dtype) -> tuple[Any, ...]:
    """Returns what a call's kernels are built for: a dtype, and perhaps more."""
    if call.collective in REDUCES:
        op, dtype = call.op, _reduced_as(dtype, call.op)
        if dtype == torch.bool:
            op, dtype = ON_BOOL.get(op, op), torch.uint8
        return dtype, op.name.lower()
    dtype = _MOVED_AS.get(dtype.itemsize, torch.int32)
    if call.collective is Collective.BROADCAST:
        return dtype, call.root
    return (dtype, call.sources) if call.collective is Collective.PERMUTE else (dtype,)


def _reduced_as(dtype: torch.dtype, op: Op) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex and op in (Op.SUM, Op.MEAN) else dtype


def _run_alone(call: Call, source: torch.Tensor, target: torch.Tensor) -> None:
    if call.collective == Collective.PERMUTE and call.sources[0] < 0:
        target.zero_()
    elif target.data_ptr() != source.data_ptr():
        target.copy_(source.view(target.shape))
