"""Links every rank's watchdog to the job's coordinator, which runs in rank 0's process.

Both are native threads, in kernels/cpu/job, since they must outlast the interpreter.
"""

import contextlib
import os
import signal
import socket
from collections.abc import Callable

from jtcoll._control import handshake, root_cause
from jtcoll._control.store import StoreRendezvous
from jtcoll._control.topology import Topology
from jtcoll._core.deadline import DEFAULT_SECONDS
from jtcoll._core.lifetime import start_thread
from jtcoll._core.native import cpu

_PURPOSE = "join the job"
_VERSION = 3
# A running process can be silent for a moment on a busy host, whatever the timeout.
_LEAST_SILENCE_SECONDS = 5.0


def join(
    rendezvous: StoreRendezvous, topology: Topology, flush: Callable[[], None]
) -> cpu.Watchdog:
    """Starts this rank's watchdog, which calls `flush` before it ends the process. Collective."""
    rank, silence = rendezvous.rank, max(rendezvous.timeout, _LEAST_SILENCE_SECONDS)
    grace = root_cause.grace_seconds()
    own: socket.socket
    coordinators_end: socket.socket  # Of rank 0's own link.
    listener: handshake.Listener
    watchdog: cpu.Watchdog

    with contextlib.ExitStack() as stack:

        def listen() -> handshake.Contact:
            nonlocal listener
            listener = handshake.Listener(topology.address, _VERSION, range(1, rendezvous.size))
            stack.callback(listener.close)
            return listener.contact

        def connect() -> None:
            nonlocal own, coordinators_end
            if rank == 0:
                own, coordinators_end = socket.socketpair()
            else:
                own = handshake.connect(contact, _VERSION, rank, 0)
            stack.enter_context(own)

        def start() -> None:
            nonlocal watchdog
            launcher = root_cause.connect_to_launcher()
            event = os.eventfd(0)
            start_thread(lambda: _flush_on(event, flush), "jtcoll-flush")
            if rank == 0:
                links = {0: coordinators_end, **listener.connections()}
                cpu.start_coordinator([links[r].detach() for r in range(rendezvous.size)], silence)
            watchdog = cpu.Watchdog.start(
                own.detach(),
                rank,
                grace=grace,
                timeout=silence,
                patience=max(rendezvous.timeout, DEFAULT_SECONDS),
                launcher=-1 if launcher is None else launcher.detach(),
                flush=event,
            )

        contact = rendezvous.together(_PURPOSE, lambda: None if rank else listen())[0]
        rendezvous.together(_PURPOSE, connect)
        rendezvous.together(_PURPOSE, start)
    return watchdog


def _flush_on(event: int, flush: Callable[[], None]) -> None:
    # A signal that this thread took would not wake the main thread from a sleep.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.eventfd_read(event)
    flush()
