"""A transfer that has been started."""

import contextlib
import dataclasses
import functools
import math
import numbers
import os
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, Generic, Protocol, Self, TypeVar

from gpuferry._errors import ArgumentError, ArrayTypeError, TransferTimeoutError
from gpuferry._job_group import JobGroup
from gpuferry._native import Job

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)


class Outcome(Protocol[_T_co]):
    """What a transfer gives."""

    def order(self, jobs: list[Job], stream: Any) -> bool:
        """Puts the jobs before later work on the device, if that takes no wait on the host."""

    def collect(self, stream: Any) -> _T_co:
        """The result, once the jobs have ended or are ordered. It is the same each time."""


@dataclasses.dataclass
class HostResult:
    """One that is known from the start, and that no stream can wait for."""

    result: Any

    def order(self, jobs: list[Job], stream: Any) -> bool:
        return False

    def collect(self, stream: Any) -> Any:
        return self.result


class Transfer(Generic[_T]):
    """A copy that is under way, from `to_device_async`, `to_host_async` or `save_async`. It can be
    awaited.

    It keeps its arrays alive, and ends whether or not anybody waits. If it fails and nobody asks
    for its result, that gives a `TransferWarning`. The interpreter waits for it at exit.
    """

    def __init__(self, jobs: list[Job], outcome: Outcome[_T]) -> None:
        self._group, self._outcome = JobGroup(jobs), outcome
        self._collecting = threading.RLock()

    def done(self) -> bool:
        """Whether it has ended, in success or not. It doesn't wait."""
        return self._group.has_ended()

    def result(self, timeout: float | None = None) -> _T:
        """Waits for the end, and returns what the blocking call would have, or raises its error.

        After `timeout` seconds it raises `TransferTimeoutError`, a `TimeoutError`. The transfer
        goes on after that, and after Ctrl-C, and you can ask again.
        """
        deadline = time.monotonic() + _seconds(timeout)
        if not all(job.wait(deadline - time.monotonic()) for job in self._group.jobs()):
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
        if not self._outcome.order(self._group.jobs(), stream):
            self._group.wait()
        return self._collect(stream)

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Calls `fn(transfer)` at the end, on a thread that all callbacks share, or at once if it
        has ended. An exception from `fn` becomes a `TransferWarning`."""
        if not callable(fn):
            raise ArgumentError(f"fn is of type {type(fn).__name__}; give a function")
        self._group.call_at_end(functools.partial(fn, self))

    def __await__(self) -> Generator[Any, None, _T]:
        if not self.done():
            import asyncio

            loop, has_ended = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                # The loop may have been closed meanwhile.
                with contextlib.suppress(RuntimeError):
                    loop.call_soon_threadsafe(has_ended.set)

            self._group.wake_at_end(wake)
            yield from has_ended.wait().__await__()
        return self.result()

    def __repr__(self) -> str:
        is_running = self._group.process != os.getpid() or not self.done()
        return f"<gpuferry.Transfer, {'running' if is_running else 'done'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Transfer can't be pickled or copied; take its result() first")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise ArrayTypeError("a Transfer is no array; take its result() first")

    def _collect(self, stream: Any) -> _T:
        self._group.check()
        with self._collecting:
            return self._outcome.collect(stream)


def _seconds(timeout: Any) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or math.isnan(timeout):
        raise ArgumentError(f"timeout is {timeout!r}; give a number of seconds, or None")
    return float(timeout)
