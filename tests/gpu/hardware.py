"""What the GPU tests share.

Each class runs in ranks of its own, so a crash or a ruined CUDA context costs one test.
"""

import time
import unittest

import torch

from jtcoll._bootstrap import cuda
from jtcoll.mosaic import _driver, _status, _team

TEST_SECONDS = 150


def needs_hopper(gpus=1):
    """Skips a class or a test unless it has this many GPUs that Mosaic GPU can use."""
    reason = cuda.shortage(gpus)
    if reason is None and (capability := torch.cuda.get_device_capability(0)) < (9, 0):
        reason = "cuda:0 is sm_{}{}".format(*capability)
    return unittest.skipIf(
        reason, f"This needs {gpus} GPU{'s' * (gpus > 1)} of sm_90 or newer, but {reason}."
    )


class TwoStreams:
    """Two ranks in one process, each with a stream on the current GPU.

    Loading a kernel or allocating memory may wait for a running kernel, which would be waiting
    for the other rank. So do both before `each`.
    """

    def __init__(self, timeout=10.0):
        gpu = _driver.gpu(torch.cuda.current_device())
        plans = [
            _team.make_plan(rank, 2, multiprocessors=gpu.multiprocessors, timeout=timeout)
            for rank in range(2)
        ]
        nbytes = _team.buffer_bytes(plans[0])
        self._buffers = [torch.zeros(nbytes, dtype=torch.uint8, device="cuda") for _ in plans]
        self.status = _status.Status(gpu)
        self.teams = [_team.Team(plan, self._buffers, self.status) for plan in plans]
        self._streams = [torch.cuda.Stream() for _ in plans]

    def each(self, launch, times=1):
        """Calls `launch(rank, team)` on both streams, and returns the seconds for one turn."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(times):
            for rank, stream in enumerate(self._streams):
                with torch.cuda.stream(stream):
                    launch(rank, self.teams[rank])
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        self.status.check()
        return seconds / times


def stall():
    """Queues about a twentieth of a second of work on the current stream."""
    torch.cuda._sleep(100_000_000)
