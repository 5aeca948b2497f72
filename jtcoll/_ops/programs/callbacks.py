"""The routes on which a program calls back to Python, with Torch views of XLA's buffers."""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jtcoll._compat import torch_tracing
from jtcoll._core.native import cpu
from jtcoll._group import Group
from jtcoll._ops.programs.in_flight import of_main_thread
from jtcoll._ops.programs.queued import QueuedRun
from jtcoll.errors import JtcollError

# What a callback does, given its group and views of its operands and results.
Action = Callable[[Group, list[torch.Tensor], list[torch.Tensor]], None]

# For the runs that JAX's C++ dispatch starts, which have no binding until it returns: what finds
# each key's group, and the fault that is being kept from XLA. See fast_dispatch.py.
finders: dict[int, Callable[[], Group]] = {}
held_back: list[BaseException] = []

_bindings: dict[int, "Binding"] = {}
_faults: dict[int, BaseException] = {}  # XLA carries only an error's text.
_on_cpu: weakref.WeakValueDictionary[int, "CpuCallback"] = weakref.WeakValueDictionary()
_calling_back: set[int] = set()  # Threads.
_numbers = itertools.count()


class Binding:
    """Reserves a group for a run's callbacks, and raises their error, like `cpu.FfiBinding`.

    Attributes:
        left_running: The last run that nothing waited for. Earlier ones end before it does.
    """

    def __init__(self, key: int, group: Group) -> None:
        self.key, self.group = key, weakref.ref(group)
        self.left_running: QueuedRun | None = None
        if _bindings.setdefault(key, self) is not self:
            raise JtcollError(cpu.BUSY_MESSAGE)

    def has_fault(self) -> bool:
        return self.key in _faults

    def raise_fault(self) -> None:
        if self.has_fault():
            raise _faults.pop(self.key)

    def release(self) -> None:
        """Does nothing while a run that was left, and so came earlier, still needs the group."""
        if self.left_running is not None and self.left_running.is_running():
            return
        if _bindings.get(self.key) is self:
            del _bindings[self.key]

    def leave_running(self, run: QueuedRun, group: Group) -> None:
        self.left_running = run
        group._defer(self.settle)

    def settle(self) -> bool:
        """Waits for the run that was left, and raises its fault. Returns False in a callback."""
        if (run := self.left_running) is None:
            return True
        if threading.get_ident() in _calling_back:
            return False
        failure = run.wait()
        self.left_running = None
        self.release()
        if (group := self.group()) is None or group._channel.closed:
            _faults.pop(self.key, None)  # The key may come to stand for a new default group.
            return True
        for key in (self.key, *run.keys) if failure else (self.key,):
            if key in _faults:
                run.is_reported = True
                raise _faults.pop(key)
        if failure and not run.is_reported:
            run.is_reported = True
            raise JtcollError(
                "A jitted function that had returned, or one before it, has since failed. It may "
                "not have made its calls on this group, and then the ranks are out of step: make "
                f"a new group. XLA reported: {failure}"
            )
        return True


def bind(key: int, group: Group, *, queued: bool, started: bool = False) -> Binding:
    """A `queued` run takes over from one that is still going on, as it comes after that one."""
    earlier = _bindings.get(key)
    if earlier is not None and (run := earlier.left_running) is not None:
        if queued and earlier.group() is group and not earlier.has_fault() and run.is_running():
            return earlier
        earlier.settle()
    binding = Binding(key, group)
    if not started:
        _faults.pop(key, None)  # Left by a run whose caller was interrupted.
    return binding


def wait_for_queued_runs(groups: Sequence[Group]) -> None:
    """Raises only the faults of `groups`. Other threads may be using the rest."""
    for binding in list(_bindings.values()):
        if binding.group() in groups:
            binding.settle()
        elif (run := binding.left_running) is not None:
            run.wait()


def run_on_gpu(action: Action, key: int, input_count: int, context: Any, *buffers: Any) -> None:
    """Has the engine queue on XLA's stream. A token comes before the inputs, and the outputs."""
    try:
        arrays = buffers[1 : 1 + input_count] + buffers[2 + input_count :]
        views = [torch_tracing.from_capsule(each.__dlpack__()) for each in arrays]
        with torch.cuda.stream(_torch_stream(context.stream, torch.cuda.current_device())):
            _call_back(action, key, views[:input_count], views[input_count:])
    except BaseException as error:
        _keep_fault(key, error)


@functools.cache
def _torch_stream(handle: int, device: int) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(handle, device)


class CpuCallback:
    """One call in a CPU program, which names it by `number`, and must keep it alive."""

    def __init__(
        self, action: Action, key: int, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        self._action, self._key, self._input_count = action, key, len(inputs)
        self._types = [
            (each.shape, getattr(torch, each.dtype.name)) for each in (*inputs, *outputs)
        ]
        self.number = next(_numbers)
        _on_cpu[self.number] = self

    def __call__(self, buffers: Sequence[memoryview]) -> None:
        try:
            views = [
                torch.frombuffer(buffer, dtype=dtype).view(shape)
                if buffer.nbytes
                else torch.empty(shape, dtype=dtype, device="cpu")
                for buffer, (shape, dtype) in zip(buffers, self._types, strict=True)
            ]
            count = self._input_count
            _call_back(self._action, self._key, views[:count], views[count:])
        except BaseException as error:
            _keep_fault(self._key, error)


def _call_back(
    action: Action, key: int, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
) -> None:
    thread, in_fast_dispatch = threading.get_ident(), _is_in_fast_dispatch(key)
    has_run = False
    try:
        _calling_back.add(thread)
        if not (in_fast_dispatch and held_back):
            action(_group_of(key, in_fast_dispatch), inputs, outputs)
            has_run = True
    finally:
        _calling_back.discard(thread)
        if in_fast_dispatch and not has_run:
            for output in outputs:
                output.zero_()


def _is_in_fast_dispatch(key: int) -> bool:
    on_main_thread = threading.get_ident() == threading.main_thread().ident
    return on_main_thread and key in finders and not of_main_thread()


def _keep_fault(key: int, error: BaseException) -> None:
    """Also raises it to XLA, unless it must be held back."""
    if not _is_in_fast_dispatch(key):
        _faults[key] = error
        raise error
    held_back[:] = [error]


def _group_of(key: int, in_fast_dispatch: bool) -> Group:
    binding = None if in_fast_dispatch else _bindings.get(key)
    if binding is None and key not in finders:
        raise JtcollError("A compiled collective ran after jtcoll.shutdown(). Call init again.")
    if (group := binding.group() if binding else finders[key]()) is None:
        raise JtcollError("This group is closed: nothing referred to it any more.")
    return group


cpu.call_back_through(lambda number, buffers: _on_cpu[number](buffers))
