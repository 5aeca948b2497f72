"""Faults across hosts."""

import signal
import threading
from unittest import mock

import torch
from absl.testing import absltest

import jtcoll
from jtcoll._engines import gloo_link, socket_link
from tests.faults import suite
from tests.faults.jobs import PATIENCE, raised_by
from tests.hosts.host_jobs import HostJob


def _streams(group, parent, count):
    x = torch.ones(count)
    parent.send("streaming")
    while (error := raised_by(jtcoll.all_reduce, x, "max", out=x)) is None:
        pass
    return error, raised_by(jtcoll.barrier)


def _stays_away_or_leaves(group, parent, late, leaves=None):
    if group.rank == leaves:
        return group.close()
    if group.rank == late:
        parent.recv()
    return raised_by(jtcoll.barrier)


def _disagrees_in_size(group, parent):
    outcomes = []
    for counts in ((1 << 21, 3), (3, 1 << 21), (1 << 21, 1 << 20)):
        x = torch.ones(counts[group.rank == group.size - 1])
        outcomes.append((type(raised_by(jtcoll.all_reduce, x, out=x)), x.max().item()))
    return outcomes, jtcoll.all_reduce(torch.ones(1)).item()


def _closes_in_mid_call(group, parent, moment):
    if group.rank == 1:
        parent.recv()
        return raised_by(jtcoll.barrier)
    x, advance = torch.ones(1 << 20), socket_link._Connection.advance
    signal.signal(signal.SIGUSR1, lambda *_: group.close())

    def advance_and_signal(connection):
        events = advance(connection)
        signal.raise_signal(signal.SIGUSR1)
        return events

    if moment == "between system calls":
        mock.patch.object(socket_link._Connection, "advance", advance_and_signal).start()
    else:
        threading.Timer(0.3, group.close).start()
    # The peer reads nothing, so waiting for it to would outlast the test's patience.
    with mock.patch.object(gloo_link, "_DRAIN_SECONDS", 10 * PATIENCE):
        return raised_by(jtcoll.all_reduce, x)


class HostFaults:
    backend = None

    def start_on(self, places, function, *args, **options):
        return HostJob(self, function, places, *args, backend=self.backend, **options)

    def test_host_cut_off_in_mid_collective(self):
        self.check_cut_off(1 << 22)

    def test_host_cut_off_among_small_calls(self):
        self.check_cut_off(2)

    def check_cut_off(self, count):
        places = (0, 1, 2, 1, 0)
        job = self.start_on(places, _streams, count, timeout=3)
        job.results()
        job.cluster.cut_off(1)
        for host, (first, second) in zip(places, job.results(), strict=True):
            self.assertIsInstance(first, jtcoll.WaitTimeoutError)
            self.assertEqual(first.missing, (0, 2, 4) if host == 1 else (1, 3))
            self.assertIn("cut off", str(first))
            self.assertEqual(str(second), str(first))

    def test_whole_host_dies(self):
        self.check_death_of_a_host(1 << 22)

    def test_whole_host_dies_among_small_calls(self):
        self.check_death_of_a_host(2)

    def check_death_of_a_host(self, count):
        job = self.start_on((0, 1, 0, 1), _streams, count)
        job.results()
        for rank in (1, 3):
            job.signal(rank, signal.SIGKILL)
        for rank in (0, 2):
            self.assertIn(job.receive(rank)[0].rank, (1, 3))

    def test_late_rank_is_named_and_not_its_host(self):
        job = self.start_on((0, 0, 1, 1), _stays_away_or_leaves, 3, timeout=2)
        for rank in range(3):
            self.assertEqual(job.receive(rank).missing, (3,))

    def test_rank_that_leaves_is_named_while_another_is_late(self):
        job = self.start_on((0, 0, 1), _stays_away_or_leaves, 0, 2)
        self.assertRegex(str(job.receive(1)), "Rank 2 closed the group")

    def test_hosts_disagree_on_sizes_large_and_small(self):
        for outcomes, total in self.start_on((0, 0, 1), _disagrees_in_size).results():
            self.assertEqual(outcomes, [(jtcoll.MismatchError, 1)] * 3)
            self.assertEqual(total, 3)


class TwoLevelFaultsTest(HostFaults, suite.Faults, absltest.TestCase):
    backend = "jtcoll"

    def start(self, function, size, *args, **options):
        return self.start_on((0, 1, 0)[:size], function, *args, **options)

    def test_closing_ends_a_call_whose_data_is_part_way(self):
        for moment in ("between system calls", "from another thread"):
            job = self.start_on((0, 1), _closes_in_mid_call, moment)
            self.assertIsInstance(error := job.receive(0), jtcoll.JtcollError)
            self.assertRegex(str(error), "closed")
            job.send(1)
            self.assertLost(job.receive(1), 0)


class FlatGlooFaultsTest(HostFaults, absltest.TestCase):
    backend = "gloo"


if __name__ == "__main__":
    absltest.main()
