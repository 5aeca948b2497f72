"""Collectives on GPUs inside jax.jit and torch.compile, and their gradients."""

import jax
import jax.numpy as jnp
import torch
from torch.testing import assert_close

import jtcoll
from jtcoll import testing
from tests.gpu import hardware
from tests.jax_ops.program_runs_test import starts_in_python


class OnGpus:
    def setUp(self):
        if jax.default_backend() != "gpu":
            self.skipTest("JAX has no CUDA backend. Install jtcoll[cuda12] or jtcoll[cuda13].")
        self.rank, self.size = jtcoll.world().rank, jtcoll.world().size
        self.total = self.size * (self.size + 1) / 2

    def test_eager_result_stays_on_the_gpu(self):
        x = jnp.full(4, self.rank + 1.0)
        y = jtcoll.all_reduce(x)
        self.assertEqual((y.devices(), y.tolist()), (x.devices(), [self.total] * 4))

    def test_jitted_call_waits_for_its_input_and_holds_up_its_reader(self):
        @jax.jit
        def program(matrix, x):
            for _ in range(20):  # Zero, after work that XLA cannot fold away.
                matrix = jnp.tanh(matrix @ matrix)
            jtcoll.barrier()
            return 2 * jtcoll.all_reduce(x + matrix[0, 0])

        for step in range(1, 4):
            y = program(jnp.zeros((4096, 4096)), jnp.full(1 << 22, step * (self.rank + 1.0)))
            self.assertEqual((y.min(), y.max()), (2 * step * self.total,) * 2)

    def test_jitted_function_returns_before_the_gpu_has_finished(self):
        @jax.jit
        def program(matrix, x):
            for _ in range(100):
                matrix = jnp.tanh(matrix @ matrix)
            return jtcoll.all_reduce(x + matrix[0, 0])

        matrix, x = jnp.zeros((8192, 8192)), jnp.full(4, self.rank + 1.0)
        program(matrix, x).block_until_ready()
        y = program(matrix, x)
        self.assertFalse(y.is_ready())
        later = jtcoll.all_reduce(torch.ones(4, device="cuda"))
        self.assertEqual((y.tolist(), later.tolist()), ([self.total] * 4, [self.size] * 4))

    def test_later_runs_start_from_cxx_dispatch(self):
        run, x = jax.jit(lambda x: jtcoll.all_reduce(x @ x)), jnp.eye(128)
        self.assertFalse(starts_in_python(run, x))
        self.assertEqual(run(x).tolist(), (self.size * x).tolist())

    def test_gradients_agree(self):
        def loss(x):
            return (jtcoll.reduce_scatter(jtcoll.all_gather(x)) * jtcoll.all_reduce(x)).sum()

        x = torch.full((4,), self.rank + 1.0, device="cuda")
        expected = torch.full_like(x, 2 * self.size * self.total)
        assert_close(jtcoll.to_torch(jax.jit(jax.grad(loss))(jtcoll.to_jax(x))), expected)
        for run in (loss, torch.compile(loss, fullgraph=True)):
            leaf = x.clone().requires_grad_()
            assert_close(torch.autograd.grad(run(leaf), leaf)[0], expected)


@testing.requires_devices(1, "cuda")
class OneGpuTest(OnGpus, testing.MultiProcessTestCase):
    pass


@hardware.needs_gpu()
class TwoRanksByNcclTest(OnGpus, testing.MultiProcessTestCase):
    world_size = 2

    @classmethod
    def setUpClass(cls):
        hardware.connect()


@hardware.needs_hopper()
class TwoRanksByMosaicTest(OnGpus, testing.MultiProcessTestCase):
    world_size = 2
    backend = "mosaic"


if __name__ == "__main__":
    testing.main()
