"""Symmetric tensors and semaphores on GPUs.

A semaphore's operations are Mosaic kernels, so they load JAX. Allocation alone does not.
"""

from collections.abc import Callable

import torch

from jtcoll import _cuda_memory
from jtcoll._group import Group


def allocate(group: Group, nbytes: int, device: torch.device) -> list[torch.Tensor]:
    """Returns every rank's zeroed uint8 buffer. Any of them keeps all mapped."""
    return _cuda_memory.allocate(group._membership, nbytes, device)


def signal(counters: torch.Tensor, slot: int, inc: int) -> None:
    """Queues an addition to a counter, after the current stream's earlier work."""
    from jtcoll.mosaic import _semaphore

    _semaphore.signal(counters, slot, inc)


def wait(
    counters: torch.Tensor,
    slot: int,
    value: int,
    decrement: bool,
    timeout: float,
    check_peers: Callable[[], None] = lambda: None,
) -> bool:
    """Holds the current stream and the caller until a counter reaches `value`, or time is up.

    `check_peers` is called meanwhile, and raises to end the wait.
    """
    from jtcoll.mosaic import _semaphore

    return _semaphore.wait(counters, slot, value, decrement, timeout, check_peers)
