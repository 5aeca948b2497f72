"""How JAX stores partial results. A failure here means that it changed."""

import jax
import numpy as np
from absl.testing import absltest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jtcoll._compat import unreduced


class UnreducedCompatTest(absltest.TestCase):
    def test_an_assembled_array_is_one_that_jax_can_reduce(self):
        device = jax.devices("cpu")[0]
        mesh = Mesh([device], ("x",), axis_types=(AxisType.Explicit,))
        sharding = NamedSharding(mesh, P(None, unreduced={"x"}))
        values = np.float32([1, 2]).reshape(*[1] * unreduced.extra_dims(sharding), 2)
        shard = jax.device_put(values, device)
        array = unreduced.assemble((2,), values.dtype, sharding, [shard])
        self.assertEqual((array.shape, array.sharding), ((2,), sharding))
        stored = unreduced.stored_shard(array)
        self.assertEqual(stored.unsafe_buffer_pointer(), shard.unsafe_buffer_pointer())
        np.testing.assert_array_equal(jax.sharding.reshard(array, NamedSharding(mesh, P())), [1, 2])


if __name__ == "__main__":
    absltest.main()
