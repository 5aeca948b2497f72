"""The rules for a kernel's body: control flow here, and the rest by delegation."""

from typing import Any

import numpy as np
from jax.extend import core

from jtcoll._compat import mosaic_jaxpr
from jtcoll.mosaic._interpreter import arrays, inline, jaxprs, memory
from jtcoll.mosaic._interpreter.jaxprs import Block, Cancelled, Rule, Step, unsupported


def rule(equation: core.JaxprEqn) -> Step:
    name = equation.primitive.name
    if name in mosaic_jaxpr.CALLS:
        return jaxprs.translate_call(equation, rule)
    if name not in _RULES:
        raise unsupported(f"the operation {name}")
    return _RULES[name](equation)


def _cond(equation: core.JaxprEqn) -> Step:
    arguments = len(equation.invars) - 1
    branches = [jaxprs.translate(each, arguments, rule) for each in equation.params["branches"]]
    return lambda block, index, *operands: branches[int(index)](block, operands)


def _scan(equation: core.JaxprEqn) -> Step:
    """Mosaic GPU, too, has scans only in the form that fori_loop makes."""
    jaxpr, length = equation.params["jaxpr"], equation.params["length"]
    opened = mosaic_jaxpr.open_jaxpr(jaxpr, len(equation.invars))
    inner: list[Any] = [*opened.binders[len(opened.constants) :], *opened.results]
    outer: list[Any] = [*equation.invars, *equation.outvars]
    if [atom.aval.shape for atom in inner] != [atom.aval.shape for atom in outer]:
        raise unsupported("a scan over arrays")
    body = jaxprs.translate(jaxpr, len(equation.invars), rule)
    split = len(equation.invars) - len(equation.outvars)

    def scan(block: Block, *operands: Any) -> list[Any]:
        constants, carry = operands[:split], list(operands[split:])
        for _ in range(length):
            if block.errors:
                raise Cancelled
            carry = body(block, [*constants, *carry])
        return carry

    return scan


def _while(equation: core.JaxprEqn) -> Step:
    test_jaxpr, test_count, body_jaxpr, body_count = mosaic_jaxpr.loop_of(equation)
    test = jaxprs.translate(test_jaxpr, test_count + len(equation.outvars), rule)
    body = jaxprs.translate(body_jaxpr, body_count + len(equation.outvars), rule)
    split = test_count + body_count

    def loop(block: Block, *operands: Any) -> list[Any]:
        test_constants, body_constants = operands[:test_count], operands[test_count:split]
        carry = list(operands[split:])
        while test(block, [*test_constants, *carry])[0]:
            if block.errors:
                raise Cancelled
            carry = body(block, [*body_constants, *carry])
        return carry

    return loop


def _run_scoped(equation: core.JaxprEqn) -> Step:
    makers = [memory.uninitialised(aval) for aval in mosaic_jaxpr.allocations_of(equation)]
    body = jaxprs.translate(equation.params["jaxpr"], len(equation.invars) + len(makers), rule)
    return lambda block, *operands: body(block, [*operands, *[make() for make in makers]])


def _axis_index(equation: core.JaxprEqn) -> Step:
    names = equation.params["axis_name"]

    def axis_index(block: Block) -> np.int32:
        if not isinstance(names, tuple):
            return block.position[names]
        sizes = dict(zip(block.position, block.grid, strict=True))
        indices = [block.position[name] for name in names]
        return np.int32(np.ravel_multi_index(indices, [sizes[name] for name in names]))

    return axis_index


def _debug_print(equation: core.JaxprEqn) -> Step:
    def debug_print(_: Block, *operands: Any) -> list[Any]:
        print(mosaic_jaxpr.format_debug_print(equation, operands), flush=True)
        return []

    return debug_print


_RULES: dict[str, Rule] = {
    **dict.fromkeys(arrays.PRIMITIVES, arrays.translate),
    **dict.fromkeys(mosaic_jaxpr.INLINE, inline.translate),
    "get": memory.translate_load,
    "load": memory.translate_load,
    "swap": memory.translate_swap,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "run_scoped": _run_scoped,
    "axis_index": _axis_index,
    "debug_print": _debug_print,
    "optimization_barrier": lambda _: lambda _, *operands: list(operands),
}
