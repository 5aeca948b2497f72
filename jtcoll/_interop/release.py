"""Holds borrowed GPU memory until the borrower's queued work has run.

Both frameworks let go of a buffer once its last use is queued, not once it has run. That is safe
only if the buffer's next use is on the same stream.
"""

import atexit
import functools
import logging
import queue
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

# Records an event on a stream, and returns a function that says whether the event has happened.
RecordEvent = Callable[[Any], Callable[[], bool]]

_POLL_SECONDS = 0.001
# Recording an event takes longer than sharing an array, and holds the GIL. So loans that come back
# in quick succession wait this long, and share one.
_PAUSE_SECONDS = 0.005


class _Loan(weakref.ref[object]):
    """Refers to what was borrowed. It costs a third of what weakref.finalize does."""

    __slots__ = ("owner", "record_event", "stream")
    owner: object
    record_event: RecordEvent
    stream: Hashable


def keep_until_done(
    borrowed: object, owner: object, record_event: RecordEvent, stream: Hashable
) -> None:
    """Holds `owner` until `borrowed` is dropped and the work then queued on `stream` has run."""
    releaser = _releaser()
    loan = _Loan(borrowed, releaser.returned.put)
    loan.owner, loan.record_event, loan.stream = owner, record_event, stream
    releaser.loans[id(loan)] = loan


class _Releaser:
    """A thread that does the waiting, so that dropping a tensor never stalls its caller."""

    def __init__(self) -> None:
        self.loans: dict[int, _Loan] = {}  # A weak reference calls back only while it lives.
        # A finaliser may interrupt any code, and only this queue's `put` is safe there.
        self.returned: queue.SimpleQueue[_Loan | None] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="jtcoll-release", daemon=True)
        self._thread.start()
        # A thread that is inside either framework when Python shuts down aborts the process.
        atexit.register(self._stop)

    def _stop(self) -> None:
        self._stopping.set()
        self.returned.put(None)
        self._thread.join(timeout=5)

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._release_next_batch()
            self._stopping.wait(_PAUSE_SECONDS)

    def _release_next_batch(self) -> None:
        loans = [self.returned.get()]
        loans += [self.returned.get() for _ in range(self.returned.qsize())]
        for loan in loans:
            self.loans.pop(id(loan), None)
        try:
            streams = {(loan.record_event, loan.stream) for loan in loans if loan is not None}
            for reached in [record_event(stream) for record_event, stream in streams]:
                while not reached() and not self._stopping.wait(_POLL_SECONDS):
                    pass
        except Exception as error:  # The device may have failed. Later loans must not pile up.
            # Only the text is logged, as a traceback would hold the memory.
            logging.getLogger("jtcoll").error(f"Could not wait for work on shared memory: {error}")


@functools.cache
def _releaser() -> _Releaser:
    return _Releaser()
