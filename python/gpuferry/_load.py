"""Loads a model or a checkpoint from safetensors files."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from gpuferry import _arrays, _libraries, _pytree, _stored
from gpuferry._arrangement import identity
from gpuferry._errors import ArgumentError
from gpuferry._load_checkpoint import load_checkpoint
from gpuferry._load_plan import LoadPlan, places_of
from gpuferry._native import ModelFiles


def load(
    path: str | os.PathLike[str],
    *,
    using: str | None = None,
    keys: Iterable[str] | Mapping[str, Any] | None = None,
    dtype: Any = None,
    out: Any = None,
    device: Any = None,
    progress: bool = False,
) -> Any:
    """Reads a model's tensors from safetensors files to the device, and waits for that.

    A nested checkpoint from `save` comes back whole, with each array in the library that it had,
    and on the host if it was there. Then `keys` names entries of its outermost dict, and `out` is
    nested as it is, such as `{"model": model.state_dict()}`.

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
        The arrays that were loaded, by name, or the checkpoint.
    """
    model, indices = ModelFiles(_stored.path_of(path)), _indices(keys)
    plan = LoadPlan(model, dtype)
    if structure := model.structure():
        if using is not None or device is not None:
            # A checkpoint may have no array that would show a mistake in them.
            _libraries.choose(using, device)
        return load_checkpoint(plan, structure[0], indices, out, using, device, progress)
    if out is not None:
        loaded = _plan_into(plan, indices, out, using, device)
        plan.run(progress)
        return loaded
    indices = dict.fromkeys(model.names()) if indices is None else indices
    arrays = plan.add_new(indices.items(), _libraries.choose(using, device))
    plan.run(progress)
    return dict(zip(indices, arrays, strict=True))


def _plan_into(
    plan: LoadPlan, indices: dict[str, Any] | None, out: Any, using: str | None, device: Any
) -> dict[str, Any]:
    in_files = plan.model.names()
    arrays = _arrays_in(out, indices, known := set(in_files))
    found = places_of(list(arrays.values()), [(name,) for name in arrays], using, device)
    places = dict(zip(arrays, found, strict=True))
    if indices is None:
        stored = [name for name in in_files if name in arrays]
        # As in `load_state_dict`, a tied array ends up with the tensor of its last name in `out`.
        written = {identity(places[name].memory): name for name in arrays if name in known}
        last_names = set(written.values())
        stored.sort(key=lambda name: name in last_names)
        # The others are left for the plan to refuse.
        others = [name for name in arrays if identity(places[name].memory) not in written]
        indices = dict.fromkeys(stored + others)
    parts = list(indices.items())
    plan.add_into(parts, [places[name] for name in indices], [(name,) for name in indices])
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
