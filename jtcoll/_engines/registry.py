"""The table of engines, and which of them serves each `backend=` on each device."""

import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from jtcoll._control.channel import Channel
from jtcoll._core.log import logger
from jtcoll._engines.interface import Engine
from jtcoll._engines.messages import Messages
from jtcoll.errors import JtcollError


class Traits(NamedTuple):
    """What the rest of jtcoll may know of an engine.

    Attributes:
        factory: Where its `create(channel, messages, device)` is. It is imported at first use,
            since some engines load JAX.
        one_host: Whether it is chosen only for a group on one host.
        native: Whether it is the C++ engine, which C++ and XLA's FFI can call with no Python.
        connects_early: Whether it connects with its group, while every rank is known to be there.
        runs_in_gpu_programs: Whether a compiled JAX function on a GPU can call it.
        on_stream: Whether it only queues work on the stream, so that a CUDA graph can hold it.
        exchanges_on_device: Whether its `exchange` moves a GPU's data without the host's memory.
        unavailable: Says why it cannot work on this machine, or returns None if it can.
    """

    name: str
    factory: str
    devices: tuple[str, ...] = ("cpu", "cuda")
    one_host: bool = False
    native: bool = False
    connects_early: bool = False
    can_split: bool = True
    runs_in_gpu_programs: bool = True
    on_stream: bool = False
    exchanges_on_device: bool = False
    unavailable: Callable[[], str | None] = lambda: None


def _lacks(backend: str) -> Callable[[], str | None]:
    reason = f"this build of Torch ({torch.__version__}) has no {backend.upper()}"
    return lambda: None if dist.is_backend_available(backend) else reason


def _lacks_nccl() -> str | None:
    no_gpu = "NCCL needs a CUDA GPU, and Torch sees none"
    return _lacks("nccl")() or (None if torch.cuda.device_count() else no_gpu)


_SHM = Traits(
    "shared memory", "shm:create", ("cpu",), one_host=True, native=True, connects_early=True
)
_TWO_LEVEL = Traits("shared memory and TCP", "two_level:create", ("cpu",), connects_early=True)
_NCCL = Traits(
    "NCCL",
    "nccl:create",
    ("cuda",),
    on_stream=True,
    exchanges_on_device=True,
    unavailable=_lacks_nccl,
)

# A call takes the first of its backend's engines that suits its device and its group.
BACKENDS = {
    "jtcoll": (_SHM, _TWO_LEVEL, _NCCL),
    "gloo": (Traits("gloo", "c10d:create_gloo", connects_early=True, unavailable=_lacks("gloo")),),
    "nccl": (_NCCL,),
    "mpi": (Traits("MPI", "c10d:create_mpi", can_split=False, unavailable=_lacks("mpi")),),
    "ucc": (Traits("UCC", "c10d:create_ucc", unavailable=_lacks("ucc")),),
    "mosaic": (Traits("Mosaic", "mosaic:create", on_stream=True),),
    "xla": (Traits("XLA", "xla:create", runs_in_gpu_programs=False),),
}


def available_backends() -> tuple[str, ...]:
    """Lists the backends that can work with this Torch on this machine.

    Returns:
        Values for `backend=`. The command `jtcoll doctor` says why any other is missing.

    Example:
        >>> "gloo" in jtcoll.available_backends()
        True
    """
    return tuple(name for name in BACKENDS if unavailable_reason(name) is None)


def unavailable_reason(backend: str) -> str | None:
    return BACKENDS[backend][0].unavailable()


def resolve_backend(backend: str | None) -> str:
    if backend is None:
        return "jtcoll"
    if backend not in tuple(BACKENDS):
        raise ValueError(f"Backend should be one of {available_backends()}, got {backend!r}.")
    if (reason := unavailable_reason(backend)) is not None:
        raise ValueError(
            f"Backend should be one of {available_backends()}, got {backend!r}: {reason}."
        )
    return str(backend)


def choose(backend: str, channel: Channel, device_type: str) -> Traits | None:
    """Returns None if the backend takes no tensors on this type of device."""
    for traits in BACKENDS[backend]:
        if device_type in traits.devices and (len(channel.hosts) == 1 or not traits.one_host):
            return traits
    return None


def create_engine(
    backend: str, channel: Channel, messages: Messages, device: torch.device
) -> Engine:
    """Connects the engine for a device. Every rank must call it."""
    if (traits := choose(backend, channel, device.type)) is None:
        kinds = " and ".join({kind.upper() for each in BACKENDS[backend] for kind in each.devices})
        raise JtcollError(
            f'backend="{backend}" takes only {kinds} tensors, got one on {device}. '
            "Leave backend unset to use both kinds."
        )
    logger.debug("%s: the engine on %s is %s", channel, device, traits.name)
    create = pkgutil.resolve_name(f"{__package__}.{traits.factory}")
    engine: Engine = create(channel, messages, device)
    return engine
