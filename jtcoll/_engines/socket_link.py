"""Plain TCP connections, which the calling thread writes and reads itself, with no copies.

Gloo announces each message before it sends it, and passes it between threads at both ends. That
takes many times as long as a short message does to travel.
"""

import collections
import contextlib
import fcntl
import itertools
import os
import select
import socket
import termios
import threading
from collections.abc import Callable, Iterable, Sequence

from jtcoll._control import handshake
from jtcoll._control.channel import Channel
from jtcoll._core import limits
from jtcoll._core.deadline import Deadline
from jtcoll._engines.gloo_link import drain_deadline

Message = Sequence[memoryview]  # Pieces of bytes, which travel end to end.

_PURPOSE = "connect the hosts"
_VERSION = 2
_MOST_PIECES = os.sysconf("SC_IOV_MAX")  # In one system call.


def connect(channel: Channel, ranks: Sequence[int]) -> "SocketLink | None":
    """Joins each pair of `ranks`, which ascend. Every rank must call it, and the rest get None."""
    rank = channel.rank
    if rank not in ranks:
        for _ in range(2):
            channel.exchange(_PURPOSE)
        return None
    place = ranks.index(rank)
    lower, higher = ranks[:place], ranks[place + 1 :]
    sockets: list[socket.socket] = []
    listener: handshake.Listener

    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:

        def listen() -> handshake.Contact:
            nonlocal listener
            # Running out in the listener's thread would look like a fault of the network.
            limits.require(descriptors=len(ranks), threads=1)
            listener = handshake.Listener(channel.membership.topology.address, _VERSION, higher)
            always.callback(listener.close)
            return listener.contact

        def connect_to_lower() -> None:
            for peer in lower:
                link = handshake.connect(contacts[peer], _VERSION, rank, peer)
                sockets.append(on_failure.enter_context(link))

        contacts = channel.together(_PURPOSE, listen)
        channel.together(_PURPOSE, connect_to_lower)
        accepted = listener.connections()
        on_failure.pop_all()
    return SocketLink(channel, sockets + [accepted[peer] for peer in higher])


class SocketLink:
    """Its peers are the other ranks that were given to `connect`, in that order."""

    def __init__(self, channel: Channel, sockets: Sequence[socket.socket]) -> None:
        self._channel = channel
        self._connections = [_Connection(each) for each in sockets]
        # Keeps a descriptor from being closed, and so reused, while another thread transfers on it.
        self._in_use = threading.RLock()  # A signal handler may close the group.

    def exchange(
        self, sent: Sequence[Message], received: Sequence[Message], finish_sending: bool = True
    ) -> None:
        """Sends each peer a message, and fills another with the next bytes from that peer.

        Args:
            finish_sending: If false, it may leave some of `sent` for the next exchange to send.
        """
        for connection, message, place in zip(self._connections, sent, received, strict=True):
            connection.unsent.extend(filter(None, message))
            connection.unfilled.extend(filter(None, place))
        if self._is_busy():
            self._channel.wait(lambda seconds: self._attempt(seconds, finish_sending))

    def close(self) -> None:
        """Fails any exchange in flight. Waits for the network, but not for peers' calls."""
        if self._channel.membership.in_forked_child:
            return
        with self._in_use:
            try:
                # The kernel would go on sending, but a container's network ends with its process.
                # A call that is cut short has nothing to deliver, and its peer may not be reading.
                if not self._is_busy():
                    drain_deadline(self._channel).poll(
                        lambda: all(each.has_drained() for each in self._connections)
                    )
            finally:
                for connection in self._connections:
                    connection.close()

    def _is_busy(self) -> bool:
        return any(each.unsent or each.unfilled for each in self._connections)

    def _attempt(self, seconds: float, finish_sending: bool) -> bool:
        deadline = Deadline(seconds)
        while (poller := self._advance(finish_sending)) is not None:
            if not poller.poll(1000 * deadline.left):
                return False
        return True

    def _advance(self, finish_sending: bool) -> "select.poll | None":
        """Moves what can be moved at once. Returns what to wait for, or None at the end."""
        poller, finished = select.poll(), True
        try:
            with self._in_use:
                for connection in self._connections:
                    if events := connection.advance():
                        poller.register(connection.descriptor, events)
                        if finish_sending or events & select.POLLIN:
                            finished = False
        except OSError as error:
            raise RuntimeError(str(error)) from error  # The channel looks for the cause of these.
        return None if finished else poller


class _Connection:
    def __init__(self, link: socket.socket) -> None:
        link.setblocking(False)
        self._socket = link
        self.descriptor = link.fileno()  # The socket forgets it if a signal handler closes it.
        self.unsent: collections.deque[memoryview] = collections.deque()
        self.unfilled: collections.deque[memoryview] = collections.deque()

    def advance(self) -> int:
        """Never blocks. Returns the poll events that it needs next."""
        if self.unsent:
            _transfer(self.unsent, self._send)
        if self.unfilled:
            _transfer(self.unfilled, self._receive)
        return select.POLLOUT * bool(self.unsent) | select.POLLIN * bool(self.unfilled)

    def has_drained(self) -> bool:
        """Whether the peer's kernel has all that was sent, or never will."""
        try:
            unacknowledged = fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
            self._socket.getpeername()  # Fails once the connection is reset.
        except (OSError, ValueError):
            return True
        return not any(unacknowledged)

    def close(self) -> None:
        # A close alone would neither wake a poll nor end a connection that a child shares.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _send(self, pieces: Iterable[memoryview]) -> int:
        return self._socket.sendmsg(pieces, (), socket.MSG_NOSIGNAL)

    def _receive(self, pieces: Iterable[memoryview]) -> int:
        if not (count := self._socket.recvmsg_into(pieces)[0]):
            raise ConnectionResetError("The peer closed the connection.")
        return count


def _transfer(
    pieces: collections.deque[memoryview], move: Callable[[Iterable[memoryview]], int]
) -> None:
    """Makes one system call, and drops the bytes that it has moved from `pieces`."""
    try:
        count = move(itertools.islice(pieces, _MOST_PIECES))
    except BlockingIOError:
        return
    while pieces and count >= len(pieces[0]):
        count -= len(pieces.popleft())
    if count:
        pieces[0] = pieces[0][count:]
