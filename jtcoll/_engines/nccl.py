"""NCCL: each call is queued on the current CUDA stream, and the host does not wait for it.

Only `create` needs a GPU. The engine takes any of Torch's backends, so that gloo can test it.

What a rank asks of NCCL depends on the call's signature alone, never on a layout or an address,
since those differ between ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from jtcoll._compat import process_groups
from jtcoll._engines import torch_reduce
from jtcoll._engines.monitor import Monitor
from jtcoll._engines.protocol import REDUCES, Call, Collective, Engine, Op
from jtcoll._engines.staged import Stager
from jtcoll._engines.stream import Leaf, Stream, make_leaves, overlaps, protect_sources
from jtcoll._engines.torch_wire import TorchWire
from jtcoll._membership import Membership
from jtcoll.errors import JtcollError

STEP_BYTES = 128 << 20
ALONE_FROM_BYTES = 16 << 20  # Copying such a leaf costs more than a launch of its own.

_INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
_ROUNDING_OPS = {Op.SUM: dist.ReduceOp.SUM, Op.PROD: dist.ReduceOp.PRODUCT}
_INTEGER_OPS = _ROUNDING_OPS | {Op.MIN: dist.ReduceOp.MIN, Op.MAX: dist.ReduceOp.MAX}
_BOOL_OPS = {Op.AND: dist.ReduceOp.MIN, Op.OR: dist.ReduceOp.MAX}


def own_reduction(
    dtype: torch.dtype, op: Op, size: int, hosts: int
) -> tuple[torch.dtype, dist.ReduceOp.RedOpType] | None:
    """What to ask of NCCL, where its result is the promised one. A mean still needs dividing.

    NCCL drops NaN from min and max, rounds after each rank, and takes ranks in an order of its own.
    """
    found = None
    if dtype is torch.bool:
        dtype, found = torch.uint8, _BOOL_OPS.get(torch_reduce.ON_BOOL.get(op, op))
    elif dtype in _INTEGERS:
        found = _INTEGER_OPS.get(op)
    elif not (dtype.is_complex and op is Op.PROD):
        dtype = dtype.to_real()
        if dtype in (torch.float32, torch.float64) and (size <= 2 or hosts > 1):
            found = _ROUNDING_OPS.get(Op.SUM if op is Op.MEAN else op)
        elif dtype in (torch.float16, torch.bfloat16) and size <= 2:
            found = _ROUNDING_OPS.get(op)
    return None if found is None else (dtype, found)


class StreamOrderedEngine:
    """Constructing one is collective."""

    def __init__(
        self, membership: Membership, monitor: Monitor, backend: Any, device: torch.device
    ) -> None:
        self._membership, self._monitor, self._backend = membership, monitor, backend
        self._rank, self._size = membership.rank, membership.size
        process_groups.leak_in_forked_children(self)
        asks = dist.get_debug_level() == dist.DebugLevel.DETAIL
        self._compares_calls = any(membership.exchange(b"yes" * asks, "start NCCL"))
        self._wire = TorchWire(
            lambda: backend, lambda start: _enqueued(start()), self._rank, self._size
        )
        self._stager = Stager(
            self._wire, torch_reduce.reduce, self._rank, self._size, device, STEP_BYTES
        )

    def run(
        self, call: Call, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> None:
        with self._monitor.guard(call.collective.name.lower()), torch.inference_mode():
            if self._compares_calls or not inputs:
                self._monitor.agree(call, inputs)
            else:
                self._membership.check_peers()
            leaves = protect_sources(make_leaves(call, inputs, outputs, self._size), self._rank)
            fused = []
            for leaf in leaves:
                alone = len(leaves) == 1 or leaf.source.nbytes >= ALONE_FROM_BYTES
                if not (alone and self._try_whole(call, leaf)):
                    fused.append(leaf)
            self._stager.run(call, Stream(fused))

    def abort(self) -> None:
        self.close()

    def close(self) -> None:
        self._monitor.close()
        backend, self._backend = self._backend, None
        if backend is None or self._monitor.in_forked_child:
            return
        if self._monitor.failed:
            backend.abort()
        else:
            backend.shutdown()  # Lets queued calls finish.

    def _try_whole(self, call: Call, leaf: Leaf) -> bool:
        """Hands a leaf to NCCL as one operation, which for contiguous tensors copies nothing."""
        reduction = None
        if call.collective in REDUCES:
            reduction = own_reduction(leaf.dtype, call.op, self._size, len(self._membership.hosts))
            if reduction is None:
                return False
        works_in_place = call.collective in (Collective.ALL_REDUCE, Collective.BROADCAST)
        result = leaf.target
        if not result.is_contiguous() or (overlaps(leaf) and not works_in_place):
            result = result.new_empty(result.shape)
        if works_in_place:
            sends = call.collective is Collective.ALL_REDUCE or call.root == self._rank
            if sends and result.data_ptr() != leaf.source.data_ptr():
                result.copy_(leaf.source)
            rows = out = _rows(result)
        else:
            rows, out = _rows(leaf.source.contiguous()), _rows(result)

        if reduction is not None:
            dtype, op = reduction
            total = out.view(-1).view(dtype)
            if works_in_place:
                self._wire.all_reduce(total, op)
            else:
                self._wire.reduce_scatter(rows.view(-1).view(dtype), op, total)
            if call.op is Op.MEAN:
                total.copy_(torch_reduce.divide(total, self._size))
        elif call.collective is Collective.ALL_GATHER:
            self._wire.all_gather(rows, out)
        elif call.collective is Collective.ALL_TO_ALL:
            self._wire.all_to_all(rows, out)
        elif call.collective is Collective.BROADCAST:
            self._wire.broadcast(rows, call.root)
        else:
            self._wire.permute(rows, call.sources, out)
        if result is not leaf.target:
            leaf.target.copy_(result)
        return True


def _enqueued(work: dist.Work) -> None:
    work.wait()  # With NCCL, it is the current stream that waits.


def _rows(blocks: torch.Tensor) -> torch.Tensor:
    # Torch calls a tensor contiguous whatever the stride of an axis of length 1.
    return blocks.as_strided((blocks.numel(),), (1,)).view(torch.uint8).view(len(blocks), -1)


def create(membership: Membership, device: torch.device) -> Engine:
    if not dist.is_nccl_available():
        raise JtcollError(
            f"CUDA tensors need NCCL, and this build of Torch ({torch.__version__}) has none. "
            'Install one that has, or use backend="gloo".'
        )
    own = str(torch.cuda.get_device_properties(device).uuid).encode()
    gpus = membership.exchange(own, "start NCCL")
    if sharing := [rank for rank, gpu in enumerate(gpus) if gpus.count(gpu) > 1]:
        raise JtcollError(
            f"NCCL needs a GPU for each rank, but the tensors of ranks {sharing} are on one that "
            'another rank uses. Move each rank\'s to its own GPU, or use backend="gloo".'
        )
    monitor = Monitor(membership, "nccl")
    backend = process_groups.new_nccl_backend(
        monitor.store, membership.rank, membership.size, membership.timeout, membership.identity
    )
    return StreamOrderedEngine(membership, monitor, backend, device)
