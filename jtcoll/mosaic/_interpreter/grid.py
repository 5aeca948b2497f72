"""Runs the blocks of a kernel at once. In turn, one block's waits could hide another's race."""

import collections
import dataclasses
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jax.extend import core

from jtcoll._compat import mosaic_jaxpr
from jtcoll.mosaic._interpreter import body, jaxprs, memory
from jtcoll.mosaic._interpreter.jaxprs import Block, Function, Step, unsupported
from jtcoll.mosaic._interpreter.memory import Array
from jtcoll.mosaic._tracing import NUMPY_DTYPES, TORCH_DTYPES, Traced, not_one_kernel

# As on a GPU, blocks beyond these start as others finish.
_RESIDENT_BLOCKS = 256


class Interpreter:
    def __init__(self, traced: Traced) -> None:
        self._name = traced.name
        self._kernels = 0
        self._function = jaxprs.translate(traced.jaxpr, len(traced.argument_types), self._rule)
        if self._kernels != 1:
            raise not_one_kernel(self._name, f"launches {'several' if self._kernels else 'none'}")

    def __call__(self, arguments: Sequence[torch.Tensor | int]) -> list[torch.Tensor]:
        """Runs the kernel to its end and returns its results. An integer is passed as a word."""
        refs = [np.array(each) if isinstance(each, int) else _as_array(each) for each in arguments]
        results = self._function(Block(self._name), refs)
        given: dict[int, Any] = dict(zip(map(id, refs), arguments, strict=True))
        return [given[id(each)] if id(each) in given else _as_tensor(each) for each in results]

    def _rule(self, equation: core.JaxprEqn) -> Step:
        """The rules for what surrounds the kernel."""
        name = equation.primitive.name
        if name in mosaic_jaxpr.CALLS:
            return jaxprs.translate_call(equation, self._rule)
        if name in ("new_ref", "freeze"):
            return lambda _, ref: ref
        if name in mosaic_jaxpr.OTHER_KERNELS:
            raise unsupported(f"kernels that are not made by plgpu.kernel ({name})")
        if name != mosaic_jaxpr.KERNEL:
            raise not_one_kernel(self._name, f"also runs {name}")
        if any(isinstance(atom, core.Literal) for atom in equation.invars):
            raise not_one_kernel(self._name, "makes a constant")
        self._kernels += 1
        return _translate_kernel(equation)


def _translate_kernel(equation: core.JaxprEqn) -> Step:
    jaxpr, mesh = mosaic_jaxpr.kernel_of(equation)
    if math.prod(mesh.cluster) > 1:
        raise unsupported("clusters")
    if (mesh.num_threads or 1) > 1:
        raise unsupported("num_threads above 1")
    makers = [memory.uninitialised(var.aval) for var in equation.outvars]
    function = jaxprs.translate(jaxpr, len(equation.invars) + len(makers), body.rule)
    single = [*mesh.cluster_names, *([mesh.thread_name] if mesh.thread_name else [])]
    names = [*(mesh.grid_names or range(len(mesh.grid))), *single]
    grid = (*mesh.grid, *[1] * len(single))
    positions = [
        dict(zip(names, map(np.int32, index), strict=True))
        for index in itertools.product(*map(range, grid))
    ]

    def launch(caller: Block, *operands: Array) -> list[Array]:
        results = [make() for make in makers]
        blocks = [dataclasses.replace(caller, position=each, grid=grid) for each in positions]
        _run_blocks(function, blocks, [*operands, *results], caller.errors)
        return results

    return launch


def _run_blocks(
    function: Function, blocks: Sequence[Block], refs: list[Array], errors: list[BaseException]
) -> None:
    """Returns once no block is running, and raises the first error."""
    waiting = collections.deque(blocks)
    resident = [waiting.popleft() for _ in range(min(len(blocks), _RESIDENT_BLOCKS))]

    def work(block: Block | None) -> None:
        try:
            with np.errstate(all="ignore"):  # A GPU overflows without a word.
                while block is not None and not errors:
                    function(block, refs)
                    block = _take(waiting)
        except BaseException as error:
            errors.append(error)

    threads = []
    try:
        for block in resident[1:]:
            thread = threading.Thread(target=work, args=(block,), daemon=True)
            thread.start()
            threads.append(thread)
        work(resident[0] if resident else None)
        for thread in threads:
            thread.join()
    except BaseException as error:  # Ctrl-C, for one.
        errors.append(error)
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]


def _take(waiting: collections.deque[Block]) -> Block | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _as_array(tensor: torch.Tensor) -> Array:
    dtype = NUMPY_DTYPES[tensor.dtype]
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    as_bytes = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    # Unlike Tensor.numpy(), DLPack leaves the storage resizable.
    return np.from_dlpack(as_bytes).view(dtype).reshape(tensor.shape)


def _as_tensor(array: Array) -> torch.Tensor:
    tensor = torch.empty(array.shape, dtype=TORCH_DTYPES[array.dtype], device="cpu")
    _as_array(tensor)[...] = array
    return tensor
