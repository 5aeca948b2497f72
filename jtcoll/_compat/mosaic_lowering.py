"""How a Mosaic GPU kernel appears in StableHLO. None of it is public."""

from typing import Any

from jaxlib.mlir.dialects import stablehlo

KERNEL_TARGET = "mosaic_gpu_v2"
ALLOCATE_TARGET = "AllocateBuffer"


def module_of(call: Any) -> bytes:
    """Returns the serialised module of a kernel's custom call."""
    module: bytes = call.attributes["mhlo.backend_config"]["module"].value_bytes
    return module


def uses_nvshmem(module: bytes) -> bool:
    """Says whether a serialised module calls NVSHMEM. Its symbols are stored as plain text."""
    return b"nvshmem_my_pe" in module or b"nvshmem_ptr" in module


def needs_xla(call: Any) -> bool:
    """Says whether the kernel expects XLA to pass it a table of its peers' buffers."""
    return bool(call.attributes["mhlo.backend_config"]["uses_xla_collective_metadata"].value)


def aliases_of(call: Any) -> dict[int, int]:
    """Maps each result that is written in place to its operand."""
    aliases = {}
    if "output_operand_aliases" in call.attributes:
        for alias in map(stablehlo.OutputOperandAlias, call.attributes["output_operand_aliases"]):
            [result] = alias.output_tuple_indices or [0]
            aliases[result] = alias.operand_index
    return aliases
