"""Gives the fused kernels their tensors, or declines those that they cannot take.

Whether a kernel fits depends only on shapes and dtypes, so that the ranks choose alike.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from jtcoll._control.channel import Channel
from jtcoll._core.call import Call, Collective, Fused
from jtcoll._core.native import cpu
from jtcoll._engines.interface import Tensors
from jtcoll.mosaic import _arguments, torch_kernel
from jtcoll.mosaic._team import Team
from jtcoll_kernels.mosaic import all_reduce_rms_norm
from jtcoll_kernels.mosaic.all_gather_matmul import all_gather_matmul
from jtcoll_kernels.mosaic.matmul_reduce_scatter import matmul_reduce_scatter
from jtcoll_kernels.mosaic.support import matmul, tiles

_MATMULS = {
    Fused.ALL_GATHER_MATMUL: all_gather_matmul,
    Fused.MATMUL_REDUCE_SCATTER: matmul_reduce_scatter,
}
_HALVES = (torch.float16, torch.bfloat16)


def fits(fused: Fused, team: Team, tensors: Tensors) -> bool:
    x, size = tensors[0], team.plan.size
    if size == 1 or not x.numel() or any(each.dtype != x.dtype for each in tensors):
        return False
    if fused is Fused.ALL_REDUCE_RMS_NORM:
        return x.dtype in (*_HALVES, torch.float32) and _row_tiles(x) <= team.plan.depth
    rows = math.prod(x.shape[:-1]) // (size if fused is Fused.MATMUL_REDUCE_SCATTER else 1)
    return x.dtype in _HALVES and matmul.fits(rows, *tensors[1].shape)


def call_of(fused: Fused, eps: float) -> Call:
    """What the ranks compare, together with the tensors."""
    return Call(Collective.ALL_REDUCE, tag=f"{fused.value} with eps={eps}")


class Matmuls:
    """They have a mesh, and so use the group's workspace and not the team's mailboxes."""

    def __init__(self, channel: Channel) -> None:
        mesh = {matmul.RANK_AXIS: channel.size}
        self._kernels: dict[Fused, Callable[..., Any]] = {
            fused: torch_kernel(kernel, mesh=mesh, group=channel)
            for fused, kernel in _MATMULS.items()
        }

    def run(self, fused: Fused, x: torch.Tensor, w: torch.Tensor) -> list[torch.Tensor]:
        product = self._kernels[fused](_for_tma(x).flatten(0, -2), _for_tma(w))
        return [product.view(-1, *x.shape[1:-1], w.shape[1])]


def rms_norm(team: Team, tensors: Tensors, eps: float) -> list[torch.Tensor]:
    signature = cpu.signature(call_of(Fused.ALL_REDUCE_RMS_NORM, eps), tensors)
    x, residual, weight = (each.contiguous() for each in tensors)
    results, width = [torch.empty_like(x), torch.empty_like(x)], x.shape[-1]
    operands: list[torch.Tensor | int] = [x, residual, weight, *results, x.numel() // width]
    team.run(all_reduce_rms_norm.build, operands, width, x.dtype, eps, signature=signature)
    return results


def _row_tiles(x: torch.Tensor) -> int:
    return -(-x.shape[-1] * x.itemsize // tiles.TILE_BYTES)


def _for_tma(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.contiguous()
    return tensor if _arguments.is_aligned(tensor) else tensor.clone()
