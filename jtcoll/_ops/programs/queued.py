"""Runs that nothing waits for, because their engines only put work on a GPU's stream.

Each takes the token of the one before it, which keeps them in order. A group's next eager call
waits for the last one that used the group.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jtcoll._compat import jax_primitives


@functools.cache
def last_token(device: Any) -> jax.Array:
    """That of the device's last run. It changes in place, as JAX's C++ dispatch holds on to it."""
    return _ready_token(device)


def _ready_token(device: Any) -> jax.Array:
    with jax.ensure_compile_time_eval():
        token: jax.Array = jax.device_put(np.zeros(0, np.bool_), device)
    return token


class QueuedRun:
    """A run that has just started, and that ends when `token` is ready.

    Args:
        forget_failure: Stops JAX from raising the run's error again.
    """

    def __init__(self, token: Any, forget_failure: Callable[[], object] = bool) -> None:
        self._token, self._forget_failure = token, forget_failure
        jax_primitives.replace_buffer(last_token(token.device), token)

    def is_running(self) -> bool:
        return not self._token.is_ready()

    def wait(self) -> None:
        """Does not raise XLA's error, which the run's results raise if they are read."""
        if _has_failed(self._token):
            self._forget_failure()
            device = self._token.device
            if _has_failed(last_token(device)):  # It would fail every later run.
                jax_primitives.replace_buffer(last_token(device), _ready_token(device))


def _has_failed(token: jax.Array) -> bool:
    try:
        token.block_until_ready()
    except jax.errors.JaxRuntimeError:
        return True
    return False
