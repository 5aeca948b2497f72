"""torch_kernel on CUDA tensors, through JAX's real plugin into a mock driver. Not a GPU run."""

import os
import pathlib
import runpy
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import torch
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import jtcoll
from jtcoll import mosaic
from jtcoll.mosaic._arguments import Arguments
from jtcoll.mosaic._cuda import driver
from jtcoll_kernels.mosaic.support import emit
from tests.mosaic import low_level_kernels, mesh_kernels, mock_gpu
from tests.mosaic.mock_gpu import cuda

F32 = jax.ShapeDtypeStruct((2, 256), jnp.float32)
EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "ring_all_gather.py"


def subtract(x, y, out):
    row = lax.axis_index("row")
    out[row] = x[row] - y[row]


def make(body, **options):
    return mosaic.torch_kernel(plgpu.kernel(body, **options))


def make_subtract():
    return make(subtract, out_type=F32, grid=(2,), grid_names=("row",))


def counters(count):
    return cuda(torch.zeros(count, dtype=torch.int32))


class LauncherTest(mock_gpu.TestCase):
    def test_passes_the_stream_grid_and_pointers_and_never_waits(self):
        driver, kernel = mock_gpu.driver, make_subtract()
        modules, synchronizations = len(driver.modules), driver.synchronizations
        for stream in (0, 0x7F00_1234_5678):
            x, y = cuda(torch.randn(2, 256)), cuda(torch.randn(2, 256))
            with mock_gpu.stream(stream):
                out = kernel(x, y)
            launch = driver.launches.pop()
            self.assertEqual(launch[1:4], (stream, (2, 1, 1), (128, 1, 1)))
            self.assertCountEqual(launch.parameters, [each.data_ptr() for each in (x, y, out)])
            self.assertEqual((out.device, out.shape, out.dtype), (x.device, x.shape, x.dtype))
        self.assertEmpty(driver.launches)
        self.assertLen(driver.modules, modules + 1)
        self.assertEqual(driver.synchronizations, synchronizations)

    def test_each_pointer_reaches_its_own_ref_from_any_thread(self):
        mock_gpu.driver.simulate = True
        kernel, x, y = make_subtract(), torch.randn(2, 256), torch.randn(2, 256)
        for out in mock_gpu.on_threads(2, lambda _: kernel(cuda(x), cuda(y))):
            self.assertTrue(torch.equal(out, x - y))

    def test_compiles_again_for_a_new_signature(self):
        kernel, before = make(lambda x: x.set(x[...] * 2)), len(mock_gpu.driver.modules)
        for shape, dtype in [(128, torch.float32), (256, torch.float32), (128, torch.int32)] * 2:
            self.assertEqual(kernel(cuda(torch.ones(shape, dtype=dtype))), ())
        self.assertLen(mock_gpu.driver.modules, before + 3)
        self.assertLen(mock_gpu.driver.launches, 6)

    def test_a_repeated_call_is_told_from_those_like_it_and_marks_what_it_writes(self):
        def scale(factor, x, offset=0):
            factor = {"1": 3, True: 5}[factor] if type(factor) is not int else factor
            x = x[0] if isinstance(x, list) else x
            body = lambda ref: ref.set(ref[...] * factor + offset)  # noqa: E731
            plgpu.kernel(body, out_type=())(x)

        mock_gpu.driver.simulate = True
        kernel, x = mosaic.torch_kernel(scale), cuda(torch.ones(128))
        for _ in range(2):
            for call, expected in (
                (lambda: kernel(2, x, offset=7), 9),
                (lambda: kernel(2, x), 2),
                (lambda: kernel(2, [x], 1), 3),
                (lambda: kernel(1, x), 1),
                (lambda: kernel(True, x), 5),
                (lambda: kernel("1", x), 3),
            ):
                version = x.fill_(1)._version
                call()
                self.assertEqual((x.unique().tolist(), x._version), ([expected], version + 1))
        with mock.patch.object(Arguments, "flatten", side_effect=AssertionError):
            kernel(2, x)

    @parameterized.parameters("Lane", "Warpgroup")
    def test_signal_wait_and_barrier(self, semantics):
        def body(own, others, amount):
            mosaic.signal(own.at[1], amount[0])
            mosaic.wait(own.at[1], 2)
            mosaic.barrier([others], 0)

        mock_gpu.driver.simulate = True
        params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics[semantics])
        own = counters(2)
        make(body, compiler_params=params)(own, counters(1), cuda(torch.tensor([5]).int()))
        mosaic.synchronize()
        self.assertEqual(own.tolist(), [0, 3])

    def test_a_timeout_is_raised_once_by_synchronize_or_the_next_launch(self):
        mock_gpu.driver.simulate = True
        kernel = make(lambda own: mosaic.wait(own.at[0], timeout=0.01))
        for report in (mosaic.synchronize, lambda: kernel(counters(1))):
            kernel(counters(1))
            with self.assertRaisesRegex(jtcoll.WaitTimeoutError, "cuda:0 timed out"):
                report()
            mosaic.synchronize()
        own = counters(1)
        threading.Timer(0.3, own.fill_, (1,)).start()
        make(lambda own: mosaic.wait(own.at[0], timeout=60))(own)  # It has not been stopped.
        mosaic.synchronize()

    def test_a_timeout_traps_if_other_warpgroups_could_be_waiting(self):
        def body(own):
            mosaic.wait(own.at[0], timeout=0.01)

        mock_gpu.driver.simulate = True
        make(body, num_threads=2, thread_name="thread")(counters(1))
        with self.assertRaises(mock_gpu.ptx_simulator.Trap):
            mock_gpu.driver.check()
        with self.assertRaises(jtcoll.WaitTimeoutError):
            mosaic.synchronize()

    def test_pallas_semaphores_get_a_zeroed_buffer_of_their_full_size(self):
        def body(out):
            pl.semaphore_signal(pl.get_global(plgpu.SemaphoreType.REGULAR((64,))).at[63])
            out[...] = jnp.zeros(F32.shape, F32.dtype)

        with mock.patch.object(torch, "zeros", wraps=torch.zeros) as zeros:
            out = mosaic.torch_kernel(plgpu.kernel(body, out_type=F32), device="cuda")()
        zeros.assert_called_once_with((64,), dtype=torch.int32, device=mock_gpu.DEVICE)
        self.assertIn(out.data_ptr(), mock_gpu.driver.launches[0].parameters)

    def test_each_warp_of_a_warp_mesh_signals_and_waits_for_itself(self):
        mock_gpu.driver.simulate = True
        own = counters(4)
        mosaic.torch_kernel(mesh_kernels.signal_from_each_warp)(own)
        mosaic.synchronize()
        self.assertEqual(own.tolist(), [1, 0, 3, 4])

    @parameterized.parameters(
        ("Lane", torch.int32, -(2**31) + 0x1234567), ("Warpgroup", torch.float32, -1.7)
    )
    def test_poll_gives_every_lane_the_value_that_ends_it(self, semantics, dtype, value):
        def body(flag, out):
            seen = mosaic.poll(flag.at[0], lambda value: value < 0, timeout=60)
            out[...] = jnp.full(128, seen)

        mock_gpu.driver.simulate = True
        flag, out = cuda(torch.zeros(1, dtype=dtype)), cuda(torch.zeros(128, dtype=dtype))
        params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics[semantics])
        kernel = make(body, compiler_params=params)
        kernel(cuda(torch.full((1,), -1, dtype=dtype)), out)  # Compiles it.
        threading.Timer(0.2, flag.fill_, (5,)).start()
        threading.Timer(0.5, flag.fill_, (value,)).start()
        kernel(flag, out)
        mosaic.synchronize()
        self.assertTrue(torch.equal(out, torch.full((128,), value, dtype=dtype)))

    def test_a_poll_times_out_even_if_its_value_keeps_changing(self):
        mock_gpu.driver.simulate = True
        flag, done = counters(1), threading.Event()

        def count():
            while not done.wait(1e-4):
                flag.add_(1)

        threading.Thread(target=count).start()
        self.addCleanup(done.set)
        make(lambda flag: (mosaic.poll(flag.at[0], -1, timeout=0.2), None)[1])(flag)
        with self.assertRaises(jtcoll.WaitTimeoutError):
            mosaic.synchronize()

    def test_a_load_in_a_loop_reads_memory_each_time(self):
        def body(flag):
            lax.while_loop(lambda seen: seen == 0, lambda _: mosaic.load(flag.at[0]), jnp.int32(0))
            mosaic.store(flag.at[1], 9)

        mock_gpu.driver.simulate = True
        kernel, flag = make(body), counters(2)
        kernel(counters(2).fill_(1))  # Compiles it.
        threading.Timer(0.2, flag[:1].fill_, (1,)).start()
        kernel(flag)
        self.assertEqual(flag.tolist(), [1, 9])

    def test_one_module_serves_every_value_of_a_scalar(self):
        mock_gpu.driver.simulate = True
        kernel = make(lambda x, factor: x.set(x[...] * factor[...]))
        x, before = cuda(torch.ones(128)), len(mock_gpu.driver.modules)
        for factor in (0.5, 3.0, -2.0):
            kernel(x, mosaic.scalar(factor))
        self.assertEqual(x.unique().tolist(), [-3])
        self.assertLen(mock_gpu.driver.modules, before + 1)

    def test_the_example(self):
        kernel, size = runpy.run_path(str(EXAMPLE))["ring_kernel"], 3
        mock_gpu.driver.simulate = True
        inputs = torch.randn(size, 1024)
        rows = [cuda(torch.zeros(size, 1024)) for _ in range(size)]
        all_counters = [counters(4).view(2, 2) for _ in range(size)]

        def run(rank):
            right = rows[(rank + 1) % size]
            return kernel(cuda(inputs[rank]), rows[rank], right, all_counters, rank=rank)

        for out in mock_gpu.on_threads(size, run):
            self.assertTrue(torch.equal(out, inputs))
        mosaic.synchronize()

    def test_a_low_level_kernel_returns_its_inout_argument(self):
        mock_gpu.driver.simulate = True
        own = counters(1)
        [result] = mosaic.torch_kernel(low_level_kernels.increment())(own)
        self.assertIs(result, own)
        self.assertEqual(own.item(), 1)


