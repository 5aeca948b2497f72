"""A run that JAX's C++ dispatch starts, on the main thread, with no Python before it.

The handler asks for each group as it needs it. A hook afterwards raises the run's fault, and waits
for the run unless it is queued on a GPU.

An error that a handler gave to XLA would reach the caller ahead of that hook, as a ValueError. So
after a fault the program runs on to its end with zeros for results, makes no more calls, and has
its results thrown away. Only programs in which nothing could notice that are admitted.
"""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jtcoll._core.native import cpu
from jtcoll._group import Group
from jtcoll._ops import targets
from jtcoll._ops.mesh_axes import MeshAxes
from jtcoll._ops.programs import callbacks
from jtcoll._ops.programs.in_flight import CTRL_C, Flight, flights
from jtcoll._ops.programs.queued import QueuedRun, chain_of
from jtcoll._ops.programs.uses import Route, native_communicator, uses_in
from jtcoll._ops.targets import Target
from jtcoll._patches.jax_fast_dispatch import Admission
from jtcoll._patches.jax_supervised_runs import Program
from jtcoll.errors import JtcollError

# In a program's text: a loop that zeros might keep from ending, one of XLA's own collectives, which
# would send them to other processes, and a callback or other call that acts on the outside world.
_NOTICES_ZEROS = re.compile(
    r" while\((?!.*known_trip_count)"
    r"| (?:all-\w+(?:-\w+)*|collective-[\w-]+|reduce-scatter|ragged-all-to-all|send|recv)\("
    r'|custom_call_target="(?!jtcoll_)(?:\w*callback|.*custom_call_has_side_effect=true)'
)
# Any other effect that takes a token has already kept a program from `admit`.
_OWN_CALLBACK = re.compile(r'= \(?token\[\].*="xla_buffer_python_\w+_callback".*')

# For the key of some mesh axes, the processes of the first mesh on which it was admitted.
_along: dict[int, tuple[MeshAxes, list[int]]] = {}


def admit(given: Any) -> Admission | None:
    program = Program(given)
    uses = uses_in(program.notes)
    routes = {use.route for use in uses}
    if routes not in ({Route.NATIVE}, {Route.QUEUED}) or notices_zeros(program.text()):
        return None
    for use in uses:
        if (axes := use.target.axes) is not None:
            members = axes.members(program.devices())
            if _along.setdefault(use.target.key, (axes, members))[1] != members:
                return None
    by_key = {use.target.key: use.target for use in uses}
    used = [*by_key.values()]
    if routes == {Route.QUEUED}:
        callbacks.finders.update({each.key: functools.partial(_group_of, each) for each in used})
        (device,) = program.local_devices
        return Admission(functools.partial(_leave_running, by_key), after=chain_of(device).alias)
    stop = functools.partial(_stop, used)
    return Admission(functools.partial(cpu.finish_fast_run, [*by_key], stop))


def forget() -> None:
    """No run starts from C++ any more, so nothing would raise a fault that was held back."""
    callbacks.finders.clear()
    callbacks.held_back.clear()


def notices_zeros(text: str) -> bool:
    return bool(_NOTICES_ZEROS.search(_OWN_CALLBACK.sub("", text)))


def _group_of(target: Target) -> Group:
    if target.key not in _along:
        return targets.find(target)
    axes, members = _along[target.key]
    return axes.group_of(members)


def _find_communicator(key: int, size: int) -> cpu.Communicator:
    group = _group_of(Target(key, size))
    flights[key] = Flight((group,), on_main_thread=True)
    return native_communicator(group)


def _leave_running(used: Mapping[int, Target], tokens: tuple[Any]) -> None:
    run = None
    try:
        fault = callbacks.held_back.pop() if callbacks.held_back else None
        run = QueuedRun(tokens[0], used)
        if fault is not None:
            raise fault
        for target in used.values():
            group = _group_of(target)
            binding = callbacks.bind(target.key, group, queued=True, started=True)
            binding.leave_running(run, group)
            if binding.has_fault():
                binding.settle()
    except BaseException as error:
        if not isinstance(error, Exception):
            _stop([*used.values()], *tokens)
        if run is not None:
            run.is_reported = True
            run.wait()
        raise


def _stop(used: Sequence[Target], token: Any) -> None:
    """The caller was interrupted. Its program must not go on to pair with later calls."""
    for target in used:
        with contextlib.suppress(JtcollError):
            _group_of(target).abort()
    with contextlib.suppress(Exception):
        token.block_until_ready()


cpu.watch_fast_runs(_find_communicator, CTRL_C.arm, flights, jax.errors.JaxRuntimeError)
