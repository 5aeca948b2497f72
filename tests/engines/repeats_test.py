"""Calls that the shortcut recognises, and so keeps from `Engine.run`.

NCCL's engine runs here over gloo, on CPU tensors. That says nothing of a GPU.
"""

import threading
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import jtcoll
from jtcoll import testing
from jtcoll._compat import cuda_graphs
from jtcoll._control.channel import Channel
from jtcoll._engines import registry, torch_wire
from jtcoll._group import executor
from tests.conformance import cases, reference
from tests.conformance.gloo_test import nccl_engine_on_gloo


class RepeatsTest(testing.MultiProcessTestCase):
    world_size = 2
    backend = "gloo"

    def setUp(self):
        super().setUp()
        with mock.patch.object(registry, "create_engine", nccl_engine_on_gloo):
            self.group = jtcoll.world().split(0)
        self.addCleanup(self.group.close)
        self.rank, self.engine = self.group.rank, self.group._executor._engines[torch.device("cpu")]
        self.slow = self.enter_context(mock.patch.object(self.engine, "run", wraps=self.engine.run))
        self.x = torch.ones(4)
        self.reduce(self.x)
        self.reduce(torch.ones(4), out=None)
        self.slow.reset_mock()
        self.x.fill_(1)

    def reduce(self, x, **options):
        return jtcoll.all_reduce(x, group=self.group, **{"out": x} | options)

    def check(self, collective, shape, dtype, seed, **arguments):
        inputs = [reference.random_tensor(shape, dtype, seed + rank) for rank in range(2)]
        actual = getattr(jtcoll, collective)(inputs[self.rank], group=self.group, **arguments)
        expected = reference.result(collective, inputs, self.rank, **arguments)
        self.assertEqual((actual.shape, actual.dtype), (expected.shape, dtype))
        self.assertTrue(torch.equal(*map(reference.raw_bytes, (actual, expected))), collective)

    def test_each_call_is_told_from_those_like_it(self):
        calls = [(name, cases.plain_arguments(name, 2)) for name in cases.COLLECTIVES]
        calls += [("broadcast", {"root": root}) for root in range(2)]
        calls += [("permute", {"pairs": [pair]}) for pair in ((0, 1), (1, 0))]
        calls += [("all_reduce", {"op": "prod"})]
        for seed in (0, 2):
            self.slow.reset_mock()
            for collective, arguments in calls:
                for shape in ((2, 6), (6, 2), (12,)):
                    for dtype in (torch.float32, torch.int32):
                        self.check(collective, shape, dtype, seed, **arguments)
        self.slow.assert_not_called()
        self.check("all_gather", (2, 6), torch.float32, 0, axis=1)
        self.check("all_to_all", (2, 6), torch.float32, 0, split_axis=1, concat_axis=0)

    def test_exact_false_and_torchs_ops_are_repeated_too(self):
        for _ in range(3):
            self.reduce(self.x, exact=False)
            self.reduce(self.x, op=dist.ReduceOp.SUM)
        self.assertEqual((self.x.tolist(), self.slow.call_count), ([64] * 4, 1))

    def test_one_rank_may_repeat_while_the_other_does_not(self):
        x = self.x if self.rank else torch.ones(8)[::2]
        self.assertEqual(self.reduce(x).tolist(), [2] * 4)
        self.assertEqual(self.slow.call_count, 1 - self.rank)

    def test_a_good_call_lets_no_bad_output_through(self):
        for message, out in (
            ("must have shape", torch.ones(5)),
            ("must have shape", torch.ones(2, 2)),
            ("must have shape", torch.ones(4, dtype=torch.int32)),
            ("requires grad", torch.ones(4, requires_grad=True)),
            ("is on meta", torch.ones(4, device="meta")),
            ("memory|overlap", torch.ones(1).expand(4)),
        ):
            with self.assertRaisesRegex(ValueError, message):
                self.reduce(self.x, out=out)

    def test_an_output_may_overlap_the_input_or_be_an_inference_tensor(self):
        memory = torch.arange(6.0)
        self.assertEqual(self.reduce(memory[:4], out=memory[2:]).tolist(), [0, 2, 4, 6])
        self.slow.assert_called_once()
        with torch.inference_mode():
            out = torch.empty(4)
        self.assertEqual(self.reduce(self.x, out=out).tolist(), [2] * 4)
        self.slow.assert_called_once()

    def test_autograd_notices_the_write(self):
        product = torch.ones(4, requires_grad=True) * self.x
        self.reduce(self.x)
        self.slow.assert_not_called()
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            product.sum().backward()

    def test_gradients_transforms_modes_and_the_profiler_see_the_call(self):
        x = torch.ones(4, requires_grad=True)
        self.reduce(x, out=None).sum().backward()
        self.assertEqual(x.grad.tolist(), [2] * 4)
        gradient = torch.func.grad(lambda w: (w * self.reduce(self.x, out=None)).sum())(self.x)
        self.assertEqual(gradient.tolist(), [2] * 4)
        seen = []

        class Mode(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                seen.append(function.namespace)
                return function(*args, **kwargs or {})

        with Mode():
            self.reduce(self.x, out=None)
        self.assertIn("jtcoll", seen)
        with torch.profiler.profile() as profile:
            self.reduce(self.x)
        self.assertIn("jtcoll::all_reduce", [event.name for event in profile.events()])
        self.assertEqual(self.slow.call_count, 5)

    def test_it_waits_for_an_asynchronous_call_and_then_repeats_again(self):
        work = self.reduce(self.x, op="prod", async_op=True)
        if self.rank:
            work.wait()
        self.assertEqual([self.reduce(self.x)[0].item() for _ in range(2)], [2, 4])
        self.assertEqual(self.slow.call_count, 2)

    def test_it_waits_for_a_compiled_program(self):
        finish = mock.Mock(return_value=True)
        self.group._defer(finish)
        self.reduce(self.x)
        finish.assert_called_once()

    def test_it_is_counted_as_any_call_is(self):
        activity, numbers = self.group._channel._activity, self.group._executor.last_number
        before = activity.progress, numbers()
        self.reduce(self.x)
        self.slow.assert_not_called()
        self.assertEqual((activity.progress, numbers()), (before[0] + 2, before[1] + 1))

    def test_a_second_thread_is_refused(self):
        errors = []

        def intrude():
            with self.assertRaisesRegex(jtcoll.JtcollError, "thread") as raised:
                self.reduce(self.x)
            errors.append(raised.exception)

        def while_in_the_call(_):
            thread = threading.Thread(target=intrude)
            thread.start()
            thread.join()

        with mock.patch.object(Channel, "check_peers", while_in_the_call):
            self.reduce(self.x)
        self.assertLen(errors, 1)
        self.assertEqual(self.x.tolist(), [2] * 4)

    def test_a_failed_or_closed_group_is_refused(self):
        jtcoll.barrier()
        if self.rank:
            self.group._membership.abort()
        jtcoll.barrier()
        with self.assertRaisesRegex(jtcoll.JtcollError, "aborted"):
            self.reduce(self.x)
        self.group.close()
        with self.assertRaisesRegex(jtcoll.JtcollError, "closed"):
            self.reduce(self.x)

    def test_an_error_in_the_backend_fails_the_group(self):
        jtcoll.barrier()
        if self.rank:
            with (
                mock.patch.object(torch_wire.TorchWire, "all_reduce", side_effect=OSError),
                self.assertRaises(OSError),
            ):
                self.reduce(self.x)
        jtcoll.barrier()
        with self.assertRaisesRegex(jtcoll.JtcollError, "Rank 1 was interrupted in all_reduce"):
            self.reduce(self.x)

    def test_a_capture_is_noted(self):
        with mock.patch.object(cuda_graphs, "is_capturing", return_value=True):
            self.reduce(self.x)
        self.slow.assert_not_called()
        self.assertTrue(self.engine._was_captured)
        self.engine._was_captured = False  # Closing would otherwise wait for a GPU.

    def test_changing_shapes_fill_no_memory(self):
        with mock.patch.object(executor, "_MOST_REPEATS", 3):
            for length in range(1, 9):
                self.reduce(torch.ones(length))
                self.assertBetween(len(self.group._repeats), 1, 3)


if __name__ == "__main__":
    testing.main()
