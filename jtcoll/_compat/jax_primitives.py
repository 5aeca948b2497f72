"""What a JAX primitive with an ordered effect needs, beyond jax.extend and jax.interpreters."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jaxlib.version
from jax._src import buffer_callback, config, core, dispatch, effects, sharding_impls
from jax._src.interpreters import mlir, pxla

# Writing a program with tokens on several devices to the compilation cache is a segfault there.
_SAVING_TOKENS_CRASHES = jaxlib.version.__version_info__ < (0, 11, 2)


def allow_everywhere(effect: type[Any], *, ordered: bool) -> None:
    """Lets an effect pass through every transform, and keeps it where its result is unused."""
    kinds = [
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
        effects.partial_eval_kept_effects,
    ]
    if ordered:
        kinds += [effects.ordered_effects, effects.shardable_ordered_effects]
    for kind in kinds:
        kind.add_type(effect)


def checks_varying_axes() -> bool:
    """Whether this is inside a shard_map whose types say along which axes values vary."""
    return bool(config._check_vma.value)


def lower_in_order(
    ctx: Any, effect: Any, lower: Callable[..., Sequence[Any]], operands: Sequence[Any]
) -> Sequence[Any]:
    """Lowers an operation with `effect`'s token as its first operand and its first result."""
    with_tokens = dataclasses.replace(
        ctx,
        avals_in=[core.abstract_token, *ctx.avals_in],
        avals_out=[core.abstract_token, *ctx.avals_out],
    )
    if _SAVING_TOKENS_CRASHES and _device_count(ctx.module_context.axis_context) > 1:
        ctx.module_context.add_host_callback(lambda: None)  # JAX saves no program that has one.
    token, *results = lower(with_tokens, ctx.tokens_in.get(effect), *operands)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effect: token})))
    return results


def _device_count(context: Any) -> int:
    is_mapped = isinstance(context, sharding_impls.SPMDAxisContext)
    return int(context.mesh.size if is_mapped else context.num_devices)


def lower_buffer_callback(callback: Callable[..., None], ctx: Any, *operands: Any) -> Sequence[Any]:
    """Lowers `callback(context, outputs, *inputs)`, which gets XLA's own buffers."""
    results: Sequence[Any] = buffer_callback._buffer_callback_lowering(
        ctx,
        *operands,
        callback=callback,
        in_tree=jax.tree.structure(((0,) * len(operands), {})),
        out_tree=jax.tree.structure((0,) * len(ctx.avals_out)),
        has_side_effect=True,
        input_output_aliases=(),
        command_buffer_compatible=False,
    )
    return results


def attach(ctx: Any, note: object) -> None:
    """Puts `note` among the `notes` of the program that is being lowered."""
    if note not in ctx.module_context.keepalives:
        ctx.module_context.add_keepalive(note)


class Run:
    """One run of a compiled program, not yet started."""

    def __init__(self, program: Any, effect: Any, start: Callable[[], Any]) -> None:
        self.notes: Sequence[object] = program.keepalive
        self.local_devices: Sequence[Any] = program._local_devices
        self._effect = effect
        self._start = start
        self._finished: Any = None

    def start(self) -> Any:
        """Returns the program's results, which may not be ready."""
        results = self._start()
        self._finished = dispatch.runtime_tokens.current_tokens.pop(self._effect)._buf
        return results

    def is_running(self) -> bool:
        return self._finished is not None and not self._finished.is_ready()

    def wait(self) -> None:
        """Raises if the program failed. Ctrl-C interrupts it."""
        if self._finished is not None:
            self._finished.block_until_ready()

    def forget_failure(self) -> None:
        """Stops JAX from raising this run's error again, in later programs and at exit."""
        dispatch.runtime_tokens.clear()


def supervise_runs(effect: Any, supervise: Callable[[Run], Any]) -> None:
    """Has `supervise` carry out each run of a compiled program that has the ordered `effect`.

    JAX has no hook for this. It does send every program with an unordered effect through one
    Python method, so the primitive must have one of those too.

    `supervise` must wait for the run. So none need wait for the last one's token, which would take
    longer to move than a small collective takes, and would pass on its failure.
    """
    execute = pxla.ExecuteReplicated.__call__
    last_token = dispatch.RuntimeTokenSet.get_token_input

    @functools.cache
    def ready_token(*devices: Any) -> Any:
        return last_token(dispatch.RuntimeTokenSet(), effect, list(devices))

    def token(tokens: Any, its_effect: Any, devices: Any) -> Any:
        if its_effect == effect:
            return ready_token(*devices)
        return last_token(tokens, its_effect, devices)

    @functools.wraps(execute)
    def call(program: Any, *arguments: Any) -> Any:
        if effect not in program.ordered_effects:
            return execute(program, *arguments)
        return supervise(Run(program, effect, lambda: execute(program, *arguments)))

    dispatch.RuntimeTokenSet.get_token_input = token  # type: ignore[method-assign, assignment]
    pxla.ExecuteReplicated.__call__ = call  # type: ignore[method-assign]
