"""Torch's private ways to make a backend, and the undocumented habits of gloo that we rely on."""

import concurrent.futures
import datetime

import torch
import torch.distributed as dist
from absl.testing import absltest

from jtcoll._compat import process_groups
from jtcoll._core.deadline import LONGEST_FOR_LIBRARIES

_LONG, _SHORT = datetime.timedelta(seconds=60), datetime.timedelta(milliseconds=1)


class ProcessGroupsCompatTest(absltest.TestCase):
    def connect(self):
        """Two ranks, in this process."""
        store = dist.HashStore()
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return list(
                pool.map(
                    lambda rank: process_groups.new_gloo_backend(
                        store, rank, 2, _LONG, "127.0.0.1"
                    ),
                    range(2),
                )
            )

    def test_a_group_with_its_own_numbers_needs_no_default_group(self):
        group = process_groups.register(
            "gloo", dist.HashStore(), 0, [None], "own", _LONG, own_numbers=True
        )
        self.assertTrue(process_groups.is_registered(group), "_world.pg_map has changed.")
        self.assertFalse(dist.is_initialized())
        x = torch.ones(2)
        dist.broadcast(x, src=0, group=group)
        self.assertEqual(x.tolist(), [1, 1])
        dist.destroy_process_group(group)
        self.assertFalse(process_groups.is_registered(group))

    def test_subgroup_is_registered(self):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)
        group = process_groups.new_subgroup(dist.group.WORLD, [0], "own", _LONG)
        self.assertTrue(process_groups.is_registered(group))
        self.assertEqual(dist.get_process_group_ranks(group), [0], "pg_group_ranks has changed.")

    def test_collectives_on_one_buffer(self):
        backends, x = self.connect(), torch.tensor([1, 2])
        gathered, shares = torch.empty(2, 4, dtype=x.dtype), torch.empty(2, 1, dtype=x.dtype)
        for work in [
            process_groups.all_gather(backend, gathered[rank], x, process_groups.AllgatherOptions())
            for rank, backend in enumerate(backends)
        ]:
            work.wait(_LONG)
        self.assertEqual(gathered.tolist(), [[1, 2, 1, 2]] * 2, "_allgather_base has changed.")
        for work in [
            process_groups.reduce_scatter(backend, shares[rank], x, dist.ReduceScatterOptions())
            for rank, backend in enumerate(backends)
        ]:
            work.wait(_LONG)
        self.assertEqual(shares.tolist(), [[2], [4]], "_reduce_scatter_base has changed.")

    def test_a_collective_outlives_a_timed_wait_and_its_backends_timeout(self):
        first, second = self.connect()
        process_groups.set_timeout(first, _SHORT)
        process_groups.set_timeout(first, LONGEST_FOR_LIBRARIES)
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

    def test_a_posted_send_needs_no_wait(self):
        first, second = self.connect()
        received = torch.zeros(1)
        posted = first.send([torch.ones(1)], 1, 0)
        second.recv([received], 0, 0).wait(_LONG)
        self.assertEqual(received.item(), 1, "A link can no longer confirm that data has arrived.")
        del posted

    def test_a_receive_that_times_out_ends_the_connections(self):
        first, _second = self.connect()
        blocked = first.alltoall_base(torch.zeros(2), torch.ones(2), [], [])
        self.assertTrue(process_groups.is_connected(first, 1))
        process_groups.disconnect_gloo(first, [1])
        with self.assertRaises(RuntimeError):
            blocked.wait(_LONG)
        self.assertTrue(blocked.is_completed(), "A blocked collective can no longer be ended.")
        self.assertFalse(process_groups.is_connected(first, 1))

    @absltest.skipUnless(dist.is_nccl_available(), "This build of Torch has no NCCL.")
    def test_nccl_has_the_names_that_we_use(self):
        for name in ("_timeout", "group_name"):
            self.assertTrue(hasattr(dist.ProcessGroupNCCL.Options(), name), name)
        for name in ("_allgather_base", "_reduce_scatter_base", "abort", "shutdown"):
            self.assertTrue(hasattr(dist.ProcessGroupNCCL, name), name)


if __name__ == "__main__":
    absltest.main()
