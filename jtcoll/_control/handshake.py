"""TCP connections between ranks that have met in a rendezvous. A stray client is dropped.

A connection opens with the version of the protocol that it will carry, the listener's random
token, and the rank that connects. The listener answers with one byte.
"""

import concurrent.futures
import contextlib
import secrets
import socket
import struct
from collections.abc import Iterable

from jtcoll._control import network
from jtcoll._core.deadline import in_background

Contact = tuple[str, int, str]  # A listener's address, port and token.

_HELLO = struct.Struct("!I16sI")
_HELLO_SECONDS = 10.0


class Listener:
    """Accepts one connection from each of `ranks`, in the background, until it is closed."""

    def __init__(self, address: str, version: int, ranks: Iterable[int]) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._socket = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        token = secrets.token_bytes(16)
        self.contact: Contact = address, network.port_of(self._socket), token.hex()
        expected = {_HELLO.pack(version, token, rank): rank for rank in ranks}
        self._handed_over = False
        self._accepting = in_background(lambda: self._accept(expected))

    def connections(self) -> dict[int, socket.socket]:
        """By rank. Call it only once `connect` has returned on all those ranks."""
        accepted = self._accepting.result()
        self._handed_over = True
        return accepted

    def close(self) -> None:
        """Also closes the connections, unless `connections` has returned them."""
        self._stop_accepting()
        self._socket.close()
        if not self._handed_over:
            self._accepting.add_done_callback(_close_connections)

    def _accept(self, expected: dict[bytes, int]) -> dict[int, socket.socket]:
        accepted = {}
        try:
            while expected:
                client, _ = self._socket.accept()
                with contextlib.ExitStack() as stack, contextlib.suppress(OSError, KeyError):
                    stack.enter_context(client).settimeout(_HELLO_SECONDS / 2)
                    rank = expected.pop(client.recv(_HELLO.size, socket.MSG_WAITALL))
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    client.sendall(b"\1")
                    accepted[rank] = client
                    stack.pop_all()
        except BaseException:
            for client in accepted.values():
                client.close()
            raise
        finally:
            self._stop_accepting()
        return accepted

    def _stop_accepting(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Unlike a close, this ends a blocked accept.


def _close_connections(accepting: concurrent.futures.Future[dict[int, socket.socket]]) -> None:
    if accepting.exception() is None:
        for link in accepting.result().values():
            link.close()


def connect(contact: Contact, version: int, rank: int, peer: int) -> socket.socket:
    """Connects this `rank` to the listener of rank `peer`."""
    host, port, token = contact
    try:
        with contextlib.ExitStack() as stack:
            link = stack.enter_context(socket.create_connection((host, port), _HELLO_SECONDS))
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.sendall(_HELLO.pack(version, bytes.fromhex(token), rank))
            if not link.recv(1):
                raise ConnectionResetError
            stack.pop_all()
            return link
    except OSError as error:
        raise OSError(
            f"it cannot reach rank {peer} at {host}, port {port} ({error!r}). Name an interface "
            "that joins the hosts in GLOO_SOCKET_IFNAME."
        ) from error
