"""Runs that nothing waits for, because their engines only put work on a GPU's stream.

Each takes the token of the one before it, which keeps them in order. A group's next eager call
waits for the last one that used the group.
"""

import threading
from collections.abc import Callable, Collection
from typing import Any, cast

import jax
import numpy as np

from jtcoll._compat import jax_primitives


class Chain:
    """The runs on one device.

    Attributes:
        alias: Stands for the last run's token. It changes in place, as JAX's C++ dispatch holds on
            to it. Nothing else may use it: other parts of JAX read an array without the GIL.
    """

    def __init__(self, device: Any) -> None:
        self._last, self.alias = _ready_token(device), _ready_token(device)
        self._device, self._thread = device, threading.get_ident()
        self._lock = threading.RLock()

    def token(self) -> Any:
        """What the next run waits for."""
        self.drop_failure()
        return self._last

    def append(self, token: Any) -> None:
        """Takes the token of a run that this thread has just started."""
        with self._lock:
            if self._thread == threading.get_ident() or self._last.is_ready():
                return self._set(token)
        # Two threads may have started from one token, and then neither run follows the other. Later
        # runs can wait for only one of the two, so this one must end first.
        _failure_of(token)
        return None

    def drop_failure(self) -> None:
        """A token that has failed would fail every later run."""
        with self._lock:
            if self._last.is_ready() and _failure_of(self._last):
                self._set(_ready_token(self._device))

    def _set(self, token: Any) -> None:
        self._last, self._thread = token, threading.get_ident()
        jax_primitives.replace_buffer(self.alias, token)


_chains: dict[Any, Chain] = {}


def chain_of(device: Any) -> Chain:
    return _chains.get(device) or _chains.setdefault(device, Chain(device))


def _ready_token(device: Any) -> Any:
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.zeros(0, np.bool_), device)


class QueuedRun:
    """A run that has just started, and that ends when `token` is ready.

    Args:
        forget_failure: Stops JAX from raising the run's error again.

    Attributes:
        keys: Those of the groups that it uses.
        is_reported: Whether a call has raised an error for it.
    """

    def __init__(
        self, token: Any, keys: Collection[int], forget_failure: Callable[[], object] = bool
    ) -> None:
        self.keys, self.is_reported = keys, False
        self._token, self._forget_failure = jax_primitives.own_shard(token), forget_failure
        self._chain = chain_of(self._token.device)
        self._chain.append(self._token)
        # JAX keeps no record of a run that its C++ dispatch starts.
        jax_primitives.add_to_effects_barrier(self._chain, self)

    def is_running(self) -> bool:
        return not self._token.is_ready()

    def block_until_ready(self) -> None:
        """For `jax.effects_barrier()`. It leaves a fault for the run's groups to raise."""
        _failure_of(self._token)

    def wait(self) -> Exception | None:
        """Returns XLA's error, if any, which the run's results raise if they are read."""
        if failure := _failure_of(self._token):
            self._forget_failure()
            self._chain.drop_failure()
        return failure


def _failure_of(token: Any) -> Exception | None:
    try:
        token.block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        return cast(Exception, error)
    return None
