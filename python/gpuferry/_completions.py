"""Tells Python when jobs of the extension have ended.

The progress thread never takes the interpreter's lock. It writes to a pipe, which one daemon thread
reads. Users' callbacks run on a second one, so that a slow one holds up no `await`.
"""

import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from gpuferry import _native
from gpuferry._errors import DeviceError
from gpuferry._native import Job

_CALLBACK_THREAD = "gpuferry-callbacks"
# Callbacks may start transfers without end, so an exit follows them only this far.
_LONGEST_CHAIN = 16


class _Entry(NamedTuple):
    device: _native.Device | None
    wait: Callable[[], None]
    note_end: Callable[[], None]


class _Watcher:
    def __init__(self) -> None:
        self.ended: _native.CompletionQueue | None = None
        self.starting = threading.Lock()
        self.tokens = itertools.count()
        # An entry stays until its end has been noted.
        self.pending: dict[int, _Entry] = {}
        self.has_noted = threading.Condition()
        self.callbacks: queue.SimpleQueue[Callable[[], None]] | None = None

    def note_ends(self, ended: _native.CompletionQueue) -> None:
        while os.read(ended.fileno(), 1):
            for token in ended.take():
                self.pending[token].note_end()
                del self.pending[token]
            with self.has_noted:
                self.has_noted.notify_all()


_watcher = _Watcher()


def start() -> _native.CompletionQueue:
    """Call it before a job is started, so that watching that can't fail."""
    if _watcher.ended is not None:
        return _watcher.ended
    with _watcher.starting:
        if _watcher.callbacks is None:
            callbacks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
            _start_thread(_CALLBACK_THREAD, _run_callbacks, callbacks)
            _watcher.callbacks = callbacks
        if _watcher.ended is None:
            ended = _native.CompletionQueue()
            _start_thread("gpuferry-completions", _watcher.note_ends, ended)
            _watcher.ended = ended
            if util := sys.modules.get("multiprocessing.util"):
                # Its forked children end without `atexit`.
                util.Finalize(None, finish, exitpriority=0)
        return _watcher.ended


def watch(job: Job, wait: Callable[[], None], note_end: Callable[[], None]) -> None:
    """Calls `note_end`, which neither raises nor blocks, on a daemon thread once the job has ended.

    `wait` waits for the job on any thread, and lets go of its arrays.
    """
    # One call does both steps, so that Ctrl-C can't leave an entry that nothing would end.
    entry = _Entry(job.device, wait, note_end)
    job.report_to(start(), next(_watcher.tokens), _watcher.pending, entry)


def call_soon(callback: Callable[[], None]) -> None:
    """On the callbacks' thread, after `start`. It raises nothing."""
    assert _watcher.callbacks is not None
    _watcher.callbacks.put(callback)


def is_callback_thread() -> bool:
    return threading.current_thread().name == _CALLBACK_THREAD


def wait_for_jobs(device: _native.Device | None) -> None:
    """Waits for the device's jobs that are watched now, but not for their callbacks. Saves have no
    device."""
    for entry in _watcher.pending.copy().values():
        if entry.device is device:
            entry.wait()


def finish() -> None:
    """Waits for all jobs and their callbacks, and for the jobs that those start."""
    for _ in range(_LONGEST_CHAIN if _watcher.ended else 0):
        last = next(_watcher.tokens)
        with _watcher.has_noted:
            for token in _watcher.pending.copy():
                while token in _watcher.pending:
                    _watcher.has_noted.wait()
        have_run = threading.Event()
        call_soon(have_run.set)
        have_run.wait()
        if next(_watcher.tokens) == last + 1:
            return


def _start_thread(name: str, run: Callable[..., None], argument: object) -> None:
    try:
        threading.Thread(None, run, name, [argument], daemon=True).start()
    except RuntimeError as error:
        raise DeviceError(f"{error}; raise the thread limit, or use blocking calls") from error


def _run_callbacks(callbacks: "queue.SimpleQueue[Callable[[], None]]") -> None:
    while True:
        callbacks.get()()


def _forget_parents_jobs() -> None:
    global _watcher
    _watcher = _Watcher()


os.register_at_fork(after_in_child=_forget_parents_jobs)
