"""The conformance suite across hosts, which the harness cannot make: so each rank serves tests."""

import os
import tempfile
import traceback
import unittest

from absl.testing import absltest, parameterized

import jtcoll
from jtcoll import _group
from jtcoll._engines import leaders, two_level
from tests.conformance import suite
from tests.hosts.host_jobs import HostJob

_AREA_BYTES = 96 * 1024
_SMALL_BYTES = 1024
_TESTS = unittest.defaultTestLoader.getTestCaseNames(suite.Conformance)


class AcrossHosts(suite.Conformance):
    in_rank_order = False
    random_cases = 15
    boundary_bytes = (_SMALL_BYTES, _AREA_BYTES // 3, _AREA_BYTES)
    folder = None

    def test_barrier_waits_for_every_rank(self):
        for round_number in range(10):
            paths = [os.path.join(self.folder, f"{round_number}.{r}") for r in range(self.size)]
            open(paths[self.rank], "x").close()
            jtcoll.barrier()
            self.assertTrue(all(map(os.path.exists, paths)))

    def assertResult(self, actual, collective, inputs, **arguments):
        super().assertResult(actual, collective, inputs, **arguments)
        if collective == "all_reduce" and actual.is_floating_point() and actual.numel() > 30:
            self.assertSameBits(actual, jtcoll.broadcast(actual), "The ranks' results differ.")


def _serve(group, parent, folder):
    two_level.AREA_BYTES, leaders.SMALL_BYTES = _AREA_BYTES, _SMALL_BYTES
    _group.set_world(group.split(0))
    test_class = type("OnRank", (AcrossHosts, absltest.TestCase), {"folder": folder})
    while name := parent.recv():
        try:
            test_class(name).debug()
        except Exception:
            jtcoll.world().abort()
            parent.send(f"Rank {group.rank}: {traceback.format_exc()}")
        else:
            parent.send("")


class OnHosts(parameterized.TestCase):
    places = None  # Each rank's host.
    _job = None

    def run_on_ranks(self, name):
        cls = type(self)
        if cls._job is None:
            owner = absltest.TestCase()  # Keeps the ranks from one test to the next.
            cls.addClassCleanup(owner.doCleanups)
            owner.enter_context = owner.enterContext
            folder = owner.enterContext(tempfile.TemporaryDirectory())
            cls._job = HostJob(owner, _serve, self.places, folder)
        job, cls._job = cls._job, None
        for rank in range(len(self.places)):
            job.send(rank, name)
        if failures := "".join(job.results()):
            self.fail(failures)
        cls._job = job


class TwoHostsTest(OnHosts):
    places = (0, 1, 1, 0)

    @parameterized.named_parameters((name.removeprefix("test"), name) for name in _TESTS)
    def test(self, name):
        self.run_on_ranks(name)


class UnequalHostsTest(OnHosts):
    places = (0, 1, 0, 0, 2)

    @parameterized.named_parameters((name.removeprefix("test"), name) for name in _TESTS)
    def test(self, name):
        self.run_on_ranks(name)


if __name__ == "__main__":
    absltest.main()
