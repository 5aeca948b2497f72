"""What a group's channels share: who its ranks are, where they are, and its first fault."""

import collections
import contextlib
import os
import secrets
import socket
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from jtcoll._control import cgroups, network, topology
from jtcoll._control.health import subscription
from jtcoll._control.health.monitor import Activity, Monitor
from jtcoll._control.rendezvous import Rendezvous, check_same
from jtcoll._control.shared_file import Handover
from jtcoll._control.store import server_of
from jtcoll._core.log import logger
from jtcoll._core.native import cpu

_PURPOSE = "form a group"


class Membership:
    """Constructing one takes the same four rounds of the rendezvous, whatever it finds.

    The ranks of all the groups that one `split` makes can therefore take those rounds together.

    Attributes:
        identity: A random name, the same on every rank.
        root_store: The store that the group, or the one that it was split from, first met on.
        store: Keys in it that belong to this group alone.
        communicators: The native engine over this host's ranks, for each channel that is open.
        health: Carries faults between hosts. None on one host, where shared memory does.
    """

    def __init__(
        self, rendezvous: Rendezvous, store: dist.Store, backend: str, timeout: float
    ) -> None:
        self.rank, self.size, self.root_store = rendezvous.rank, rendezvous.size, store
        self.backend = backend
        self.activities = [Activity() for _ in cpu.CHANNEL_NAMES]
        self.communicators: dict[int, cpu.Communicator] = {}
        self.health: Monitor | None = None
        self._process, self._failed_before_close = os.getpid(), False
        with contextlib.closing(Handover(self.rank)) as handover:
            towards = server_of(store) or socket.gethostname()
            self.topology = topology.discover(rendezvous, _PURPOSE, towards, handover)
            facts = rendezvous.together(_PURPOSE, lambda: self._introduce(handover, backend))
            check_same({rank: each["backend"] for rank, each in enumerate(facts)}, "the backend")
            self.identity: str = facts[0]["identity"]
            try:
                rendezvous.together(_PURPOSE, lambda: self._attach(handover, facts, timeout))
            except BaseException:
                for channel in list(self.communicators):
                    self.close(channel)
                raise
        self.store = dist.PrefixStore(f"jtcoll/{self.identity}", store)
        logger.debug("%s: backend %r, hosts %s", self, backend, self.topology.hosts)

    def __str__(self) -> str:
        return f"Rank {self.rank} of {self.size} in group {self.identity}"

    @property
    def in_forked_child(self) -> bool:
        return os.getpid() != self._process

    def has_died(self, rank: int) -> bool:
        if rank in (local := self.topology.local_ranks):
            return any(each.has_died(local.index(rank)) for each in self._open())
        return (health := self.health) is not None and health.has_died(rank)

    def has_failed(self) -> bool:
        """Whether the group has a fault, or would have one at its next call."""
        faulted = self._failed_before_close or any(each.fault() for each in self._open())
        return faulted or any(map(self.has_died, range(self.size)))

    def is_awaited(self) -> bool:
        """Whether another rank is in a collective that this one has not begun."""
        return any(
            max(map(each.calls_made, range(each.size))) > each.calls_made(each.rank)
            for each in self._open()
        ) or ((health := self.health) is not None and health.is_awaited())

    def fail(self, kind: cpu.ErrorKind, message: str, ranks: Sequence[int]) -> None:
        """Gives every rank this fault, unless the group has one. Any thread may call it."""
        for communicator in self._open():
            communicator.fail(kind, message, ranks)
        self._publish()

    def abort(self) -> None:
        for communicator in self._open():
            communicator.abort()
        self._publish()

    def close(self, channel: int) -> None:
        if len(self.communicators) == 1 and not self.in_forked_child:
            self._failed_before_close = self.has_failed()  # Engines ask after they have closed it.
        if (communicator := self.communicators.pop(channel, None)) is not None:
            communicator.close()
            self.activities[channel].closed = True
            self._publish()
        if not self.communicators:
            self.health = None  # It would keep the shared memory mapped.

    def _open(self) -> list[cpu.Communicator]:
        return list(self.communicators.values())

    def _publish(self) -> None:
        if (health := self.health) is not None:
            health.publish()

    def _introduce(self, handover: Handover, backend: str) -> dict[str, Any]:
        handover.send(cpu.Communicator.file_bytes(len(self.topology.local_ranks)))
        alone = self.topology.on_one_host
        return {
            "backend": backend,
            "identity": secrets.token_hex(8),
            "machine": network.boot_id(),
            "cpus": f"{sum(1 << each for each in os.sched_getaffinity(0)):x}",
            "quotas": cgroups.cpu_quotas(),
            "health": None if alone else subscription.introduce(self.topology.address),
        }

    def _attach(self, handover: Handover, facts: Sequence[Any], timeout: float) -> None:
        local = self.topology.local_ranks
        own, crowded = local.index(self.rank), _are_crowded(facts, local)
        handover.receive()
        fd = handover.take()
        for channel in range(len(self.activities)):
            self.communicators[channel] = cpu.Communicator(
                fd, own, local, timeout, crowded, channel
            )
        if not self.topology.on_one_host:
            introductions = [each["health"] for each in facts]
            self.health = Monitor(
                self.identity, self.rank, introductions, self.communicators[0], self.activities
            )


def _are_crowded(facts: Sequence[Any], local: Sequence[int]) -> bool:
    """Whether a host's ranks must not spin, as too many ranks share their CPUs or a quota."""
    own = [facts[rank] for rank in local]
    # Containers on one machine are different hosts, but may compete for the same CPUs.
    neighbours = [each for each in facts if each["machine"] == own[0]["machine"]]
    cpus = _cpus_of(own)
    rivals = [each for each in neighbours if _cpus_of([each]) & cpus]
    sharing = collections.Counter(tuple(quota) for each in neighbours for quota in each["quotas"])
    return any(len(ranks) > _cpus_of(ranks).bit_count() for ranks in (own, rivals)) or any(
        sharing[limit, cgroup] > limit for each in own for limit, cgroup in each["quotas"]
    )


def _cpus_of(facts: Sequence[Any]) -> int:
    """A bit for each CPU on which any of these ranks may run."""
    cpus = 0
    for each in facts:
        cpus |= int(each["cpus"], 16)
    return cpus
