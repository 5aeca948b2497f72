"""The fused calls: as separate calls, as interpreted kernels, and compiled. None is a GPU run."""

import functools
import os
import re
from unittest import mock

import jax
import jax.numpy as jnp
import torch
from absl.testing import parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import jtcoll
from jtcoll import mosaic, testing
from jtcoll._engines import mosaic_fused
from jtcoll_kernels.mosaic import all_reduce_rms_norm
from jtcoll_kernels.mosaic.all_gather_matmul import all_gather_matmul
from jtcoll_kernels.mosaic.matmul_reduce_scatter import matmul_reduce_scatter
from tests.mosaic import compiled_test, fused_cases, mock_gpu
from tests.mosaic.fused_cases import NAMES, as_tuple


class SeparateCallsTest(fused_cases.Checks, testing.MultiProcessTestCase):
    world_size = 3

    @parameterized.parameters(*NAMES)
    def test_torch(self, name):
        function = getattr(jtcoll, name)
        with self.assertRuns(name, "separate calls"):
            for rows, dtype in (
                ((2,), torch.float64),
                ((1, 3), torch.bfloat16),
                ((0,), torch.float32),
            ):
                self.check(name, function, rows, 5, 7, dtype)
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        self.check(name, compiled, (2,), 5, 7, torch.float32)

    @parameterized.parameters(*NAMES)
    def test_jax_agrees_with_torch(self, name):
        function = getattr(jtcoll, name)
        own = [each.float() for each in self.operands(name, (2, 3), 5, 7)[jtcoll.world().rank]]

        def loss(operands):
            return sum((each**3).sum() for each in as_tuple(function(*operands)))

        actual = jax.jit(jax.value_and_grad(loss))(jtcoll.to_jax(own))
        expected = torch.func.grad_and_value(loss)(own)[::-1]
        torch.testing.assert_close(jtcoll.to_torch(actual), expected, rtol=1e-4, atol=1e-3)

    def test_a_wider_weight_leaves_the_dtype(self):
        x = torch.ones(2, 4, dtype=torch.bfloat16)
        normed, total = jtcoll.all_reduce_rms_norm(x, x, torch.full((4,), 3.0), eps=0)
        torch.testing.assert_close((normed, total), (3 * x, 4 * x))

    def test_bad_arguments(self):
        x, norm = torch.ones(3, 4), jtcoll.all_reduce_rms_norm
        for error, message, call in (
            (ValueError, "pass weight.T", lambda: jtcoll.all_gather_matmul(x, x)),
            (ValueError, "pass weight.T", lambda: jtcoll.all_gather_matmul(x[0], x.T)),
            (TypeError, "but w is", lambda: jtcoll.all_gather_matmul(x, jnp.ones((4, 2)))),
            (TypeError, "but x is a list", lambda: jtcoll.matmul_reduce_scatter([1], x)),
            (ValueError, "w is on meta", lambda: jtcoll.all_gather_matmul(x, x.T.to("meta"))),
            (ValueError, "3", lambda: jtcoll.matmul_reduce_scatter(x.T, x)),
            (ValueError, "one shape", lambda: norm(x, x[:1], x[0])),
            (TypeError, "real floats", lambda: norm(x.int(), x, x[0])),
            (ValueError, "eps must", lambda: norm(x, x, x[0], eps=-1)),
        ):
            with self.assertRaisesRegex(error, message):
                call()


