"""The collectives on Mosaic GPU kernels: compiled for CUDA tensors, interpreted for CPU tensors."""

import contextlib
import functools
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist

from jtcoll._compat import mosaic_plugin
from jtcoll._control import cuda_memory, host_memory
from jtcoll._control.channel import Channel
from jtcoll._core.call import Call, Collective, Fused
from jtcoll._core.deadline import Deadline
from jtcoll._engines import mosaic_calls, mosaic_fused
from jtcoll._engines.interface import Engine, Launch, Tensors
from jtcoll._engines.messages import Messages
from jtcoll.errors import JtcollError
from jtcoll.mosaic import _team
from jtcoll.mosaic._cuda import driver
from jtcoll.mosaic._cuda.status import GroupStatus
from jtcoll.mosaic._cuda.stream_order import StreamOrder
from jtcoll.mosaic._status import fail_group

MOST_RANKS = 8
# Two blocks are enough to race with each other, and more would only queue for the GIL.
_INTERPRETED_BLOCKS = 2

_on_gpus: weakref.WeakKeyDictionary[Channel, list[weakref.ref["_OnGpu"]]]
_on_gpus = weakref.WeakKeyDictionary()


def create(channel: Channel, messages: Messages, device: torch.device) -> Engine:
    if len(channel.hosts) > 1:
        raise JtcollError(
            f'backend="mosaic" needs every rank on one host, but hosts hold {channel.hosts}. '
            "Leave backend unset, or use Group.split to make a group for each host."
        )
    if channel.size > MOST_RANKS:
        raise JtcollError(
            f'backend="mosaic" takes at most {MOST_RANKS} ranks, got {channel.size}. '
            "Leave backend unset, or use Group.split."
        )
    return _OnCpu(channel, messages) if device.type == "cpu" else _OnGpu(channel, messages, device)


class _Mosaic(Engine):
    _team: _team.Team

    def __init__(self, channel: Channel, messages: Messages) -> None:
        super().__init__(channel, messages)
        self._dispatcher = mosaic_calls.Dispatcher(channel)

    def run_fused(self, fused: Fused, inputs: Tensors, eps: float) -> list[torch.Tensor] | None:
        if not (
            self._dispatcher.wants(fused, inputs[0])
            and mosaic_fused.fits(fused, self._team, inputs)
        ):
            return None
        self._check(mosaic_fused.call_of(fused, eps), inputs)
        if fused is not Fused.ALL_REDUCE_RMS_NORM:
            return self._matmuls.run(fused, *inputs)
        with self._launching():
            return mosaic_fused.rms_norm(self._team, inputs, eps)

    @functools.cached_property
    def _matmuls(self) -> mosaic_fused.Matmuls:
        return mosaic_fused.Matmuls(self._channel)

    def _check(self, call: Call, inputs: Tensors) -> None:
        """Raises what the host can know of before a launch."""
        raise NotImplementedError

    def _launching(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the team's launches for one call. An error fails the group."""
        raise NotImplementedError


class _OnCpu(_Mosaic):
    """It has nothing to abort or close: the kernels' waits watch the channel."""

    def __init__(self, channel: Channel, messages: Messages) -> None:
        super().__init__(channel, messages)
        plan = _plan(channel, _INTERPRETED_BLOCKS)
        self._team = _team.Team(plan, host_memory.allocate(channel, _team.buffer_bytes(plan)), None)

    def run(self, call: Call, inputs: Tensors, outputs: Tensors, deadline: Deadline | None) -> str:
        self._check(call, inputs)
        mosaic_calls.check(call, inputs)
        if call.collective == Collective.BARRIER:
            # A barrier has no tensors to choose a device by, so it covers them all.
            for reference in _on_gpus.get(self._channel, ()):
                if (engine := reference()) is not None:
                    engine.finish()
        with self._launching():
            return self._dispatcher.run(self._team, call, inputs, outputs)

    def _check(self, call: Call, inputs: Tensors) -> None:
        self._channel.agree(call, inputs)

    @contextlib.contextmanager
    def _launching(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            fail_group(self._channel, error)
            raise


class _OnGpu(_Mosaic):
    def __init__(self, channel: Channel, messages: Messages, device: torch.device) -> None:
        super().__init__(channel, messages)
        self._device = device

        def count_multiprocessors() -> int:
            mosaic_plugin.plugin()
            return driver.gpu(device.index).multiprocessors

        counts = channel.together("run Mosaic GPU", count_multiprocessors)
        asks = dist.get_debug_level() == dist.DebugLevel.DETAIL
        self._debugging = any(channel.exchange("run Mosaic GPU", asks))
        plan = _plan(channel, min(counts))
        buffers = cuda_memory.allocate(channel, _team.buffer_bytes(plan), device)
        self._status = GroupStatus(driver.gpu(device.index), channel)
        self._team = _team.Team(plan, buffers, self._status)
        self._order = StreamOrder(self._status.gpu)  # The kernels share their mailboxes.
        self._close = weakref.finalize(self, self._status.close)
        _on_gpus.setdefault(channel, []).append(weakref.ref(self))

    def run(self, call: Call, inputs: Tensors, outputs: Tensors, deadline: Deadline | None) -> str:
        self._check(call, inputs)
        mosaic_calls.check(call, inputs)
        with self._launching():
            return self._dispatcher.run(self._team, call, inputs, outputs)

    def launch_for(self, call: Call, x: torch.Tensor, out: torch.Tensor) -> Launch | None:
        if self._debugging or not (kernel := self._dispatcher.launch_for(self._team, call, x, out)):
            return None

        def launch(x: torch.Tensor, out: torch.Tensor) -> None:
            self._status.check()
            try:  # It is `_launching`, whose generators would take a third of the call's time.
                with self._order:
                    kernel(x, out)
            except BaseException as error:
                self._give_up(error)
                raise

        return launch

    def finish(self) -> None:
        """Meets the other ranks on the GPU, waits for that, and raises any failure so far."""
        self._status.check()
        with self._launching():
            self._team.barrier()
        with self._giving_up_on_error():
            self._status.wait_for_stream()
        self._status.check()

    def abort(self) -> None:
        self._status.stop()

    def close(self) -> None:
        self._close()

    def _check(self, call: Call, inputs: Tensors) -> None:
        self._status.check()
        if self._debugging:
            self._channel.agree(call, inputs)

    @contextlib.contextmanager
    def _launching(self) -> Iterator[None]:
        with self._giving_up_on_error(), self._order:
            yield

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._give_up(error)
            raise

    def _give_up(self, error: BaseException) -> None:
        self._status.stop()
        fail_group(self._channel, error)


def _plan(channel: Channel, multiprocessors: int) -> _team.Plan:
    return _team.make_plan(
        channel.rank,
        channel.size,
        multiprocessors=multiprocessors,
        timeout=channel.timeout,
    )
