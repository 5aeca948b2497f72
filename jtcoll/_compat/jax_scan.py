"""Stops JAX from moving an effect out of a scan that it differentiates.

JAX computes whatever does not depend on the loop's state once, before the loop, even if it has an
effect. A barrier would then run once and early, and a broadcast of a constant on some ranks only.
"""

import itertools
import types
from collections.abc import Sequence
from typing import Any

import jax
from jax._src.interpreters import partial_eval
from jax._src.lax.control_flow import loops
from jax.extend.core import ClosedJaxpr


def never_hoist(effect: Any) -> None:
    """Turns that optimisation off for the scans that have `effect`, and for no others."""
    hoist = loops._scan_known_hoisting

    def hoist_unless_effectful(jaxpr: Any, consts: Any, residuals: int, *rest: Any) -> Any:
        if effect in jaxpr.effects:
            return jaxpr, consts, [False] * residuals, []
        return hoist(jaxpr, consts, residuals, *rest)

    loops._scan_known_hoisting = hoist_unless_effectful

    # The rule for a scan under `checkpoint` hoists in line. This copy of it finds nothing to hoist.
    rules = partial_eval.partial_eval_jaxpr_custom_rules
    rule: Any = rules[loops.scan_p]
    helpers = vars(partial_eval) | {"partial_eval_jaxpr_nounits": _leave_all_in_the_loop}
    names = rule.__globals__ | {"pe": types.SimpleNamespace(**helpers)}
    rule_without_hoisting = types.FunctionType(rule.__code__, names)

    def split_scan(saveable: Any, unknown: Any, instantiated: Any, equation: Any) -> Any:
        chosen = rule_without_hoisting if effect in equation.effects else rule
        return chosen(saveable, unknown, instantiated, equation)

    rules[loops.scan_p] = split_scan


def _leave_all_in_the_loop(jaxpr: Any, varies: Sequence[bool], instantiate: Any) -> tuple[Any, ...]:
    """A split whose first part only hands the loop's constants to the second."""
    constant = [not each for each in varies]
    avals = list(itertools.compress(jaxpr.in_avals, constant))
    identity = jax.make_jaxpr(lambda *values: values)(*avals).jaxpr
    unnamed = identity.replace(debug_info=identity.debug_info.with_unknown_names())
    before = ClosedJaxpr(unnamed, ())
    loop = partial_eval.move_binders_to_front(jaxpr, constant)
    return before, loop, [True] * len(jaxpr.out_avals), avals
