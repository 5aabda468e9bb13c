"""Moves the tensors that autograd saves to the host and back.

A tensor's whole storage moves, so it comes back with the strides and the alignment that it had, and
the backward pass picks the same kernels.

The host runs far ahead of the device, so it never waits for a copy here. To free a tensor, it makes
the tensor's stream wait for the copy and drops it: PyTorch's allocator hands the memory only to
later work on that stream.
"""

import collections
import contextlib
import dataclasses
import itertools
import threading
import weakref
from typing import Any

import numpy as np
import torch

from gpuferry import _libraries, _native, _pinned
from gpuferry._arrays import Host
from gpuferry._device import Device, device_at, get_device
from gpuferry._errors import Error, OutOfMemoryError
from gpuferry._native import Job, View

Tensor = Any

_BYTE = np.dtype("u1")
# A view of a much larger storage stays, as its neighbours probably keep that alive.
_MOST_STORAGE_PER_BYTE = 4
# The search for what to fetch ahead gives up after this many storages that are gone.
_MOST_SKIPPED = 64
# A storage that is saved again is recognized if it is among this many of the latest.
_MOST_REMEMBERED = 64


class _Storage:
    """A saved storage, which is on the host, and at times on the device too."""

    # Its bytes on the device, and the copy from or to them that may be running.
    on_device: Tensor | None = None
    job: Job | None = None

    def __init__(self, device: Device, tensor: Tensor, number: int) -> None:
        self.device, self.place, self.number = device, tensor.device, number
        flat = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.on_device, self.stream = flat, _current_stream(device)
        self.nbytes: int = flat.numel()
        if flat.is_cuda:
            # It may be another stream's, which knows nothing of the download.
            flat.record_stream(torch.cuda.current_stream(self.place))
        # How often it was saved, and how often it is yet to be asked for in this backward pass.
        self.saves = self.uses_left = 0
        # The last backward pass that has had all its uses.
        self.finished_pass = -1
        self.is_fetched = False

    def download(self) -> None:
        self.on_host = _host_memory(self.device, self.nbytes)
        self._start("download", self.on_device, self.stream)

    def fetch(self) -> None:
        """Starts the upload, unless the bytes are on the device or on their way."""
        if self.on_device is None:
            flat = torch.empty(self.nbytes, dtype=torch.uint8, device=self.place)
            self.is_fetched = True
            self._start("upload", flat, _current_stream(self.device))

    def take(self, backward_pass: int) -> Tensor:
        """Its bytes, for work on the current stream."""
        self.fetch()
        flat, current = self.on_device, _current_stream(self.device)
        assert flat is not None
        if self.is_fetched and self.job is not None:
            _order(self.job, current)
        if current.handle != self.stream.handle and flat.is_cuda:
            current.wait_event(self.stream.record())
            flat.record_stream(torch.cuda.current_stream(self.place))
        self.uses_left -= 1
        if self.uses_left <= 0:
            # A graph that is retained may be walked again.
            self.uses_left, self.finished_pass = self.saves, backward_pass
            self.release()
        return flat

    def release(self) -> None:
        """Lets go of the device's memory, if the download has been started."""
        if self.on_device is not None and self.job is not None:
            _order(self.job, self.stream)
            self.on_device = None

    def __del__(self) -> None:
        # A device that is lost, or was left behind by a fork, runs no more copies.
        with contextlib.suppress(Error):
            self.release()

    def _start(self, direction: str, flat: Tensor, stream: _native.Stream) -> None:
        carrier = self.device._copy_stream(direction, stream, False)
        if self.job is not None:
            _order(self.job, carrier)
        # It has no owner, since a job keeps its arrays until the host has seen its end.
        view = View(None, flat.data_ptr(), [self.nbytes], None, _BYTE)
        sides = ([view], [self.on_host]) if direction == "download" else ([self.on_host], [view])
        started: list[Job] = []
        try:
            # Built-in calls alone keep the job, so that Ctrl-C can't free `flat` under it.
            started.extend(itertools.starmap(_native.start_copies, [(carrier, *sides)]))
        finally:
            if started:
                self.job, self.stream, self.on_device = started[0], stream, flat
        if self.device.ordinal is None:
            _order(started[0], stream)


@dataclasses.dataclass(slots=True)
class _Saved:
    """What autograd keeps in a tensor's place."""

    # The tensor itself if it stays. Otherwise it has no elements, but shares its version counter.
    alias: Tensor
    version: int
    storage: _Storage | None = None
    # The offset in the storage, the shape and the strides.
    layout: tuple[Any, ...] = ()


