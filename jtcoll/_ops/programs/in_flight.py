"""The runs that are going on, which Ctrl-C and the end of the process must be able to stop."""

import atexit
import os
import time
from collections.abc import Hashable, Sequence

from jtcoll._group import Group
from jtcoll._patches.python_ctrl_c import CtrlC

_EXIT_SECONDS = 5.0


class Flight:
    """A run's groups, and whether the thread that takes Ctrl-C waits for it."""

    __slots__ = ("groups", "on_main_thread")

    def __init__(self, groups: Sequence[Group], *, on_main_thread: bool) -> None:
        self.groups, self.on_main_thread = groups, on_main_thread

    def abort(self) -> None:
        for group in self.groups:
            group.abort()


flights: dict[Hashable, Flight] = {}


def of_main_thread() -> list[Flight]:
    return [flight for flight in list(flights.values()) if flight.on_main_thread]


@atexit.register
def _end_runs() -> None:
    """Aborts the programs that daemon threads still run, and waits for those threads to return.

    A thread that returned from XLA during the interpreter's teardown would abort the process.
    """
    for flight in list(flights.values()):
        flight.abort()
    deadline = time.monotonic() + _EXIT_SECONDS
    while flights and time.monotonic() < deadline:
        time.sleep(0.01)


CTRL_C = CtrlC(of_main_thread, Flight.abort)
os.register_at_fork(after_in_child=flights.clear)
