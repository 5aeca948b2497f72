"""A rendezvous through a key-value store, which it leaves as it found it.

Each round takes a constant number of requests from each rank but the first:

    1. each rank sets a key of its own
    2. rank 0 reads them all, and sets one key with the lot
    3. each rank reads that key, and deletes its own
    4. rank 0 waits for those deletions, and deletes the rest

Step 4 also keeps rank 0, which usually serves the store, from leaving while others need it.

A store's own waits ignore Ctrl-C and do not say who is missing, and any request blocks for ever if
the server is stopped. So the rounds poll, on a thread that the caller can give up.
"""

import concurrent.futures
import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from jtcoll._control import processes
from jtcoll._control.rendezvous import Rendezvous, check_same
from jtcoll._core.deadline import Check, Deadline, finishing, in_background, no_check
from jtcoll.errors import JtcollError, PeerLostError, WaitTimeoutError

T = TypeVar("T")

_VERSION = 5
_MUST_AGREE = {
    "version": "their versions of jtcoll",
    "size": "the number of ranks (WORLD_SIZE, or the launcher's like)",
}
_ABANDONED = "abandoned"
_ANSWER_SECONDS = 1.0  # For a store that is running to answer a few requests.


class Keys(Protocol):
    """What a rendezvous needs of a store. No method waits for a key."""

    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> str | None: ...
    def has(self, key: str) -> bool: ...
    def delete(self, key: str) -> None: ...


class TorchKeys:
    def __init__(self, store: dist.Store, prefix: str) -> None:
        self._store = dist.PrefixStore(prefix, store)

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> str | None:
        return self._store.get(key).decode() if self.has(key) else None

    def has(self, key: str) -> bool:
        return self._store.check([key])

    def delete(self, key: str) -> None:
        with contextlib.suppress(NotImplementedError):  # It is optional in a Python store.
            self._store.delete_key(key)


class JaxKeys:
    """In JAX's coordination service."""

    def __init__(self, client: Any, prefix: str) -> None:
        self._client, self._prefix = client, prefix

    def set(self, key: str, value: str) -> None:
        self._client.key_value_set(self._prefix + key, value, allow_overwrite=True)

    def get(self, key: str) -> str | None:
        try:
            return str(self._client.key_value_try_get(self._prefix + key))
        except RuntimeError as error:
            if str(error).startswith("NOT_FOUND"):
                return None
            raise

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def delete(self, key: str) -> None:
        self._client.key_value_delete(self._prefix + key)


