"""The copies of one load. All are checked before the first runs, and they share a progress bar."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from gpuferry import _arrays, _dtypes, _native, _progress, _stored, _tensors
from gpuferry._arrays import OnHost
from gpuferry._checkpoint_format import Keys, Paths, path_of
from gpuferry._conversion import NO_CONVERSION, Conversion, conversion_to
from gpuferry._device import Device
from gpuferry._errors import ArgumentError, ArrayTypeError
from gpuferry._library import Library
from gpuferry._native import DeviceArray, ModelFiles, View
from gpuferry._operands import sort_destinations

# A progress bar moves after about this much. Each step ends with an idle link.
_STEP_BYTES = 256 << 20

# A tensor's name, and the index of a part of it or None.
Part = tuple[str, Any]


class Place(NamedTuple):
    """An array to load into."""

    memory: DeviceArray | View
    # It comes after the owner's work.
    stream: _native.Stream
    # The array's own type, of which `memory` may have only the size.
    type_name: str


class LoadPlan:
    def __init__(self, model: ModelFiles, dtype: Any) -> None:
        self.model, self._conversion = model, conversion_to(dtype)
        # Sources, and a function that loads a range of them.
        self._groups: list[tuple[list[OnHost], Callable[[slice], object]]] = []

    def add_new(self, parts: Iterable[Part], library: Library, converts: bool = True) -> list[Any]:
        """Gives a list that `run` fills with new arrays."""
        conversion = self._conversion if converts else NO_CONVERSION
        as_bits = library.loads_bits and conversion.is_plain

        def check(source: OnHost) -> None:
            if as_bits:
                _dtypes.to_torch(source.dtype)
            else:
                library.check_dtype(source)
                library.check_keeps_type(source)

        sources, arrays = self._sources(parts, conversion, check, as_bits, as_bits), list[Any]()

        def load(step: slice) -> None:
            arrays.extend(library.load(sources[step]))

        self._groups.append((sources, load))
        return arrays

    def add_into(self, parts: list[Part], places: list[Place], keys: list[Keys]) -> None:
        """The keys say where each place is in `out`."""
        sources = self._sources(parts, self._conversion, None, self._conversion.is_plain, False)
        by_stream: dict[_native.Stream, tuple[list[OnHost], list[DeviceArray | View]]] = {}
        for source, place, path in zip(sources, places, keys, strict=True):
            _check_fit(source, place, path)
            own, destinations = by_stream.setdefault(place.stream, ([], []))
            own.append(source)
            destinations.append(place.memory)
        for stream, (own, destinations) in by_stream.items():
            self._groups.append((own, _copier(stream, own, destinations)))

    def run(self, shows_progress: bool) -> None:
        total = sum(each.nbytes for sources, _ in self._groups for each in sources)
        with _progress.bar(total, shows_progress) as count:
            for sources, load in self._groups:
                for step, size in _steps(sources) if shows_progress else [(slice(None), 0)]:
                    load(step)
                    count(size)

    def _sources(
        self,
        parts: Iterable[Part],
        conversion: Conversion,
        check: Callable[[OnHost], None] | None,
        as_bits: bool,
        takes_float4: bool,
    ) -> list[OnHost]:
        sources = list[OnHost]()
        for name, index in parts:
            try:
                source = _stored.view_of(self.model, name, index, as_bits, takes_float4)
                sources.append(source if conversion.is_plain else conversion.of(source))
                if check:
                    check(sources[-1])
            except (ArgumentError, ArrayTypeError) as error:
                # The library's own messages name the tensor.
                if not isinstance(error, KeyError) and not str(error).startswith("tensor: "):
                    error.args = (f"tensor {name!r}: {error}",)
                raise
        return sources


def places_of(arrays: list[Any], keys: list[Keys], using: str | None, device: Any) -> list[Place]:
    """Of arrays to load into. The host's memory is the CPU device's."""
    for array, path in zip(arrays, keys, strict=True):
        if _arrays.is_instance(array, "jax", "Array"):
            raise ArgumentError(
                f"{path_of(path, 'out')} is a JAX array, which never changes; call without out"
            )
    viewed = list(map(_tensors.as_integers, arrays))
    on_host, jobs = sort_destinations(
        Paths(keys), [each for each, _ in viewed], None, using, device
    )
    places: dict[int, Place] = {}

    def add(position: int, memory: DeviceArray | View, stream: _native.Stream) -> None:
        places[position] = Place(
            memory, stream, _dtypes.name_of(viewed[position][1] or memory.dtype)
        )

    for copies in jobs:
        for position, array in zip(copies.positions, copies.on_device, strict=True):
            add(position, array, copies.stream)
    for position, host in on_host.items():
        address, is_writable = host.ctypes.data, host.flags.writeable
        view = View(host, address, host.shape, host.strides, host.dtype, is_writable)
        add(position, view, Device(device)._own_stream())
    return [places[position] for position in range(len(arrays))]


def _check_fit(source: OnHost, place: Place, keys: Keys) -> None:
    if place.type_name != (gets := _dtypes.name_of(source.dtype)):
        raise ArrayTypeError(
            f"{path_of(keys, 'out')} holds {place.type_name} but gets {gets}; convert it, or give "
            f'dtype as a mapping, such as {{"{gets}": "{place.type_name}"}}'
        )
    try:
        _arrays.check_shape(source, place.memory, "")
    except ArgumentError as error:
        error.args = (f"{path_of(keys, 'out')}{error}",)
        raise


def _copier(
    stream: _native.Stream, sources: list[OnHost], destinations: list[DeviceArray | View]
) -> Callable[[slice], None]:
    return lambda step: _native.copy_all(stream, sources[step], destinations[step])


def _steps(sources: list[OnHost]) -> Iterator[tuple[slice, int]]:
    start = size = 0
    for end, source in enumerate(sources, 1):
        size += source.nbytes
        if size >= _STEP_BYTES or end == len(sources):
            yield slice(start, end), size
            start, size = end, 0
