"""One call at one size: its tensors, its call, and the check of its result."""

import functools
from collections.abc import Callable, Sequence

import torch

from jtcoll import _group, _ops
from jtcoll._core.call import Fused
from jtcoll._testing import reference

FUSED = [each.value for each in Fused]

_EPS = 1e-6  # The default of all_reduce_rms_norm.
_HALVES = (torch.float16, torch.bfloat16)
_MATMUL_ROWS = 64  # The kernels take a multiple of this for each rank.
# Inputs cycle through this many small integers, so that a float sum is exact or rounds only once.
_PERIOD = 5


class Case:
    """As in nccl-tests, `nbytes` is the larger of a rank's input and output.

    all_reduce and broadcast work in place. permute goes round a ring. A `group` must have the
    world's ranks.
    """

    def __init__(
        self,
        collective: str,
        nbytes: int,
        dtype: torch.dtype,
        device: str,
        symmetric: bool,
        group: _group.Group | None = None,
    ) -> None:
        self._collective, self._group = collective, group
        self._rank, self._size = _group.world().rank, _group.world().size
        self._ring = [(rank, (rank + 1) % self._size) for rank in range(self._size)]
        self._dtype, self._device = dtype, device
        parts = self._size if collective in ("reduce_scatter", "all_gather", "all_to_all") else 1
        self._part = 0 if collective == "barrier" else max(1, nbytes // dtype.itemsize // parts)
        whole = self._part * parts
        self.nbytes = whole * dtype.itemsize

        def empty(count: int) -> torch.Tensor:
            allocate: Callable[..., torch.Tensor] = (
                functools.partial(_group.symmetric_empty, group=group) if symmetric else torch.empty
            )
            return allocate((count,), dtype=dtype, device=device)

        self.x = empty(self._part if collective == "all_gather" else whole)
        self.out = self.x
        if collective not in ("all_reduce", "broadcast"):
            self.out = empty(self._part if collective == "reduce_scatter" else whole)
        self.call = self._bind(self.x, self.out)

    def is_right(self) -> bool:
        """Makes the call once, on fresh inputs. Leaves zeros, which repeated sums keep finite."""
        inputs = self._inputs()
        self.out.fill_(_PERIOD)
        self.x.copy_(inputs[self._rank])
        self.call()
        if self._collective == "barrier":
            return True  # It has no result.
        expected = reference.result(self._collective, inputs, self._rank, _add, pairs=self._ring)
        expected = expected.to(self._dtype)
        right = torch.equal(self.out.view(torch.uint8), expected.view(torch.uint8))
        self.x.zero_()
        return right

    def bus_factor(self) -> float:
        """nccl-tests' ratio of bus bandwidth to algorithm bandwidth."""
        remote = (self._size - 1) / self._size
        factors = {"all_reduce": 2 * remote}
        factors |= dict.fromkeys(("reduce_scatter", "all_gather", "all_to_all"), remote)
        factors |= dict.fromkeys(("broadcast", "permute", "barrier"), 1.0)
        return factors[self._collective]

    def _bind(self, x: torch.Tensor, out: torch.Tensor) -> Callable[[], object]:
        ring, group = self._ring, self._group
        calls: dict[str, Callable[[], object]] = {
            "all_reduce": lambda: _ops.all_reduce(x, out=out, group=group),
            "reduce_scatter": lambda: _ops.reduce_scatter(x, out=out, group=group),
            "all_gather": lambda: _ops.all_gather(x, out=out, group=group),
            "all_to_all": lambda: _ops.all_to_all(x, out=out, group=group),
            "broadcast": lambda: _ops.broadcast(x, out=out, group=group),
            "permute": lambda: _ops.permute(x, ring, out=out, group=group),
            "barrier": lambda: _ops.barrier(group=group),
        }
        return calls[self._collective]

    def _inputs(self) -> list[torch.Tensor]:
        """Every rank's input. They are shifted views of one tensor, to save memory."""
        cycle = torch.arange(_PERIOD, dtype=torch.int16, device=self._device)
        values = cycle.repeat((len(self.x) + self._size) // _PERIOD + 1)
        return [values[rank : rank + len(self.x)] for rank in range(self._size)]


class FusedCase:
    """A layer of `width` features, whose weights are square, on as many rows as fit in `nbytes`.

    It uses bfloat16 if the kernel does not take `dtype`.
    """

    def __init__(
        self, fused: Fused, nbytes: int, width: int, dtype: torch.dtype, device: str
    ) -> None:
        world, is_norm = _group.world(), fused is Fused.ALL_REDUCE_RMS_NORM
        if not (dtype in _HALVES or (is_norm and dtype is torch.float32)):
            dtype = torch.bfloat16
        step = 1 if is_norm else _MATMUL_ROWS
        step *= world.size if fused is Fused.MATMUL_REDUCE_SCATTER else 1
        rows = nbytes // (width * dtype.itemsize) // step * step
        shapes = [(rows, width), *([(rows, width), (width,)] if is_norm else [(width, width)])]
        generator = torch.Generator(device).manual_seed(world.rank)
        # With values of -1, 0 and 1, sums in different orders agree.
        self._operands = [
            torch.randint(-1, 2, shape, generator=generator, dtype=dtype, device=device)
            for shape in (shapes if rows else ())
        ]
        self._fused, self.nbytes = fused, rows * width * dtype.itemsize

    def has_kernel(self, group: _group.Group) -> bool:
        """Whether the call runs as one kernel. Every rank must ask."""
        if not self._operands:
            return False
        return group._executor.run_fused(self._fused, self._operands, _EPS) is not None

    def call_on(self, group: _group.Group) -> Callable[[], object]:
        return functools.partial(getattr(_ops, self._fused.value), *self._operands, group=group)


def _add(inputs: Sequence[torch.Tensor], op: str) -> torch.Tensor:
    return functools.reduce(torch.add, inputs)


def slowest(seconds: float, device: str = "cpu") -> float:
    """Returns the largest of the ranks' values. Every rank must call it."""
    return float(_ops.all_reduce(torch.tensor(seconds, device=device), "max"))
