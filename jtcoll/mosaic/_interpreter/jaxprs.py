"""Translates a jaxpr into a closure, given a rule for each primitive."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend import core, source_info_util

from jtcoll._compat import mosaic_jaxpr


@dataclasses.dataclass(frozen=True)
class Block:
    """What a running block knows, apart from its operands."""

    kernel: str
    position: Mapping[Hashable, np.int32] = dataclasses.field(default_factory=dict)
    grid: tuple[int, ...] = ()
    # Shared by the blocks of a launch. Once there is one, the others stop.
    errors: list[BaseException] = dataclasses.field(default_factory=list)


class Cancelled(Exception):
    """Ends a block because another has failed."""


# step(block, *operands) returns a value, or a list of them if its primitive has multiple results.
Step = Callable[..., Any]
Rule = Callable[[core.JaxprEqn], Step]
Function = Callable[[Block, Sequence[Any]], list[Any]]


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"The interpreter that runs Mosaic GPU kernels on CPU tensors lacks {what}. Run the kernel "
        "on CUDA tensors, or write it without that."
    )


def translate(jaxpr: Any, arguments: int, rule: Rule) -> Function:
    binders, constants, equations, results = mosaic_jaxpr.open_jaxpr(jaxpr, arguments)
    # The values of one call live in a list, which starts as a copy of this one.
    template: list[Any] = [*map(np.asarray, constants), *[None] * arguments]
    slots = {binder: index for index, binder in enumerate(binders)}
    first, last = len(constants), len(template)

    def slot(atom: Any) -> int:
        if isinstance(atom, core.Literal):
            aval: Any = atom.aval
            template.append(np.asarray(atom.val, aval.dtype)[()])
            return len(template) - 1
        return slots[atom]

    program = []
    for equation in equations:
        try:
            step = rule(equation)
        except NotImplementedError as error:
            _locate(error, equation)
            raise
        inputs = [slot(atom) for atom in equation.invars]
        start = len(template)
        slots.update({var: start + index for index, var in enumerate(equation.outvars)})
        template.extend([None] * len(equation.outvars))
        outputs = slice(start, len(template)) if equation.primitive.multiple_results else start
        program.append((step, inputs, outputs, equation))
    returned = [slot(atom) for atom in results]

    def run(block: Block, operands: Sequence[Any]) -> list[Any]:
        values = template.copy()
        values[first:last] = operands
        for step, inputs, outputs, equation in program:
            try:
                values[outputs] = step(block, *[values[index] for index in inputs])
            except Exception as error:
                _locate(error, equation)
                raise
        return [values[index] for index in returned]

    return run


def translate_call(equation: core.JaxprEqn, rule: Rule) -> Step:
    jaxpr = equation.params[mosaic_jaxpr.CALLS[equation.primitive.name]]
    function = translate(jaxpr, len(equation.invars), rule)
    return lambda block, *operands: function(block, operands)


def _locate(error: Exception, equation: core.JaxprEqn) -> None:
    """Notes the line of the kernel that an error came from, unless a deeper one is noted."""
    if not hasattr(error, "__notes__"):
        line = source_info_util.summarize(equation.source_info)
        if line:
            error.add_note(f"In the kernel, at {line}")