class KernelsTest(fused_cases.Checks, testing.MultiProcessTestCase):
    world_size = 3
    backend = "mosaic"

    def function(self, name):
        return functools.partial(getattr(jtcoll, name), group=self.use_kernels())

    @parameterized.parameters(*NAMES)
    def test_it_is_right_and_has_no_race(self, name):
        self.enter_context(mock.patch.dict(os.environ, JTCOLL_CHECK_RACES="1"))
        function = self.function(name)
        with self.assertRuns(name, "one kernel"):
            if "norm" in name:
                self.check(name, function, (5,), 4100, None, torch.bfloat16)
                self.check(name, function, (), 7, None, torch.float32, frozen=[0])
            else:
                self.check(name, function, (2, 96), 384, 128, torch.float16, frozen=[1])

    @parameterized.parameters(*NAMES)
    def test_compiled_and_with_shapes_that_no_kernel_fits(self, name):
        function = self.function(name)
        compiled = torch.compile(lambda *a: function(*a), backend="aot_eager", fullgraph=True)
        with self.assertRuns(name, "one kernel"):
            self.check(name, compiled, (128,), 64, 256, torch.float16)
        for each in (function, compiled):
            with self.assertRuns(name, "separate calls"):
                self.check(name, each, (2,), 8200, 3, torch.float32)

    @parameterized.parameters(*NAMES)
    def test_transforms_and_second_derivatives(self, name):
        function = self.function(name)
        own = [
            each.requires_grad_() for each in self.operands(name, (2,), 3, 4)[jtcoll.world().rank]
        ]

        def loss(*operands):
            return sum((each**3).sum() for each in as_tuple(function(*operands)))

        [first] = torch.autograd.grad(loss(*own), own[0], create_graph=True)
        second = torch.func.grad(lambda *a: torch.func.grad(loss)(*a).square().sum())(*own)
        torch.testing.assert_close(torch.autograd.grad(first.square().sum(), own[0])[0], second)

    @parameterized.parameters(all_gather_matmul, matmul_reduce_scatter)
    def test_a_matmul_needs_its_waits(self, kernel):
        x, w = torch.ones(192, 64).half(), torch.ones(64, 128).half()
        real = plgpu.wait_smem_to_gmem

        def run():
            mosaic.torch_kernel(lambda *a: kernel(*a), mesh={"ranks": 3}, check_races=True)(x, w)

        run()
        for module, name, replacement in (
            (pl, "semaphore_wait", lambda *_, **__: None),
            (plgpu, "wait_smem_to_gmem", lambda n, **_: real(n, wait_read_only=True)),
        ):
            with mock.patch.object(module, name, replacement), self.assertRaises(mosaic.RaceError):
                run()


class CompiledTest(mock_gpu.TestCase):
    def spilled_bytes(self, module):
        return int(re.search(r"(\d+) bytes spill stores", module.ptxas_log)[1])

    @parameterized.parameters((all_gather_matmul, 1024), (matmul_reduce_scatter, 4096))
    def test_a_matmul_for_four_ranks(self, kernel, rows):
        types = [
            jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((rows, 4096), (4096, 4096))
        ]
        mosaic.check_compiles(mosaic.torch_kernel(kernel, mesh={"ranks": 4}), *types)
        module = mock_gpu.driver.take_compiled()
        self.assertLessEqual(self.spilled_bytes(module), 64)  # JAX's own spills a few too.
        for instruction in ("wgmma.mma_async", "cp.async.bulk.tensor"):
            self.assertIn(instruction, module.ptx)

    @parameterized.parameters(torch.bfloat16, torch.float16, torch.float32)
    def test_the_norm_for_eight_ranks(self, dtype):
        compiled_test.full_size_team(8).load(all_reduce_rms_norm.build, dtype, 1e-6)
        self.assertEqual(self.spilled_bytes(mock_gpu.driver.modules[-1]), 0)

    @parameterized.parameters(100, 2100, 4096)  # Part of a tile, more than one, and exactly two.
    def test_the_norm_simulated(self, width):
        teams, _ = compiled_test.make_teams(2)
        mock_gpu.driver.simulate = True
        torch.manual_seed(0)
        operands = [[*torch.randn(2, 3, width), torch.randn(width)] for _ in teams]

        def run(rank):
            own = [*map(mock_gpu.cuda, operands[rank])]
            return tuple(map(torch.clone, mosaic_fused.rms_norm(teams[rank], own, 1e-6)))

        expected = fused_cases.reference("all_reduce_rms_norm", operands)
        torch.testing.assert_close(mock_gpu.on_threads(2, run), expected)


if __name__ == "__main__":
    testing.main()
