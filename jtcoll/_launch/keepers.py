"""The launcher's side of its keepers, which it holds for reuse until it exits."""

import atexit
import contextlib
import itertools
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection

from jtcoll._launch.keeper import Signal, Start
from jtcoll._launch.layout import RANK_VARIABLES

_PRELOAD = ("jtcoll._launch.preload",)
_MAX_IDLE = 3
# Variables that nothing reads on import. A change to any other gets a new keeper, which is slower
# but cannot leave a rank with a stale setting.
_READ_LATE = (
    *RANK_VARIABLES,
    "CUDA_VISIBLE_DEVICES",
    "GLOO_SOCKET_IFNAME",
    "NCCL_",
    "PYTEST_",
    "TEST_TMPDIR",
    "XLA_FLAGS",
    "XLA_PYTHON_CLIENT_",
)


class Keeper:
    """A running keeper. No call waits for its reply, so an interrupt cannot put it out of step."""

    def __init__(self, env: Mapping[str, str], preload: Sequence[str]) -> None:
        self.users = 0
        self._tokens = itertools.count()
        self._lock = threading.Lock()
        self._log = os.memfd_create("jtcoll-keeper")
        self._carrier, theirs = socket.socketpair()
        self._carrier.setblocking(True)
        theirs.setblocking(True)
        self._requests = Connection(os.dup(self._carrier.fileno()))
        program = (
            f"import sys; sys.path[:] = {[os.fspath(entry) for entry in sys.path]!r}; "
            "from jtcoll._launch.keeper import main; "
            f"main({theirs.fileno()}, {os.getpid()}, {tuple(preload)!r})"
        )
        with theirs:
            self._process = subprocess.Popen(
                [*python_command(), "-c", program],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def start(
        self, env: dict[str, str], command: Sequence[str] | None, descriptors: Sequence[int]
    ) -> int:
        """Asks for a process, and returns the token that names it."""
        request = Start(next(self._tokens), env, os.getcwd(), os.sched_getaffinity(0), command)
        # A dead keeper shows as a closed status pipe.
        with self._lock, contextlib.suppress(ConnectionError):
            self._requests.send(request)
            socket.send_fds(self._carrier, [b"\0"], descriptors)
        return request.token

    def signal(self, token: int, number: int, whole_group: bool) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._requests.send(Signal(token, number, whole_group))

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def log(self) -> str:
        """Returns what the keeper itself printed, such as the traceback of a failed import."""
        return os.pread(self._log, 1 << 16, 0).decode(errors="replace")

    def close(self) -> None:
        self._carrier.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:  # Still importing. Any ranks die with it.
            self._process.kill()
            self._process.wait()
        self._carrier.close()
        self._requests.close()
        os.close(self._log)


def python_command() -> list[str]:
    """Returns this interpreter with its flags, unbuffered so that output arrives as written."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *flags, "-u"]


_keepers: dict[object, Keeper] = {}  # The least recently used comes first.
_lock = threading.Lock()


@contextlib.contextmanager
def borrow(env: Mapping[str, str], *, preload: bool) -> Iterator[Keeper]:
    """Lends a keeper whose imports saw the same settings as `env` has."""
    early = {name: value for name, value in env.items() if not name.startswith(_READ_LATE)}
    key = (preload, frozenset(early.items()))
    with _lock:
        keeper = _keepers.pop(key, None)
        if keeper is None or not keeper.is_alive():
            keeper = Keeper(env, _PRELOAD if preload else ())
        _keepers[key] = keeper
        keeper.users += 1
    try:
        yield keeper
    finally:
        with _lock:
            keeper.users -= 1
            for idle in [key for key, kept in _keepers.items() if not kept.users][:-_MAX_IDLE]:
                _keepers.pop(idle).close()


@atexit.register
def _close_all() -> None:
    while _keepers:
        _keepers.popitem()[1].close()


os.register_at_fork(after_in_child=_keepers.clear)
