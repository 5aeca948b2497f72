"""How a jitted function's later runs start: from JAX's C++, or with no wait for a GPU."""

import concurrent.futures
import contextlib
import dataclasses
import gc
import os
import signal
import sys
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from absl.testing import parameterized
from jax import P, lax
from jax._src import dispatch
from jax.experimental import buffer_callback

import jtcoll
from jtcoll import testing
from jtcoll._compat import jax_primitives, torch_tracing
from jtcoll._group import group as group_module
from jtcoll._ops.programs import callbacks, fast_dispatch, inline, lowering, queued, supervision
from tests.faults.jobs import raised_by
from tests.jax_ops.jit_faults_test import PROGRAMS, large, small, wait_until_called


def starts_in_python(run, *arguments):
    """Whether a function's later runs do."""
    run(*arguments), run(*arguments)
    with mock.patch.object(supervision, "uses_in", wraps=supervision.uses_in) as watched:
        run(*arguments)
    return watched.called


def until_large(x):
    return lax.while_loop(lambda x: x[0] < 10, lambda x: 2 * x, small(x))


def with_callback(x):
    jax.debug.callback(lambda: None)
    return small(x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Positive:
    value: jax.Array

    def __post_init__(self):
        if isinstance(self.value, jax.Array) and not isinstance(self.value, jax.core.Tracer):
            assert self.value.min() > 0


class Ranks(metaclass=parameterized.TestGeneratorMetaclass):
    world_size = 2

    def setUp(self):
        self.rank = jtcoll.world().rank
        self.x = jnp.full(2, self.rank + 1.0)

    def new_group(self):
        group = jtcoll.world().split(0)
        self.addCleanup(group.close)
        return group

    def warmed_up(self, program, group):
        run = jax.jit(lambda x: program(x, group))
        run(self.x), run(self.x)
        return run

    def on_a_mesh(self, program):
        """Returns `program` under shard_map, and what makes its argument from this rank's part."""
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
        sharding = jax.NamedSharding(mesh, P("x"))
        mapped = jax.shard_map(lambda x: program(x, "x"), mesh=mesh, in_specs=P("x"), out_specs=P())
        return jax.jit(mapped), lambda x: jax.make_array_from_single_device_arrays(
            (4,), sharding, [x]
        )


class Threads(Ranks):
    def test_more_threads_than_cores_each_with_a_group(self):
        groups = [self.new_group() for _ in range(2 * len(os.sched_getaffinity(0)) + 2)][:10]
        runs = [self.warmed_up(large, group) for group in groups]
        # The ranks start them in opposite orders, so the first calls all wait for the last ones.
        with concurrent.futures.ThreadPoolExecutor(len(runs)) as pool:
            results = []
            for run in runs[:: 1 - 2 * self.rank]:
                results.append(pool.submit(run, self.x))
                concurrent.futures.wait(results[-1:], 0.05)
            self.assertEqual([each.result().tolist() for each in results], [[3, 3]] * len(runs))

    def test_thread_with_a_mesh_and_an_argument_that_is_not_ready(self):
        run = self.warmed_up(large, self.new_group())
        mesh = jax.sharding.Mesh(np.array(jax.local_devices()), ("x",))
        slowly = jax.jit(
            lambda x: x + 0 * jnp.linalg.matrix_power(jnp.eye(512) * x[0] / 2, 8)[0, 0]
        )

        def in_thread():
            x = slowly(self.x)
            with jax.set_mesh(mesh):
                return run(x).tolist()

        inline._host_callback.cache_clear()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            self.assertEqual(pool.submit(in_thread).result(), [3, 3])


class FastDispatchTest(Threads, testing.MultiProcessTestCase):
    def test_a_waiting_thread_takes_one_of_the_places_for_xlas_programs(self):
        count = 31
        everyone = threading.Barrier(count, timeout=60)
        meet = jax.jit(lambda: jax.pure_callback(lambda: everyone.wait() >= 0, np.False_))
        meet = meet.lower().compile()
        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            self.assertTrue(all(pool.map(inline.call, [meet] * count)))

    def test_admits_only_programs_that_cannot_notice_a_fault(self):
        def scanned(x):
            return lax.scan(lambda x, _: (small(x), None), x, length=5)[0]

        for program in (*PROGRAMS, scanned, lambda x: jtcoll.barrier(), until_large, with_callback):
            slow = program in (until_large, with_callback)
            self.assertEqual(starts_in_python(jax.jit(program), self.x), slow, program)

    def test_refused_program_is_read_once(self):
        run = self.warmed_up(lambda x, _: until_large(x), None)
        with mock.patch.object(fast_dispatch, "notices_zeros") as read:
            run(self.x)
        read.assert_not_called()

    def test_pytrees_donation_and_unused_arguments(self):
        def step(unused, tree):
            return {"sum": small(tree["x"]), "rest": (tree["key"], None)}

        run, key = jax.jit(step, donate_argnums=1), jax.random.key(1)
        for i in range(3):
            result = run(self.x, {"x": self.x * i, "key": jax.random.key(1)})
            self.assertEqual(result["sum"].tolist(), [3 * i] * 2)
            self.assertEqual(result["rest"], (key, None))

    def test_along_the_axes_of_a_mesh(self):
        def gather(x):
            return jtcoll.all_gather(x, group="x")

        def with_psum(x):
            return lax.psum(gather(x), "x")

        for order, program, expected, slow in (
            (1, gather, [1, 1, 2, 2], False),
            (-1, gather, [2, 2, 1, 1], True),
            (1, with_psum, [2, 2, 4, 4], True),
        ):
            mesh = jax.sharding.Mesh(np.array(jax.devices()[::order]), ("x",))
            sharding = jax.NamedSharding(mesh, P("x"))
            x = jax.make_array_from_single_device_arrays((4,), sharding, [self.x])
            run = jax.jit(jax.shard_map(program, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
            self.assertEqual(starts_in_python(run, x), slow)
            self.assertEqual(run(x).addressable_data(0).tolist(), expected)

    @parameterized.parameters(*PROGRAMS)
    def test_fault_has_its_type_and_skips_the_later_calls(self, program):
        first, second = self.new_group(), self.new_group()
        run = self.warmed_up(lambda x, _: (program(x, first), small(x, second)), None)
        error = raised_by(run, self.x) if self.rank else raised_by(jtcoll.barrier, group=first)
        self.assertIsInstance(error, jtcoll.MismatchError)
        self.assertEqual(run(self.x)[1].tolist(), [3, 3])
        jtcoll.barrier()
        first.close()
        self.assertRegex(str(raised_by(run, self.x)), "This group is closed")

    @parameterized.parameters(small, large)
    def test_no_pytree_node_sees_the_results_of_a_faulted_run(self, program):
        group = self.new_group()
        run = self.warmed_up(lambda x, group: Positive(program(x, group)), group)
        error = raised_by(run, self.x) if self.rank else raised_by(jtcoll.barrier, group=group)
        self.assertIsInstance(error, jtcoll.MismatchError)
        self.assertEqual(run(self.x).value.tolist(), [3, 3])

    def test_no_python_runs_between_the_start_and_the_wait(self):
        """A KeyboardInterrupt can come out of any Python frame, and would skip the wait."""
        run, frames = self.warmed_up(large, self.new_group()), []
        run(self.x)
        gc.disable()
        self.addCleanup(gc.enable)
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
        try:
            run(self.x)
        finally:
            sys.setprofile(None)
        self.assertEqual(frames, [])

    @parameterized.parameters(*PROGRAMS)
    def test_ctrl_c(self, program):
        group = self.new_group()
        run = self.warmed_up(program, group)

        def interrupt(before):
            while group._executor.last_number() == before:
                threading.Event().wait(0.005)
            os.kill(os.getpid(), signal.SIGINT)

        if self.rank == 0:
            self.addCleanup(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
            signal.signal(signal.SIGINT, signal.default_int_handler)
        run(self.x)
        self.warmed_up(small, group)  # A run that Python starts takes note of the new handler.
        if self.rank == 0:
            threading.Thread(target=interrupt, args=(group._executor.last_number(),)).start()
            self.assertIsInstance(raised_by(run, self.x), KeyboardInterrupt)
        jtcoll.barrier()
        self.assertRegex(str(raised_by(run, self.x)), "Rank 0 (aborted|was interrupted)")

    def test_second_thread_is_refused_and_the_first_goes_on(self):
        group = self.new_group()
        run = self.warmed_up(small, group)
        before = group._executor.last_number()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            if self.rank == 0:
                first = pool.submit(run, self.x)
                while group._executor.last_number() == before:
                    threading.Event().wait(0.005)
                self.assertRegex(str(raised_by(run, self.x)), "Another thread")
            jtcoll.barrier()
            self.assertEqual((first.result() if self.rank == 0 else run(self.x)).tolist(), [3, 3])


class GlooThreadsTest(Threads, testing.MultiProcessTestCase):
    backend = "gloo"


class QueuedOnTheCallersThreadTest(Ranks, testing.MultiProcessTestCase):
    """The route for NCCL and Mosaic, on CPU buffers. It is no evidence about a GPU.

    XLA makes these callbacks before the function returns, as it usually does on a GPU.
    """

    backend = "gloo"

    def setUp(self):
        super().setUp()
        run_on_gpu, context = callbacks.run_on_gpu, mock.Mock(stream=0)

        def with_a_stream(action, key, count, _, *buffers):
            run_on_gpu(action, key, count, context, *buffers)

        self.enter_context(mock.patch.object(lowering, "_only_queues", return_value=True))
        self.enter_context(mock.patch.object(lowering, "_is_on_gpu", return_value=True))
        self.enter_context(mock.patch.object(callbacks, "run_on_gpu", with_a_stream))
        self.enter_context(mock.patch.object(callbacks, "_torch_stream", return_value=None))
        self.enter_context(mock.patch.object(torch.cuda, "current_device", int))
        self.enter_context(mock.patch.object(torch.cuda, "stream", contextlib.nullcontext))

    def test_pytrees_and_gradients(self):
        def loss(x):
            jtcoll.barrier()
            gathered = jtcoll.all_gather({"x": x, "twice": 2 * x})
            return jnp.sum(gathered["x"] * gathered["twice"])

        run = jax.jit(jax.value_and_grad(loss))
        self.assertFalse(starts_in_python(run, self.x))
        value, gradient = run(self.x)
        self.assertEqual((value, gradient.tolist()), (20, (8 * self.x).tolist()))

    def test_along_the_axis_of_a_mesh(self):
        (run, spread), plain = self.on_a_mesh(small), self.warmed_up(small, None)
        x = spread(self.x)
        with jax.set_mesh(x.sharding.mesh):
            self.assertFalse(starts_in_python(run, x))
        for _ in range(4):
            self.assertEqual((run(x).tolist(), plain(self.x).tolist()), ([3, 3], [3, 3]))

    def test_later_runs_start_from_cxx_unless_they_could_notice_a_fault(self):
        for program in (small, large, until_large, with_callback):
            slow = program in (until_large, with_callback)
            self.assertEqual(starts_in_python(jax.jit(program), self.x), slow, program)

    def test_own_callbacks_are_told_from_the_users_in_a_program_for_cuda(self):
        def with_buffer_callback(x):
            return small(buffer_callback.buffer_callback(print, x)(x))

        for program in (small, lambda x: jtcoll.barrier(), with_buffer_callback):
            traced = jax.jit(program).trace(self.x)
            text = traced.lower(lowering_platforms=("cuda",)).as_text("hlo")
            self.assertIn("xla_buffer_python_gpu_callback", text)
            self.assertEqual(fast_dispatch.notices_zeros(text), program is with_buffer_callback)

    def test_fault_has_its_type_and_skips_the_later_calls(self):
        first, second = self.new_group(), self.new_group()
        run = self.warmed_up(lambda x, _: (small(x, first), small(x, second)), None)
        jax.block_until_ready(run(self.x))
        error = raised_by(run, self.x) if self.rank else raised_by(jtcoll.barrier, group=first)
        self.assertIsInstance(error, jtcoll.MismatchError)
        self.assertEqual(jax.block_until_ready(run(self.x))[1].tolist(), [3, 3])
        first.close()
        self.assertRegex(str(raised_by(run, self.x)), "This group is closed")

    @parameterized.parameters((jtcoll.Group, "_run"), (torch_tracing, "from_capsule"))
    def test_ctrl_c_in_a_callback_aborts_the_group(self, owner, name):
        group = self.new_group()
        run = self.warmed_up(small, group)
        jax.block_until_ready(run(self.x))
        jtcoll.barrier()
        if self.rank == 0:
            with mock.patch.object(owner, name, side_effect=KeyboardInterrupt):
                self.assertIsInstance(raised_by(run, self.x), KeyboardInterrupt)
        self.assertRegex(str(raised_by(jtcoll.barrier, group=group)), "Rank 0 aborted")


class LateCallbacks(Ranks):
    """The same route, where the function returns before XLA has made its callbacks."""

    backend = "gloo"

    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(lowering, "_only_queues", return_value=True))
        # On a CPU, XLA runs a program with a host callback before it returns. So declare none.
        # The mock's record of its calls keeps them alive, as XLA does for those that are declared.
        self.enter_context(mock.patch.object(jax_primitives, "attach_callback"))

    def fail_late(self, run, group):
        """Leaves rank 0 with a mismatch that only the results of `run` have shown."""
        go = jtcoll.Semaphore()
        jtcoll.barrier(group=group)
        if self.rank == 0:
            result = run(self.x)
            go.signal(1)
            self.assertRegex(str(raised_by(jax.block_until_ready, result)), "MismatchError")
        else:
            go.wait()
            self.assertIsInstance(raised_by(jtcoll.barrier, group=group), jtcoll.MismatchError)


class QueuedAcrossShutdownTest(LateCallbacks, testing.MultiProcessTestCase):
    def start_again(self):
        jtcoll.shutdown()
        jtcoll.init_from_jax(backend="gloo")

    def test_function_that_first_runs_after_shutdown_gives_no_zeros(self):
        self.warmed_up(small, None)
        compiled = jax.jit(small).lower(self.x).compile()
        self.addCleanup(self.start_again)
        self.addCleanup(dispatch.runtime_tokens.clear)
        jtcoll.shutdown()
        self.assertRegex(str(raised_by(lambda: compiled(self.x).tolist())), "after jtcoll.shutdown")

    def test_exit_waits_for_the_runs_that_cxx_has_started(self):
        run = self.warmed_up(large, self.new_group())
        self.addCleanup(self.start_again)
        results = [run(self.x) for _ in range(20)]
        group_module._at_exit()
        self.assertEqual(results[-1].tolist(), [3, 3])

    @parameterized.parameters(True, False)
    def test_fault_of_the_last_world_does_not_reach_the_next(self, is_default):
        find = (lambda: None) if is_default else self.new_group
        group, go = find(), jtcoll.Semaphore(group=self.new_group())
        run = self.warmed_up(large, group)
        jtcoll.barrier(group=group)
        if self.rank == 0:
            result = run(self.x)
            (group or jtcoll.world()).abort()
            self.assertRegex(str(raised_by(result.tolist)), "aborted")
            go.signal(1)
        else:
            go.wait()
        self.start_again()
        group = find()
        self.assertEqual(jax.jit(lambda x: large(x, group))(self.x).tolist(), [3, 3])


class QueuedOnXlasThreadsTest(LateCallbacks, testing.MultiProcessTestCase):
    def test_runs_on_a_mesh_keep_their_order_with_others(self):
        go, (mapped, spread) = jtcoll.Semaphore(), self.on_a_mesh(small)
        slow, quick = self.warmed_up(large, None), self.warmed_up(small, None)
        self.assertFalse(starts_in_python(mapped, spread(self.x)))
        jtcoll.barrier()
        inputs = [self.x * 10**i for i in range(6)]
        runs = [slow, lambda x: mapped(spread(x)), quick]
        if self.rank == 1:
            go.wait()
        results = [run(x) for run, x in zip(runs * 2, inputs, strict=True)]
        if self.rank == 0:
            go.signal(1)
        self.assertEqual([each.tolist()[0] for each in results], [3 * 10**i for i in range(6)])

    def test_run_that_another_groups_fault_has_stopped_is_reported(self):
        first, second = self.new_group(), self.new_group()
        faulty, stopped = self.warmed_up(large, first), self.warmed_up(large, second)
        jtcoll.barrier(group=second)
        self.fail_late(faulty, first)
        if self.rank == 0:
            error = raised_by(lambda: (stopped(self.x), jtcoll.barrier(group=second)))
            self.assertRegex(str(error), "(?s)may not have made.*MismatchError")
            self.assertIsInstance(raised_by(jtcoll.barrier, group=first), jtcoll.MismatchError)
        self.assertEqual([run(self.x).tolist() for run in (faulty, stopped)], [[3, 3]] * 2)

    def test_late_fault_is_raised_once_by_any_group_of_its_run(self):
        first, second = self.new_group(), self.new_group()
        run = self.warmed_up(lambda x, _: small(large(x, first), second), None)
        self.fail_late(run, first)
        if self.rank == 0:
            self.assertIsInstance(raised_by(jtcoll.barrier, group=second), jtcoll.MismatchError)
        jtcoll.barrier(group=first)
        self.assertEqual(run(self.x).tolist(), [6, 6])

    def test_run_that_waits_leaves_another_groups_fault_to_that_group(self):
        first, second = self.new_group(), self.new_group()
        with mock.patch.object(lowering, "_only_queues", return_value=False):
            waiting = self.warmed_up(small, second)
        self.fail_late(self.warmed_up(large, first), first)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            self.assertEqual(pool.submit(waiting, self.x).result().tolist(), [3, 3])
        if self.rank == 0:
            self.assertIsInstance(raised_by(jtcoll.barrier, group=first), jtcoll.MismatchError)

    def test_runs_that_two_threads_start_at_once_both_come_before_later_ones(self):
        first, second, go = self.new_group(), self.new_group(), jtcoll.Semaphore()
        slow, quick = self.warmed_up(large, first), self.warmed_up(small, first)
        other = self.warmed_up(small, second)
        jtcoll.barrier(group=first), jtcoll.barrier(group=second)
        inputs = [self.x, 10 * self.x]
        if self.rank == 1:
            other(self.x).block_until_ready()
            go.wait()
            results = [slow(inputs[0]), quick(inputs[1])]
        else:
            started, overtaken = threading.Event(), threading.Event()
            leave_running = supervision._leave_running

            def after_a_pause(*arguments):
                started.set()
                overtaken.wait(60)
                leave_running(*arguments)

            with (
                concurrent.futures.ThreadPoolExecutor(1) as pool,
                mock.patch.object(supervision, "_leave_running", after_a_pause),
            ):
                in_thread = pool.submit(other, self.x)
                started.wait(60)
                results = [slow(inputs[0])]
                overtaken.set()
                in_thread.result()
                # XLA's CPU client would keep the order by itself, so the results cannot show it.
                could_overtake = queued.chain_of(self.x.device).alias.is_ready()
                results.append(quick(inputs[1]))
                go.signal(1)
            self.assertFalse(could_overtake)
        self.assertEqual([each.tolist()[0] for each in results], [3, 30])

    @parameterized.parameters(large, until_large)
    def test_runs_that_have_ended_are_forgotten(self, program):
        run = self.warmed_up(lambda x, _: program(x), None)
        for _ in range(20):
            run(self.x).block_until_ready()
        self.assertLessEqual(len(jtcoll.world()._deferred), 2)

    def test_runs_keep_their_order_whichever_way_they_start(self):
        go = jtcoll.Semaphore()
        runs = [self.warmed_up(lambda x, _, f=f: f(x), None) for f in (large, small, until_large)]
        jtcoll.barrier()
        inputs = [self.x * 10**i for i in range(1, 7)]
        if self.rank == 1:
            go.wait()
        results = [run(x) for run, x in zip(runs * 2, inputs, strict=True)]
        if self.rank == 0:
            go.signal(1)
        self.assertEqual([each[0] for each in results], [3 * 10**i for i in range(1, 7)])

    def test_late_fault_fails_the_results_and_is_raised_by_the_next_run(self):
        group, go = self.new_group(), jtcoll.Semaphore()
        run = self.warmed_up(large, group)
        jtcoll.barrier(group=group)
        if self.rank == 0:
            result = run(self.x)
            go.signal(1)
            self.assertRegex(str(raised_by(result.tolist)), "MismatchError")
            error = raised_by(run, self.x)
        else:
            go.wait()
            error = raised_by(jtcoll.barrier, group=group)
        self.assertIsInstance(error, jtcoll.MismatchError)
        self.assertEqual(run(self.x).tolist(), [3, 3])

    def test_returns_before_its_peer_comes_and_keeps_program_order(self):
        group, go = self.new_group(), jtcoll.Semaphore()
        run = self.warmed_up(large, group)
        jtcoll.barrier(group=group)
        inputs = [self.x * 10**i for i in range(3)]
        if self.rank == 1:
            go.wait()
        results = [run(x) for x in inputs]
        if self.rank == 0:
            self.assertFalse(results[0].is_ready())
            go.signal(1)
        eager = jtcoll.all_reduce(torch.full((2,), 1000.0), group=group)
        self.assertEqual([each[0] for each in (*results, eager)], [3, 30, 300, 2000])

    def test_effects_barrier_waits_for_the_runs_that_cxx_has_started(self):
        run = self.warmed_up(large, self.new_group())
        self.assertFalse(starts_in_python(run, self.x))
        jax.effects_barrier()
        results = [run(self.x) for _ in range(20)]
        jax.effects_barrier()
        self.assertTrue(results[-2].is_ready())  # The last may lag behind its token.

    def test_donation_and_cleared_caches_with_runs_pending(self):
        run, x = jax.jit(large, donate_argnums=0), self.x + 0
        for step in range(10):
            x = run(x)
            if step == 4:
                jax.clear_caches()
        self.assertEqual(x.tolist(), [3 * 2**9] * 2)

    def test_close_waits_for_the_run(self):
        group = self.new_group()
        run = self.warmed_up(large, group)
        results = [run(self.x) for _ in range(3)]
        group.close()
        self.assertEqual(results[-1].tolist(), [3, 3])

    def test_run_that_cannot_start_leaves_the_earlier_ones_going(self):
        group, go = self.new_group(), jtcoll.Semaphore()
        run, deleted = self.warmed_up(large, group), self.x + 0
        jtcoll.barrier(group=group)
        deleted.delete()
        if self.rank == 1:
            go.wait()
        results = [run(self.x) for _ in range(2)]
        if self.rank == 0:
            self.assertRegex(str(raised_by(run, deleted)), "deleted")
            go.signal(1)
        self.assertEqual(results[-1].tolist(), [3, 3])

    def test_late_fault_is_raised_by_the_next_call(self):
        group, go = self.new_group(), jtcoll.Semaphore()
        run = self.warmed_up(large, group)
        jtcoll.barrier(group=group)
        if self.rank == 0:
            run(self.x)
            wait_until_called(group)
            go.signal(1)
        else:
            go.wait()
        self.assertIsInstance(raised_by(jtcoll.barrier, group=group), jtcoll.MismatchError)
        self.assertEqual(run(self.x).tolist(), [3, 3])
        jax.effects_barrier()


if __name__ == "__main__":
    testing.main()
