"""torch_kernel, check_compiles and scalar."""

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from jtcoll._compat import mosaic_torch, torch_state
from jtcoll._core.native import cpu
from jtcoll.errors import JtcollError
from jtcoll.mosaic import _mesh, _registry, _tracing
from jtcoll.mosaic._arguments import Arguments
from jtcoll.mosaic._cuda import lowering, offline
from jtcoll.mosaic._kernel import Kernel

_H100_MULTIPROCESSORS = 132

# What torch_kernel made, by the function that it returned.
_kernels: weakref.WeakKeyDictionary[Callable[..., Any], Kernel] = weakref.WeakKeyDictionary()


def torch_kernel(
    kernel: Callable[..., Any],
    *,
    device: torch.device | str | None = None,
    mesh: Any = None,
    group: Any = None,
    check_races: bool = False,
) -> Callable[..., Any]:
    """Makes a Mosaic GPU kernel callable on Torch tensors.

    On CUDA tensors the kernel is compiled once for each signature, and launched on Torch's
    current stream. On CPU tensors it is interpreted. Either way it may write to its arguments.

    With a `mesh`, `kernel` is what you would give `jax.shard_map`: it takes this rank's shards,
    and may use `lax.axis_index`, `plgpu.remote_ref` and `pl.semaphore_signal(device_id=)`. Every
    rank of the group must then make the call. Whatever peers reach is copied to and from
    symmetric memory, unless it comes from `symmetric_empty`.

    Args:
        kernel: What `plgpu.kernel` returns, or a JAX function that does nothing but call one such
            kernel. Arguments may be pytrees. Tensors must be contiguous and start on a 256-byte
            boundary. Other leaves must be hashable, and reach the function as Python values.
        device: Where to run. The default is where the tensors are.
        mesh: A dict of axis sizes, laid row-major over the group's ranks, or a JAX mesh or a
            `DeviceMesh` with such a layout.
        group: The ranks that run a kernel with a mesh. The default is the world. Its timeout is
            that of the kernel's waits.
        check_races: Whether to raise `RaceError` for accesses that nothing orders. It needs CPU
            tensors. `JTCOLL_CHECK_RACES=1` turns it on for every interpreted kernel.

    Returns:
        A function that takes tensors in place of arrays, and returns new tensors.

    Raises:
        TypeError, ValueError: An argument is not one of the above. The returned function raises
            them too, for a tensor that the kernel cannot take or a mesh that does not fit.

    Example:
        >>> def body(x, out):
        ...     out[...] = 2 * x[...]
        >>> kernel = plgpu.kernel(body, out_type=jax.ShapeDtypeStruct((128,), jnp.float32))
        >>> mosaic.torch_kernel(kernel)(torch.ones(128))[:3]
        tensor([2., 2., 2.])
    """
    if not callable(kernel):
        raise TypeError(f"kernel must be a function, such as plgpu.kernel returns, got {kernel!r}.")
    if group is not None:
        _mesh.ranks_of(group)
    wrapped = Kernel(
        kernel,
        None if device is None else torch.device(device),
        None if mesh is None else _mesh.read_mesh(mesh),
        group,
        bool(check_races),
    )
    key = _registry.add_kernel(wrapped)

    @functools.wraps(kernel, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from jtcoll.mosaic import _compile

            return _compile.call(key, args, kwargs)
        is_plain = not (
            kwargs or cpu.torch_is_observed() or mosaic_torch.is_traced_before_dispatch()
        )
        results, tree = (is_plain and wrapped.run_again(args)) or _run(wrapped, args, kwargs)
        return tree.unflatten(results)

    _kernels[call] = wrapped
    return call


def _run(kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    arguments = Arguments.flatten(args, kwargs)
    if _is_traced(arguments):
        from jtcoll.mosaic import _operator

        return _operator.record(kernel, arguments)
    return kernel.run(arguments)


def _is_traced(arguments: Arguments) -> bool:
    """Whether something in Torch must see the call as an operator, or would miss it."""
    return (
        torch_state.is_traced_here()
        or mosaic_torch.is_traced_before_dispatch()
        or any(map(_is_symbolic, arguments.leaves))
    )


def _is_symbolic(leaf: Any) -> bool:
    return type(leaf) is not torch.Tensor and (
        torch_state.is_placeholder(leaf) or isinstance(leaf, torch.fx.Proxy)
    )


def check_compiles(kernel: Callable[..., Any], *arguments: Any, arch: str = "sm_90a") -> None:
    """Compiles a kernel for a GPU, down to machine code, and drops the result.

    The interpreter runs some kernels that a GPU's compiler refuses. This finds them on a machine
    with no GPU, and in one process whatever the kernel's mesh. It needs JAX's CUDA plugin.

    Args:
        kernel: What `torch_kernel` returns.
        arguments: What you would call it with. Only the tensors' shapes and dtypes matter, so
            they may be on any device, such as "meta", or be `jax.ShapeDtypeStruct`s.
        arch: The GPU's architecture, such as "sm_90a" for Hopper or "sm_100a" for Blackwell.
            JAX's plugin compiles for only one in a process.

    Raises:
        JtcollError: The kernel does not compile, or the plugin is missing.
        TypeError, ValueError: The call itself would refuse these arguments.

    Example:
        >>> def body(x, out):
        ...     out[...] = 2 * x[...]
        >>> kernel = plgpu.kernel(body, out_type=jax.ShapeDtypeStruct((128,), jnp.float32))
        >>> mosaic.check_compiles(mosaic.torch_kernel(kernel), torch.ones(128))  # doctest: +SKIP
    """
    try:
        wrapped = _kernels[kernel]
    except (KeyError, TypeError):
        raise TypeError(
            f"kernel must be what mosaic.torch_kernel returns, got {kernel!r}. To give it keyword "
            "arguments, apply functools.partial before torch_kernel."
        ) from None
    match = re.fullmatch(r"sm_(\d+)(\d)a?", arch) if isinstance(arch, str) else None
    if match is None or int(match[1]) < 9:
        raise ValueError(f'arch must be "sm_90a" or a later one, such as "sm_100a", got {arch!r}.')
    target = _tracing.Target(
        axes=() if wrapped.mesh is None else wrapped.mesh.axes,
        multiprocessors=_H100_MULTIPROCESSORS,
        capability=(int(match[1]), int(match[2])),
        status_address=2**40,  # Any address that is not null.
    )
    traced = wrapped.trace(Arguments.flatten(jax.tree.map(_as_tensor, arguments), {}), target)
    try:
        lowered = lowering.lower(traced)
    except Exception as error:  # Mosaic raises many kinds, and some have no message.
        raise JtcollError(
            f"Could not compile {traced.name} for {arch}: {type(error).__name__}: {error}"
        ) from error
    offline.compile_module(traced, lowered)


def _as_tensor(leaf: Any) -> Any:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if leaf.dtype not in _tracing.TORCH_DTYPES:
        raise TypeError(f"A kernel cannot take a tensor of {leaf.dtype}. Pass a view.")
    return torch.empty(leaf.shape, dtype=_tracing.TORCH_DTYPES[leaf.dtype], device="meta")


def scalar(value: Any) -> torch.Tensor:
    """Marks a number as an argument that is passed at run time.

    A plain Python number is a constant of the kernel, so that each new value compiles it again.
    This one reaches the kernel as a ref of shape `()`, to be read with `ref[...]`.

    Args:
        value: A bool, an int or a float, which takes JAX's default dtype of that kind, or a NumPy
            scalar, which keeps its own.

    Returns:
        A 0-d CPU tensor. A kernel takes those even if it runs on a GPU.

    Raises:
        TypeError: It is not a real number.
        OverflowError: An int does not fit its dtype.

    Example:
        >>> def body(x, factor, out):
        ...     out[...] = factor[...] * x[...]
        >>> kernel = plgpu.kernel(body, out_type=jax.ShapeDtypeStruct((128,), jnp.float32))
        >>> mosaic.torch_kernel(kernel)(torch.ones(128), mosaic.scalar(0.5))[:2]
        tensor([0.5000, 0.5000])
    """
    if isinstance(value, bool):
        dtype = torch.bool
    elif not torch.compiler.is_dynamo_compiling() and isinstance(value, np.generic):
        if value.dtype not in _tracing.TORCH_DTYPES:
            raise TypeError(f"value must be a real number, got {value!r}.")
        value, dtype = value.item(), _tracing.TORCH_DTYPES[value.dtype]
    elif isinstance(value, int):
        dtype, bits = (torch.int64, 64) if _has_64_bits() else (torch.int32, 32)
        if not -(2 ** (bits - 1)) <= value < 2 ** (bits - 1):
            raise OverflowError(
                f"{value} does not fit in {dtype}. Pass a NumPy scalar that holds it."
            )
    elif isinstance(value, float):
        dtype = torch.float64 if _has_64_bits() else torch.float32
    else:
        raise TypeError(f"value must be a bool, an int, a float or a NumPy scalar, got {value!r}.")
    return torch.tensor(value, dtype=dtype, device="cpu")


@torch_state.constant_when_compiled
def _has_64_bits() -> bool:
    return bool(jax.enable_x64.value)
