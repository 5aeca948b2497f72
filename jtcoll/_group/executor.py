"""The one way from a call to an engine."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch

from jtcoll._control.channel import JTCOLL, Channel
from jtcoll._core.call import Call, Collective, Fused
from jtcoll._core.deadline import Deadline
from jtcoll._core.log import logger
from jtcoll._core.native import cpu
from jtcoll._core.work import Work
from jtcoll._engines import registry
from jtcoll._engines.interface import Blocks, Engine, Launch, Tensors
from jtcoll._engines.messages import Messages, Parcels
from jtcoll._engines.outbox import Outbox
from jtcoll._group.queue import Queue
from jtcoll.errors import JtcollError, WaitTimeoutError

Repeats = dict[bytes, tuple[int, Launch]]  # See `cpu.repeat_key`.

_CPU = torch.device("cpu")
_MOST_REPEATS = 1024  # Shapes may differ at every step.


class Executor:
    """Runs the calls of one of a group's channels, and owns that channel's engines.

    Attributes:
        queue: Orders asynchronous calls.
        is_native: Whether CPU tensors go to the C++ engine.
        shortcut: That engine, for callers that would lose most of their time in `run`. None if
            every call must come through `run`.
        repeats: What the native shortcut calls in place of `run`, for calls that it recognises.
    """

    def __init__(self, channel: Channel, backend: str) -> None:
        self.channel, self._backend = channel, backend
        self.queue, self.messages = Queue(channel), Messages(channel)
        apart = len(channel.hosts) > 1 and channel.index == JTCOLL
        self._within_host = Messages(channel, within_host=True) if apart else self.messages
        self.outbox = Outbox(self.messages)
        self._engines: dict[torch.device, Engine] = {}
        self._busy = threading.Lock()
        self._on_cpu = registry.choose(backend, channel, "cpu")
        self.is_native = self._on_cpu is not None and self._on_cpu.native
        self._calls_made = 0
        self._logs = logger.isEnabledFor(logging.DEBUG)
        self._logged: set[tuple[Collective, torch.device, str]] = set()
        self.shortcut = channel.communicator if self.is_native and not self._logs else None
        self.repeats: Repeats = {}

    def connect(self) -> None:
        """Connects now, while every rank is known to be here, if the engine wants that."""
        if self._on_cpu is not None and self._on_cpu.connects_early:
            self._engine(_CPU)

    def run(
        self, call: Call, inputs: Tensors, outputs: Tensors, deadline: Deadline | None = None
    ) -> None:
        """See `Engine.run`."""
        self._make_call(call.collective, self._run_on_engine, call, inputs, outputs, deadline)

    def remember(self, call: Call, x: torch.Tensor, out: torch.Tensor) -> None:
        """Puts a call that has just run in `repeats`, if its engine can repeat it."""
        engine, size = self._engines.get(x.device), self.channel.size
        launch = engine and engine.launch_for(call, x, out)
        if launch and (key := cpu.repeat_key(call, x, out, size)) is not None:
            if len(self.repeats) >= _MOST_REPEATS:
                self.repeats.clear()
            self.repeats[key] = size, functools.partial(self._make_call, call.collective, launch)

    def run_fused(self, fused: Fused, inputs: Tensors, eps: float) -> list[torch.Tensor] | None:
        """See `Engine.run_fused`."""
        if self._busy.locked():
            raise JtcollError(cpu.BUSY_MESSAGE)
        with self._busy:
            return self._engine(inputs[0].device).run_fused(fused, inputs, eps)

    def last_number(self) -> int:
        """The number of the last call, which is the same on every rank."""
        # Many calls reach the native engine without coming through `run`.
        made = self.channel.calls_made(self.channel.rank) if self.is_native else self._calls_made
        return made % cpu.CALL_NUMBERS

    def compares_calls(self, device: torch.device) -> bool:
        """Whether the ranks compare their calls' tags on this device."""
        return self._engine(device).compares_calls

    def transfer(
        self, sends: Parcels, receives: Parcels, tag: int, deadline: Deadline | None = None
    ) -> Work:
        """See `Engine.transfer`."""
        self.channel.communicator.check_usable()
        parcels = sends or receives
        engine = self._engines.get(parcels[0][1].device if parcels else _CPU)
        # Connecting an engine needs every rank, and a message involves only two.
        return (engine or self.messages).transfer(sends, receives, tag, deadline)

    def messages_with(self, peer: int) -> Messages:
        """The fastest way to a peer, for messages whose receiver also asks this for its sender."""
        return self._within_host if peer in self.channel.local_ranks else self.messages

    def exchange(self, sources: Blocks, targets: Blocks) -> None:
        """See `Engine.exchange`."""
        with self._busy:
            self._engine(sources[0][0].device).exchange(sources, targets)

    def finish_calls(self) -> None:
        """Waits for the collectives and sends that have been started."""
        if not (self.channel.closed or self.channel.membership.in_forked_child):
            self.queue.drain()
            self.messages.flush()

    def abort(self) -> None:
        """Stops what is in flight. The group must have a fault."""
        for engine in list(self._engines.values()):
            engine.abort()

    def close(self) -> None:
        """Delivers what `send` has accepted, fails what else is pending, and frees the channel."""
        self.shortcut = None
        self.repeats.clear()
        try:
            if self.channel.index == JTCOLL and not self.channel.membership.in_forked_child:
                self.outbox.flush()
        finally:
            self._free()

    def _make_call(
        self, collective: Collective, action: Callable[..., None], *arguments: Any
    ) -> None:
        """Surrounds each collective, new or repeated."""
        self.channel.communicator.check_usable()
        if self._busy.locked():
            raise JtcollError(cpu.BUSY_MESSAGE)
        try:
            with self._busy:  # Ctrl-C could come between a plain acquire and its `try`.
                self._calls_made += 1
                action(*arguments)
        except WaitTimeoutError as error:
            self.messages.explain(error)
            raise
        except Exception as error:
            self.channel.raise_if_exhausted(collective.name.lower(), error)
            raise

    def _run_on_engine(
        self, call: Call, inputs: Tensors, outputs: Tensors, deadline: Deadline | None
    ) -> None:
        device = inputs[0].device if inputs else self._device_for_barrier()
        algorithm = self._engine(device).run(call, inputs, outputs, deadline)
        if self._logs:
            self._log_choice(call.collective, device, algorithm, inputs)

    def _free(self) -> None:
        self.channel.close()
        if self.channel.membership.in_forked_child:
            return
        engines, self._engines = self._engines, {}
        for engine in reversed(engines.values()):
            engine.close()
        # Within a call, as in a future's callback, a progress thread may be waiting for this one.
        join = not self.queue.is_own_turn()
        for messages in {self.messages, self._within_host}:
            messages.close(join=join)
        self.queue.stop(join=join)

    def _engine(self, device: torch.device) -> Engine:
        if (engine := self._engines.get(device)) is None:
            engine = registry.create_engine(self._backend, self.channel, self.messages, device)
            self._engines[device] = engine
        return engine

    def _device_for_barrier(self) -> torch.device:
        return _CPU if self._on_cpu else torch.device("cuda", torch.cuda.current_device())

    def _log_choice(
        self, collective: Collective, device: torch.device, algorithm: str, inputs: Tensors
    ) -> None:
        """Only a choice's first use is logged, so that a training loop does not flood the log."""
        if (collective, device, algorithm) not in self._logged:
            self._logged.add((collective, device, algorithm))
            name, nbytes = collective.name.lower(), sum(tensor.nbytes for tensor in inputs)
            logger.debug(
                "%s: %s of %d bytes on %s, algorithm: %s",
                self.channel,
                name,
                nbytes,
                device,
                algorithm,
            )
