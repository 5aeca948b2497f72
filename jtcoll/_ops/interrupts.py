"""Notices Ctrl-C while the main thread is in native code that never looks for it.

XLA can hold the main thread like that while another of its threads waits in a collective. Python's
low-level signal handler still runs, and writes the signal's number to the wake-up descriptor.
"""

import contextlib
import functools
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator

# Long enough for the main thread to raise by itself, where it can.
_PATIENCE_SECONDS = 0.2


class _Watcher:
    def __init__(self) -> None:
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._lock = threading.Lock()
        self._action: Callable[[], None] | None = None
        self._displaced = -1  # The descriptor of an event loop, which must miss no signal.
        threading.Thread(target=self._watch, name="jtcoll-ctrl-c", daemon=True).start()

    def begin(self, action: Callable[[], None]) -> None:
        with self._lock:
            self._action = action
            if (displaced := signal.set_wakeup_fd(self._writer)) != self._writer:
                self._displaced = displaced

    def end(self) -> None:
        with self._lock:
            self._action = None
            signal.set_wakeup_fd(self._displaced)
            self._take_signals()

    def _watch(self) -> None:
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        while poller.poll():
            with self._lock:
                action = self._action if signal.SIGINT in self._take_signals() else None
            # A program's own handler may want the call to go on.
            if action and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                time.sleep(_PATIENCE_SECONDS)
                if self._action is action:
                    action()
            del action  # It holds groups.

    def _take_signals(self) -> bytes:
        try:
            numbers = os.read(self._reader, 4096)
        except BlockingIOError:
            return b""
        if self._displaced >= 0:
            with contextlib.suppress(OSError):
                os.write(self._displaced, numbers)
        return numbers


_watcher = functools.cache(_Watcher)
os.register_at_fork(after_in_child=_watcher.cache_clear)  # Its thread is not in the child.


@contextlib.contextmanager
def on_ctrl_c(action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` from another thread if a KeyboardInterrupt is on its way to this one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    watcher = _watcher()
    try:
        watcher.begin(action)
        yield
    finally:
        watcher.end()