def server_of(store: dist.Store) -> str | None:
    """The host that serves the store, as this rank knows it, if the store has a server."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def bounded(request: Callable[[], T], rank: int, deadline: Deadline, check: Check = no_check) -> T:
    """Makes requests of a store, and gives up on a server that is stopped or gone."""
    future = in_background(request)
    if not Deadline(deadline.left + _ANSWER_SECONDS).wait(finishing(future), check):
        raise WaitTimeoutError(
            f"Rank {rank} waited {deadline.seconds:g} s for the store to answer. The process that "
            "serves it, usually rank 0, is stopped or cut off.",
            [0] if rank else [],
        )
    try:
        return future.result()
    except dist.DistError as error:
        Deadline(_ANSWER_SECONDS).poll(lambda: False, check)  # It may know which rank that was.
        raise JtcollError(
            f"Rank {rank} lost the store. The process that serves it, usually rank 0, may have "
            f"died: {error}"
        ) from error


class StoreRendezvous(Rendezvous):
    """`keys` must be unused. Each round waits for up to `timeout` seconds.

    `check` raises if a rank is known by other means to be lost. `rank_0_serves` says that the
    store ends only if rank 0 does.
    """

    def __init__(
        self,
        keys: Keys,
        rank: int,
        size: int,
        timeout: float,
        check: Check = no_check,
        *,
        rank_0_serves: bool = False,
    ) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self._check, self._rank_0_serves = check, rank_0_serves
        self._keys, self._rounds = keys, 0
        self._process = processes.identify()
        self._pids: dict[int, int] = {}  # Of the ranks that this process can see in /proc.
        self._given_up = threading.Event()

    def _gather(self, purpose: str, payload: bytes) -> list[bytes]:
        self._rounds += 1
        entry = {"version": _VERSION, "size": self.size, "process": self._process}
        entry["payload"] = payload.decode()
        deadline, ended = Deadline(self.timeout), threading.Event()

        def run() -> list[Any]:
            try:
                return self._run_round(f"{self._rounds}/", purpose, entry, deadline)
            except dist.DistError as error:
                if self.rank and (self._rank_0_serves or self._has_ended(0)):
                    raise _loss_of(0) from error
                raise
            finally:
                ended.set()

        try:
            entries = bounded(run, self.rank, deadline, self._check)
        except BaseException:
            self._given_up.set()
            ended.wait(_ANSWER_SECONDS)  # A thread that leaves Torch as Python exits would abort.
            raise
        return [each["payload"].encode() for each in entries]

    def _run_round(self, prefix: str, purpose: str, own: Any, deadline: Deadline) -> list[Any]:
        keys, everyone = self._keys, range(self.size)
        names, combined = [f"{prefix}{rank}" for rank in everyone], f"{prefix}all"
        entries: list[Any] = [own if rank == self.rank else None for rank in everyone]

        def read(rank: int) -> bool:
            entries[rank] = entries[rank] or json.loads(keys.get(names[rank]) or "null")
            self._note_process(rank, entries[rank])
            return entries[rank] is not None

        def wait(ready: Callable[[], object], needed: Sequence[int]) -> bool:
            return deadline.poll(ready, lambda: self._check_ranks(needed))

        keys.set(names[self.rank], json.dumps(own))
        if self.rank == 0:
            for rank in everyone:
                # If the ranks disagree on their number, the rest may never come.
                if not wait(lambda: read(rank), everyone) or entries[rank]["size"] != self.size:  # noqa: B023
                    break
            if None in entries:
                list(map(read, everyone))
            keys.set(combined, json.dumps(entries))
        elif wait(lambda: keys.has(combined), everyone):
            entries = json.loads(keys.get(combined) or "")
        else:
            absent = [rank for rank in everyone if not keys.has(names[rank])]
            raise self._timeout_error(purpose, absent or [0])

        # Rank 0's list is as long as it takes the job to be, and may not reach this rank.
        known = {rank: entry for rank, entry in enumerate(entries) if entry} | {self.rank: own}
        for fact, meaning in _MUST_AGREE.items():
            check_same({rank: entry[fact] for rank, entry in known.items()}, meaning)
        if None in entries:
            raise self._timeout_error(purpose, [r for r in everyone if entries[r] is None])
        for rank, entry in enumerate(entries):
            self._note_process(rank, entry)

        if self.rank == 0:
            for rank in everyone[1:]:
                if not wait(lambda: not keys.has(names[rank]), [rank]):  # noqa: B023
                    raise self._timeout_error(purpose, [rank])
            keys.delete(combined)
        keys.delete(names[self.rank])
        return entries

    def _note_process(self, rank: int, entry: Any) -> None:
        if entry is not None and entry["process"][0] == self._process[0]:
            self._pids[rank] = entry["process"][1]

    def _check_ranks(self, needed: Sequence[int]) -> None:
        """Raises if one of these ranks has died, here or in the sight of a rank on its host."""
        if self._given_up.is_set():
            raise concurrent.futures.CancelledError
        lost = self._keys.get("lost")
        for rank in needed if lost is None else ():
            if self._has_ended(rank):
                self._keys.set("lost", lost := str(rank))
                break
        if lost is None:
            return
        if self.rank == 0 and self._rank_0_serves:
            # The store goes with this rank, and a peer that had not yet heard would blame it.
            others = [f"heard/{rank}" for rank in range(1, self.size) if rank != int(lost)]
            Deadline(_ANSWER_SECONDS).poll(lambda: all(map(self._keys.has, others)))
        elif self._rank_0_serves:
            with contextlib.suppress(dist.DistError):
                self._keys.set(f"heard/{self.rank}", "")
        raise _loss_of(int(lost))

    def _has_ended(self, rank: int) -> bool:
        return rank in self._pids and processes.has_ended(self._pids[rank])

    def _timeout_error(self, purpose: str, missing: list[int]) -> WaitTimeoutError:
        return WaitTimeoutError(
            f"Ranks {missing} of {self.size} did not join within {self.timeout:g} s, when rank "
            f"{self.rank} came to {purpose}. Check that every rank starts and makes this call, "
            "with the same store and size, or raise the timeout. With several hosts, MASTER_ADDR "
            "must not be a loopback address, even on rank 0's.",
            missing,
        )


@contextlib.contextmanager
def meet(
    store: dist.Store, rank: int, size: int, timeout: float, check: Check = no_check
) -> Iterator[Rendezvous]:
    """Meets on a store that may have been used before, also by an attempt that failed.

    Each rank counts its own attempts, so its nth gives the same keys however far apart the ranks
    are. A failed attempt is marked, which sends ranks that have yet to reach it on to the retry.
    """
    name = f"jtcoll/{size}"
    counter = f"{name}/attempts/{rank}"

    def next_attempt() -> int:
        while store.check([f"{name}/{(attempt := store.add(counter, 1))}/{_ABANDONED}"]):
            pass
        return attempt

    attempt = bounded(next_attempt, rank, Deadline(timeout), check)
    keys = TorchKeys(store, f"{name}/{attempt}")
    try:
        yield StoreRendezvous(keys, rank, size, timeout, check)
    except BaseException:
        with contextlib.suppress(JtcollError):  # The store has gone, and so no one will come.
            bounded(lambda: keys.set(_ABANDONED, ""), rank, Deadline(0))
        raise


def _loss_of(rank: int) -> PeerLostError:
    message = f"Rank {rank} died or exited while the ranks were setting up. Look in its output."
    return PeerLostError(message, rank)
