"""The private parts of JAX behind its collectives are where jtcoll expects them."""

from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax.extend.core import Effect, Primitive
from jax.interpreters import mlir

from jtcoll._compat import jax_callback, jax_primitives, jax_trace
from jtcoll._patches.jax_scan_hoisting import NoScanHoisting
from jtcoll._patches.jax_supervised_runs import SupervisedRuns


class Ordered(Effect):
    pass


class Unordered(Effect):
    pass


ORDERED = Ordered()
EFFECTS = {ORDERED, Unordered()}
seen = []


def lower(ctx):
    def emit(ctx, token):
        return jax_callback.lower(lambda *_: seen.append("ran"), ctx, [token], has_side_effect=True)

    jax_primitives.attach(ctx, "note")
    return jax_primitives.lower_in_order(ctx, ORDERED, emit, ())


def supervise(run):
    seen.append((list(run.notes), len(run.local_devices)))
    results = run.start()
    run.wait()
    assert not run.is_running()
    return results


mark_p = Primitive("mark")
mark_p.multiple_results = True
mark_p.def_effectful_abstract_eval(lambda: ([], EFFECTS))
mlir.register_lowering(mark_p, lower, cacheable=False)


def marked(x):
    mark_p.bind()
    return x * x


class JaxPrimitivesTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        jax_primitives.allow_everywhere(Ordered, ordered=True)
        jax_primitives.allow_everywhere(Unordered, ordered=False)
        for patch in (SupervisedRuns(ORDERED, supervise), NoScanHoisting(ORDERED)):
            patch.needed_by_cached_functions = False
            patch.install()
            cls.addClassCleanup(patch.undo)

    def setUp(self):
        seen.clear()

    def test_every_run_is_supervised(self):
        for run in (jax.jit(marked), jax.jit(marked).lower(1.0).compile()):
            for _ in range(3):
                run(1.0)
        self.assertEqual(
            seen,
            [(["note"], 1), "ran"] * 6,
            "Programs with effects no longer all start in pxla.ExecuteReplicated.__call__.",
        )

    @parameterized.parameters(False, True)
    def test_effects_stay_in_a_scan(self, checkpoint):
        def loss(x):
            return jax.lax.scan(lambda c, _: (marked(c) * x, None), x, length=3)[0]

        gradient = jax.jit(jax.grad(jax.checkpoint(loss) if checkpoint else loss))(1.0)
        self.assertEqual(gradient, 15)
        self.assertEqual(seen.count("ran"), 3, "Hoisting in lax.control_flow.loops has changed.")

    def test_an_array_can_take_anothers_buffer(self):
        array, other = jax.device_put(np.zeros(2)), jax.device_put(np.ones(2))
        jax_primitives.replace_buffer(array, other)
        self.assertEqual(
            jax_primitives.own_shard(array).unsafe_buffer_pointer(),
            other.unsafe_buffer_pointer(),
            "ArrayImpl._replace_with or ArrayImpl._arrays has changed.",
        )

    def test_effects_barrier_waits_for_an_added_token(self):
        token = mock.Mock(spec=["block_until_ready"])
        jax_primitives.add_to_effects_barrier("key", token)
        jax.effects_barrier()
        self.assertEqual(
            token.block_until_ready.call_count, 1, "dispatch.RuntimeTokenSet has changed."
        )

    def test_trace_state(self):
        get, holder, idle = jax_trace.probe()

        def look(x):
            seen.append((get(holder) is not idle, jax_primitives.checks_varying_axes()))
            return x

        mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("x",))
        look(1.0)
        jax.eval_shape(look, 1.0)
        jax.eval_shape(jax.shard_map(look, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()), 1.0)
        self.assertEqual(
            seen,
            [(False, False), (True, False), (True, True)],
            "core.trace_state_strong_ref or config._check_vma has changed.",
        )


if __name__ == "__main__":
    absltest.main()
