"""One order of calls among a group's ranks, and the means to keep any library in step with it.

A group has a channel for jtcoll's own calls and one for torch.distributed's, so that a thread may
use one while another thread uses the other. An engine is built on a channel. It gives a library
that checks nothing the native engine's guarantees: calls are compared, waits are bounded, and
errors name the rank at fault.
"""

import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist

from jtcoll._control.event_log import EventLog
from jtcoll._control.membership import Membership
from jtcoll._control.rendezvous import Rendezvous
from jtcoll._control.store import StoreRendezvous, TorchKeys
from jtcoll._core import limits
from jtcoll._core.call import Call, Collective
from jtcoll._core.deadline import Deadline
from jtcoll._core.native import cpu
from jtcoll.errors import JtcollError, MismatchError, PeerLostError, WaitTimeoutError

JTCOLL, TORCH = range(2)  # In the order of cpu.CHANNEL_NAMES.

# A library sees a connection end a moment before the reason for that arrives.
EXPLANATION_SECONDS = 1.0
_MOST_DESCRIPTIONS = 8  # Of different calls, in one MismatchError between hosts.


class Channel(Rendezvous):
    """One thread at a time may make calls on it. Any thread may check it, fail it or close it.

    Attributes:
        event_log: The log of the kernel interpreter, once there is symmetric memory on the CPU.
    """

    def __init__(self, membership: Membership, index: int) -> None:
        self.membership, self.index = membership, index
        self.rank, self.size = membership.rank, membership.size
        self.hosts, self.local_ranks = membership.topology.hosts, membership.topology.local_ranks
        self.event_log: EventLog | None = None
        self._activity = membership.activities[index]
        self._timeout = self.communicator.timeout
        self._own_timeout: float | None = None  # Of the present call, if it has one.
        self._through_store: StoreRendezvous | None = None

    def __str__(self) -> str:
        return f"{self.membership}, {cpu.CHANNEL_NAMES[self.index]}'s channel"

    @property
    def communicator(self) -> cpu.Communicator:
        """The native engine over this host's ranks. It also holds the group's first fault."""
        if (communicator := self.membership.communicators.get(self.index)) is None:
            raise JtcollError("This group is closed.")
        return communicator

    @property
    def closed(self) -> bool:
        return self._activity.closed

    @property
    def timeout(self) -> float:
        """The seconds for which the present call, or else any call, waits for a peer."""
        return self._own_timeout or self._timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._timeout = self.communicator.timeout = seconds

    def check_peers(self) -> None:
        """Raises the group's first fault, or PeerLostError if a rank has died."""
        if (health := self.membership.health) is not None:
            health.check_deaths()
        self.communicator.check_peers()

    def fail(self, error: BaseException) -> None:
        """Makes `error` the fault of the group on every rank, unless it has one."""
        if isinstance(error, WaitTimeoutError):
            self.membership.fail(cpu.ErrorKind.TIMEOUT, str(error), error.missing)
        elif isinstance(error, PeerLostError):
            self.membership.fail(cpu.ErrorKind.PEER_LOST, str(error), [error.rank])
        elif isinstance(error, MismatchError):
            self.membership.fail(cpu.ErrorKind.MISMATCH, str(error), [])
        else:
            self.membership.fail(cpu.ErrorKind.REFUSED, str(error) or repr(error), [])

    def give_up(self, name: str) -> None:
        """Fails the group because this rank has left a call part way."""
        message = (
            f"Rank {self.rank} was interrupted in {name}, which leaves the group out of step. "
            "Make a new group."
        )
        self.fail(PeerLostError(message, self.rank))

    def raise_if_exhausted(self, name: str, error: BaseException) -> None:
        """If `error` says that this rank has hit a limit, fails the group and raises JtcollError.

        Its peers would otherwise wait for it until their timeout.
        """
        if shortage := limits.describe_shortage(error):
            message = f"In {name}, rank {self.rank} {shortage} {cpu.OUT_OF_STEP_MESSAGE}"
            self.fail(PeerLostError(message, self.rank))
            raise JtcollError(message) from error

    def close(self) -> None:
        self.membership.close(self.index)
        self._through_store = None
        if self.event_log is not None:
            self.event_log.close()

    def calling(
        self, name: str, deadline: Deadline | None = None, abort: Callable[[], None] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Surrounds a call. Leaving it early fails the group, unless by MismatchError.

        The result may be used for any number of calls.

        Args:
            abort: Stops whatever the call has left in flight.
        """
        return _Calling(self, name, deadline.seconds if deadline else None, abort)

    def agree(self, call: Call, inputs: Sequence[torch.Tensor] = ()) -> None:
        """Raises MismatchError on every rank unless all make the same call.

        Between hosts it goes through the store, so an engine that can compare them faster should.
        """
        if len(self.hosts) == 1:
            return self.communicator.agree(call, inputs, self.timeout)
        signatures = self.exchange("compare calls", cpu.signature(call, inputs))
        if len(set(signatures)) == 1:
            return None
        # A description can be long, so only one rank sends each.
        speakers = sorted(map(signatures.index, set(signatures)))[:_MOST_DESCRIPTIONS]
        own = cpu.describe(call, inputs) if self.rank in speakers else None
        descriptions = self.exchange("compare calls", own)
        by_signature = {signatures[rank]: descriptions[rank] for rank in speakers}
        shown = [rank for rank in range(self.size) if signatures[rank] in by_signature]
        raise MismatchError(
            cpu.explain_mismatch([by_signature[signatures[rank]] for rank in shown], shown)
        )

    def new_store(self, purpose: str) -> dist.Store:
        """Returns unused keys, for a library that connects through a store. It is collective."""
        name = self.exchange(purpose, secrets.token_hex(8))[0]
        return dist.PrefixStore(name, self.membership.store)

    def wait(self, attempt: Callable[[float], bool]) -> None:
        """Waits for a library's transfer, or raises the group's first fault.

        Args:
            attempt: As for `Deadline.wait`. It raises RuntimeError if the transfer has failed.
        """
        communicator = self.communicator

        def check() -> None:
            communicator.set_waiting(True)
            self.check_peers()

        try:
            if not Deadline(self.timeout).wait(attempt, check):
                self._time_out()
        except RuntimeError as error:
            self.raise_cause(error)
        finally:
            communicator.set_waiting(False)

    def raise_cause(self, error: RuntimeError) -> NoReturn:
        """Raises the group's fault in place of a library's error, which names no rank."""
        if isinstance(error, JtcollError):
            raise error
        health, name = self.membership.health, self._activity.name
        self.raise_if_exhausted(name, error)
        left: list[int] = []

        def is_explained() -> bool:
            self.check_peers()
            left[:] = [] if health else filter(self.communicator.has_left, range(self.size))
            return bool(left)

        if Deadline(EXPLANATION_SECONDS).poll(is_explained):
            text = (
                f"Rank {left[0]} closed the group or exited while rank {self.rank} was in {name}."
            )
            self._raise(PeerLostError(f"{text} Every rank must make the same calls.", left[0]))
        if health is not None:
            health.survey(self.index, self.check_peers)
        text = f"Rank {self.rank} failed in {name}, and no peer is lost: {error}"
        self._raise(PeerLostError(text, self.rank))

    def timeout_error(
        self,
        name: str,
        seconds: float,
        missing: Sequence[int],
        advice: str = "Find what holds them up, or raise the group's timeout.",
        details: dict[int, str] | None = None,
    ) -> WaitTimeoutError:
        """Words a timeout. `details` has a line for each rank that it should show."""
        whom = f" for rank{'s' * (len(missing) > 1)} {', '.join(map(str, missing))}"
        whom *= bool(missing)
        lines = "".join(f"\n  rank {rank}: {text}" for rank, text in (details or {}).items())
        return WaitTimeoutError(
            f"Rank {self.rank} waited {seconds:g} s{whom} in {name}. {advice}{lines}",
            missing,
        )

    def last_calls(self) -> dict[int, str]:
        """What the flight recorder says of each rank on this host."""
        communicator = self.communicator
        return {rank: communicator.last_call(local) for local, rank in enumerate(self.local_ranks)}

    def calls_made(self, rank: int) -> int:
        """How many calls a rank of this host has begun in shared memory, on this channel."""
        return self.communicator.calls_made(self.local_ranks.index(rank))

    def _time_out(self) -> NoReturn:
        peers = [rank for rank in range(self.size) if rank != self.rank]
        if (health := self.membership.health) is not None:
            reasons = health.survey(self.index, self.check_peers)
        else:
            idle = [rank for rank in peers if not self.communicator.is_waiting(rank)]
            reasons = dict.fromkeys(idle, "is not waiting with the others, so is late or stopped")
        reasons = reasons or dict.fromkeys(peers, "is in the call, which is slow or stuck")
        name = self._activity.name
        self._raise(self.timeout_error(name, self.timeout, sorted(reasons), details=reasons))

    def _raise(self, error: JtcollError) -> NoReturn:
        self.fail(error)
        self.communicator.check_usable()  # Raises the first fault, which may be an earlier one.
        raise error

    def _gather(self, purpose: str, payload: bytes) -> list[bytes]:
        self.communicator.check_usable()
        if len(self.hosts) == 1:
            return self._gather_in_shared_memory(purpose, payload)
        if self._through_store is None:
            keys = TorchKeys(self.membership.store, f"channel/{self.index}")
            self._through_store = StoreRendezvous(keys, self.rank, self.size, 0, self.check_peers)
        self._through_store.timeout = self.timeout
        with contextlib.nullcontext() if self._activity.in_call else self.calling(purpose):
            try:
                return self._through_store._gather(purpose, payload)
            except (PeerLostError, WaitTimeoutError) as error:
                self._raise(error)

    def _gather_in_shared_memory(self, purpose: str, payload: bytes) -> list[bytes]:
        run, call = self.communicator.run, Call(Collective.ALL_GATHER, tag=f"the step to {purpose}")
        lengths = torch.empty(self.size, dtype=torch.int64, device="cpu")
        run(call, [torch.tensor(len(payload), device="cpu")], [lengths], self.timeout)
        width = max(lengths.tolist())
        gathered = bytearray(self.size * width)
        own = torch.frombuffer(bytearray(payload.ljust(width)), dtype=torch.uint8)
        run(call, [own], [torch.frombuffer(gathered, dtype=torch.uint8)], self.timeout)
        return [bytes(gathered[i * width : i * width + n]) for i, n in enumerate(lengths.tolist())]


class _Calling(NamedTuple):
    channel: Channel
    name: str
    timeout: float | None
    abort: Callable[[], None] | None

    def __enter__(self) -> None:
        channel = self.channel
        activity = channel._activity
        activity.name, activity.since = self.name, time.monotonic()
        channel._own_timeout = self.timeout
        activity.progress += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        channel = self.channel
        try:
            if error is not None and not isinstance(error, MismatchError):
                self._give_up(error)
        finally:
            channel._activity.progress += 1
            channel._own_timeout = None

    def _give_up(self, error: BaseException) -> None:
        try:
            self.channel.raise_if_exhausted(self.name, error)
        finally:
            self.channel.give_up(self.name)
            if self.abort is not None:
                self.abort()
