"""Whether a JAX transform is running, in a form that C++ can ask quickly."""

from collections.abc import Callable
from typing import Any

from jax._src import core


def probe() -> tuple[Callable[[Any], Any], Any, Any]:
    """Returns (get, holder, idle). This thread is in a transform unless `get(holder) is idle`."""
    holder = core.trace_state_strong_ref
    return type(holder).value.fget, holder, core.eval_trace
