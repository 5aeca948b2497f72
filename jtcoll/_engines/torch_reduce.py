"""The native engine's reductions as Torch operations, which run on any device."""

import functools
from collections.abc import Callable, Sequence

import torch

from jtcoll._core.call import Op

Combine = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# Torch has almost no arithmetic for these.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
ON_BOOL = {Op.SUM: Op.OR, Op.MAX: Op.OR, Op.PROD: Op.AND, Op.MIN: Op.AND}
# The real floats that Torch and NCCL have arithmetic for.
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_E4M3FN_OVERFLOW = 464.0  # Half a step above its largest value.

_COMBINE: dict[Op, Combine] = {
    Op.SUM: torch.add,
    Op.MEAN: torch.add,
    Op.PROD: torch.mul,
    # Of two zeros, torch.minimum may give either.
    Op.MIN: lambda a, b: torch.where((a <= b) | (a != a), a, b),
    Op.MAX: lambda a, b: torch.where((a >= b) | (a != a), a, b),
    Op.AND: torch.bitwise_and,
    Op.OR: torch.bitwise_or,
    Op.XOR: torch.bitwise_xor,
}


def reduce(out: torch.Tensor, terms: Sequence[torch.Tensor], op: Op) -> None:
    """Gives the bits of `cpu.reduce`, apart from those of a NaN."""
    if not (out.is_floating_point() or out.is_complex()):
        _reduce_integers(out, terms, op)
        return
    if op is Op.SUM and out.dtype in FLOATS and len(terms) > 1:
        # Torch widens a term, and rounds the last sum, as it adds. On a GPU that spares launches.
        total = functools.reduce(torch.add, terms[1:-1], widen(terms[0]))
        torch.add(total, terms[-1], out=out)
        return
    combine = _multiply_pairs if out.is_complex() and op is Op.PROD else _COMBINE[op]
    total = widen(as_real(terms[0]))
    for term in terms[1:]:
        total = combine(total, widen(as_real(term)))
    round_into(as_real(out), divide(total, len(terms)) if op is Op.MEAN else total)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums and products are kept until the last term."""
    if dtype is torch.complex32:
        return torch.complex64
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def widen(x: torch.Tensor) -> torch.Tensor:
    return x.to(accumulator(x.dtype))


def as_real(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


def divide(x: torch.Tensor, count: int) -> torch.Tensor:
    # On a GPU, Torch would multiply by the reciprocal of a plain number.
    return x / x.new_full((), count)


def round_into(out: torch.Tensor, total: torch.Tensor) -> None:
    if out.dtype is torch.float8_e4m3fn and total.dtype is not out.dtype:
        # Some releases of Torch saturate, and a lost sum must not pass for a value.
        total = total.masked_fill(total.abs() > _E4M3FN_OVERFLOW, torch.nan)
    out.copy_(total)


def _reduce_integers(out: torch.Tensor, terms: Sequence[torch.Tensor], op: Op) -> None:
    if out.dtype is torch.bool:
        op = ON_BOOL.get(op, op)
    dtype = _SIGNED.get(out.dtype, out.dtype)
    # Flipping the top bit gives unsigned numbers their order as signed ones.
    flips = dtype is not out.dtype and op in (Op.MIN, Op.MAX)

    def flip(x: torch.Tensor) -> torch.Tensor:
        return x ^ torch.iinfo(dtype).min if flips else x

    total = flip(terms[0].view(dtype))
    for term in terms[1:]:
        total = _COMBINE[op](total, flip(term.view(dtype)))
    out.view(dtype).copy_(flip(total))


def _multiply_pairs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Torch's complex product fuses its multiplications and additions, and so rounds otherwise."""
    (a_real, a_imag), (b_real, b_imag) = a.unbind(-1), b.unbind(-1)
    return torch.stack([a_real * b_real - a_imag * b_imag, a_real * b_imag + a_imag * b_real], -1)
