"""The jobs of one transfer, with their error and the callbacks for their end.

The watcher holds this, and not the transfer. So a result is freed as soon as its user lets go.
"""

import atexit
import copy
import os
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable

from gpuferry import _completions
from gpuferry._errors import Error, ForkError, TransferWarning
from gpuferry._native import Job


class JobGroup:
    _unreported: Exception | None = None

    def __init__(self, jobs: list[Job]) -> None:
        self.process = os.getpid()
        # Empty once all have ended, which lets go of their arrays.
        self._jobs = jobs
        self._error: Exception | None = None
        self._callbacks: list[Callable[[], object]] = []
        self._wakers: list[Callable[[], None]] = []
        self._lock = threading.RLock()
        for job in jobs:
            _completions.watch(job, self.wait, self._job_has_ended)

    def jobs(self) -> list[Job]:
        if self.process != os.getpid():
            raise ForkError("this transfer began before the process was forked; collect it there")
        return self._jobs

    def has_ended(self) -> bool:
        return all(job.has_ended() for job in self.jobs())

    def wait(self) -> None:
        for job in self.jobs():
            job.wait()
        self._settle()

    def check(self) -> None:
        """Raises their error, if they have ended with one."""
        self._settle()
        if self._error is not None:
            self._unreported = None
            # With a traceback, the kept one would keep the callers' arrays.
            raise copy.copy(self._error)

    def call_at_end(self, callback: Callable[[], object]) -> None:
        self.jobs()
        with self._lock:
            if self._callbacks or not self.has_ended():
                self._callbacks.append(callback)
                return
        _call(callback)

    def wake_at_end(self, wake: Callable[[], None]) -> None:
        """Like `call_at_end` for a function of ours, which neither raises nor blocks."""
        with self._lock:
            if not self.has_ended():
                self._wakers.append(wake)
                return
        wake()

    def warn_if_unreported(self) -> None:
        error, self._unreported = self._unreported, None
        if error is not None and self.process == os.getpid():
            _warn(f"a transfer failed, and nobody called its result(): {error}")

    __del__ = warn_if_unreported

    def _settle(self) -> bool:
        """Whether all jobs have ended. If so, it notes their error and lets go of them."""
        with self._lock:
            if not self.has_ended():
                return False
            try:
                # No name outlasts the lock, since it would keep a job's arrays.
                list(map(Job.check, self._jobs))
            except (Error, OSError) as error:
                self._error = self._unreported = error.with_traceback(None)
                _failed.add(self)
            self._jobs = []
            return True

    def _job_has_ended(self) -> None:
        if self._settle():
            while self._wakers:
                self._wakers.pop()()
            if self._callbacks:
                _completions.call_soon(self._run_callbacks)

    def _run_callbacks(self) -> None:
        # Each stays listed while it runs, so that one which is added meanwhile comes after it.
        while self._callbacks:
            _call(self._callbacks[0])
            with self._lock:
                del self._callbacks[0]


_failed: "weakref.WeakSet[JobGroup]" = weakref.WeakSet()


@atexit.register
def _finish_at_exit() -> None:
    _completions.finish()
    for group in list(_failed):
        group.warn_if_unreported()


def _call(callback: Callable[[], object]) -> None:
    try:
        callback()
    except BaseException as error:
        if not isinstance(error, Exception) and not _completions.is_callback_thread():
            raise
        _warn(f"a transfer's callback raised:\n{traceback.format_exc()}")


def _warn(message: str) -> None:
    try:
        warnings.warn(message, TransferWarning, stacklevel=2)
    except TransferWarning:
        # The filters made it an error, and there is no caller to raise it to.
        traceback.print_exc()
