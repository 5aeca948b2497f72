"""Plain TCP connections for short messages, which the calling thread writes and reads itself.

Gloo announces each message before it sends it, and passes it between threads at both ends. That
takes many times as long as a short message does to travel.

Closing needs no wait. The kernel delivers what is left, unless the socket holds unread data. A
peer's next message is the only such data, and it sends that only once it has this rank's last.
"""

import contextlib
import select
import socket
import struct
import threading
from collections.abc import Sequence

from jtcoll._control import handshake
from jtcoll._control.channel import Channel
from jtcoll._core import limits
from jtcoll._core.deadline import Deadline

_PURPOSE = "connect the hosts"
_VERSION = 1
_LENGTH = struct.Struct("<Q")  # Comes before each message.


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

    def exchange(self, messages: Sequence[bytes], inboxes: Sequence[memoryview]) -> None:
        """Sends each peer a message, and writes the one from that peer to the start of an inbox."""
        for connection, message, inbox in zip(self._connections, messages, inboxes, strict=True):
            connection.begin(message, inbox)
        self._channel.wait(self._attempt)

    def close(self) -> None:
        """Fails any exchange in flight."""
        if self._channel.membership.in_forked_child:
            return
        with self._in_use:
            for connection in self._connections:
                # A close alone would neither wake a poll nor end a connection that a child shares.
                with contextlib.suppress(OSError):
                    connection.socket.shutdown(socket.SHUT_RDWR)
                connection.socket.close()

    def _attempt(self, seconds: float) -> bool:
        deadline = Deadline(seconds)
        while (poller := self._advance()) is not None:
            if not poller.poll(1000 * deadline.left):
                return False
        return True

    def _advance(self) -> "select.poll | None":
        """Moves what can be moved at once. Returns what to wait for, or None at the end."""
        poller, finished = select.poll(), True
        try:
            with self._in_use:
                for connection in self._connections:
                    if events := connection.send() | connection.receive():
                        poller.register(connection.descriptor, events)
                        finished = False
        except OSError as error:
            raise RuntimeError(str(error)) from error  # The channel looks for the cause of these.
        return None if finished else poller


class _Connection:
    """`send` and `receive` never block. Each returns the poll event that it needs next, or 0."""

    def __init__(self, link: socket.socket) -> None:
        link.setblocking(False)
        self.socket = link
        self.descriptor = link.fileno()  # The socket forgets it if a signal handler closes it.
        self._length = memoryview(bytearray(_LENGTH.size))

    def begin(self, message: bytes, inbox: memoryview) -> None:
        self._unsent = memoryview(_LENGTH.pack(len(message)) + message)
        # The peer's next message may be close behind, so no read asks for more than this one has.
        self._unfilled = self._length
        self._inbox: memoryview | None = inbox  # None once the length has been read.

    def send(self) -> int:
        try:
            while self._unsent:
                self._unsent = self._unsent[self.socket.send(self._unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            return select.POLLOUT
        return 0

    def receive(self) -> int:
        try:
            while self._unfilled:
                if not (count := self.socket.recv_into(self._unfilled)):
                    raise ConnectionResetError("The peer closed the connection.")
                self._unfilled = self._unfilled[count:]
                if not self._unfilled and self._inbox is not None:
                    (length,) = _LENGTH.unpack(self._length)
                    self._unfilled, self._inbox = self._inbox[:length], None
        except BlockingIOError:
            return select.POLLIN
        return 0
