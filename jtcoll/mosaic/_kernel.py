"""A user's kernel, which is traced and loaded once for each signature of its arguments."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import torch

from jtcoll._compat import torch_state
from jtcoll._control import cuda_memory
from jtcoll._control.channel import Channel
from jtcoll.mosaic import _arguments, _collective, _mesh, _tracing
from jtcoll.mosaic._arguments import Arguments
from jtcoll.mosaic._cuda import atomics, driver, launcher, status
from jtcoll.mosaic._cuda.workspace import CudaWorkspace
from jtcoll.mosaic._interpreter import Interpreter, Peers


class Kernel:
    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device | None,
        mesh: _mesh.Mesh | None,
        group: Any,
        check_races: bool,
    ) -> None:
        name = getattr(getattr(function, "func", function), "__name__", "wrapper")
        self.name = "the kernel" if name in ("wrapper", "<lambda>") else name
        self.mesh = mesh
        self._function, self._device, self._check_races = function, device, check_races
        self._group = group
        # A program is built for one group, and goes when that does.
        self._programs: weakref.WeakKeyDictionary[Channel, dict[Hashable, _Program]]
        self._programs = weakref.WeakKeyDictionary()
        self._alone: dict[Hashable, _Program] = {}

    def run(self, arguments: Arguments) -> tuple[list[torch.Tensor], Any]:
        """Runs the kernel on real tensors. Returns its results, and their tree."""
        usual, x64 = _arguments.describe_usual(tuple(arguments.leaves)), jax.enable_x64.value
        program = None
        if usual is not None:
            channel = self._channel()
            program = self._programs_of(channel).get((usual, x64, arguments.tree))
        if program is None:
            device = self.device_of(arguments)
            arguments.check(self.name, lambda tensor: _arguments.check_memory(tensor, device))
            channel = self._channel()
            program = self._program(arguments, device, channel)
            # device="cuda" means whichever GPU is current at each call.
            if usual is not None and self._device in (None, device):
                self._programs_of(channel)[usual, x64, arguments.tree] = program
                if arguments.are_flat:
                    self._programs_of(channel)[usual, x64] = program
        return program.run(channel, arguments.tensors), program.traced.result_tree

    def run_again(self, args: tuple[Any, ...]) -> tuple[list[torch.Tensor], Any] | None:
        """`run`, with nothing to flatten. Returns None unless it has had such flat arguments."""
        if (usual := _arguments.describe_usual(args)) is None:
            return None
        channel = self._channel()
        if (program := self._programs_of(channel).get((usual, jax.enable_x64.value))) is None:
            return None
        tensors: Sequence[torch.Tensor] = args
        if len(args) > len(program.traced.argument_types):
            tensors = [each for each in args if isinstance(each, torch.Tensor)]
        return program.run(channel, tensors), program.traced.result_tree

    def traced_for(self, arguments: Arguments) -> _tracing.Traced:
        """Returns what `run` would run. It reads only the tensors' types and devices."""
        return self._program(arguments, self.device_of(arguments), self._channel()).traced

    def trace(self, arguments: Arguments, target: _tracing.Target) -> _tracing.Traced:
        arguments.check(self.name, _arguments.check_type)
        types = [
            jax.ShapeDtypeStruct(_arguments.shape_of(tensor), _tracing.NUMPY_DTYPES[tensor.dtype])
            for tensor in arguments.tensors
        ]

        def function(*arrays: Any) -> Any:
            args, kwargs = arguments.tree.unflatten(arguments.leaves_with(arrays))
            return self._function(*args, **kwargs)

        return _tracing.trace(self.name, function, types, target)

    def device_of(self, arguments: Arguments) -> torch.device:
        if (chosen := self._device) is not None:
            on_gpu = chosen.type == "cuda"
            return cuda_memory.resolve(chosen) if on_gpu else torch.device(chosen.type)
        for tensor in arguments.tensors:
            if not _arguments.is_scalar(tensor):
                return tensor.device
        if not arguments.tensors:
            arguments.check(self.name, _arguments.check_type)  # One may be another kind of array.
            raise ValueError(
                f"With no tensors among its arguments, {self.name} has no device. Pass "
                'torch_kernel device="cuda" or device="cpu".'
            )
        return arguments.tensors[0].device

    def _channel(self) -> Channel | None:
        return None if self.mesh is None and self._group is None else _mesh.ranks_of(self._group)

    def _programs_of(self, channel: Channel | None) -> dict[Hashable, "_Program"]:
        return self._alone if channel is None else self._programs.setdefault(channel, {})

    def _program(
        self, arguments: Arguments, device: torch.device, channel: Channel | None
    ) -> "_Program":
        programs = self._programs_of(channel)
        signature = (device, jax.enable_x64.value, *arguments.signature())
        program = programs.get(signature)
        if program is None:
            place = self._place(device, channel)
            traced = self.trace(arguments, place.target)
            program = programs[signature] = _Program(traced, place, self._check_races)
        return program

    def _place(self, device: torch.device, channel: Channel | None) -> "_Place":
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"Mosaic GPU kernels take CPU or CUDA tensors, got {device}.")
        if self._check_races and device.type != "cpu":
            raise ValueError(
                f"check_races=True needs the interpreter, but {self.name} was given tensors on "
                f"{device}. Pass CPU tensors, or leave check_races out."
            )
        workspace = record = None
        if self.mesh is not None:
            assert channel is not None
            _mesh.check_fit(self.mesh, channel)
            workspace = _collective.workspace_of(channel, device)
        if device.type == "cuda":
            on_group = isinstance(workspace, CudaWorkspace)
            record = workspace.status if on_group else _status_of(device.index)  # type: ignore[union-attr]
        target = _tracing.Target() if record is None else launcher.target_of(record)
        if self.mesh is not None:
            target = target._replace(axes=self.mesh.axes)
        if channel is not None:
            target = target._replace(timeout=channel.timeout)
        return _Place(device, target, record, workspace)


