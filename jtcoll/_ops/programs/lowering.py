"""Puts a call into a program, by the route that suits its platform and its group."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Effect
from jax.interpreters import mlir

from jtcoll import _group
from jtcoll._compat import jax_callback, jax_primitives, versions
from jtcoll._core import table
from jtcoll._core.call import Call
from jtcoll._core.native import cpu
from jtcoll._engines import registry
from jtcoll._group import Group
from jtcoll._ops import targets
from jtcoll._ops.programs import callbacks, fast_dispatch, supervision
from jtcoll._ops.programs.callbacks import Action
from jtcoll._ops.programs.uses import SEVERAL_DEVICES, GroupUse, Route
from jtcoll._ops.targets import Target
from jtcoll._patches.jax_fast_dispatch import FastDispatch
from jtcoll._patches.jax_scan_hoisting import NoScanHoisting
from jtcoll._patches.jax_supervised_runs import SupervisedRuns
from jtcoll.errors import JtcollError


@dataclasses.dataclass(frozen=True)
class Ordered(Effect):
    """One order over all groups: ranks that took two groups' calls differently would deadlock."""


@dataclasses.dataclass(frozen=True)
class Supervised(Effect):
    """Keeps a program from JAX's C++ dispatch, unless `fast_dispatch` admits it."""


_ORDERED = Ordered()
_EFFECTS = frozenset({_ORDERED, Supervised()})


def traced_effects() -> frozenset[Effect]:
    """Returns a collective's effects, and prepares JAX to transform a program that has them."""
    _NO_SCAN_HOISTING.install()
    return _EFFECTS


def declare_use(target: Target, route: Route) -> GroupUse:
    _SUPERVISED_RUNS.install()
    _FAST_DISPATCH.install()
    return GroupUse(target, route)


def lower_collective(
    ctx: Any, operands: Sequence[Any], target: Target, call: Call, numbered: bool, action: Action
) -> Sequence[Any]:
    """`action` does the same as the native route, for where that cannot be used."""
    group = _model_of(target)
    if _is_on_gpu(ctx) or not group._executor.is_native:
        route = Route.QUEUED if _only_queues(group, _is_on_gpu(ctx)) else Route.CALLBACK
        return lower_callback(ctx, operands, target, action, route)
    _attach_use(ctx, target, Route.NATIVE)
    emit = _ffi_call(
        "jtcoll_numbered_collective" if numbered else "jtcoll_collective",
        key=np.int64(target.key),
        size=np.int64(target.size),
        fields=np.array(table.to_numbers(call), np.int32),
        tag=call.tag,
    )
    return jax_primitives.lower_in_order(ctx, _ORDERED, emit, operands)


def lower_callback(
    ctx: Any, operands: Sequence[Any], target: Target, action: Action, route: Route = Route.CALLBACK
) -> Sequence[Any]:
    _attach_use(ctx, target, route)
    if _is_on_gpu(ctx):
        backend = _model_of(target).backend
        if not all(each.runs_in_gpu_programs for each in registry.BACKENDS[backend]):
            raise JtcollError(
                f'backend="{backend}" cannot run inside a compiled GPU function, as it would wait '
                "behind that function. Use the default backend, or jax.lax's collectives."
            )
        on_gpu = functools.partial(callbacks.run_on_gpu, action, target.key, len(operands))
        emit = functools.partial(_gpu_callback, on_gpu)
    else:
        on_cpu = callbacks.CpuCallback(action, target.key, ctx.avals_in, ctx.avals_out)
        jax_primitives.attach_callback(ctx, on_cpu)
        emit = _ffi_call("jtcoll_callback", number=np.int64(on_cpu.number))
    return jax_primitives.lower_in_order(ctx, _ORDERED, emit, operands)


def _ffi_call(name: str, **attributes: Any) -> Any:
    return functools.partial(jax.ffi.ffi_lowering(name, has_side_effect=True), **attributes)


def _gpu_callback(callback: Callable[..., None], ctx: Any, *operands: Any) -> Sequence[Any]:
    return jax_callback.lower(callback, ctx, operands, has_side_effect=True)


def _is_on_gpu(ctx: Any) -> bool:
    return "cpu" not in ctx.module_context.platforms


def _only_queues(group: Group, on_gpu: bool) -> bool:
    traits = registry.choose(group.backend, group._channel, "cuda")
    return on_gpu and traits is not None and traits.on_stream


def _attach_use(ctx: Any, target: Target, route: Route) -> None:
    _check_one_device(ctx.module_context.axis_context)
    jax_primitives.attach(ctx, declare_use(target, route))


def _model_of(target: Target) -> Group:
    """The group that decides the route. Those along mesh axes are parts of the world."""
    return targets.find(target) if target.axes is None else _group.world()


def _check_one_device(context: Any) -> None:
    if isinstance(context, mlir.SPMDAxisContext):
        left = {
            axis: size
            for axis, size in context.mesh.shape.items()
            if axis not in context.manual_axes
        }
        if math.prod(left.values()) > 1:
            raise ValueError(SEVERAL_DEVICES.format(f"shard_map leaves out the axes {list(left)}"))
    elif context.num_devices > 1:
        raise ValueError(
            SEVERAL_DEVICES.format(f"this function runs on {context.num_devices} devices")
        )


_SUPERVISED_RUNS = SupervisedRuns(_ORDERED, supervision.supervise, in_use=targets.any_open)
_FAST_DISPATCH = FastDispatch(
    _ORDERED, fast_dispatch.admit, in_use=targets.any_open, forget=fast_dispatch.forget
)
_NO_SCAN_HOISTING = NoScanHoisting(_ORDERED, in_use=targets.any_open)

versions.warn_if_untested()  # JAX may have been imported after the program first used jtcoll.
jax_primitives.allow_everywhere(Ordered, ordered=True)
jax_primitives.allow_everywhere(Supervised, ordered=False)
for _name, _handler in cpu.ffi_handlers().items():
    jax.ffi.register_ffi_target(_name, _handler, platform="cpu")
