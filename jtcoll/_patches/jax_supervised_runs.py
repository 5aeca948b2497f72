"""Hands jtcoll each run of a compiled JAX program that has a collective in it.

jtcoll must bind the program's groups before it starts, wait for it, and raise its fault with the
right type. JAX has no hook for this. It does send every program with an unordered effect through
one Python method, `ExecuteReplicated.__call__`, so the primitive has such an effect too.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from jtcoll._patches.patch import Patch, require_attributes, require_call
from jtcoll.errors import JtcollError


class Program:
    """A compiled program."""

    def __init__(self, program: Any) -> None:
        # What the lowering rules gave to `jax_primitives.attach`.
        self.notes: Sequence[object] = program.keepalive
        self.local_devices: Sequence[Any] = program._local_devices
        self._program = program

    def devices(self) -> Sequence[Any]:
        """The devices of all processes, in the row-major order of the program's mesh."""
        program = self._program
        for sharding in (*program.out_handler.out_shardings, *program.in_handler.in_shardings):
            return tuple(sharding._device_assignment)
        raise JtcollError(
            "jtcoll finds a mesh's processes from a function's arguments and results, and this "
            "function uses none. Return an array from it."
        )

    def text(self) -> str:
        """Its HLO, as compiled."""
        return "\n".join(each.to_string() for each in self._program.xla_executable.hlo_modules())


class Run(Program):
    """One run of a compiled program, not yet started.

    Attributes:
        arguments: The program's, until it has started.
        finished: From then on, the token that is ready when the run has ended.
    """

    def __init__(
        self, program: Any, effect: Any, tokens: Any, start: Callable[..., Any], arguments: Any
    ) -> None:
        super().__init__(program)
        self._effects, self._effect = program.ordered_effects, effect
        self._start, self.arguments = start, arguments
        self.finished: Any = None
        self._tokens = tokens  # JAX's record of each effect's last token, and each device's.
        self._earlier = tokens.current_tokens.copy(), tokens.output_runtime_tokens.copy()

    def start(self, after: Any = None) -> Any:
        """Returns the results, which may not be ready. The run waits for no token but `after`."""
        results = self._start(after, *self.arguments)
        self.arguments = ()
        self.finished = self._tokens.current_tokens.pop(self._effect)._buf
        return results

    def is_running(self) -> bool:
        return self.finished is not None and not self.finished.is_ready()

    def wait(self) -> None:
        """Raises if the program failed. Ctrl-C interrupts it."""
        if self.finished is not None:
            self.finished.block_until_ready()

    def forget_failure(self) -> None:
        """Stops JAX from raising this run's error again, in later programs and at exit.

        The error travels in the tokens that the run returned. Those from before it go back in
        their place, so that the user's earlier callbacks are still ordered and awaited.
        """
        tokens, (by_effect, by_device) = self._tokens, self._earlier
        _restore(tokens.current_tokens, by_effect, self._effects)
        _restore(tokens.output_runtime_tokens, by_device, self.local_devices)
        tokens.current_tokens.pop(self._effect, None)


def _restore(tokens: dict[Any, Any], earlier: dict[Any, Any], keys: Sequence[Any]) -> None:
    for key in keys:
        if key in earlier:
            tokens[key] = earlier[key]
        else:
            tokens.pop(key, None)


class SupervisedRuns(Patch):
    """Has `supervise` carry out, and wait for, each run of a program with the ordered `effect`.

    At its first run a program gets a subclass that does so. It therefore stays supervised, and
    raises jtcoll's own errors, after the patch is undone.
    """

    package = "jax"
    feature = "Collectives under jax.jit"
    upstream = "https://github.com/jax-ml/jax/blob/main/jax/_src/interpreters/pxla.py"
    needed_by_cached_functions = True

    def __init__(
        self, effect: Any, supervise: Callable[[Run], Any], in_use: Callable[[], bool] = bool
    ) -> None:
        super().__init__()
        self._effect, self._supervise, self._in_use = effect, supervise, in_use

    def in_use(self) -> bool:
        return self._in_use()

    def probe(self) -> bool:
        from jax._src import dispatch
        from jax._src.interpreters import pxla

        program = pxla.ExecuteReplicated
        require_attributes(program, "keepalive", "ordered_effects", "_local_devices")
        require_attributes(pxla.InputsHandler, "in_shardings")
        require_attributes(pxla.ResultsHandler, "out_shardings")
        require_call(program._add_tokens_to_inputs, "program", "buffers")
        require_call(dispatch.runtime_tokens.get_token_input, "effect", "devices")
        require_attributes(dispatch.runtime_tokens, "current_tokens", "output_runtime_tokens")
        return True

    def apply(self) -> None:
        from jax._src import dispatch
        from jax._src.interpreters import pxla

        effect, supervise = self._effect, self._supervise
        execute = pxla.ExecuteReplicated.__call__

        # Most runs are awaited, and then the next needs no token from them. Moving one would take
        # longer than a small collective takes, and would pass on the last run's failure.
        given = threading.local()

        @functools.cache
        def ready_token(*devices: Any) -> Any:
            return dispatch.RuntimeTokenSet().get_token_input(effect, list(devices))

        class SupervisedProgram(pxla.ExecuteReplicated):
            __slots__ = ()

            def __call__(self, *arguments: Any) -> Any:
                def start(token: Any, *arguments: Any) -> Any:
                    given.token = token
                    return execute(self, *arguments)

                return supervise(Run(self, effect, dispatch.runtime_tokens, start, arguments))

            def _add_tokens_to_inputs(self, buffers: Any) -> list[Any]:
                devices, last_token = self._local_devices, dispatch.runtime_tokens.get_token_input
                own = ready_token(*devices)._buf if given.token is None else given.token
                tokens = [
                    own if each == effect else last_token(each, devices)._buf
                    for each in self.ordered_effects
                ]
                return [*tokens, *buffers]

        def call(program: Any, *arguments: Any) -> Any:
            if effect not in program.ordered_effects:
                return execute(program, *arguments)
            program.__class__ = SupervisedProgram
            return program(*arguments)

        self.replace(pxla.ExecuteReplicated, "__call__", call)
