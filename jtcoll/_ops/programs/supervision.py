"""A run that Python starts: it binds the groups, waits, and raises a fault with its own type."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import jax

from jtcoll._core.native import cpu
from jtcoll._group import Group
from jtcoll._ops import targets
from jtcoll._ops.programs import callbacks, inline
from jtcoll._ops.programs.in_flight import CTRL_C, Flight, flights
from jtcoll._ops.programs.queued import QueuedRun, chain_of
from jtcoll._ops.programs.uses import SEVERAL_DEVICES, Route, native_communicator, uses_in
from jtcoll._ops.targets import Target
from jtcoll._patches.jax_supervised_runs import Run

_Binding = cpu.FfiBinding | callbacks.Binding


def supervise(run: Run) -> Any:
    if len(run.local_devices) > 1:
        raise ValueError(
            SEVERAL_DEVICES.format(f"this process has {len(run.local_devices)} in the mesh")
        )
    uses = uses_in(run.notes)
    queued = all(use.route is Route.QUEUED for use in uses)
    wanted = {(use.target.key, use.route is Route.NATIVE): use.target for use in uses}
    groups = [_group_in(run, target) for target in wanted.values()]
    if not queued:
        callbacks.wait_for_queued_runs(groups)
    bindings: list[_Binding] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    try:
        flight = flights[run] = Flight(groups, on_main_thread=on_main_thread)
        for (key, native), group in zip(wanted, groups, strict=True):
            if native:
                bindings.append(cpu.FfiBinding(key, native_communicator(group)))
            else:
                group._usable_channel()
                bindings.append(callbacks.bind(key, group, queued=queued))
        results = _start_and_wait(run, flight, bindings, queued)
        if queued:
            _leave_running(run, groups, bindings)
            bindings = []
        return results
    finally:
        flights.pop(run, None)
        for binding in bindings:
            binding.release()


def _group_in(run: Run, target: Target) -> Group:
    if target.axes is None:
        return targets.find(target)
    return target.axes.group_of(target.axes.members(run.devices()))


def _start_and_wait(run: Run, flight: Flight, bindings: Sequence[Any], queued: bool) -> Any:
    """Returns the run's results, or raises its fault as jtcoll's own error in place of XLA's."""
    try:
        CTRL_C.arm()
        results = _start(run, flight, queued)
        # XLA has usually made a GPU program's callbacks by now, so most faults are raised here.
        if not queued or any(binding.has_fault() for binding in bindings):
            run.wait()
        return results
    except BaseException as error:
        run.forget_failure()
        if run.is_running() or not isinstance(error, Exception):
            # The caller was interrupted. Its program must not go on to pair with later calls.
            flight.abort()
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                run.wait()
            raise
        failure = error
    # Outside the handler, so that XLA's copy of the text is not shown as well.
    for binding in bindings:
        binding.raise_fault()
    raise failure


def _start(run: Run, flight: Flight, queued: bool) -> Any:
    (device,) = run.local_devices
    if queued:
        return run.start(chain_of(device).token())
    if device.platform != "cpu" or flight.on_main_thread:
        return run.start()
    jax.block_until_ready(run.arguments)
    return inline.call(run.start)


def _leave_running(run: Run, groups: Sequence[Group], bindings: Sequence[Any]) -> None:
    left = QueuedRun(run.finished, [each.key for each in bindings], run.forget_failure)
    for group, binding in zip(groups, bindings, strict=True):
        binding.leave_running(left, group)
