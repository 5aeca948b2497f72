"""Collectives and global arrays, with JAX's own collectives as the reference."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jtcoll
from jtcoll import testing


def own_part(array):
    return np.asarray(array.addressable_data(0))


class ShardMapTest(testing.MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        self.rank = jtcoll.world().rank
        self.mesh = jax.make_mesh((2,), ("x",))
        self.values = np.arange(16, dtype=np.float32).reshape(4, 4)
        self.x = self.sharded(self.mesh)

    def sharded(self, mesh):
        sharding = NamedSharding(mesh, P("x"))
        return jax.make_array_from_callback((4, 4), sharding, self.values.__getitem__)

    def mapped(self, function, out_specs=P("x"), **options):  # noqa: B008
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=P("x"), out_specs=out_specs, **options
        )

    @parameterized.parameters(True, False)
    def test_values_and_gradients_match_lax(self, check_vma):
        def ours(x):
            jtcoll.barrier()
            x = jtcoll.permute(x, [(0, 1)]) + x * jtcoll.all_reduce(x, "mean")
            x = jtcoll.all_to_all(x, split_axis=1, concat_axis=0)
            return jtcoll.reduce_scatter(jtcoll.all_gather(x, axis=1) * x[0, 0], axis=1)

        def theirs(x):
            x = lax.ppermute(x, "x", [(0, 1)]) + x * lax.pmean(x, "x")
            x = lax.all_to_all(x, "x", 1, 0, tiled=True)
            x = lax.all_gather(x, "x", axis=1, tiled=True) * x[0, 0]
            return lax.psum_scatter(x, "x", scatter_dimension=1, tiled=True)

        def value_and_gradient(function):
            def both(x):
                y, pull_back = jax.vjp(self.mapped(function, check_vma=check_vma), x)
                return y, *pull_back(y)

            return map(own_part, jax.jit(both)(self.x))

        for actual, expected in zip(*map(value_and_gradient, (ours, theirs)), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5)

    def test_shared_result_leaves_as_replicated_with_or_without_jit(self):
        total = self.mapped(jtcoll.all_reduce, P())
        for run in (total, jax.jit(total)):
            np.testing.assert_array_equal(run(self.x), self.values[:2] + self.values[2:])

    def test_gradient_inside_counts_a_shared_loss_once_as_with_pmean(self):
        def gradient(x):
            return jax.grad(lambda w: jtcoll.all_reduce((w * x).sum(), "mean"))(1.0)

        self.assertEqual(jax.jit(self.mapped(gradient, P()))(self.x), self.values.sum() / 2)

    def test_result_that_differs_cannot_leave_as_replicated(self):
        alone = jtcoll.world().split(self.rank)
        for function in (
            lambda x: jtcoll.reduce_scatter(jnp.arange(2.0)),
            lambda x: jtcoll.all_reduce(x, group=alone),
        ):
            with self.assertRaisesRegex(ValueError, "out_specs"):
                jax.jit(self.mapped(function, P()))(self.x)

    def test_local_and_global_programs_take_turns(self):
        everywhere, here = jax.jit(self.mapped(jtcoll.all_reduce, P())), jax.jit(jtcoll.all_reduce)
        for _ in range(2):
            self.assertEqual(own_part(everywhere(self.x))[0, 0], 8)
            self.assertEqual(here(self.rank), 1)

    def test_mesh_of_one_device(self):
        mesh = jax.make_mesh((1,), ("x",), devices=jax.local_devices())
        run = jax.shard_map(jtcoll.all_gather, mesh=mesh, in_specs=P(), out_specs=P())
        self.assertEqual(jax.jit(run)(jnp.array([self.rank])).tolist(), [0, 1])

    @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
    def test_global_array_outside_shard_map_is_refused(self, axis_type):
        x = self.sharded(jax.make_mesh((2,), ("x",), (axis_type,)))
        for collective in (jtcoll.all_reduce, jtcoll.reduce_scatter):
            for run in (collective, jax.jit(collective)):
                with self.assertRaisesRegex(ValueError, "2 devices.*inside jax.shard_map"):
                    run(x)

    def test_shard_map_over_only_some_axes_is_refused(self):
        mesh = jax.make_mesh((2, 1), ("x", "y"), (AxisType.Auto,) * 2)
        run = jax.shard_map(
            jtcoll.all_reduce, mesh=mesh, in_specs=P(), out_specs=P(), axis_names={"y"}
        )
        with self.assertRaisesRegex(ValueError, "inside jax.shard_map, over all axes"):
            jax.jit(run)(self.sharded(mesh))


if __name__ == "__main__":
    testing.main()
