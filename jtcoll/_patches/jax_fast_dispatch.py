"""Lets JAX's C++ dispatch start a program that has an ordered effect.

JAX sends every such program through Python, which takes twenty times as long, because C++ dispatch
knows nothing of tokens. But it does pass constants in front of a program's arguments, and it does
call Python to rebuild a result whose pytree has a registered node. So the token goes in as a
constant, and the one that comes out goes into such a node.
"""

import copy
import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jtcoll._core.native import cpu
from jtcoll._patches.patch import Patch, require_attributes, require_call


class Admission(NamedTuple):
    """How a program's later runs start and end.

    Attributes:
        finish: Gets a tuple of the token that is ready when a run has ended. What it raises reaches
            the caller.
        after: The token that each run waits for, if any.
    """

    finish: Callable[[tuple[Any]], None]
    after: Any = None


_FIELDS = (
    "out_pytree_def",
    "in_shardings",
    "out_shardings",
    "out_avals",
    "out_committed",
    "kept_var_bitvec",
    "in_device_local_layouts",
    "const_args",
)


class _Call:
    """A node that is rebuilt as `function(children)`, with no Python frame around that call."""

    def __init__(self, function: Callable[[Any], Any], *children: Any) -> None:
        self.function, self.children = function, children


jax.tree_util.register_pytree_node(
    _Call, lambda node: (node.children, node.function), operator.call
)


class FastDispatch(Patch):
    """After a jitted function's first run, `admit(program)` decides how the later ones start.

    That holds on the main thread. Other threads always go through Python, which chooses where their
    programs run. It is asked only of programs whose one ordered effect is `effect`.
    It returns None to leave them with Python's dispatch. `forget` is called when every admission
    has been withdrawn.
    """

    package = "jax"
    feature = "Collectives under jax.jit"
    upstream = "https://github.com/jax-ml/jax/blob/main/jax/_src/pjit.py"
    needed_by_cached_functions = True

    def __init__(
        self,
        effect: Any,
        admit: Callable[[Any], Admission | None],
        in_use: Callable[[], bool] = bool,
        forget: Callable[[], object] = bool,
    ) -> None:
        super().__init__()
        self._effect, self._admit, self._in_use = effect, admit, in_use
        self._forget, self._has_admitted = forget, False
        os.register_at_fork(after_in_child=self._forget_admitted)

    def in_use(self) -> bool:
        return self._in_use()

    def probe(self) -> bool:
        from jax._src import config, pjit
        from jax._src.interpreters import pxla
        from jax._src.lib import _jax

        require_attributes(config, "config_ext")
        require_call(pjit._get_fastpath_data, "executable", "out_tree")
        require_attributes(pxla.MeshExecutableFastpathData, *_FIELDS)
        require_attributes(pxla.ExecuteReplicated, "has_unordered_effects", "has_host_callbacks")
        require_attributes(_jax.PjitFunctionCache, "clear_all")
        return True

    def apply(self) -> None:
        from jax._src import pjit

        data_for, is_main_thread = pjit._get_fastpath_data, _main_thread_setting()
        refused: weakref.WeakSet[Any] = weakref.WeakSet()  # JAX asks again at each of their runs.

        def get_fastpath_data(executable: Any, *arguments: Any, **keywords: Any) -> Any:
            program: Any = getattr(executable, "_unsafe_call", None)
            effects = list(getattr(program, "ordered_effects", ()))
            if effects != [self._effect]:
                return data_for(executable, *arguments, **keywords)
            if program in refused:
                return None
            if not is_main_thread.value:  # It was so when JAX made the key of this call.
                is_main_thread.set_local(threading.current_thread() is threading.main_thread())
                return None
            data = data_for(_without_effects(executable), *arguments, **keywords)
            if data is None:
                return None
            if (admission := self._admit(program)) is None:
                refused.add(program)
                return None
            self._has_admitted = True
            cpu.expect_fast_runs(True)
            return _with_token(data, self._effect, program._local_devices, admission)

        self.replace(pjit, "_get_fastpath_data", get_fastpath_data)

    def revert(self) -> None:
        self._forget_admitted()

    def _forget_admitted(self) -> None:
        """Sends runs through Python again, as a forked child must: XLA's threads are not in it."""
        if self._has_admitted:
            from jax._src.lib import _jax

            _jax.PjitFunctionCache.clear_all()
            cpu.expect_fast_runs(False)
            self._forget()
            self._has_admitted = False


@functools.cache
def _main_thread_setting() -> Any:
    """Keeps the main thread's entries in the dispatch cache apart from those of the others."""
    from jax._src import config

    return config.config_ext.Config("jtcoll_main_thread", False, include_in_jit_key=True)


def _without_effects(executable: Any) -> Any:
    executable = copy.copy(executable)
    program = executable._unsafe_call = copy.copy(executable.unsafe_call)
    program.ordered_effects = []
    program.has_unordered_effects = program.has_host_callbacks = False
    return executable


def _with_token(data: Any, effect: Any, devices: Sequence[Any], admission: Admission) -> Any:
    from jax._src import dispatch, tree_util

    finish, token = admission
    if token is None:
        token = dispatch.RuntimeTokenSet().get_token_input(effect, list(devices))._buf
    registry = tree_util.dispatch_registry
    # Nodes are rebuilt in order, so none of the user's sees a result before `finish` has returned.
    node = registry.flatten(_Call(operator.itemgetter(1), _Call(finish, 0), 0))[1]
    children = [node.children()[0], data.out_pytree_def]
    return data._replace(
        out_pytree_def=type(node).from_node_data_and_children(registry, node.node_data(), children),
        in_shardings=[token.sharding, *data.in_shardings],
        out_shardings=[token.sharding, *data.out_shardings],
        out_avals=[token.aval, *data.out_avals],
        out_committed=[True, *data.out_committed],
        kept_var_bitvec=[True, *data.kept_var_bitvec],
        in_device_local_layouts=[None, *data.in_device_local_layouts],
        const_args=[token, *data.const_args],
    )
