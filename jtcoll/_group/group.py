"""Groups of ranks, and the default one."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
import torch.distributed as dist

from jtcoll._control import world as world_ranks
from jtcoll._control.channel import JTCOLL, TORCH, Channel
from jtcoll._control.membership import Membership
from jtcoll._control.rendezvous import Subset
from jtcoll._control.store import meet
from jtcoll._core import arguments, lifetime, log
from jtcoll._core.call import Call, Collective
from jtcoll._core.deadline import Check, Timeout, no_check, to_seconds
from jtcoll._core.work import Work
from jtcoll._engines import registry
from jtcoll._group import background, torch_groups
from jtcoll._group.executor import Executor, Repeats
from jtcoll._group.queue import Action
from jtcoll._group.torch_groups import TorchGroup
from jtcoll.errors import JtcollError

_FINALIZER_SECONDS = 15.0  # At exit, for a dropped group that is closing its connections.

current: Group | None = None
_live: lifetime.WeakSet[Group] = lifetime.WeakSet()  # Those with an open channel.


class Group:
    """Ranks that make collective calls together.

    Get one from `init_from_jax`, `init_from_torch`, `Group.split` or `Group.from_store`. The
    constructor is private.

    Example:
        >>> group = jtcoll.init_from_jax()
        >>> group.size, group.local_size, group.backend
        (2, 2, 'jtcoll')
        >>> assert group.rank == group.local_rank == group.process_group.rank()
        >>> assert group.timeout > 0
    """

    # C++ reads a slot sooner.
    __slots__ = ("__dict__", "__weakref__", "_mailbox", "_repeats", "_shortcut")

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._channel = Channel(membership, JTCOLL)
        self._executor = Executor(self._channel, membership.backend)
        self._torch = TorchGroup(Executor(Channel(membership, TORCH), torch_groups.BACKEND))
        # Read by the native module, which then runs plain calls without coming back to Python.
        self._shortcut = self._executor.shortcut
        self._repeats: Repeats | None = self._executor.repeats
        self._mailbox = self._executor.messages.native
        self._has_submitted = False  # Whether asynchronous calls may be in flight.
        self._deferred: set[Callable[[], bool]] = set()
        self._subgroups: dict[tuple[int, ...], Group] = {}
        # Who closes each channel: `close` does, unless the channel serves a process group that
        # Torch will destroy. If Torch made the Group for itself, it closes both.
        self._made_by_torch = self._serves_default = False
        _live.add(self)
        lifetime.finalize(self, functools.partial(_free, self._executor, self._torch))

    @classmethod
    def _join(
        cls,
        store: dist.Store,
        rank: int,
        size: int,
        *,
        backend: str,
        timeout: float,
        check: Check = no_check,
        for_torch: bool = False,
    ) -> Group:
        """Forms a group through a store. `check` raises if a rank is known to be lost."""
        log.configure()
        with meet(store, rank, size, timeout, check) as rendezvous:
            group = cls(Membership(rendezvous, store, backend, timeout))
        group._made_by_torch = for_torch
        executor = group._torch.executor if for_torch else group._executor
        try:
            # A neighbour may be serving the store, and must not leave while this rank needs it.
            executor.channel.communicator.agree(Call(Collective.BARRIER), (), timeout)
            executor.connect()
        except BaseException:
            group._close_both()
            raise
        return group

    @classmethod
    def from_store(
        cls, store: dist.Store, rank: int, size: int, *, timeout: Timeout = None
    ) -> Group:
        """Forms a group of the ranks that call this with one store. It needs no JAX and no world.

        Args:
            store: Any `torch.distributed.Store`. It can be used again for a later group.
            rank: This process's rank in the new group.
            size: The number of ranks.
            timeout: Seconds or a timedelta for each wait, here and in the group. The default is
                30 minutes.

        Returns:
            The new group.

        Raises:
            TypeError, ValueError: If an argument is wrong.
            WaitTimeoutError: If a rank does not come in time.
            PeerLostError: If a rank dies while the group forms.

        Example:
            >>> store, rank, size = next(torch.distributed.rendezvous("env://"))  # doctest: +SKIP
            >>> group = jtcoll.Group.from_store(store, rank, size, timeout=60)  # doctest: +SKIP
        """
        if not isinstance(store, dist.Store):
            raise TypeError(f"store must be a torch.distributed.Store, got {store!r}.")
        size = arguments.integer("size", size, low=1)
        rank = arguments.rank("rank", rank, size)
        return cls._join(store, rank, size, backend="jtcoll", timeout=to_seconds(timeout))

    @property
    def rank(self) -> int:
        """This process's number in the group, from 0."""
        return self._membership.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._membership.size

    @property
    def local_rank(self) -> int:
        """This rank's place among the group's ranks on its host."""
        return self._membership.topology.local_ranks.index(self.rank)

    @property
    def local_size(self) -> int:
        """The number of the group's ranks on this host."""
        return len(self._membership.topology.local_ranks)

    @property
    def backend(self) -> str:
        """The name of the backend that moves the group's data."""
        return self._membership.backend

    @property
    def timeout(self) -> float:
        """The seconds for which a call waits for a peer."""
        return self._channel.timeout

    @property
    def process_group(self) -> dist.ProcessGroup:
        """The same ranks in the same order, for torch.distributed's functions.

        In a group that comes from `from_store`, the first use is collective.
        """
        return self._torch.get(self)

    def split(self, color: int | None, key: int = 0) -> Group | None:
        """Divides the ranks into new groups. Every rank must call it.

        Args:
            color: Ranks that give the same integer join the same group. None joins no group.
            key: Orders the ranks of a new group. Ranks with equal keys keep their present order.

        Returns:
            This rank's new group, or None if `color` is None.

        Raises:
            TypeError, ValueError: If an argument is not an integer.
            PeerLostError: If a rank has died. Its `rank` counts in this group.
            WaitTimeoutError: If a rank does not come within the group's timeout.

        Example:
            >>> group = jtcoll.init_from_jax()
            >>> backwards = group.split(0, key=-group.rank)
            >>> jtcoll.all_gather(group.rank, group=backwards)
            [1, 0]
        """
        color = None if color is None else arguments.integer("color", color)
        key = arguments.integer("key", key)
        self._require_divisible()
        parent = self._enter()
        try:
            return self._split(parent, color, key)
        except BaseException as error:
            if not isinstance(error, JtcollError):  # Those reach every rank at the same step.
                parent.raise_if_exhausted("Group.split", error)
                parent.give_up("Group.split")
            raise

    def abort(self) -> None:
        """Fails every blocked and future call, on every rank. Any thread may call it.

        Example:
            >>> group = jtcoll.init_from_jax().split(0)
            >>> group.abort()
            >>> try:
            ...     jtcoll.barrier(group=group)
            ... except jtcoll.JtcollError:
            ...     print("The group has failed.")
            The group has failed.
        """
        self._membership.abort()
        self._executor.abort()
        self._torch.executor.abort()
        self._torch.abort()
        for subgroup in list(self._subgroups.values()):
            subgroup.abort()

    def close(self) -> None:
        """Leaves the group, and frees what it holds. Symmetric tensors stay valid.

        It first waits for the messages that this rank has sent to be received.

        Example:
            >>> group = jtcoll.init_from_jax().split(0)
            >>> jtcoll.barrier(group=group)
            >>> group.close()
        """
        self._let_programs_end()
        for members in sorted(self._subgroups):
            self._subgroups.pop(members).close()
        self._shortcut = self._mailbox = None
        self._executor.close()
        try:
            self._torch.close()
        finally:
            if not self._serves_default or self._torch.executor.channel.closed:
                self._close_both()

    def __repr__(self) -> str:
        return f"<jtcoll.Group: rank {self.rank} of {self.size}, backend {self.backend!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Group belongs to its process, and cannot be pickled or copied.")

    def _usable_channel(self) -> Channel:
        """Returns the channel of jtcoll's own calls, or raises the reason that it is unusable."""
        self._channel.communicator.check_usable()
        return self._channel

    def _enter(self) -> Channel:
        """Returns that channel for a collective step, once the calls before it have ended."""
        if self._has_submitted:
            self._finish_submitted()
        return self._usable_channel()

    def _run(
        self, call: Call, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> None:
        """Runs a call whose arguments have been checked."""
        if self._has_submitted:
            self._finish_submitted()
        self._executor.run(call, inputs, outputs)

    def _submit(self, name: str, action: Action, tensors: Sequence[torch.Tensor]) -> Work:
        """Starts `action`, which makes collective calls on `tensors`, after those before it."""
        self._usable_channel()
        self._finish_deferred()
        self._hold_later_calls()
        return background.submit(self._executor.queue, name, action, tensors)

    def _defer(self, finish: Callable[[], bool]) -> None:
        """Has later calls wait for a compiled program that is still running.

        `finish` does that, but returns False at once for the program's own calls.
        """
        self._deferred.add(finish)
        self._hold_later_calls()

    def _hold_later_calls(self) -> None:
        """A call through the shortcut would overtake those that are in flight."""
        self._shortcut, self._repeats, self._has_submitted = None, None, True

    def _finish_deferred(self) -> None:
        for finish in list(self._deferred):
            if finish():
                self._deferred.discard(finish)

    def _let_programs_end(self) -> None:
        membership = self._membership
        while self._deferred and not (membership.in_forked_child or membership.has_failed()):
            with contextlib.suppress(JtcollError):  # The program's results raise it.
                return self._finish_deferred()
        return None

    def _finish_submitted(self) -> None:
        queue = self._executor.queue
        if not queue.is_own_turn():  # Otherwise the caller is itself a submitted action.
            queue.drain()
            self._finish_deferred()
            if not self._deferred:
                self._shortcut, self._repeats = self._executor.shortcut, self._executor.repeats
                self._has_submitted = False

    def _split(self, parent: Channel, color: int | None, key: int) -> Group | None:
        """Every step goes through the parent, so a failure reaches all its ranks in its numbers."""
        choices = parent.exchange("split the group", (color, key))
        members = [rank for rank, choice in enumerate(choices) if choice[0] == color]
        members.sort(key=lambda rank: choices[rank][1])
        # A rank that joins nothing keeps in step by forming a group of one, which it throws away.
        rendezvous = Subset(parent, [self.rank] if color is None else members)
        store = self._membership.root_store
        child = Group(Membership(rendezvous, store, self.backend, self.timeout))

        def connect() -> None:
            try:
                if color is not None:
                    child._executor.connect()
                    child._torch.split_from(self._torch, members, parent)
            except BaseException as error:
                child._channel.fail(error)  # Its other ranks must stop waiting for this.
                raise

        try:
            parent.together("connect the new groups", connect)
        except BaseException:
            child.close()
            raise
        if color is not None:
            return child
        child.close()
        return None

    def _subgroup(
        self, members: Sequence[int], numbered_by: str = "", own: int | None = None
    ) -> Group:
        """The group of these ranks in this order. Only they take part in forming it, at first use.

        If the numbers are a framework's, `own` is the one that it gives this process.
        """
        if own not in (None, self.rank) or max(members) >= self.size:
            raise JtcollError(
                f"group= names {numbered_by}'s processes {list(members)}, of which this is {own}, "
                f"but to jtcoll it is rank {self.rank} of {self.size}. Number them alike, as "
                "init_from_jax does, or pass a Group."
            )
        members = tuple(members)
        if members == tuple(range(self.size)):
            return self
        if members not in self._subgroups:
            self._require_divisible()
            self._subgroups[members] = Group._join(
                dist.PrefixStore(f"subgroup/{members}", self._membership.store),
                members.index(self.rank),
                len(members),
                backend=self.backend,
                timeout=self.timeout,
                check=self._usable_channel().communicator.check_usable,
            )
        return self._subgroups[members]

    def _require_divisible(self) -> None:
        if not all(traits.can_split for traits in registry.BACKENDS[self.backend]):
            raise JtcollError(
                f"Torch cannot split an {self.backend.upper()} group by color. "
                'Use backend="jtcoll".'
            )

    def _close_torch_channel(self) -> None:
        """Torch has destroyed the process group. One from `from_store` can be asked for again."""
        if self._made_by_torch or self._channel.closed:
            self._close_both()
        elif not self._torch.has_own_ranks:
            self._torch.executor.close()
        self._torch.forget()

    def _close_both(self) -> None:
        self._let_programs_end()
        _live.discard(self)
        self._shortcut = self._mailbox = None
        self._executor.close()
        self._torch.executor.close()


def _free(executor: Executor, torch_group: TorchGroup) -> None:
    """Closes a Group that has been dropped."""
    executor.close()
    torch_group.executor.close()
    torch_group.close(dropped=True)


def world() -> Group:
    """Looks up the group that calls use when they are given none.

    Returns:
        The group of all ranks.

    Raises:
        JtcollError: If neither `init_from_jax` nor `init_from_torch` has been called.

    Example:
        >>> group = jtcoll.init_from_jax()
        >>> jtcoll.world() is group
        True
    """
    if current is None:
        raise JtcollError(
            "jtcoll is not initialised. Call jtcoll.init_from_jax() or jtcoll.init_from_torch() "
            "first, or pass group=."
        )
    return current


def set_world(group: Group | None) -> None:
    global current
    current = group
    world_ranks.current = None if group is None else group._channel


def open_groups() -> list[Group]:
    return [group for group in _in_agreed_order() if not group._channel.closed]


def abort_all() -> None:
    for group in _in_agreed_order():
        group.abort()


def close_all() -> None:
    """Closes every group but those that Torch made for itself, which are the caller's."""
    for group in open_groups():
        if not group._made_by_torch:
            group.close()
    torch_groups.destroy_orphans()


def leave_all() -> None:
    """Finishes torch.distributed's calls and closes every channel, so that peers hear of it."""
    for group in _in_agreed_order():
        try:
            group._torch.executor.finish_calls()
        finally:
            group._close_both()


def _in_agreed_order() -> list[Group]:
    """NCCL can deadlock if ranks close two groups in different orders."""
    return sorted(_live, key=lambda group: group._membership.identity)


def _at_exit() -> None:
    for group in _in_agreed_order():
        group._close_both()
    lifetime.finish_finalizers(_FINALIZER_SECONDS)


# No thread of ours may be inside Torch when the interpreter ends. A finalizer runs later than an
# atexit handler registered now would, so the program's own handlers can still communicate.
weakref.finalize(Group, _at_exit)
