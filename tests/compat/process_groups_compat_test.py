"""Torch's private ways to make a backend, and the undocumented habits of gloo that we rely on."""

import concurrent.futures
import datetime
import time

import torch
import torch.distributed as dist
from absl.testing import absltest

from jtcoll._compat import process_groups

_LONG, _SHORT = datetime.timedelta(seconds=60), datetime.timedelta(milliseconds=1)


class ProcessGroupsCompatTest(absltest.TestCase):
    def connect(self):
        """Two ranks, in this process."""
        store = dist.HashStore()
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return list(
                pool.map(
                    lambda rank: process_groups.new_gloo_backend(store, rank, 2, 60, "127.0.0.1"),
                    range(2),
                )
            )

    def test_gloo_group_needs_no_default_group(self):
        group = process_groups.new_gloo_group(dist.HashStore(), 0, 1, 60, "127.0.0.1")
        x = torch.ones(2)
        dist.all_reduce(x, group=group)
        self.assertEqual(x.tolist(), [1, 1])
        self.assertFalse(process_groups.is_registered(group), "_world.pg_map has changed.")

    def test_subgroup_is_registered(self):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)
        group = process_groups.new_subgroup(dist.group.WORLD, [0], "own", 60)
        self.assertTrue(process_groups.is_registered(group))
        self.assertEqual(dist.get_process_group_ranks(group), [0], "pg_group_ranks has changed.")

    def test_collectives_on_one_buffer(self):
        backends, x = self.connect(), torch.tensor([1, 2])
        gathered, shares = torch.empty(2, 4, dtype=x.dtype), torch.empty(2, 1, dtype=x.dtype)
        for work in [process_groups.all_gather(b, gathered[r], x) for r, b in enumerate(backends)]:
            work.wait(_LONG)
        self.assertEqual(gathered.tolist(), [[1, 2, 1, 2]] * 2, "_allgather_base has changed.")
        for work in [
            process_groups.reduce_scatter(backend, shares[rank], x, dist.ReduceOp.SUM)
            for rank, backend in enumerate(backends)
        ]:
            work.wait(_LONG)
        self.assertEqual(shares.tolist(), [[2], [4]], "_reduce_scatter_base has changed.")

    def test_a_collective_outlives_a_timed_wait_and_its_backends_timeout(self):
        first, second = self.connect()
        first._set_default_timeout(_SHORT)
        process_groups.disable_timeout(first)
        received = torch.zeros(2)
        work = first.alltoall_base(received, torch.ones(2), [], [])
        with self.assertRaises(RuntimeError):
            work.wait(50 * _SHORT)
        self.assertFalse(work.is_completed(), "A timed wait now ends the collective.")
        second.alltoall_base(torch.zeros(2), torch.ones(2), [], []).wait(_LONG)
        work.wait(_LONG)
        self.assertEqual(received.tolist(), [1, 1])

    def test_a_message_may_be_shorter_than_expected(self):
        first, second = self.connect()
        received = torch.zeros(3)
        works = [
            first.alltoall_base(received, torch.ones(1), [0, 3], [0, 1]),
            second.alltoall_base(torch.zeros(3), torch.ones(2), [3, 0], [2, 0]),
        ]
        for work in works:
            work.wait(_LONG)
        self.assertEqual(received.tolist(), [1, 1, 0])

    def test_a_posted_send_is_read_late_and_needs_no_wait(self):
        first, second = self.connect()
        sent, received = torch.zeros(1), torch.zeros(1)
        posted = [first.send([sent], 1, 0)]
        sent.fill_(7)
        posted.append(second.recv([received], 0, 0))
        deadline = time.monotonic() + 60
        while not received.item() and time.monotonic() < deadline:
            time.sleep(0.001)
        self.assertEqual(received.item(), 7, "Roll calls cannot work.")

    def test_a_receive_from_any_source_names_it(self):
        first, second = self.connect()
        works = [first.recv_anysource([torch.zeros(1)], 0), second.send([torch.ones(1)], 0, 0)]
        for work in works:
            work.wait(_LONG)
        self.assertEqual(process_groups.source_rank(works[0]), 1, "_source_rank has changed.")

    def test_a_receive_that_times_out_ends_the_connections(self):
        first, _second = self.connect()
        process_groups.disable_timeout(first)
        blocked = first.alltoall_base(torch.zeros(2), torch.ones(2), [], [])
        with self.assertRaises(RuntimeError):
            first.recv([torch.zeros(1)], 1, 0).wait(_SHORT)
        with self.assertRaises(RuntimeError):
            blocked.wait(_LONG)
        self.assertTrue(blocked.is_completed(), "A blocked collective can no longer be ended.")
        with self.assertRaises(RuntimeError, msg="A broken connection can no longer be found."):
            first.recv([torch.zeros(1)], 1, 0)

    @absltest.skipUnless(dist.is_nccl_available(), "This build of Torch has no NCCL.")
    def test_nccl_has_the_names_that_we_use(self):
        for name in ("_timeout", "group_name"):
            self.assertTrue(hasattr(dist.ProcessGroupNCCL.Options(), name), name)
        for name in ("_allgather_base", "_reduce_scatter_base", "abort", "shutdown"):
            self.assertTrue(hasattr(dist.ProcessGroupNCCL, name), name)


if __name__ == "__main__":
    absltest.main()