class _Place(NamedTuple):
    """Where a kernel runs."""

    device: torch.device
    target: _tracing.Target
    status: status.Status | None  # None on CPU.
    workspace: _collective.Workspace | None  # None without a mesh.


class _Program:
    """A kernel for one signature. It is loaded at its first run, which a tracer never reaches."""

    def __init__(self, traced: _tracing.Traced, place: _Place, check_races: bool) -> None:
        self.traced, self.written = traced, traced.written
        self._place, self._check_races = place, check_races
        self._scalars = [i for i, each in enumerate(traced.argument_types) if not each.shape]

    def run(self, channel: Channel | None, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self._scalars:
            tensors = self._to_device(tensors)
        try:
            return self._launch(channel, tensors)
        finally:  # A kernel that failed may have written too.
            if self.written:
                torch_state.increment_version([tensors[index] for index in self.written])

    def _to_device(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Puts the scalars on the GPU. Unlike a copy, a fill does not wait for the stream."""
        device = self._place.device
        for index in self._scalars if device.type == "cuda" else ():
            if (scalar := tensors[index]).is_cpu:
                if index in self.written:
                    raise ValueError(
                        f"{self.traced.name} writes to a 0-d tensor that is on the CPU, but runs "
                        f"on {device}. Pass x.to({str(device)!r})."
                    )
                filled = torch.empty((), dtype=scalar.dtype, device=device).fill_(scalar.item())
                tensors = [*tensors[:index], filled, *tensors[index + 1 :]]
        return tensors

    def _launch(
        self, channel: Channel | None, tensors: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        program = self._loaded
        if isinstance(program, _collective.CollectiveProgram):
            assert channel is not None
            return program(channel, tensors)
        if isinstance(program, Interpreter):
            return program(tensors, Peers(0, {}, self.traced.target.timeout))
        assert self._place.status is not None
        self._place.status.check()
        if program.uses_atomics:
            written = [tensors[index] for index in self.written]
            atomics.require(self._place.status.gpu, written, program.name)
        return program(tensors)

    @functools.cached_property
    def _loaded(self) -> Interpreter | launcher.Launcher | _collective.CollectiveProgram:
        _, target, record, workspace = self._place
        program: Interpreter | launcher.Launcher
        if record is None:
            program = Interpreter(self.traced, dict(target.axes) or None, self._check_races)
        else:
            program = launcher.Launcher(self.traced, record.gpu)
        if workspace is None:
            return program
        return _collective.CollectiveProgram(self.traced, program, workspace)


@functools.cache
def _status_of(index: int) -> status.Status:
    """The kernels on one GPU that have no mesh share a record."""
    record = status.Status(driver.gpu(index))
    status.watched.append(record)
    return record
