"""Sharing on a GPU, where each framework queues work and reuses memory on streams of its own."""

import functools
import queue
import threading
import time
import weakref
from typing import Any

import jax
import torch

from jtcoll._compat import dlpack

# XLA refuses to run on a GPU argument that is less aligned.
ALIGNMENT = 16
# DLPack's name for CUDA's legacy default stream, which is 0 to Torch.
_LEGACY_STREAM = 1
_POLL_SECONDS = 0.001


def jax_device(index: int) -> Any:
    """JAX's name for the GPU that Torch calls cuda:`index`."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError as error:
        raise ValueError(
            f"the tensor is on cuda:{index}, but JAX has no CUDA backend ({error}). Install "
            "jtcoll[cuda12] or jtcoll[cuda13], or pass tensor.cpu()."
        ) from None
    for device in devices:
        if device.local_hardware_id == index:
            return device
    own = [f"cuda:{device.local_hardware_id}" for device in devices]
    raise ValueError(
        f"the tensor is on cuda:{index}, but JAX uses only {', '.join(own)} in this process. "
        f'Pass tensor.to("{own[0]}").'
    )


def array_view(tensor: torch.Tensor, device: Any) -> jax.Array:
    """Views a tensor. JAX's work on it waits for what is now queued on Torch's current stream."""
    handle = device.get_stream_for_external_ready_events()
    ready = torch.cuda.ExternalStream(handle, device=tensor.device)
    ready.wait_stream(torch.cuda.current_stream(tensor.device))
    return dlpack.array_view(tensor, device, handle)


def tensor_view(array: jax.Array, device: Any) -> torch.Tensor:
    """Views an array. Torch's current stream waits for it, and JAX's allocator for that stream."""
    if array.sharding.memory_kind != "device":
        raise ValueError(
            f"the array is in {array.sharding.memory_kind} memory, which Torch cannot view. Pass "
            'jax.device_put(array, array.sharding.with_memory_kind("device")).'
        )
    if not torch.cuda.is_available():
        raise ValueError(
            f"the array is on {device}, but Torch {torch.__version__} has no usable CUDA. Install "
            'a CUDA build of Torch, or pass jax.device_put(array, jax.local_devices(backend="cpu")[0]).'
        )
    stream = torch.cuda.current_stream(device.local_hardware_id)
    handle = stream.cuda_stream or _LEGACY_STREAM
    tensor = dlpack.tensor_view(array, handle)
    # Torch drops a tensor while kernels that use it are still queued, and JAX would reuse the
    # memory at once on its own stream. A second view holds it until those kernels have run.
    spare = dlpack.tensor_view(array, handle)
    weakref.finalize(tensor.untyped_storage(), _releaser().put, (stream, spare)).atexit = False
    return tensor


@functools.cache
def _releaser() -> queue.SimpleQueue[tuple[Any, torch.Tensor]]:
    """A queue of (stream, view). Each view is dropped once the stream has caught up."""
    # A finaliser may run inside any other code, and SimpleQueue.put is safe there.
    dropped: queue.SimpleQueue[tuple[Any, torch.Tensor]] = queue.SimpleQueue()

    def release_for_ever() -> None:
        while True:
            _release(*dropped.get())

    threading.Thread(target=release_for_ever, name="jtcoll-release", daemon=True).start()
    return dropped


def _release(stream: Any, view: torch.Tensor) -> None:
    event = stream.record_event()
    while not event.query():
        time.sleep(_POLL_SECONDS)
