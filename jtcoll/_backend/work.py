"""The handle of a call that may not have ended yet."""

from __future__ import annotations

import datetime
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from jtcoll._backend import options
from jtcoll._compat import c10d_backend
from jtcoll.errors import JtcollError, MismatchError

Tensors = list[torch.Tensor]
_NO_TIMEOUT = datetime.timedelta(0)


class Work(c10d_backend.WorkBase):
    """A subclass says how the call moves along, and calls `finish` when it has ended."""

    def __init__(self, results: Tensors, span: object) -> None:
        super().__init__()
        self.finished = False
        self._results, self._span = results, span
        self._error: BaseException | None = None
        self._future: _Future | None = None
        self._unseen: weakref.finalize[Any, Any] | None = None
        self._guard = threading.Lock()

    def wait(self, timeout: datetime.timedelta | None = _NO_TIMEOUT) -> bool:
        """If `timeout` passes, only this wait fails, and the call goes on."""
        if not self.finished:
            self.block(options.seconds_or_none(timeout))
        self._raise_error()
        return True

    def is_completed(self) -> bool:
        """Raises if the call has failed, since True would pass for a result."""
        if not self.finished:
            self.poll()
        finished = self.finished
        if finished:
            self._raise_error()
        return finished

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        if self._unseen is not None:
            self._unseen.detach()
        return self._error

    def result(self) -> Tensors:
        self.wait()
        return self._results

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> torch.futures.Future[Tensors]:
        with self._guard:
            if self._future is not None:
                return self._future
            future = self._future = _Future(self)
            finished = self.finished
        if finished:
            self._settle(future)
        else:
            self.expect_callbacks()
        return future

    def finish(self, error: BaseException | None) -> None:
        """Runs the future's callbacks. Only the first call counts."""
        with self._guard:
            if self.finished:
                return
            future, span, self._span = self._future, self._span, None
            if isinstance(error, MismatchError):  # Any other error also fails the next call.
                text = f"Nothing waited for a call that failed. {error}"
                self._unseen = weakref.finalize(self, warnings.warn, text, RuntimeWarning)
            if span is not None:
                c10d_backend.close_span(span)
            self._error, self.finished = error, True
        if future is not None:
            self._settle(future)

    def block(self, seconds: float | None) -> None:
        """Returns once finished, or raises WaitTimeoutError after `seconds`."""
        raise NotImplementedError

    def poll(self) -> None:
        """Moves the call along without waiting."""
        raise NotImplementedError

    def expect_callbacks(self) -> None:
        """Sees that the call ends promptly though nothing waits for it."""
        raise NotImplementedError

    def _raise_error(self) -> None:
        if self._error is not None:
            self.exception()
            raise self._error

    def _settle(self, future: _Future) -> None:
        if (error := self.exception()) is None:
            future.set_result(self._results)
        else:
            c10d_backend.fail_future(future, error)
        future.work = None  # Without the cycle, the tensors are freed as soon as they are unused.


class _Future(torch.futures.Future[Tensors]):
    """Its wait lends the call this thread, so Ctrl-C works and a callback cannot deadlock."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work: Work | None = work

    def wait(self) -> Tensors:
        if (work := self.work) is not None:
            work.wait()
        return super().wait()

    def then(self, callback: Callable[[Any], Any]) -> Any:
        if (work := self.work) is not None:
            work.expect_callbacks()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        if (work := self.work) is not None:
            work.expect_callbacks()
        super().add_done_callback(callback)


class _Finished(c10d_backend.WorkBase):
    """What every blocking call returns. None would crash a caller in C++."""

    def wait(self, timeout: datetime.timedelta | None = _NO_TIMEOUT) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> torch.futures.Future[Tensors]:
        raise JtcollError("A blocking call has no future. Set asyncOp in its options.")


FINISHED = _Finished()
