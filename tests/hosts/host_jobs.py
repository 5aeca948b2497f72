"""Unsupervised ranks, spread over hosts."""

import os
import tempfile

import torch

from tests.faults import jobs
from tests.hosts import cluster


class HostJob(jobs.Job):
    """A Job whose rank r is on host `places[r]` of a new cluster. Skips the test without one."""

    def __init__(self, test, function, places, *args, backend="jtcoll", timeout=jobs.PATIENCE):
        if reason := cluster.obstacle():
            test.skipTest(reason)
        self.cluster = test.enter_context(cluster.Cluster(max(places) + 1))
        store = os.path.join(test.enter_context(tempfile.TemporaryDirectory()), "store")
        self._test, self._pipes, self.processes = test, [], []
        test.addCleanup(self._end)
        for rank, host in enumerate(places):
            own, theirs = jobs._context.Pipe()
            settings = theirs, store, rank, len(places), backend, timeout
            arguments = self.cluster.pids[host], function, args, *settings
            self.processes.append(jobs._context.Process(target=_main, args=arguments))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(own)


def _main(pid, *arguments):
    cluster.enter(pid)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    torch.set_num_threads(1)
    jobs._main(*arguments)
