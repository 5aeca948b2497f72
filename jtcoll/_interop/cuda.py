"""Sharing on a GPU, where each framework queues work on streams of its own.

Sharing needs two guarantees. The receiving framework's work must wait until the values are written.
And the memory must not be freed before that work ends, which its allocator cannot ensure, because
it knows only the streams of its own framework.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from jtcoll._compat import dlpack
from jtcoll._interop import release

# XLA refuses to run on a GPU argument that is less aligned.
ALIGNMENT = 16
# DLPack's name for CUDA's legacy default stream, which is 0 to Torch.
_LEGACY_STREAM = 1
_NOTHING = nullcontext()
_trivial = jax.jit(lambda x: x + 1)


def jax_device(index: int) -> Any:
    """JAX's name for the GPU that Torch calls cuda:`index`."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError as error:
        raise ValueError(
            f"The tensor is on cuda:{index}, but JAX has no CUDA backend ({error}). Install "
            "jtcoll[cuda12] or jtcoll[cuda13], or pass tensor.cpu()."
        ) from None
    for device in devices:
        if device.local_hardware_id == index:
            return device
    own = [f"cuda:{device.local_hardware_id}" for device in devices]
    raise ValueError(
        f"The tensor is on cuda:{index}, but JAX uses only {', '.join(own)} in this process. "
        f'Pass tensor.to("{own[0]}").'
    )


def array_view(tensor: torch.Tensor, device: Any) -> jax.Array:
    """Views a tensor that only JAX will hold, after the work on Torch's current stream."""
    handle, index = device.get_stream_for_external_ready_events(), device.local_hardware_id
    _jax_stream(handle, index).wait_stream(torch.cuda.current_stream(index))
    release.keep_until_done(tensor, tensor.untyped_storage(), _record_jax_event, device)
    with _keeping_current_device(index):
        return dlpack.array_view(tensor, device, handle)


def tensor_view(array: jax.Array, device: Any) -> torch.Tensor:
    """Views an array. Torch's current stream waits until it is ready."""
    if array.sharding.memory_kind != "device":
        raise ValueError(
            f"The array is in {array.sharding.memory_kind} memory, which Torch cannot view. Pass "
            'jax.device_put(array, array.sharding.with_memory_kind("device")).'
        )
    if not (torch.cuda.is_initialized() or torch.cuda.is_available()):  # The first is quicker.
        raise ValueError(
            f"The array is on {device}, but Torch {torch.__version__} has no usable CUDA. Install "
            "a CUDA build of Torch, or move the array to a CPU device with jax.device_put."
        )
    index = device.local_hardware_id
    stream = torch.cuda.current_stream(index)
    with _keeping_current_device(index):
        owner = dlpack.tensor_view(array, stream.cuda_stream or _LEGACY_STREAM)
    tensor = from_dlpack(to_dlpack(owner))  # It has a storage of its own, whose end can be seen.
    release.keep_until_done(tensor.untyped_storage(), owner, _record_torch_event, stream)
    return tensor


@functools.cache
def _jax_stream(handle: int, index: int) -> Any:
    """JAX takes turns among a few streams of each GPU."""
    return torch.cuda.ExternalStream(handle, device=index)


def _keeping_current_device(index: int) -> AbstractContextManager[Any]:
    """XLA makes its GPU's context current and leaves it so, which changes Torch's device too."""
    current = torch.cuda.current_device()
    return _NOTHING if current == index else torch.cuda.device(current)


def _record_jax_event(device: Any) -> Callable[[], bool]:
    # JAX does not expose its stream, but runs a device's computations in order. So a trivial one
    # serves as an event.
    with _keeping_current_device(device.local_hardware_id):
        return _trivial(jax.device_put(np.int32(0), device)).is_ready  # type: ignore[no-any-return]


def _record_torch_event(stream: Any) -> Callable[[], bool]:
    return stream.record_event().query  # type: ignore[no-any-return]
