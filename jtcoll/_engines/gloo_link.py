"""Gloo connections that can say who is still there, and that end without losing data or blocking.

Gloo's own thread completes a send or a receive that was posted in advance, whatever the rank is
doing. Each rank posts these to every other when it connects:

    a receive of a farewell   filled when the peer leaves, with its reason
    sends of its progress     read by a peer's roll call. An answer also proves that all which the
                              peer sent before has arrived.

Their buffers are polled, since a timed wait for either closes every connection.
"""

import contextlib
import ctypes
import datetime
import os
import time
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from jtcoll._compat import process_groups
from jtcoll._engines.farewell import MOST_BYTES, Farewell
from jtcoll.errors import JtcollError

_FAREWELL, _PROGRESS, _NEVER_SENT = range(3)  # Tags.
_ROLL_CALLS = 2  # One to find who is at fault, and one to close.
_ANSWER_SECONDS = 0.5

_open: "weakref.WeakSet[GlooLink]" = weakref.WeakSet()


class RollCall(NamedTuple):
    progress: dict[int, int]  # Of those who answered.
    disconnected: list[int]
    silent: list[int]


class GlooLink:
    """Constructing one is collective. No rank may close it until all have finished that."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, address: str | None, timeout: float
    ) -> None:
        self._peers = [peer for peer in range(size) if peer != rank]
        self._backend: Any = process_groups.new_gloo_backend(store, rank, size, timeout, address)
        process_groups.disable_timeout(self._backend)
        # The last byte of each message is nonzero, which shows that all of it has arrived.
        self._farewells = np.zeros((size, MOST_BYTES), np.uint8)
        self._progress = np.array([0, -1], np.int64)
        self._posted: list[dist.Work] = []
        _open.add(self)
        for peer in self._peers:
            self._post(self._backend.recv, self._farewells[peer], peer, _FAREWELL)
            for _ in range(_ROLL_CALLS):
                self._post(self._backend.send, self._progress, peer, _PROGRESS)

    @property
    def backend(self) -> Any:
        """For collectives, which never time out."""
        if (backend := self._backend) is None:
            raise JtcollError("This group is closed.")
        return backend

    @property
    def progress(self) -> int:
        return int(self._progress[0])

    def advance(self) -> None:
        self._progress[0] += 1

    def farewells(self) -> dict[int, Farewell]:
        peers = self._farewells[:, -1].nonzero()[0].tolist()
        return {peer: Farewell.decode(self._farewells[peer].tobytes()) for peer in peers}

    def roll_call(self, *, until_first_loss: bool = False) -> RollCall:
        answers = {peer: np.zeros(2, np.int64) for peer in self._peers}
        recv = self.backend.recv
        lost = [peer for peer in answers if not self._post(recv, answers[peer], peer, _PROGRESS)]
        start = time.monotonic()
        while True:
            silent = [peer for peer in answers if answers[peer][1] != -1 and peer not in lost]
            waited = time.monotonic() - start
            if not silent or waited > _ANSWER_SECONDS or (lost and until_first_loss):
                progress = {peer: int(row[0]) for peer, row in answers.items() if row[1] == -1}
                return RollCall(progress, sorted(lost), silent)
            time.sleep(0.0002 + waited / 2)
            lost += [peer for peer in self.disconnected(silent) if answers[peer][1] != -1]

    def disconnected(self, peers: Iterable[int]) -> list[int]:
        """Those of `peers` whose connection has ended."""
        return [peer for peer in peers if self._never_received(peer) is None]

    def close(self, farewell: Farewell) -> None:
        """Fails any collective in flight. Waits briefly for what was sent to arrive."""
        if self not in _open:
            return
        _open.discard(self)
        message = np.frombuffer(bytearray(farewell.encode()), np.uint8)
        for peer in self._peers:
            self._post(self._backend.send, message, peer, _FAREWELL)
        self.roll_call()
        for peer in self._peers:
            # Gloo has no abort. A wait that times out has that effect, if this peer is connected.
            if (work := self._never_received(peer)) is not None:
                with contextlib.suppress(RuntimeError):
                    work.wait(datetime.timedelta(milliseconds=1))
        self._posted.clear()
        self._backend = None

    def _never_received(self, peer: int) -> dist.Work | None:
        try:
            work: dist.Work = self.backend.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT)
        except RuntimeError:
            return None
        return work

    def _post(self, transfer: Any, buffer: "np.ndarray[Any, Any]", peer: int, tag: int) -> bool:
        """Returns whether the connection is whole."""
        try:
            self._posted.append(transfer([torch.from_numpy(buffer)], peer, tag))
        except RuntimeError:
            return False
        return True


def _abandon_in_child() -> None:
    """Gloo's destructor would await threads that a child lacks, and edit the parent's epoll set."""
    for link in _open:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(link))
    _open.clear()


os.register_at_fork(after_in_child=_abandon_in_child)
