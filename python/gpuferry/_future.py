"""A transfer that has been started."""

import atexit
import contextlib
import math
import numbers
import os
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, Protocol, Self, TypeVar

from gpuferry import _completions
from gpuferry._errors import ArgumentError, ForkError, TransferTimeoutError, TransferWarning
from gpuferry._native import Job

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)


class Outcome(Protocol[_T_co]):
    """What a transfer gives."""

    def order(self, jobs: list[Job], stream: Any) -> bool:
        """Puts the jobs before later work on the device, if that takes no wait on the host."""

    def collect(self, stream: Any) -> _T_co:
        """The result, once the jobs have ended or are ordered. It is the same each time."""


class Transfer(Generic[_T]):
    """A copy that is under way, from `to_device_async` or `to_host_async`. It can be awaited.

    It keeps its arrays alive, and ends whether or not anybody waits. If it fails and nobody asks
    for its result, that gives a `TransferWarning`. The interpreter waits for it at exit.
    """

    _unreported: Exception | None = None

    def __init__(self, jobs: list[Job], outcome: Outcome[_T]) -> None:
        self._outcome, self._process = outcome, os.getpid()
        # Empty once all have ended, which lets go of their arrays.
        self._jobs = jobs
        self._error: Exception | None = None
        self._callbacks: list[Callable[[Any], object]] = []
        # The second is held while a result is made, which may wait for the device.
        self._lock, self._collecting = threading.RLock(), threading.RLock()
        for job in jobs:
            _completions.watch(job, self._wait, self._job_has_ended)

    def done(self) -> bool:
        """Whether it has ended, in success or not. It doesn't wait."""
        self._check_process()
        return all(job.has_ended() for job in self._jobs)

    def result(self, timeout: float | None = None) -> _T:
        """Waits for the end, and returns what the blocking call would have, or raises its error.

        After `timeout` seconds it raises `TransferTimeoutError`, a `TimeoutError`. The transfer
        goes on after that, and after Ctrl-C, and you can ask again.
        """
        deadline = time.monotonic() + _seconds(timeout)
        self._check_process()
        if not all(job.wait(deadline - time.monotonic()) for job in self._jobs):
            raise TransferTimeoutError(
                f"the transfer has not ended after {timeout} s; it goes on, so ask again later"
            )
        return self._collect(None)

    def result_in_stream_order(self, stream: Any = None) -> _T:
        """Like `result`, but for an upload from pinned memory it doesn't wait on the host.

        It holds back the later work of `stream` instead, by default that of PyTorch's and CuPy's
        current streams. Use the arrays there, and leave the source alone until `done()`. For any
        other transfer, and for JAX's arrays, it waits as `result` does.
        """
        self._check_process()
        if not self._outcome.order(self._jobs, stream):
            self._wait()
        return self._collect(stream)

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Calls `fn(transfer)` at the end, on a thread that all callbacks share, or at once if it
        has ended. An exception from `fn` becomes a `TransferWarning`."""
        if not callable(fn):
            raise ArgumentError(f"fn is of type {type(fn).__name__}; give a function")
        self._check_process()
        with self._lock:
            if self._callbacks or not self.done():
                self._callbacks.append(fn)
                return
        self._call(fn)

    def __await__(self) -> Generator[Any, None, _T]:
        if not self.done():
            import asyncio

            loop, has_ended = asyncio.get_running_loop(), asyncio.Event()

            def wake(_: Self) -> None:
                # The loop may have been closed meanwhile.
                with contextlib.suppress(RuntimeError):
                    loop.call_soon_threadsafe(has_ended.set)

            self.add_done_callback(wake)
            yield from has_ended.wait().__await__()
        return self.result()

    def __repr__(self) -> str:
        is_running = self._process != os.getpid() or not self.done()
        return f"<gpuferry.Transfer, {'running' if is_running else 'done'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Transfer can't be pickled or copied; take its result() first")

    def __del__(self) -> None:
        self._warn_if_unreported()

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise ForkError("this transfer began before the process was forked; collect it there")

    def _wait(self) -> None:
        for job in self._jobs:
            job.wait()
        self._settle()

    def _collect(self, stream: Any) -> _T:
        self._settle()
        if self._error is not None:
            self._unreported = None
            raise self._error
        with self._collecting:
            return self._outcome.collect(stream)

    def _settle(self) -> bool:
        """Whether all jobs have ended. If so, it notes their error and lets go of them."""
        with self._lock:
            if not self.done():
                return False
            try:
                for job in self._jobs:
                    job.check()
            except Exception as error:
                self._error = self._unreported = error.with_traceback(None)
                _failed.add(self)
            self._jobs = []
            return True

    def _job_has_ended(self) -> None:
        with self._lock:
            if not self._settle():
                return
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            self._call(callback)

    def _call(self, callback: Callable[[Self], object]) -> None:
        try:
            callback(self)
        except BaseException as error:
            if not isinstance(error, Exception) and not _completions.is_callback_thread():
                raise
            _warn(f"a transfer's callback raised:\n{traceback.format_exc()}")

    def _warn_if_unreported(self) -> None:
        error, self._unreported = self._unreported, None
        if error is not None and self._process == os.getpid():
            _warn(f"a transfer failed, and nobody called its result(): {error}")


_failed: "weakref.WeakSet[Transfer[Any]]" = weakref.WeakSet()


@atexit.register
def _finish_at_exit() -> None:
    _completions.finish()
    for transfer in list(_failed):
        transfer._warn_if_unreported()


def _warn(message: str) -> None:
    try:
        warnings.warn(message, TransferWarning, stacklevel=2)
    except TransferWarning:
        # The filters made it an error, and there is no caller to raise it to.
        traceback.print_exc()


def _seconds(timeout: Any) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or math.isnan(timeout):
        raise ArgumentError(f"timeout is {timeout!r}; give a number of seconds, or None")
    return float(timeout)
