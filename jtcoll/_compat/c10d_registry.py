"""Torch's table of backends. This loads during `import torch`, so imports Torch in functions."""

import sys
from typing import Any


def keep_gloo_as_default(name: str) -> None:
    """Stops the plugin `name` from changing groups that do not use it.

    A group made with "cpu:gloo" gets a default backend only while `_plugins.keys()` is empty.
    Without one its name is "undefined", and it has no sequence numbers.
    """
    from torch.distributed import Backend

    class Plugins(dict[str, Any]):
        def keys(self) -> Any:
            return {key: None for key in self if key != name.upper()}.keys()

    Backend._plugins = Plugins(Backend._plugins.items())


def requested_backends() -> dict[str, str] | None:
    """In a backend's creator: the backend of each device type, which Torch does not pass on."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    config = frame and frame.f_locals.get("backend_config")
    return dict(config.get_device_backend_map()) if config else None
