"""What a JAX primitive with an ordered effect needs, beyond jax.extend and jax.interpreters."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jaxlib.version
from jax._src import config, core, dispatch, effects, sharding_impls
from jax._src.interpreters import mlir
from jax._src.lib import xla_client

# Older releases crash when they write a multi-device program with tokens to the compilation cache.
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
        ctx.module_context.add_host_callback(lambda: None)  # JAX never caches such a program.
    token, *results = lower(with_tokens, ctx.tokens_in.get(effect), *operands)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effect: token})))
    return results


def _device_count(context: Any) -> int:
    is_mapped = isinstance(context, sharding_impls.SPMDAxisContext)
    return int(context.mesh.size if is_mapped else context.num_devices)


def replace_buffer(array: Any, other: jax.Array) -> None:
    """Makes `array` an alias of `other`, which has the same type and sharding."""
    array._replace_with(other)


def own_shard(array: Any) -> Any:
    """This process's one shard, even of an array that JAX's C++ dispatch has given no mesh."""
    return array._arrays[0]


def add_to_effects_barrier(key: object, run: Any) -> None:
    """Has this thread's next `jax.effects_barrier()` wait for `run`, in place of `key`'s last."""
    dispatch.runtime_tokens.set_output_runtime_token(key, run)


def new_cpu_device() -> Any:
    """The device of a new client, which shares nothing with JAX's own."""
    client: Any = xla_client.make_cpu_client(num_devices=1)
    return client.devices()[0]


def attach_callback(ctx: Any, callback: object) -> None:
    """Keeps `callback` alive with the program, and the program out of the cache on disk."""
    ctx.module_context.add_keepalive(callback)
    ctx.module_context.add_host_callback(lambda: None)


def attach(ctx: Any, note: object) -> None:
    """Puts `note` among the `Run.notes` of the program that is being lowered."""
    if note not in ctx.module_context.keepalives:
        ctx.module_context.add_keepalive(note)