class RefusalTest(mock_gpu.TestCase):
    def test_bad_tensors_are_refused_before_any_launch(self):
        kernel, good = make_subtract(), cuda(torch.ones(2, 256))
        kernel(good, good)
        for bad, problem in (
            (torch.ones(2, 256), "is on cpu, but the kernel runs on cuda:0"),
            (cuda(torch.ones(256, 2)).T, "not contiguous"),
            (cuda(torch.ones(516))[4:].view(2, 256), "16 bytes past a 256-byte boundary"),
        ):
            with self.assertRaisesRegex(ValueError, rf"args\[1\] .*{problem}"):
                kernel(good, bad)
        self.assertLen(mock_gpu.driver.launches, 1)

    def test_a_good_call_does_not_let_a_bad_tensor_of_its_shape_through(self):
        kernel, x = make_subtract(), cuda(torch.ones(2, 256))
        weight = cuda(x).requires_grad_()
        with torch.no_grad():
            kernel(x, weight)
        for message, bad in (
            ("requires a gradient", weight),
            ("is on cpu", torch.ones(2, 256)),
            ("not contiguous", cuda(torch.ones(256, 2)).T),
            ("past a 256-byte", cuda(torch.ones(513))[1:].view(2, 256)),
            ("negated", x._neg_view()),
        ):
            with self.assertRaisesRegex(ValueError, message):
                kernel(x, bad)
        self.assertLen(mock_gpu.driver.launches, 1)

    def test_a_function_must_be_exactly_one_kernel(self):
        kernel, x = plgpu.kernel(lambda x, out: out.set(x[...]), out_type=F32), torch.ones(2, 256)
        for function, problem in (
            (lambda x: kernel(-x), "also runs stablehlo.negate"),
            (lambda x: kernel(kernel(x)), "launches several"),
            (lambda x: x, "launches none"),
        ):
            with self.assertRaisesRegex(ValueError, problem):
                mosaic.torch_kernel(function)(cuda(x))

    def test_a_compile_failure_carries_its_message(self):
        @plgpu.inline_mgpu()
        def bad_instruction(_):
            emit.ptx("frobnicate.b32 {x};", x=emit.i32(1))

        with self.assertRaisesRegex(jtcoll.JtcollError, "(?s)Could not compile.*frobnicate"):
            make(lambda own: bad_instruction())(counters(1))

    def test_a_failure_to_load_says_what_to_check(self):
        if jax.__version_info__ < (0, 11):
            self.skipTest("Before 0.11, the plugin aborts the process if a module does not load.")
        mock_gpu.driver.can_load = False
        with self.assertRaisesRegex(jtcoll.JtcollError, "compiles under XLA.*driver"):
            make(lambda own: mosaic.signal(own.at[0]))(counters(1))

    def test_kernels_that_need_nvshmem_compile_and_say_how_to_start_it(self):
        if not os.environ.get("MOSAIC_GPU_NVSHMEM_BC_PATH"):
            self.skipTest("This needs the package nvidia-nvshmem-cu13.")
        for build, args in (
            (low_level_kernels.device_id, ()),
            (low_level_kernels.remote_semaphore, (counters(1),)),
        ):
            with self.assertRaisesRegex(jtcoll.JtcollError, "init_nvshmem"):
                mosaic.torch_kernel(build(), device="cuda")(*args)
            ptx, log = mock_gpu.driver.take_compiled()
            self.assertIn("nvshmem", ptx)
            self.assertRegex(log, "(?s)sm_90a.* 0 bytes spill stores")

    def test_an_older_gpu_is_refused(self):
        with self.assertRaisesRegex(jtcoll.JtcollError, r"sm_90.* cuda:1 is sm_80"):
            driver.gpu(1)


if __name__ == "__main__":
    absltest.main()
