"""Where the time went."""

import contextlib
import dataclasses
import os
from types import TracebackType
from typing import Any, Self

from gpuferry import _completions, _native
from gpuferry._device import Device
from gpuferry._errors import ArgumentError, ForkError, whole_number


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Span:
    """One stretch of work or waiting.

    Attributes:
        kind: Such as "upload", "kernel", "download", "host-copy-up" or "host-wait".
        name: The kernel's or the operation's.
        start: In seconds from the trace's start, as is `end`.
        stream: The name of the stream that it was for.
        thread: The name of the thread, if it is a thread's time.
        bytes: What it moved or filled.
        route: That of its copy: "pinned", "staged", "driver", "on-device" or "repacked".
        memory: That copy's host memory: "pinned" or "ordinary".
        chunk: The chunk of `map_chunks` that it belongs to.
    """

    kind: str
    name: str
    start: float
    end: float
    stream: str | None
    thread: str | None
    bytes: int
    route: str | None
    memory: str | None
    chunk: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict:
    """What limits the traced work, and the one thing to change first.

    Attributes:
        cause: Such as "transfer-bound", "blocking-calls" or "small-copies".
        finding: The evidence, in words.
        advice: What to change, or that nothing can be gained.
        gain: How many times faster the traced stretch should get by that; 1 if nothing can.
        elapsed: The seconds from the first span's start to the last one's end.
        floor: The longer of the kernels' seconds and the link's.
        upload_share: Of `elapsed`, as are the other shares.
        overlap: From 0 if uploads, kernels and downloads took turns, to 1 if the longest hid the
            others. None with only one of them.
    """

    cause: str
    finding: str
    advice: str
    gain: float
    elapsed: float
    floor: float
    upload_share: float
    kernel_share: float
    download_share: float
    idle_share: float
    overlap: float | None


def trace(
    path: str | os.PathLike[str] | None = None,
    *,
    name: str = "python",
    max_spans: int | None = None,
    device: Any = None,
) -> "Trace":
    """Records what goes through gpuferry within a `with` block, on any thread.

        with gpuferry.trace() as t:
            gpuferry.map_chunks(fn, x, using="torch")
        print(t)

    Args:
        path: A file for `Trace.save` at the block's end, which an exception doesn't prevent.
        name: The trace's title.
        max_spans: Only so many of the latest spans are kept; by default 250,000.
        device: What `Device` takes; by default the default device.
    """
    if not isinstance(name, str):
        raise ArgumentError(f"name is {name!r}; give a string")
    return Trace(
        Device(device),
        None if path is None else _writable(path),
        name,
        None if max_spans is None else whole_number("max_spans", max_spans, 0),
    )


class Trace:
    """What `trace` returns. It prints as a timeline and a verdict.

    Within the block it shows the work that has ended so far. The block's end waits for the rest.
    """

    def __init__(self, device: Device, path: str | None, name: str, max_spans: int | None) -> None:
        self._device, self._path, self._name, self._max_spans = device, path, name, max_spans
        self._state: _native.Recording | _native.Trace | None = None

    def __enter__(self) -> Self:
        if self._state is not None:
            raise ArgumentError("this trace has been recorded; call gpuferry.trace for another")
        self._device._check_no_capture()
        self._state = _native.Recording(self._device, self._name, self._max_spans)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert isinstance(self._state, _native.Recording)
        # A forked child leaves the trace to its parent.
        with contextlib.suppress(ForkError):
            try:
                if not isinstance(error, KeyboardInterrupt):
                    _completions.wait_for_jobs(self._device)
                    self._state.synchronize()
            finally:
                self._state = self._state.snapshot()
                if self._path is not None:
                    self.save(self._path)

    @property
    def verdict(self) -> Verdict:
        """What limits the work, going by this machine's measured link."""
        return Verdict(**self._recorded().verdict())

    @property
    def spans(self) -> list[Span]:
        """In the order of their starts."""
        return [Span(**fields) for fields in self._recorded().spans()]

    @property
    def dropped(self) -> int:
        """How many spans are missing, as they were too old or their work had not ended."""
        return self._recorded().dropped

    def timeline(self, *, width: int = 100, color: bool = False) -> str:
        """The text that it prints as, in 40 to 1,000 columns, and with ANSI colours if asked."""
        return self._recorded().timeline(whole_number("width", width, 40, 1000), bool(color))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page if the name ends in .html, and otherwise Chrome trace JSON, which
        Perfetto and `gpuferry report` open."""
        self._recorded().save(_writable(path))

    def __str__(self) -> str:
        return self.timeline()

    def __repr__(self) -> str:
        return f"<gpuferry.Trace {self._name!r} on {self._device}>"

    def _recorded(self) -> _native.Trace:
        if self._state is None:
            raise ArgumentError("nothing was recorded; write `with gpuferry.trace() as t:`")
        return self._state if isinstance(self._state, _native.Trace) else self._state.snapshot()


def _writable(path: Any) -> str:
    """It is absolute, as the block may change the folder."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"path is {path!r}; give a file's name")
    whole = os.path.abspath(os.fsdecode(path))
    if os.path.isdir(whole) or not os.path.isdir(os.path.dirname(whole)):
        raise ArgumentError(f"can't write {whole}; name a file in a folder that exists")
    return whole
