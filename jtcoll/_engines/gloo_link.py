"""Gloo connections that can say who is still there, and that end without losing data or blocking.

Gloo's own thread completes a send or a receive that was posted in advance, whatever the rank is
doing. Each rank posts these to every other when it connects:

    a receive of a farewell   filled when the peer leaves, with its reason
    sends of its progress     read by a peer's roll call. An answer also proves that all which the
                              peer sent before has arrived.

Their buffers are polled, since a timed wait for either closes every connection.
"""

import contextlib
import datetime
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from jtcoll._compat import process_groups
from jtcoll._engines.farewell import MOST_BYTES, Farewell
from jtcoll.errors import JtcollError

_FAREWELL, _PROGRESS, _NEVER_SENT, _DATA = range(4)  # Tags.
_ROLL_CALLS = 2  # One to find who is at fault, and one to close.
# How long a silent peer is awaited. Only after a clean end does it matter that data arrives.
_ANSWER_SECONDS, _FAULT_SECONDS, _DRAIN_SECONDS = 1.0, 0.25, 10.0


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
        self._exchanging: list[dist.Work] = []
        self._size = size
        process_groups.leak_in_forked_children(self)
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

    def exchange(self, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> dist.Work:
        """Starts an all-to-all of contiguous tensors, by rank. The last one must have finished.

        Gloo's own sends before it says that it is ready to receive. That word then queues behind
        the data, and a link carries one direction at a time. So here the receives come first. The
        collective that follows on the same connections ends after them, and can be awaited safely.
        """
        backend = self.backend
        self._exchanging = []
        for transfer, tensors in ((backend.recv, received), (backend.send, sent)):
            for peer in self._peers:
                if tensors[peer].numel():
                    self._exchanging.append(transfer([tensors[peer]], peer, _DATA))
        marks = torch.zeros((2, self._size), dtype=torch.uint8, device="cpu")
        work: dist.Work = backend.alltoall_base(marks[0], marks[1], [], [])
        return work

    def farewells(self) -> dict[int, Farewell]:
        peers = self._farewells[:, -1].nonzero()[0].tolist()
        return {peer: Farewell.decode(self._farewells[peer].tobytes()) for peer in peers}

    def roll_call(
        self, seconds: float = _ANSWER_SECONDS, *, until_first_loss: bool = False
    ) -> RollCall:
        answers = {peer: np.zeros(2, np.int64) for peer in self._peers}
        recv = self.backend.recv
        lost = [peer for peer in answers if not self._post(recv, answers[peer], peer, _PROGRESS)]
        start = time.monotonic()
        while True:
            silent = [peer for peer in answers if answers[peer][1] != -1 and peer not in lost]
            waited = time.monotonic() - start
            if not silent or waited > seconds or (lost and until_first_loss):
                progress = {peer: int(row[0]) for peer, row in answers.items() if row[1] == -1}
                return RollCall(progress, sorted(lost), silent)
            time.sleep(min(0.0002 + waited / 2, 0.02))
            lost += [peer for peer in self.disconnected(silent) if answers[peer][1] != -1]

    def disconnected(self, peers: Iterable[int]) -> list[int]:
        """Those of `peers` whose connection has ended."""
        return [peer for peer in peers if self._never_received(peer) is None]

    def close(self, farewell: Farewell) -> None:
        """Fails any collective in flight. Waits for the network, but not for peers' calls."""
        if self._backend is None:
            return
        message = np.frombuffer(bytearray(farewell.encode()), np.uint8)
        for peer in self._peers:
            self._post(self._backend.send, message, peer, _FAREWELL)
        self.roll_call(_FAULT_SECONDS if farewell.fault else _DRAIN_SECONDS)
        for peer in self._peers:
            # Gloo has no abort. A wait that times out has that effect, if this peer is connected.
            if (work := self._never_received(peer)) is not None:
                with contextlib.suppress(RuntimeError):
                    work.wait(datetime.timedelta(milliseconds=1))
        self._posted, self._exchanging = [], []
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
