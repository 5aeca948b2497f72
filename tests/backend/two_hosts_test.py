"""The backend across hosts, which the harness cannot make: so each rank serves tests."""

import os
import signal
import traceback
import unittest

import torch
import torch.distributed as dist
from absl.testing import absltest

import jtcoll
from tests.backend import support, surface
from tests.backend.support import init_process_group
from tests.faults.jobs import raised_by
from tests.hosts.host_jobs import HostJob

PLACES = (0, 1, 0)


class _OnRank(surface.Collectives, surface.Messages, support.Helpers):
    __test__ = False

    def test_what_only_one_host_can_do_is_refused(self):
        with self.assertRaisesRegex(ValueError, "to itself"):
            self.pg.send([torch.ones(1)], self.rank, 0)
        with self.assertRaisesRegex(ValueError, r"at most 2\*\*30"):
            self.pg.send([torch.ones(1)], self.neighbours[0], 2**30 + 1)


def _runs_every_test(group, parent):
    init_process_group(group)
    _OnRank.pg, _OnRank.rank, _OnRank.size = dist.group.WORLD, group.rank, group.size
    _OnRank.meet = staticmethod(jtcoll.barrier)
    names = unittest.defaultTestLoader.getTestCaseNames(_OnRank)
    for name in names:
        try:
            _OnRank(name).debug()
            jtcoll.barrier()
        except Exception:
            dist.group.WORLD.abort()
            group.abort()
            return f"Rank {group.rank}, {name}: {traceback.format_exc()}"
    dist.destroy_process_group()
    return len(names)


def _waits_for_a_far_rank(group, parent):
    init_process_group(group)
    dist.barrier()
    jtcoll.barrier()
    if group.rank == 1:
        parent.recv()
        os.kill(os.getpid(), signal.SIGKILL)
    work = dist.irecv(torch.ones(1), 1)
    parent.send("waiting")
    error = raised_by(work.wait)
    dist.destroy_process_group()
    return error


class TwoHostsTest(absltest.TestCase):
    def test_every_call(self):
        results = HostJob(self, _runs_every_test, PLACES).results()
        self.assertEqual("".join(result for result in results if isinstance(result, str)), "")
        self.assertGreater(min(results), 25)

    def test_a_receive_names_a_dead_peer(self):
        job = HostJob(self, _waits_for_a_far_rank, PLACES)
        self.assertEqual([job.receive(0), job.receive(2)], ["waiting"] * 2)
        job.send(1)
        for error in (job.receive(0), job.receive(2)):
            self.assertEqual((type(error), error.rank), (jtcoll.PeerLostError, 1))


def load_tests(loader, *_):
    return loader.loadTestsFromTestCase(TwoHostsTest)


if __name__ == "__main__":
    absltest.main()
