"""backend="mosaic" on CUDA tensors, with ranks as threads and simulated PTX. Not a GPU run."""

import logging
import os
import threading
from unittest import mock

import torch
import torch.distributed as dist
from absl.testing import absltest, parameterized

import jtcoll
from jtcoll import mosaic
from jtcoll.mosaic._cuda import status
from tests.mosaic import mock_gpu, mock_group
from tests.mosaic.mock_gpu import cuda

_KERNELS = "JTCOLL_MOSAIC_KERNELS"


class EngineTest(mock_group.TestCase):
    def test_collectives_in_place_strided_and_on_two_streams(self):
        groups = self.start()
        inputs = torch.randn(2, 6, 50)

        def run(rank):
            group, x = groups[rank], cuda(inputs[rank])
            with mock_gpu.stream(8):
                columns = jtcoll.all_gather(x.T, axis=1, group=group)
            with mock_gpu.stream(16):
                jtcoll.all_reduce(x, out=x, group=group)
                jtcoll.barrier(group=group)
            self.assertTrue(torch.equal(columns, torch.cat([*inputs]).T))
            self.assertTrue(torch.equal(x, inputs[0] + inputs[1]))

        mock_gpu.on_threads(2, run)
        streams = sorted(launch.stream for launch in mock_gpu.driver.launches)
        self.assertEqual(streams, [8, 8, 16, 16, 16, 16])
        events = sorted((kind, stream) for kind, _, stream, _ in mock_gpu.driver.events)
        self.assertEqual(events, [("record", 8)] * 2 + [("wait", 8)] * 2 + [("wait", 16)] * 2)
        self.assertEqual(self.overlaps, [True, True])

    def test_a_repeated_call_is_the_same_launch_on_its_own_tensors_and_stream(self):
        groups, inputs = self.start(), torch.randn(2, 2, 6)

        def run(rank):
            group = groups[rank]
            for step, stream in enumerate((8, 16)):
                x, out = cuda(inputs[step, rank]), cuda(torch.empty(3))
                if step and rank:  # Only this rank repeats the call. The other makes it anew.
                    group._executor._run_on_engine = self.fail
                elif step:
                    group._repeats.clear()
                with mock_gpu.stream(stream):
                    jtcoll.reduce_scatter(x, out=out, group=group)
                self.assertTrue(torch.equal(out, inputs[step].sum(0).chunk(2)[rank]))

        mock_gpu.on_threads(2, run)
        self.assertEqual(sorted(each.stream for each in mock_gpu.driver.launches), [8, 8, 16, 16])
        self.assertEqual([each[2] for each in mock_gpu.driver.events].count(16), 2)

    def time_out_rank_0(self):
        groups = self.start(timeout=0.05)
        mock_gpu.on_threads(2, lambda rank: groups[rank]._executor._engine(mock_gpu.DEVICE))
        jtcoll.all_reduce(cuda(torch.ones(4)), group=groups[0])
        return groups

    def test_a_timeout_fails_the_group_on_every_rank(self):
        groups = self.time_out_rank_0()
        with self.assertRaisesRegex(jtcoll.WaitTimeoutError, "rank 1"):
            mosaic.synchronize()
        mosaic.synchronize()
        for group in groups:
            with self.assertRaises(jtcoll.WaitTimeoutError) as raised:
                jtcoll.all_reduce(cuda(torch.ones(4)), group=group)
            self.assertEqual(raised.exception.missing, (1,))
        self.assertLen(mock_gpu.driver.launches, 1)

    def test_the_next_call_raises_a_timeout(self):
        group, _ = self.time_out_rank_0()
        with self.assertRaisesRegex(jtcoll.WaitTimeoutError, "rank 1"):
            jtcoll.all_reduce(cuda(torch.ones(4)), group=group)

    def test_a_timeout_that_nobody_asks_about_is_logged(self):
        watched = len(status.watched)
        with self.assertLogs("jtcoll", logging.ERROR) as logs:
            for group in self.time_out_rank_0():
                group.close()
        self.assertRegex("".join(logs.output), "timed out waiting for rank 1")
        self.assertLen(status.watched, watched)

    @parameterized.parameters(0, 1)
    def test_an_abort_on_any_rank_ends_a_kernel_that_is_waiting(self, aborting):
        groups = self.start(timeout=600.0)
        mock_gpu.on_threads(2, lambda r: jtcoll.all_reduce(cuda(torch.ones(4)), group=groups[r]))
        threading.Timer(0.2, groups[aborting].abort).start()
        with self.assertRaisesRegex(jtcoll.JtcollError, "(?i)abort"):
            jtcoll.all_reduce(cuda(torch.ones(4)), group=groups[0])
            mosaic.synchronize()

    @parameterized.named_parameters(
        ("shape", lambda group: jtcoll.all_reduce(cuda(torch.ones(2, 2)), group=group)),
        ("more_blocks", lambda group: jtcoll.all_reduce(cuda(torch.ones(3000)), group=group)),
        ("empty", lambda group: jtcoll.all_reduce(cuda(torch.ones(0)), group=group)),
        ("op", lambda group: jtcoll.all_reduce(cuda(torch.ones(4)), "max", group=group)),
        ("collective", lambda group: jtcoll.broadcast(cuda(torch.ones(4)), group=group)),
    )
    def test_different_calls_fail_the_group_long_before_the_timeout(self, other_call):
        groups = self.start(timeout=600.0)
        out = cuda(torch.zeros(4))

        def run(rank):
            jtcoll.all_reduce(cuda(torch.ones(4)), group=groups[rank])
            if rank:
                other_call(groups[1])
            else:
                jtcoll.all_reduce(cuda(torch.ones(4)), out=out, group=groups[0])
            for _ in range(2):
                with self.assertRaisesRegex(jtcoll.MismatchError, "found rank . in another"):
                    jtcoll.all_reduce(cuda(torch.ones(4)), group=groups[rank])

        mock_gpu.on_threads(2, run)
        self.assertEqual(out.tolist(), [0] * 4)

    @parameterized.parameters(5, 1000)
    def test_packets_find_a_peer_in_another_call_of_either_kind(self, count):
        self.enter_context(mock.patch.dict(os.environ, {_KERNELS: "all_reduce_packets:-1K"}))
        groups = self.start(timeout=600.0)

        def run(rank):
            with self.assertRaises(jtcoll.MismatchError):
                for _ in range(2):
                    jtcoll.all_reduce(cuda(torch.ones(count if rank else 4)), group=groups[rank])

        mock_gpu.on_threads(2, run)

    def test_symmetric_tensors_are_reduced_in_place_if_they_lie_alike(self):
        self.enter_context(mock.patch.dict(os.environ, {_KERNELS: "all_reduce_in_place"}))
        groups = self.start(timeout=600.0)

        def run(rank):
            group = groups[rank]
            x = jtcoll.symmetric_empty((2, 4), torch.float32, device="cuda", group=group)
            x.fill_(rank + 1)
            jtcoll.all_reduce(x[1], out=x[1], group=group)
            self.assertEqual(x.tolist(), [[rank + 1] * 4, [3] * 4])
            with self.assertRaises(jtcoll.MismatchError):
                for _ in range(2):
                    jtcoll.all_reduce(x[rank], out=x[rank], group=group)

        mock_gpu.on_threads(2, run)
        self.assertIn("all_reduce_in_place", mock_gpu.driver.launches[0].module.ptx)

    def test_torchs_detailed_debugging_compares_the_calls(self):
        groups = self.start()

        def run(rank):
            for length in (4, 5):  # The hosts must compare even calls that they have made before.
                jtcoll.all_reduce(cuda(torch.ones(length)), group=groups[rank])
            with self.assertRaisesRegex(jtcoll.MismatchError, r"(?s)\[4\].*\[5\]"):
                jtcoll.all_reduce(cuda(torch.ones(4 + rank)), group=groups[rank])

        with mock.patch.object(dist, "get_debug_level", lambda: dist.DebugLevel.DETAIL):
            mock_gpu.on_threads(2, run)
        self.assertLen(mock_gpu.driver.launches, 4)


if __name__ == "__main__":
    absltest.main()
