"""`check_collectives`, which compares a group's collectives with gloo's."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from jtcoll import _group, _ops
from jtcoll._compat import process_groups
from jtcoll._core.deadline import for_library
from jtcoll._engines import gloo_link

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
# Each rank's share of a tensor: one element, an odd tail, and several pages.
_SHARES = ((1,), (3, 7), (4099,))


def check_collectives(
    group: _group.Group | None = None,
    *,
    device: str | torch.device = "cpu",
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.bfloat16, torch.int32),
    ops: Sequence[str] = tuple(_OPS),
) -> None:
    """Runs every collective of `group` and of gloo on the same inputs. Every rank calls it.

    The inputs are small integers, so the results must be equal whatever the order of reduction.

    Args:
        group: The group to check. The world by default.
        device: Where that group's tensors lie. gloo's are always on the CPU.
        dtypes: The dtypes to try. gloo is given the same values as float64.
        ops: The reductions to try, from "sum", "prod", "min" and "max".

    Raises:
        AssertionError: On each rank that saw a wrong result, with the calls that gave one.

    Example:
        >>> group = jtcoll.init_from_jax()
        >>> jtcoll.testing.check_collectives(group, dtypes=[torch.float16], ops=["max"])
    """
    if not dtypes or not set(ops) <= set(_OPS):
        raise ValueError(f"Give at least one dtype, and ops from {[*_OPS]}. Got {dtypes}, {ops}.")
    group = _group.resolve(group)
    gloo = _Gloo(group)
    generator = torch.Generator().manual_seed(group.rank)
    # A wrong result is only noted, since the other ranks go on to the next call.
    wrong = []
    for dtype in dtypes:
        for first, *rest in _SHARES:
            shape = (first * group.size, *rest)
            for name, options in _calls(group.size, ops):
                values = _values(shape, dtype, options.get("op"), generator)
                expected = getattr(gloo, name)(values.double(), **options).to(dtype)
                x = values.to(device, dtype, copy=True)
                actual = getattr(_ops, name)(x, group=group, **options)
                call = f"{name}({dtype}{list(shape)}, {options})"
                try:
                    torch.testing.assert_close(actual, expected.to(device), rtol=0, atol=0)
                except AssertionError as difference:
                    wrong.append(f"{call}: {' '.join(str(difference).split())}")
                if not torch.equal(x.cpu(), values.to(dtype)):
                    wrong.append(f"{call}: It changed its input.")
    _ops.barrier(group=group)
    if wrong:
        raise AssertionError(
            f"On rank {group.rank}, backend {group.backend!r} differs from gloo in {len(wrong)} "
            "calls:\n" + "\n".join(wrong[:10])
        )


def _calls(size: int, ops: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for op in ops:
        yield "all_reduce", {"op": op}
        yield "reduce_scatter", {"op": op}
    yield "all_gather", {}
    yield "all_to_all", {}
    yield "broadcast", {"root": size - 1}
    yield "permute", {"pairs": [(rank, (rank + 1) % size) for rank in range(size)]}


def _values(
    shape: tuple[int, ...], dtype: torch.dtype, op: str | None, generator: torch.Generator
) -> torch.Tensor:
    low, high = {"sum": (-2, 3), "prod": (-1, 3)}.get(op or "", (-100, 100))
    if dtype == torch.bool or not dtype.is_signed:
        low = 0
    drawn = torch.randint(low, high, shape, generator=generator, device="cpu")
    return drawn.to(dtype)  # Rounded now, so that gloo sees the same values.


class _Gloo:
    """The collectives with jtcoll's signatures, on a gloo group that shares no code with it."""

    def __init__(self, group: _group.Group) -> None:
        self._rank, self._size = group.rank, group.size
        self._gloo: Any = gloo_link.connect_backend(group._enter())
        process_groups.set_timeout(self._gloo, for_library(group.timeout))

    def all_reduce(self, x: torch.Tensor, op: str) -> torch.Tensor:
        result = x.clone()
        self._gloo.allreduce(result, _OPS[op]).wait()
        return result

    def reduce_scatter(self, x: torch.Tensor, op: str) -> torch.Tensor:
        return self.all_reduce(x, op).chunk(self._size)[self._rank]

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(x) for _ in range(self._size)]
        self._gloo.allgather(parts, x).wait()
        return torch.cat(parts)

    def all_to_all(self, x: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(x)
        self._gloo.alltoall_base(result, x, [], []).wait()
        return result

    def broadcast(self, x: torch.Tensor, root: int) -> torch.Tensor:
        result = x.clone()
        self._gloo.broadcast(result, root).wait()
        return result

    def permute(self, x: torch.Tensor, pairs: Sequence[tuple[int, int]]) -> torch.Tensor:
        (source,) = (source for source, target in pairs if target == self._rank)
        return self.all_gather(x).chunk(self._size)[source]
