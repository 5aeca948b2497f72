"""The private calls that make DLPack fast and safe. Each has a public route to fall back on."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import time
from typing import Any

import jax
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

_DL_CPU, _DL_CUDA = 1, 2


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


_capsule_to_array = _find("jaxlib._jax", "dlpack_managed_tensor_to_buffer")
_array_to_capsule = _find("jaxlib._jax", "buffer_to_dlpack_managed_tensor")
_borrowing_storage = _find("torch._C", "_construct_storage_from_data_pointer")
_swap_memory = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
_cuda_started = torch.cuda.is_initialized
_CPU = torch.device("cpu")


def is_direct() -> bool:
    """Whether this jaxlib has the private calls, in both directions."""
    return _capsule_to_array is not None and _array_to_capsule is not None


class _Exporter:
    """Offers a tensor to `jax.dlpack.from_dlpack` as lying on a given JAX device.

    The tensor itself would name the first CPU device, or the GPU if it is pinned.
    """

    def __init__(self, tensor: torch.Tensor, device: Any) -> None:
        self._tensor = tensor
        self._device = device

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DL_CPU if self._tensor.is_cpu else _DL_CUDA, self._device.local_hardware_id

    def __dlpack__(self, stream: int | None = None) -> Any:
        return to_dlpack(self._tensor)


def array_view(tensor: torch.Tensor, device: Any, stream: int | None = None) -> jax.Array:
    """Views a contiguous, aligned tensor. JAX's reads wait for the work now queued on `stream`."""
    array: jax.Array
    if _capsule_to_array is None:
        with jax.ensure_compile_time_eval():
            array = jax.dlpack.from_dlpack(_Exporter(tensor, device), copy=False)
    else:
        array = _capsule_to_array(to_dlpack(tensor), device, stream, False)
    return array


def tensor_view(array: Any, stream: int | None = None) -> torch.Tensor:
    """Views a one-device array. `stream` waits for it to be ready, or else the caller does."""
    if _array_to_capsule is None:
        return from_dlpack(array.__dlpack__(stream=stream))
    # The shard is a second handle on the buffer. Without it, `array.delete()` aborts the process.
    return from_dlpack(_array_to_capsule(array.addressable_data(0), stream))


def hold_memory(tensor: torch.Tensor, storage: Any) -> None:
    """Makes a CPU tensor's memory last as long as its storage does.

    DLPack holds only the storage, and `resize_` and `share_memory_` free the memory under it.
    Torch keeps a storage's Python attributes for as long as any tensor uses the storage.
    """
    if "_jtcoll_memory" in storage.__dict__:
        return
    # A list, so that two threads that both get this far lose neither owner.
    owners = storage.__dict__.setdefault("_jtcoll_memory", [])
    # Torch knows shared and pinned memory by its deleter, so theirs cannot be swapped.
    if storage.is_shared():
        _forbid_resizing(tensor)
    elif _swap_memory and _borrowing_storage and not (_cuda_started() and storage.is_pinned()):
        # Afterwards `owner` owns the memory, and `storage` borrows it and cannot be resized.
        owner = _borrowing_storage(storage.data_ptr(), _CPU, storage.nbytes())
        owners.append(owner)
        _swap_memory(storage, owner)
    else:
        _forbid_resizing(tensor)
        storage._share_fd_cpu_ = storage._share_filename_cpu_ = _refuse_to_move


def _forbid_resizing(tensor: torch.Tensor) -> None:
    """A NumPy view does so, for good. NumPy lacks bfloat16 and float8, which go as integers."""
    if tensor.itemsize <= 2:
        tensor = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
    tensor.numpy()


def _refuse_to_move() -> None:
    raise RuntimeError(
        "to_jax gave this tensor's memory to JAX, and moving it to shared memory would free it. "
        "Move tensor.clone(), or call share_memory_() before to_jax."
    )


@atexit.register
def _keep_lent_tensors() -> None:
    """Lets the process exit while JAX still computes on a tensor.

    Dropping a tensor's last reference outside Python takes the GIL, and an XLA thread that asks for
    it during shutdown aborts the process. So each such tensor gets a reference that never goes.
    Searching for them here costs `to_jax` nothing.
    """
    kept = []
    for value in gc.get_objects():
        if type(value) is torch.Tensor and value._use_count() > 1:  # type: ignore[attr-defined]
            with contextlib.suppress(BufferError, RuntimeError):  # Then JAX cannot have it either.
                kept.append(to_dlpack(value))
    if kept:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
        time.sleep(0.005)  # For a thread that is already waiting for the GIL.
