"""Memory that every rank can address, and semaphores in it."""

from jtcoll._symmetric.semaphore import Semaphore
from jtcoll._symmetric.tensors import peer_view, symmetric_empty

__all__ = ["Semaphore", "peer_view", "symmetric_empty"]
