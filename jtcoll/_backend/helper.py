"""A thread that finishes what callers have started and left."""

import contextlib
import threading
from collections.abc import Callable

# Most asynchronous calls are waited for at once, and then the caller runs them itself. Waking a
# thread for each would cost more than the call, so while calls keep coming it looks at this pace.
_LOOK_EVERY_SECONDS = 0.002
_LOOKS_BEFORE_SLEEP = 10
_SLEEP_BEFORE_EXIT_SECONDS = 5.0


class Helper:
    """Runs a chore after each request. The thread exists only while requests are recent."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._guard = threading.Lock()
        self._bell = threading.Lock()  # Released to wake the thread.
        self._bell.acquire()
        self._thread: threading.Thread | None = None
        self._chore: Callable[[], None] | None = None
        self._looking = self._stopped = False

    def request(self, chore: Callable[[], None], *, now: bool = False) -> None:
        """Has `chore` start at once, or else within a few milliseconds."""
        with self._guard:
            if self._stopped:
                return
            self._chore = chore
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                self._thread.start()
            if now or not self._looking:
                self._looking = True
                self._ring()

    def stop(self, *, join: bool) -> None:
        """Starts no more chores. With `join`, waits for one that is running."""
        with self._guard:
            self._stopped, self._chore, thread = True, None, self._thread
            self._ring()
        if join and thread is not None and thread is not threading.current_thread():
            thread.join()

    def _ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # Already rung.
            self._bell.release()

    def _serve(self) -> None:
        idle_looks = 0
        while True:
            asleep = not self._looking
            self._bell.acquire(
                timeout=_SLEEP_BEFORE_EXIT_SECONDS if asleep else _LOOK_EVERY_SECONDS
            )
            with self._guard:
                chore, self._chore = self._chore, None
                idle_looks = 0 if chore else idle_looks + 1
                self._looking = idle_looks < _LOOKS_BEFORE_SLEEP
                if self._stopped or (asleep and chore is None):
                    self._thread, self._looking = None, False
                    return
            if chore is not None:
                chore()
                del chore  # It would keep a dropped group alive.
