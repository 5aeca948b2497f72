"""Turns the failed waits of kernels into errors."""

import atexit
import contextlib
import logging
import time
from collections.abc import Callable, Sequence

import numpy as np

from jtcoll._compat import mosaic_torch
from jtcoll.errors import JtcollError, WaitTimeoutError
from jtcoll.mosaic._driver import Gpu
from jtcoll_kernels.mosaic.support import status
from jtcoll_kernels.mosaic.support.status import Outcome

_SPIN_SECONDS = 200e-6
_LONGEST_NAP_SECONDS = 0.01


def wait_error(kernel: str, outcome: Outcome, ranks: Sequence[int]) -> JtcollError:
    """Returns the error for a wait that ended so. A plain wait knows no ranks."""
    named = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
    if outcome == Outcome.STOPPED:
        return JtcollError(f"A wait in {kernel} was aborted.")
    if outcome == Outcome.BROKEN:
        problem = (
            f"A barrier in {kernel} is broken, because it timed out earlier on or for {named}."
        )
    elif ranks:
        problem = f"A barrier in {kernel} timed out waiting for {named}."
    else:
        problem = f"A wait in {kernel} timed out before its counter was signalled."
    return WaitTimeoutError(
        f"{problem} The kernel's results are incomplete. Check that every rank makes the same "
        "calls, or raise the timeout.",
        ranks,
    )


class Status:
    """The record that some kernels on one GPU report to. Reading it waits for nothing."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._record = gpu.pinned_zeros(status.SHAPE)
        self._flags = self._record[0]
        self.address: int = self._record.ctypes.data

    @property
    def failed(self) -> bool:
        return bool(self._flags[status.FAILED])

    def stop(self) -> None:
        """Ends every wait that has to spin, now or later. Any thread may call it."""
        self._flags[status.STOP] = 1

    def error(self) -> JtcollError:
        """Returns the first cause of a failure. The others follow from it."""
        kernel = f"a kernel on cuda:{self.gpu.index}"
        for outcome in (Outcome.TIMED_OUT, Outcome.BROKEN):
            if columns := np.flatnonzero(self._record[outcome]).tolist():
                ranks = [column for column in columns if column != status.UNKNOWN_RANK]
                return wait_error(kernel, outcome, ranks)
        return wait_error(kernel, Outcome.STOPPED, ())

    def check(self) -> None:
        """Raises a failure once. It ends the waits still in flight, and readies the record."""
        if self.failed:
            self.stop()
            # If a kernel trapped, the context is ruined, and the timeout is the cause to report.
            with contextlib.suppress(JtcollError):
                self.gpu.synchronize()
            error = self.error()
            self.clear()
            raise error

    def clear(self) -> None:
        """Readies the record. No kernel that reports to it may be running."""
        self._record.fill(0)

    def wait_for_stream(self, check_peers: Callable[[], None] = lambda: None) -> None:
        """Returns once the current stream is idle or a wait has failed.

        It polls, because neither Ctrl-C nor a lost peer can interrupt the driver.
        """
        stream = mosaic_torch.current_stream(self.gpu.index)
        start = time.monotonic()
        try:
            while not self.failed and not self.gpu.is_done(stream):
                if (waited := time.monotonic() - start) > _SPIN_SECONDS:
                    check_peers()
                    time.sleep(min(waited / 10, _LONGEST_NAP_SECONDS))
        except JtcollError:
            if not self.failed:
                raise


# The records that `synchronize` covers.
watched: list[Status] = []


def synchronize() -> None:
    """Waits for the GPUs that run Mosaic kernels, and raises if a kernel's wait has failed.

    It covers `torch_kernel` and backend="mosaic". Kernels on CPU tensors have already finished
    and raised, so a program that has only those may call it freely.
    """
    for each in watched.copy():
        each.wait_for_stream()
        each.check()
        each.gpu.synchronize()  # The other streams.
        each.check()


@atexit.register
def _report_unheard_failures() -> None:
    for each in watched:
        if each.failed:
            logging.getLogger("jtcoll").error("%s", each.error())
