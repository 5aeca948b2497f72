"""Gloo connections that carry data, and that end without losing any or blocking.

Gloo resets its sockets when it closes them, which drops whatever they have yet to send. So each
rank posts a one-byte send to each peer in advance, and a rank that closes receives those. Gloo's
own thread answers, whatever the peer is doing, and the request travels behind all earlier data. An
answer therefore proves that the data has arrived.
"""

import concurrent.futures
import datetime
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from jtcoll._compat import process_groups
from jtcoll._control.channel import Channel
from jtcoll._core import limits
from jtcoll._core.deadline import LONGEST_FOR_LIBRARIES, Deadline, finishing, in_background
from jtcoll.errors import JtcollError

_RECEIPT_TAG, DATA_TAG, HEADER_TAG = range(3)
# How long a silent peer is awaited. Only after a clean end does it matter that data arrives.
_DRAIN_SECONDS, _DRAIN_SECONDS_AFTER_FAULT = 10.0, 0.25
# What a backend takes besides a socket for each peer, with a little to spare.
_DESCRIPTORS, _THREADS = 4, 5


def require_room(size: int) -> None:
    """Raises OSError unless a backend of `size` ranks will fit. Gloo may abort if it does not."""
    limits.require(descriptors=size + _DESCRIPTORS, threads=_THREADS)


def drain_deadline(channel: Channel) -> Deadline:
    """Until when a link that closes waits for its data to arrive."""
    failed = channel.membership.has_failed()
    return Deadline(_DRAIN_SECONDS_AFTER_FAULT if failed else _DRAIN_SECONDS)


def connect_backend(channel: Channel) -> Any:
    """Returns gloo's backend over the channel's ranks. Every rank must call it.

    Gloo trades addresses through a store, with waits that nothing can interrupt. So it gets a
    private one, and the channel's rendezvous carries the addresses between those.
    """
    store, topology = dist.HashStore(), channel.membership.topology
    place = channel.rank, channel.size
    address = None if topology.named_interface else topology.address
    connecting: concurrent.futures.Future[Any]

    def check(in_time: bool) -> None:
        if not in_time or (connecting.done() and connecting.exception()):
            raise JtcollError(
                f"from {address or 'the interfaces in GLOO_SOCKET_IFNAME'}, it "
                f"{f'failed with {connecting.exception()}' if in_time else 'timed out'}. If the "
                "other hosts cannot reach that, name an interface that they can in "
                "GLOO_SOCKET_IFNAME."
            )

    def listen() -> dict[str, str]:
        nonlocal connecting
        require_room(channel.size)
        # The channel keeps the time. A timeout of gloo's would close every connection.
        connecting = in_background(
            lambda: process_groups.new_gloo_backend(store, *place, LONGEST_FOR_LIBRARIES, address)
        )
        check(Deadline(channel.timeout).poll(lambda: store.num_keys() or connecting.done()))
        return export_keys(store)

    for keys in channel.together("connect gloo", listen):
        import_keys(store, keys)
    channel.together(
        "connect gloo",
        lambda: check(Deadline(channel.timeout).wait(finishing(connecting), channel.check_peers)),
    )
    return connecting.result()


def export_keys(store: dist.Store) -> dict[str, str]:
    return {key: store.get(key).hex() for key in store.list_keys()}


def import_keys(store: dist.Store, keys: dict[str, str]) -> None:
    for key, value in keys.items():
        store.set(key, bytes.fromhex(value))  # type: ignore[arg-type, unused-ignore]


def connect(channel: Channel) -> "GlooLink":
    """As `connect_backend`."""
    link = GlooLink(channel, connect_backend(channel))
    for peer in range(channel.size):
        if peer != channel.rank:
            link.add_peer(peer)
    return link


class GlooLink:
    def __init__(self, channel: Channel, backend: Any) -> None:
        self._channel, self._backend = channel, backend
        self._peers: list[int] = []
        self._posted: list[dist.Work] = []  # Gloo forgets a transfer whose handle is dropped.
        self._exchanging: list[dist.Work] = []
        self._closing = threading.RLock()  # A signal handler may close the group.
        process_groups.leak_in_forked_children(self)

    @property
    def backend(self) -> Any:
        if (backend := self._backend) is None:
            self._channel.communicator.check_usable()
            raise JtcollError("This group is closed.")
        return backend

    def add_peer(self, peer: int) -> None:
        """Call it before any transfer with the peer. On a lazy backend it waits to connect."""
        self._post(self.backend.send, torch.ones(1, dtype=torch.uint8, device="cpu"), peer)
        self._peers.append(peer)

    def run(self, start: Callable[[], dist.Work]) -> None:
        """Starts one of gloo's collectives and waits for it."""
        try:
            work = start()
        except RuntimeError as error:
            self._channel.raise_cause(error)

        def attempt(seconds: float) -> bool:
            try:
                work.wait(datetime.timedelta(seconds=max(seconds, 0.001)))  # Zero is for ever.
            except RuntimeError:
                if not work.is_completed():
                    return False
                work.wait()
            return True

        self._channel.wait(attempt)

    def exchange(self, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> None:
        """Runs an all-to-all of contiguous tensors, which are listed by rank.

        Gloo's own sends before it says that it is ready to receive. That word then queues behind
        the data, and a link carries one direction at a time. So here the receives come first. The
        collective that follows on the same connections ends after them, and can be awaited safely.
        """

        def start() -> dist.Work:
            backend = self.backend
            self._exchanging = []
            for transfer, tensors in ((backend.recv, received), (backend.send, sent)):
                for peer in self._peers:
                    if tensors[peer].numel():
                        self._exchanging.append(transfer([tensors[peer]], peer, DATA_TAG))
            marks = torch.zeros((2, len(sent)), dtype=torch.uint8, device="cpu")
            work: dist.Work = backend.alltoall_base(marks[0], marks[1], [], [])
            return work

        self.run(start)

    def close(self) -> None:
        """Fails any transfer in flight. Waits for the network, but not for peers' calls."""
        if self._channel.membership.in_forked_child:
            return
        with self._closing:
            if (backend := self._backend) is None:
                return
            try:
                self._drain(backend)
            finally:
                process_groups.disconnect_gloo(backend, self._peers)
                self._backend, self._posted, self._exchanging = None, [], []

    def _drain(self, backend: Any) -> None:
        receipts = {peer: torch.zeros(1, dtype=torch.uint8, device="cpu") for peer in self._peers}
        awaited = [peer for peer in receipts if self._post(backend.recv, receipts[peer], peer)]

        def has_drained() -> bool:
            # A timed wait would close every connection, so this looks at the buffers.
            awaited[:] = [
                peer
                for peer in awaited
                if not receipts[peer].item() and process_groups.is_connected(backend, peer)
            ]
            return not awaited

        drain_deadline(self._channel).poll(has_drained)

    def _post(self, transfer: Any, receipt: torch.Tensor, peer: int) -> bool:
        """Returns whether the connection is whole."""
        try:
            self._posted.append(transfer([receipt], peer, _RECEIPT_TAG))
        except RuntimeError:
            return False
        return True
