"""Ranks of "jtcoll" groups die, abort, exit and are interrupted, with no supervisor."""

import os
import signal
import threading

import torch
import torch.distributed as dist
from absl.testing import absltest

import jtcoll
from tests.backend.support import PATIENCE, init_process_group
from tests.backend.surface import LARGE
from tests.faults.jobs import Job, raised_by
from tests.faults.suite import wait_until_in_a_call


def _survivors_regroup(group, parent):
    store = init_process_group(group)
    groups = [dist.new_group(timeout=PATIENCE) for _ in range(5)]
    dist.barrier()
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    x = torch.ones(LARGE)
    errors = [
        raised_by(dist.all_reduce, x, group=groups[0]),
        raised_by(lambda: dist.all_reduce(x, group=groups[1], async_op=True).get_future().wait()),
        raised_by(dist.recv, x, 1, groups[2]),
        raised_by(dist.recv, x, group=groups[3]),
        raised_by(dist.send, x, 1, groups[4]),
    ]
    survivors = [rank for rank in range(group.size) if rank != errors[0].rank]
    rank, size = survivors.index(group.rank), len(survivors)
    total = jtcoll.all_reduce(
        torch.tensor(group.rank), group=jtcoll.Group.from_store(store, rank, size, timeout=PATIENCE)
    )
    dist.destroy_process_group()
    dist.init_process_group("jtcoll", store=store, rank=rank, world_size=size, timeout=PATIENCE)
    dist.all_reduce(total)
    return errors, total.item()


def _blocks_until_freed(group, parent):
    init_process_group(group)
    if group.rank == 0:
        threading.Thread(target=lambda: (parent.recv(), dist.group.WORLD.abort())).start()
    parent.send("calling")
    if group.rank == 1:
        return raised_by(dist.barrier)
    return raised_by(dist.recv, torch.ones(1), 1)


def _blocks_in_recv(group, parent):
    init_process_group(group)
    parent.send("calling")
    return raised_by(dist.recv, torch.ones(1), 1 - group.rank)


class RecoveryTest(absltest.TestCase):
    def test_every_call_names_a_dead_peer_and_the_survivors_go_on(self):
        job = Job(self, _survivors_regroup, 3)
        for rank in (0, 2):
            errors, total = job.receive(rank)
            self.assertEqual([(type(e), e.rank) for e in errors], [(jtcoll.PeerLostError, 1)] * 5)
            self.assertEqual(total, 4)

    def test_abort_frees_collectives_and_receives_on_every_rank(self):
        job = Job(self, _blocks_until_freed, 3)
        for rank, process in enumerate(job.processes):
            job.receive(rank)
            wait_until_in_a_call(process.pid)
        job.send(0)
        for error in job.results():
            self.assertIsInstance(error, jtcoll.JtcollError)
            self.assertIn("Rank 0 aborted", str(error))

    def test_ctrl_c_ends_a_receive_and_tells_the_peers(self):
        job = Job(self, _blocks_in_recv, 2)
        job.results()
        wait_until_in_a_call(job.processes[0].pid)
        job.signal(0, signal.SIGINT)
        own, peers = job.results()
        self.assertIsInstance(own, KeyboardInterrupt)
        self.assertIsInstance(peers, jtcoll.PeerLostError)
        self.assertIn("Rank 0 was interrupted in recv", str(peers))


if __name__ == "__main__":
    absltest.main()
