"""The state of JAX's distributed runtime, and the making of its CPU client."""

import ctypes
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax


def client() -> Any:
    """Returns the client of JAX's coordination service, or None if that is not running."""
    return distributed.global_state.client


def coordinator_address() -> str | None:
    return distributed.global_state.coordinator_address


def backends_are_initialized() -> bool:
    return bool(xla_bridge.backends_are_initialized())


def bind_cpu_collectives(address: str) -> None:
    """Makes JAX's gloo listen on `address`, not on whatever the host's name resolves to."""
    registered = xla_bridge._backend_factories["cpu"]
    if registered.factory is not xla_bridge.make_cpu_client:
        return  # The user has a factory of their own.

    def make_client() -> Any:
        if client() is None or jax.config.values["jax_cpu_collectives_implementation"] != "gloo":
            return xla_bridge.make_cpu_client()
        return xla_bridge.make_cpu_client(
            _jax.make_gloo_tcp_collectives(client(), hostname=address)
        )

    xla_bridge.register_backend_factory(
        "cpu", make_client, priority=registered.priority, fail_quietly=registered.fail_quietly
    )


def abandon() -> None:
    """Makes JAX forget its runtime, so that it exits without waiting for the other processes."""
    state = distributed.global_state
    for name in ("preemption_sync_manager", "client", "service"):
        # Leaked, since the destructors would wait too.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(getattr(state, name)))
        setattr(state, name, None)
