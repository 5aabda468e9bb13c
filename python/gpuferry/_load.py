"""Loads a model from safetensors files."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from gpuferry import _arrays, _libraries, _native, _pytree, _stored
from gpuferry._arrays import OnHost
from gpuferry._conversion import conversion_to
from gpuferry._device import Device
from gpuferry._errors import ArgumentError, ArrayTypeError, LibraryError
from gpuferry._native import DeviceArray, ModelFiles, View
from gpuferry._operands import sort_destinations

# A progress bar moves after about this much. Each step ends with an idle link.
_STEP_BYTES = 256 << 20

_Steps = Callable[[list[OnHost]], Iterator[slice]]


def load(
    path: str | os.PathLike[str],
    *,
    using: str | None = None,
    keys: Iterable[str] | Mapping[str, Any] | None = None,
    dtype: Any = None,
    out: Mapping[str, Any] | None = None,
    device: Any = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Reads a model's tensors from safetensors files to the device, and waits for that.

    Args:
        path: A `.safetensors` file, the `.json` index of shards, or a folder that holds either,
            such as a model's in Hugging Face's cache.
        using: As for `to_device`. PyTorch's and CuPy's arrays come from their allocator.
        keys: The names of the tensors to load, by default all. A mapping gives each name an index
            of slices and integers, such as `numpy.s_[:, :512]`, to load only that part.
        dtype: As for `to_device`: one type, or a mapping from type to type.
        out: Device arrays by name, such as `model.state_dict()`, to load into. Without `keys`, it
            says which tensors to load. The model may lack one that is tied to another in `out`.
        device: As for `to_device`.
        progress: Shows a bar, which needs the package tqdm.

    Returns:
        The arrays that were loaded, by name.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentError(f"path is of type {type(path).__name__}; give a file's or a folder's")
    model, indices = ModelFiles(os.path.expanduser(os.fsdecode(path))), _indices(keys)
    if out is not None:
        return _load_into(model, indices, dtype, out, using, device, progress)
    library = _libraries.choose(using, device)
    indices = dict.fromkeys(model.names()) if indices is None else indices
    float4 = getattr(library.module, "float4_e2m1fn_x2", None) if dtype is None else None
    sources = _sources(model, indices, dtype, library.check_dtype, float4 is not None)
    with _progress(sources, progress) as steps:
        arrays = [each for step in steps(sources) for each in library.load(sources[step])]
    loaded = dict(zip(indices, arrays, strict=True))
    for name in loaded if float4 is not None else ():
        if model.describe(name)[0] == _stored.PACKED_FLOAT4:
            loaded[name] = loaded[name].view(float4)
    return loaded


def _load_into(
    model: ModelFiles,
    indices: dict[str, Any] | None,
    dtype: Any,
    out: Mapping[str, Any],
    using: str | None,
    device: Any,
    progress: bool,
) -> dict[str, Any]:
    in_files = model.names()
    arrays = _arrays_in(out, indices, set(in_files))
    places, streams = _places(arrays, using, device)
    if indices is None:
        stored = [name for name in in_files if name in arrays]
        written = {_identity(places[name]) for name in stored}
        # The others are left for `_sources` to refuse.
        others = [name for name in arrays if _identity(places[name]) not in written]
        indices = dict.fromkeys(stored + others)
    sources = _sources(model, indices, dtype, lambda _: None, False)
    for name, source in zip(indices, sources, strict=True):
        try:
            _arrays.check_fit(source, places[name], f"out[{name!r}]")
        except ArrayTypeError as error:
            error.args = (f'{error}, or give dtype as a mapping, such as {{"float32": "float16"}}',)
            raise
    by_name = dict(zip(indices, sources, strict=True))
    with _progress(sources, progress) as steps:
        for stream in dict.fromkeys(streams.values()):
            names = [name for name in indices if streams[name] is stream]
            own, destinations = [by_name[name] for name in names], [places[name] for name in names]
            for step in steps(own):
                _native.copy_all(stream, own[step], destinations[step])
    return arrays


def _indices(keys: Any) -> dict[str, Any] | None:
    """For each name, its part's index or None."""
    if keys is None:
        return None
    is_names = isinstance(keys, Iterable) and not isinstance(keys, str)
    names = list(keys) if is_names else [keys]
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise ArgumentError(f"keys holds {wrong[0]!r}; give the names of tensors, as strings")
    return {name: keys[name] if isinstance(keys, Mapping) else None for name in names}