class Offloader:
    """The two hooks of one `offload_activations` block."""

    def __init__(self, min_bytes: int, window_bytes: int) -> None:
        self._min_bytes, self._window_bytes = max(min_bytes, 1), window_bytes
        # Autograd has a thread for each GPU.
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._storages: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()
        # By a base tensor's identity, version and address, with a reference that proves the first.
        self._latest: collections.OrderedDict[tuple[int, ...], tuple[weakref.ref[Any], int]]
        self._latest = collections.OrderedDict()
        # The numbers and sizes of the storages whose device memory is not released yet.
        self._window: collections.deque[tuple[int, int]] = collections.deque()
        self._window_total = 0
        # Storages that their operation may yet fill, each with that operation's sequence number.
        self._unfilled: list[tuple[int, int]] = []
        # The numbers of those that were fetched ahead, the oldest first.
        self._fetched: list[int] = []
        self._backward_pass = 0

    def pack(self, tensor: Tensor) -> _Saved:
        # A parameter's `data` may be replaced before the backward pass. A kept result would leak.
        is_parameter = isinstance(tensor, torch.nn.Parameter) and tensor.is_leaf
        saved = _Saved(tensor if is_parameter else tensor.detach(), tensor._version)
        if self._unfilled:
            with self._lock:
                self._download_filled()
        if (device := self._device_for(tensor)) is not None:
            with self._lock:
                saved.storage = self._storage_of(tensor, device)
                saved.storage.saves += 1
                saved.storage.uses_left += 1
            saved.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            saved.alias.data = tensor.new_empty(0)
        return saved

    def unpack(self, saved: _Saved) -> Tensor:
        # PyTorch leaves this check to the hooks.
        if saved.alias._version != saved.version:
            raise RuntimeError(
                "a tensor that the gradient needs has been modified by an inplace operation: "
                f"it was saved at version {saved.version} and is at {saved.alias._version}; "
                "change a clone"
            )
        self.end_step()
        if saved.storage is None:
            return saved.alias
        with self._lock:
            self._backward_pass += saved.storage.finished_pass == self._backward_pass
            saved.storage.fetch()
            self._fetch_before(saved.storage.number)
            flat = saved.storage.take(self._backward_pass)
        return saved.alias.new_empty(0).set_(flat.untyped_storage(), *saved.layout)

    def end_step(self) -> None:
        """The next one may refill a tensor in a way that leaves its version as it is."""
        with self._lock:
            self._latest.clear()

    def _device_for(self, tensor: Tensor) -> Device | None:
        """None if the tensor stays."""
        base = tensor if tensor._base is None else tensor._base
        if (
            type(tensor) is not torch.Tensor
            or isinstance(base, torch.nn.Parameter)
            or (base.is_leaf and base.requires_grad)
            or tensor.layout != torch.strided
            or tensor.is_nested
            or tensor.is_quantized
            or tensor.is_conj()
            or tensor.is_neg()
            or tensor._is_zerotensor()
            or tensor.nbytes < self._min_bytes
            or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
            or tensor.untyped_storage().nbytes() > _MOST_STORAGE_PER_BYTE * tensor.nbytes
        ):
            return None
        if tensor.is_cuda:
            return device_at(tensor.get_device())
        return get_device() if tensor.is_cpu and get_device().ordinal is None else None

    def _storage_of(self, tensor: Tensor, device: Device) -> _Storage:
        """One result is often saved twice: by the operation that made it, and by the next."""
        base = tensor if tensor._base is None else tensor._base
        key = id(base), tensor._version, tensor.untyped_storage().data_ptr()
        known_base, number = self._latest.get(key, (None, -1))
        if known_base and known_base() is base and (storage := self._storages.get(number)):
            return storage
        storage = _Storage(device, tensor, next(self._numbers))
        self._storages[storage.number] = storage
        self._latest[key] = weakref.ref(base), storage.number
        if len(self._latest) > _MOST_REMEMBERED:
            self._latest.popitem(last=False)
        if tensor.requires_grad:
            self._download(storage)
        else:
            # RReLU saves its noise before it writes that, and the version doesn't tell.
            self._unfilled.append((torch.autograd._get_sequence_nr(), storage.number))
        return storage

    def _download_filled(self) -> None:
        operation, unfilled, self._unfilled = torch.autograd._get_sequence_nr(), self._unfilled, []
        for saver, number in unfilled:
            if saver == operation:
                self._unfilled.append((saver, number))
            elif storage := self._storages.get(number):
                self._download(storage)

    def _download(self, storage: _Storage) -> None:
        storage.download()
        self._window.append((storage.number, storage.nbytes))
        self._window_total += storage.nbytes
        while self._window_total > self._window_bytes and len(self._window) > 1:
            number, nbytes = self._window.popleft()
            self._window_total -= nbytes
            if oldest := self._storages.get(number):
                oldest.release()

    def _fetch_before(self, number: int) -> None:
        """The backward pass asks in about the reverse order of the forward pass."""
        ahead, skipped, wanted = 0, 0, {number}
        while number > 0 and skipped < _MOST_SKIPPED:
            number -= 1
            storage = self._storages.get(number)
            if storage is None or storage.finished_pass == self._backward_pass:
                skipped += 1
            elif ahead and ahead + storage.nbytes > self._window_bytes:
                break
            else:
                if storage.on_device is None:
                    storage.fetch()
                    self._fetched.append(number)
                ahead += storage.nbytes
                wanted.add(number)
        self._release_passed_over(wanted)

    def _release_passed_over(self, wanted: set[int]) -> None:
        """A branch that has no part in the loss is fetched like the others, and never asked for."""
        kept, passed_over = [], 0
        for number in reversed(self._fetched):
            if (storage := self._storages.get(number)) and storage.on_device is not None:
                passed_over += 0 if number in wanted else storage.nbytes
                if number in wanted or passed_over <= self._window_bytes:
                    kept.append(number)
                else:
                    storage.release()
        self._fetched = kept[::-1]


class OffloadBlock(torch.autograd.graph.saved_tensors_hooks):  # type: ignore[misc]
    def __init__(self, offloader: Offloader) -> None:
        super().__init__(offloader.pack, offloader.unpack)
        self._offloader = offloader

    def __enter__(self) -> None:
        self._offloader.end_step()
        super().__enter__()


def _current_stream(device: Device) -> _native.Stream:
    return _libraries.choose("torch", device).stream()


def _order(job: Job, stream: _native.Stream) -> None:
    """Pageable memory, and the CPU device's libraries, need a wait on the host."""
    if stream.device.ordinal is None or not job.order_before(stream):
        job.wait()
        job.check()


def _host_memory(device: Device, nbytes: int) -> Host:
    """Pinned while the budget lasts."""
    try:
        return np.asarray(_native.PinnedMemory(device, nbytes, False, False))
    except OutOfMemoryError:
        return _pinned.new_result(device, (nbytes,), _BYTE, may_pin=False)
