"""NCCL: each call is queued on the current CUDA stream, and the host does not wait for it.

As with torch.distributed's blocking calls, NCCL's kernels run on that stream itself. NCCL makes
each wait for its communicator's last, so calls on different streams keep their order.

Only `create` needs a GPU. The engine takes any of Torch's backends, so that gloo can test it.

What a rank asks of NCCL depends on the call's signature alone, never on a layout or an address,
since those differ between ranks.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist

from jtcoll._compat import cuda_graphs, process_groups
from jtcoll._control import cuda_memory
from jtcoll._control.channel import Channel
from jtcoll._core.call import JOINS, REDUCES, SPLITS, Call, Collective, Op
from jtcoll._core.deadline import Deadline, for_library, in_background
from jtcoll._core.tensors import as_bytes
from jtcoll._engines import torch_reduce
from jtcoll._engines.interface import Blocks, Engine, Launch, Tensors, unknown_collective
from jtcoll._engines.messages import Messages
from jtcoll._engines.staged import Stager
from jtcoll._engines.stream import (
    Leaf,
    Stream,
    make_leaves,
    needs_no_leaves,
    overlaps,
    protect_sources,
)
from jtcoll._engines.torch_reduce import FLOATS
from jtcoll._engines.torch_wire import TorchWire
from jtcoll.errors import JtcollError

_OWN_ALGORITHM = "NCCL's own"
STEP_BYTES = 128 << 20
ALONE_FROM_BYTES = 16 << 20  # Copying such a leaf costs more than a launch of its own.

Reduction = tuple[torch.dtype, dist.ReduceOp.RedOpType]

_NAMES = {each: each.name.lower() for each in Collective}
_WORK_IN_PLACE = (Collective.ALL_REDUCE, Collective.BROADCAST)
_INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
_ROUNDING_OPS = {Op.SUM: dist.ReduceOp.SUM, Op.PROD: dist.ReduceOp.PRODUCT}
_INTEGER_OPS = _ROUNDING_OPS | {Op.MIN: dist.ReduceOp.MIN, Op.MAX: dist.ReduceOp.MAX}
_BOOL_OPS = {Op.AND: dist.ReduceOp.MIN, Op.OR: dist.ReduceOp.MAX}


@functools.cache
def own_reduction(
    dtype: torch.dtype, op: Op, size: int, hosts: int, exact: bool
) -> Reduction | None:
    """What to ask of NCCL, where its result is the promised one. A mean may come as a sum.

    NCCL drops NaN from min and max, rounds after each rank, and takes ranks in an order of its own.
    """
    found = None
    if dtype is torch.bool:
        dtype, found = torch.uint8, _BOOL_OPS.get(torch_reduce.ON_BOOL.get(op, op))
    elif dtype in _INTEGERS:
        found = _INTEGER_OPS.get(op)
    elif not (dtype.is_complex and op is Op.PROD):
        dtype = dtype.to_real()
        if dtype is torch.float16 and op is Op.MEAN and not exact:
            found = dist.ReduceOp.AVG  # The sum could overflow. An NVSwitch takes only sums.
        elif (dtype in FLOATS and not exact) or (
            dtype in (torch.float32, torch.float64) and (size <= 2 or hosts > 1)
        ):
            found = _ROUNDING_OPS.get(Op.SUM if op is Op.MEAN else op)
        elif dtype in (torch.float16, torch.bfloat16) and size <= 2:
            found = _ROUNDING_OPS.get(op)
    return None if found is None else (dtype, found)


class StreamOrderedEngine(Engine):
    def __init__(
        self, channel: Channel, messages: Messages, backend: Any, device: torch.device
    ) -> None:
        super().__init__(channel, messages)
        self._backend, self._rank, self._size = backend, channel.rank, channel.size
        self._device, self._was_captured = device, False
        process_groups.leak_in_forked_children(self)
        asks = dist.get_debug_level() == dist.DebugLevel.DETAIL
        self.compares_calls = any(channel.exchange("start NCCL", asks))
        self._wire = TorchWire(lambda: backend, _enqueue, self._rank, self._size, blocking=True)
        self._stager = Stager(
            self._wire, torch_reduce.reduce, self._rank, self._size, device, STEP_BYTES
        )

    def run(self, call: Call, inputs: Tensors, outputs: Tensors, deadline: Deadline | None) -> str:
        self._note_capture()
        with self._channel.calling(_NAMES[call.collective], deadline):
            if self.compares_calls or not inputs:
                self._channel.agree(call, inputs)
            else:
                self._channel.check_peers()
            if (operation := self._operation(call, inputs, outputs)) is not None:
                operation(inputs[0], outputs[0])
                return _OWN_ALGORITHM if self._is_whole(call, inputs[0].dtype) else "in rank order"
            with torch.inference_mode():
                return self._run_leaves(call, inputs, outputs)

    def launch_for(self, call: Call, x: torch.Tensor, out: torch.Tensor) -> Launch | None:
        if self.compares_calls or (operation := self._operation(call, [x], [out])) is None:
            return None
        calling = self._channel.calling(_NAMES[call.collective])

        def launch(x: torch.Tensor, out: torch.Tensor) -> None:
            self._note_capture()
            with calling:
                self._channel.check_peers()
                operation(x, out)

        return launch

    def exchange(self, sources: Blocks, targets: Blocks) -> None:
        """Packs the leaves by rank, so that they take one launch."""
        self._note_capture()
        sent, received = ([*zip(*each, strict=True)] for each in (sources, targets))
        counts = [[sum(block.nbytes for block in row) for row in each] for each in (received, sent)]
        with self._channel.calling("a ragged collective", None), torch.inference_mode():
            packed = torch.cat([as_bytes(block.contiguous()) for row in sent for block in row])
            arrived = packed.new_empty(sum(counts[0]))
            self._wire.exchange(packed, counts[1], arrived, counts[0])
            blocks = [as_bytes(block) for row in received for block in row]
            for block, part in zip(
                blocks, arrived.split([len(each) for each in blocks]), strict=True
            ):
                block.copy_(part)

    def close(self) -> None:
        backend, self._backend = self._backend, None
        membership = self._channel.membership
        if backend is None or membership.in_forked_child:
            return
        if self._was_captured:
            # NCCL's teardown waits, with no deadline, until every graph that holds its work dies.
            process_groups.leak(backend)
            if membership.has_failed():
                in_background(backend.abort)  # Its first step ends the kernels.
            else:
                torch.cuda.synchronize(self._device)
        elif membership.has_failed():
            # A queued call that needs a dead rank would hold a shutdown until the watchdog fires.
            backend.abort()
        else:
            backend.shutdown()  # Lets queued calls finish.

    def _note_capture(self) -> None:
        if cuda_graphs.is_capturing():
            self._was_captured = True

    def _operation(self, call: Call, inputs: Tensors, outputs: Tensors) -> Launch | None:
        """What runs a call whose one input and one output NCCL can take as they are."""
        if not needs_no_leaves(call, inputs, outputs):
            return None
        x, out = inputs[0], outputs[0]
        if not x.numel() or (
            x.data_ptr() == out.data_ptr() and call.collective not in _WORK_IN_PLACE
        ):
            return None
        if not self._is_whole(call, x.dtype):
            return self._stager.without_packing(call, x) if x.dtype in FLOATS else None
        # The usual calls make no views, each of which takes as long as a small message.
        if x.ndim and (direct := self._find_direct(call, x.dtype)) is not None:
            return direct

        def through_views(x: torch.Tensor, out: torch.Tensor) -> None:
            with torch.inference_mode():
                self._run_whole(call, x, out, x.dtype)

        return through_views

    def _run_leaves(self, call: Call, inputs: Tensors, outputs: Tensors) -> str:
        leaves = protect_sources(make_leaves(call, inputs, outputs, self._size), self._rank)
        fused, buckets = [], collections.defaultdict(list)
        for leaf in leaves:
            if not self._is_whole(call, leaf.dtype):
                fused.append(leaf)
            elif len(leaves) == 1 or leaf.source.nbytes >= ALONE_FROM_BYTES:
                self._run_leaf(call, leaf)
            elif call.collective in REDUCES and not call.exact:
                buckets[leaf.dtype].append(leaf)
            else:
                fused.append(leaf)
        for bucket in buckets.values():
            self._reduce_together(call, bucket)
        return self._stager.run(call, Stream(fused)) if fused else _OWN_ALGORITHM

    def _find_direct(self, call: Call, dtype: torch.dtype) -> Launch | None:
        wire = self._wire
        if call.collective not in REDUCES:
            moves = {Collective.ALL_GATHER: wire.all_gather, Collective.ALL_TO_ALL: wire.all_to_all}
            return moves.get(call.collective) if _moved_as(dtype) is dtype else None
        reduction = self._reduction(call, dtype)
        if reduction is None or reduction[0] is not dtype or call.op is Op.MEAN:
            return None
        op = reduction[1]
        if call.collective is Collective.REDUCE_SCATTER:
            return lambda x, out: wire.reduce_scatter(x, op, out)

        def all_reduce(x: torch.Tensor, out: torch.Tensor) -> None:
            if out is not x and out.data_ptr() != x.data_ptr():
                with torch.inference_mode() if out.is_inference() else contextlib.nullcontext():
                    out.copy_(x)
            wire.all_reduce(out, op)

        return all_reduce

    def _reduction(self, call: Call, dtype: torch.dtype) -> Reduction | None:
        return own_reduction(dtype, call.op, self._size, len(self._channel.hosts), call.exact)

    def _is_whole(self, call: Call, dtype: torch.dtype) -> bool:
        """Whether NCCL takes a leaf as one operation."""
        return call.collective not in REDUCES or self._reduction(call, dtype) is not None

    def _run_leaf(self, call: Call, leaf: Leaf) -> None:
        in_place = call.collective in _WORK_IN_PLACE
        result = leaf.target
        if not result.is_contiguous() or (overlaps(leaf) and not in_place):
            result = result.new_empty(result.shape)
        self._run_whole(
            call, leaf.source if in_place else leaf.source.contiguous(), result, leaf.dtype
        )
        if result is not leaf.target:
            leaf.target.copy_(result)

    def _reduce_together(self, call: Call, leaves: list[Leaf]) -> None:
        """Has NCCL reduce small leaves of one dtype, packed into about STEP_BYTES at a time."""
        ends = itertools.accumulate(leaf.source.nbytes for leaf in leaves)
        steps = itertools.groupby(
            zip(leaves, ends, strict=True), lambda each: each[1] // STEP_BYTES
        )
        for _, members in steps:
            step = [leaf for leaf, _ in members]
            rows = [as_bytes(leaf.source.contiguous()).view(len(leaf.source), -1) for leaf in step]
            packed = torch.cat(rows, dim=1)
            total = packed[0] if len(packed) == 1 else torch.empty_like(packed[0])
            self._run_whole(call, packed, total, step[0].dtype)
            for leaf, part in zip(step, total.split([row.shape[1] for row in rows]), strict=True):
                leaf.target.copy_(part.view(leaf.target.dtype).view(leaf.target.shape))

    def _run_whole(
        self, call: Call, x: torch.Tensor, out: torch.Tensor, dtype: torch.dtype
    ) -> None:
        """Runs one operation for `dtype` into a contiguous `out`, whatever they are viewed as."""
        collective, wire = call.collective, self._wire
        if collective in _WORK_IN_PLACE:
            sends = collective is Collective.ALL_REDUCE or call.root == self._rank
            if sends and out.data_ptr() != x.data_ptr():
                out.copy_(x)
        if collective in REDUCES:
            dtype, op = cast(Reduction, self._reduction(call, dtype))
            total = _flat(out, dtype)
            match collective:
                case Collective.ALL_REDUCE:
                    wire.all_reduce(total, op)
                case Collective.REDUCE_SCATTER:
                    wire.reduce_scatter(_flat(x, dtype), op, total)
                case _:
                    raise unknown_collective(call)
            if call.op is Op.MEAN and op == dist.ReduceOp.SUM:
                total.copy_(torch_reduce.divide(total, self._size))
            return
        dtype = _moved_as(dtype)
        received = _flat(out, dtype).view(self._size if collective in JOINS else 1, -1)
        if collective is Collective.BROADCAST:
            wire.broadcast(received, call.root)
            return
        sent = _flat(x, dtype).view(self._size if collective in SPLITS else 1, -1)
        match collective:
            case Collective.PERMUTE:
                wire.permute(sent, call.sources, received)
            case Collective.ALL_TO_ALL:
                wire.all_to_all(sent, received)
            case Collective.ALL_GATHER:
                wire.all_gather(sent, received)
            case _:
                raise unknown_collective(call)


def _enqueue(start: Callable[[], dist.Work | None]) -> None:
    if (work := start()) is not None:  # Gloo returns one even for a blocking call.
        work.wait()


def _moved_as(dtype: torch.dtype) -> torch.dtype:
    """A dtype that NCCL knows needs no view as bytes."""
    return dtype if dtype in FLOATS or dtype in _INTEGERS else torch.uint8


def _flat(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Torch calls a tensor contiguous whatever the stride of an axis of length 1.
    if tensor.stride() != (1,):
        tensor = tensor.as_strided((tensor.numel(),), (1,))
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def create(channel: Channel, messages: Messages, device: torch.device) -> Engine:
    if not dist.is_nccl_available():
        raise JtcollError(
            f"CUDA tensors need NCCL, and this build of Torch ({torch.__version__}) has none. "
            'Install one that has, or use backend="gloo".'
        )
    gpus = channel.exchange("start NCCL", cuda_memory.gpu_name(device))
    if sharing := [rank for rank, gpu in enumerate(gpus) if gpus.count(gpu) > 1]:
        raise JtcollError(
            f"NCCL needs a GPU for each rank, but the tensors of ranks {sharing} are on one that "
            'another rank uses. Move each rank\'s to its own GPU, or use backend="gloo".'
        )
    if not channel.membership.topology.on_loopback:
        interfaces = channel.exchange("start NCCL", process_groups.nccl_interface())
        if local := [rank for rank, name in enumerate(interfaces) if name == "lo"]:
            raise JtcollError(
                f"This group spans hosts, but on ranks {local} NCCL is confined to loopback. "
                "jtcoll sets NCCL_SOCKET_IFNAME=lo for a world on one host, and NCCL reads it only "
                "once. Set it to a network interface before initialising jtcoll."
            )
    backend = process_groups.new_nccl_backend(
        channel.new_store("start NCCL"),
        channel.rank,
        channel.size,
        for_library(channel.timeout),
        channel.membership.identity,
    )
    return StreamOrderedEngine(channel, messages, backend, device)
