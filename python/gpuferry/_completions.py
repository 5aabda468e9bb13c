"""Tells Python when jobs of the extension have ended.

The progress thread never takes the interpreter's lock. It writes to a pipe, which one daemon thread
reads, and that thread runs the callbacks.
"""

import itertools
import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from gpuferry import _native
from gpuferry._errors import DeviceError
from gpuferry._native import Job

_THREAD_NAME = "gpuferry-callbacks"


class _Entry(NamedTuple):
    device: _native.Device
    wait: Callable[[], None]
    callback: Callable[[], None]


class _Watcher:
    def __init__(self) -> None:
        self.queue: _native.CompletionQueue | None = None
        self.starting = threading.Lock()
        self.tokens = itertools.count()
        # An entry stays until its callback has returned.
        self.pending: dict[int, _Entry] = {}
        self.has_reported = threading.Condition()

    def serve(self, queue: _native.CompletionQueue) -> None:
        while os.read(queue.fileno(), 1):
            for token in queue.take():
                self.pending[token].callback()
                del self.pending[token]
            with self.has_reported:
                self.has_reported.notify_all()


_watcher = _Watcher()


def start() -> _native.CompletionQueue:
    """Call it before a job is started, so that watching that can't fail."""
    if _watcher.queue is not None:
        return _watcher.queue
    with _watcher.starting:
        if _watcher.queue is None:
            queue = _native.CompletionQueue()
            thread = threading.Thread(None, _watcher.serve, _THREAD_NAME, [queue], daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                raise DeviceError(
                    f"{error}; raise the thread limit, or use blocking calls"
                ) from error
            _watcher.queue = queue
        return _watcher.queue


def watch(job: Job, wait: Callable[[], None], callback: Callable[[], None]) -> None:
    """Calls `callback`, which raises nothing, on the daemon thread once the job has ended.

    `wait` waits for the job on any thread, and lets go of its arrays.
    """
    # One call does both steps, so that Ctrl-C can't leave an entry that nothing would end.
    job.report_to(
        start(), next(_watcher.tokens), _watcher.pending, _Entry(job.device, wait, callback)
    )


def is_callback_thread() -> bool:
    return threading.current_thread().name == _THREAD_NAME


def wait_for_jobs(device: _native.Device) -> None:
    """Waits for the device's jobs that are watched now, but not for their callbacks."""
    for entry in _watcher.pending.copy().values():
        if entry.device is device:
            entry.wait()


def finish() -> None:
    """Waits for all jobs and their callbacks."""
    with _watcher.has_reported:
        _watcher.has_reported.wait_for(lambda: not _watcher.pending)


def _forget_parents_jobs() -> None:
    global _watcher
    _watcher = _Watcher()


os.register_at_fork(after_in_child=_forget_parents_jobs)