def _sources(
    model: ModelFiles,
    indices: dict[str, Any],
    dtype: Any,
    check: Callable[[OnHost], None],
    takes_float4: bool,
) -> list[OnHost]:
    conversion, sources = conversion_to(dtype), list[OnHost]()
    for name, index in indices.items():
        try:
            source = _stored.view_of(model, name, index, takes_float4)
            sources.append(source if conversion.is_plain else conversion.of(source))
            check(sources[-1])
        except (ArgumentError, ArrayTypeError) as error:
            # The library's own messages name the tensor.
            if not isinstance(error, KeyError) and not str(error).startswith("tensor: "):
                error.args = (f"tensor {name!r}: {error}",)
            raise
    return sources


def _arrays_in(out: Any, names: Iterable[str] | None, stored: set[str]) -> dict[str, Any]:
    """Those with these names, or all. A `state_dict` may hold other values too."""
    remedy = "give each array by its tensor's name, as model.state_dict() does"
    if not isinstance(out, Mapping):
        raise ArgumentError(f"out is of type {type(out).__name__}; {remedy}")
    arrays = {}
    for name in out if names is None else names:
        value = out.get(name)
        if isinstance(name, str) and _arrays.is_array(value):
            arrays[name] = value
        elif names is not None or name in stored or _pytree.flatten(value, "out")[0]:
            raise ArgumentError(f"out has no array by the name {name!r}; {remedy}")
    return arrays


def _places(
    arrays: dict[str, Any], using: str | None, device: Any
) -> tuple[dict[str, DeviceArray | View], dict[str, _native.Stream]]:
    """Each array's memory, and a stream that comes after its owner's work."""
    (leaves, structure), names = _pytree.flatten(arrays, "out"), list(arrays)
    on_host, jobs = sort_destinations(structure, leaves, None, using, device)
    places: dict[str, DeviceArray | View] = {}
    streams: dict[str, _native.Stream] = {}
    for copies in jobs:
        for position, place in zip(copies.positions, copies.on_device, strict=True):
            places[names[position]], streams[names[position]] = place, copies.stream
    # The host's memory is the CPU device's.
    stream = Device(device)._own_stream() if on_host else None
    for position, array in on_host.items():
        assert stream is not None
        address, is_writable = array.ctypes.data, array.flags.writeable
        place = View(array, address, array.shape, array.strides, array.dtype, is_writable)
        places[names[position]], streams[names[position]] = place, stream
    return places, streams


def _identity(array: DeviceArray | View) -> object:
    return _native.place_of(array), array.shape, array.dtype


@contextlib.contextmanager
def _progress(sources: list[OnHost], is_shown: bool) -> Iterator[_Steps]:
    """Gives a function that cuts some of the sources into steps, and counts those done."""
    if not is_shown:
        yield lambda _: iter([slice(None)])
        return
    try:
        tqdm = importlib.import_module("tqdm.auto").tqdm
    except ImportError as error:
        raise LibraryError("progress=True needs the package tqdm; install it") from error

    def steps(some: list[OnHost]) -> Iterator[slice]:
        start = size = 0
        for end, source in enumerate(some, 1):
            size += source.nbytes
            if size >= _STEP_BYTES or end == len(some):
                yield slice(start, end)
                bar.update(size)
                start, size = end, 0

    with tqdm(total=sum(each.nbytes for each in sources), unit="B", unit_scale=True) as bar:
        yield steps
