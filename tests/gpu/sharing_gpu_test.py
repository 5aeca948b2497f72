"""`to_torch` and `to_jax` on GPUs. Each test of order keeps one framework busy, so a race shows."""

import os
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from absl.testing import absltest, parameterized

from jtcoll import testing, to_jax, to_torch

SIZE = 1 << 22
STREAMS = {"default": lambda: torch.cuda.default_stream(), "side": lambda: torch.cuda.Stream()}


def stall_torch():
    """Queues about a tenth of a second of work on Torch's current stream."""
    torch.cuda._sleep(200_000_000)


@jax.jit
def slow_zero(matrix):
    """Zero, after work that XLA cannot fold away."""
    for _ in range(40):
        matrix = jnp.tanh(jnp.dot(matrix, matrix, precision="highest"))
    return matrix[0, 0]


def stall_jax():
    return slow_zero(jnp.zeros((4096, 4096)))


class OneGpuTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        if not torch.cuda.is_available():
            self.skipTest("This test needs a GPU, and Torch sees none.")
        # The GPU is shared with Torch, and with the ranks of other tests.
        self.enter_context(mock.patch.dict(os.environ, XLA_PYTHON_CLIENT_PREALLOCATE="false"))
        if jax.default_backend() != "gpu":
            self.skipTest("This test needs a GPU, and JAX sees none.")
        # Compiling and first allocations synchronise, which would hide a race.
        (jnp.ones(SIZE) + stall_jax()).min().block_until_ready()
        (to_jax(torch.ones(SIZE, device="cuda")) + stall_jax()).block_until_ready()
        torch.cuda.synchronize()

    def use_stream(self, name):
        self.enter_context(torch.cuda.stream(STREAMS[name]()))
        warm = [torch.full((SIZE,), 1.0, device="cuda").clone() for _ in range(4)]
        del warm
        torch.cuda.synchronize()

    @parameterized.parameters("bool", "int32", "float16", "bfloat16", "float32", "float8_e4m3fn")
    def test_memory_is_shared_both_ways(self, name):
        tensor = torch.arange(8, device="cuda").to(getattr(torch, name))
        array = to_jax(tensor, copy=False)
        back = to_torch(array, copy=False)
        self.assertEqual({array.unsafe_buffer_pointer(), back.data_ptr()}, {tensor.data_ptr()})
        self.assertEqual((array.device.platform, back.device), ("gpu", tensor.device))
        np.testing.assert_array_equal(np.asarray(array).astype(np.float32), tensor.float().cpu())

    def test_views_and_empty_tensors_give_their_values(self):
        grid = torch.arange(24.0, device="cuda").reshape(4, 6)
        for tensor in (grid.T, grid[:, :2], grid.flatten()[1:], grid[:0], grid[0, 0]):
            np.testing.assert_array_equal(to_jax(tensor) + 1, tensor.cpu() + 1)
            self.assertTrue(torch.equal(to_torch(to_jax(tensor)), tensor))

    def test_a_pinned_tensor_goes_to_the_cpu_and_stays_pinned(self):
        tensor = torch.ones(64).pin_memory()
        array = to_jax(tensor, copy=False)
        self.assertEqual(array.unsafe_buffer_pointer(), tensor.data_ptr())
        self.assertEqual((array.device.platform, tensor.is_pinned()), ("cpu", True))

    @parameterized.parameters(*STREAMS)
    def test_jax_waits_for_torch(self, stream):
        self.use_stream(stream)
        tensor = torch.zeros(SIZE, device="cuda")
        stall_torch()
        tensor.fill_(1)
        array = to_jax(tensor, copy=False)
        self.assertFalse(torch.cuda.current_stream().query(), "to_jax made the host wait")
        self.assertEqual(float(array.min()), 1)

    @parameterized.parameters(*STREAMS)
    def test_torch_waits_for_jax(self, stream):
        self.use_stream(stream)
        array = jnp.full(SIZE, 7.0) + stall_jax()
        self.assertEqual(to_torch(array).clone().min().item(), 7)

    @parameterized.parameters(*STREAMS)
    def test_jax_does_not_reuse_memory_that_torch_has_yet_to_read(self, stream):
        self.use_stream(stream)
        tensor = to_torch(jnp.ones(SIZE))
        stall_torch()
        result = tensor.clone()
        del tensor
        jax.block_until_ready([jnp.zeros(SIZE) for _ in range(8)])
        self.assertEqual(result.min().item(), 1)

    @parameterized.parameters(*STREAMS)
    def test_torch_does_not_reuse_memory_that_jax_has_yet_to_read(self, stream):
        self.use_stream(stream)
        result = to_jax(torch.ones(SIZE, device="cuda")) + stall_jax()
        others = [torch.zeros(SIZE, device="cuda") for _ in range(4)]
        self.assertEqual((float(result.min()), others[0].max().item()), (1, 0))

    def test_a_tensor_outlives_its_deleted_array(self):
        array = jnp.ones(SIZE)
        tensor = to_torch(array)
        array.delete()
        jax.block_until_ready([jnp.zeros(SIZE) for _ in range(8)])
        self.assertEqual(tensor.min().item(), 1)

    def test_sharing_on_another_gpu_leaves_torchs_current_one(self):
        if min(torch.cuda.device_count(), jax.local_device_count()) < 2:
            self.skipTest("This test needs two GPUs.")
        back = to_torch(to_jax(torch.ones(4, device="cuda:1")))
        self.assertEqual((back.device.index, torch.cuda.current_device()), (1, 0))

    def test_a_copy_does_not_see_later_writes(self):
        tensor = torch.ones(SIZE, device="cuda")
        stall_torch()
        array = to_jax(tensor, copy=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor.zero_()
        self.assertEqual(float(array.min()), 1)

    def test_lent_memory_comes_back(self):
        tensor = torch.ones(16 * SIZE, device="cuda")
        while_lent = torch.cuda.memory_allocated()
        to_jax(tensor).sum().block_until_ready()
        del tensor
        deadline = time.monotonic() + 30
        while torch.cuda.memory_allocated() > while_lent - 64 * SIZE:
            self.assertLess(time.monotonic(), deadline, "the tensor's memory was never released")
            time.sleep(0.01)


@testing.requires_devices(2, "cuda")
class TwoGpuTest(testing.MultiProcessTestCase):
    @parameterized.parameters(1, -1)
    def test_a_sharded_array_is_a_dtensor(self, direction):
        values = np.arange(32, dtype=np.float32)
        mesh = jax.sharding.Mesh(jax.devices()[::direction], ("x",))
        sharding = jax.NamedSharding(mesh, jax.P("x"))
        array = jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])
        dtensor = to_torch(array, copy=False)
        np.testing.assert_array_equal(dtensor.full_tensor().cpu(), values)
        (shard,) = to_jax(dtensor * 2).addressable_shards
        np.testing.assert_array_equal(shard.data, 2 * values[shard.index])


if __name__ == "__main__":
    absltest.main()
