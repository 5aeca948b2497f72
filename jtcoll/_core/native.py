"""The compiled module, introduced to Torch and to jtcoll's errors."""

import torch

from jtcoll import errors
from jtcoll._compat import torch_state, torch_symbols
from jtcoll_kernels import _cpu as cpu

__all__ = ["cpu"]


def _make_error(kind: cpu.ErrorKind, message: str, ranks: list[int]) -> Exception:
    match kind:
        case cpu.ErrorKind.PEER_LOST:
            return errors.PeerLostError(message, ranks[0])
        case cpu.ErrorKind.TIMEOUT:
            return errors.WaitTimeoutError(message, ranks)
        case cpu.ErrorKind.MISMATCH:
            return errors.MismatchError(message)
        case cpu.ErrorKind.BAD_VALUE:
            return ValueError(message)
        case cpu.ErrorKind.BAD_TYPE:
            return TypeError(message)
    return errors.JtcollError(message)


cpu.set_error_factory(_make_error)
cpu.use_torch(
    torch.Tensor,
    torch.nn.Parameter,
    torch_state.increment_version,
    torch_state.is_traced_here,
    torch_state.is_in_transform,
)
cpu.use_symbols(torch_symbols.find())
for _observer in torch_state.OBSERVERS:
    cpu.watch_torch(*_observer)
