"""PyTorch's tensors, read through their attributes.

That takes no capsule and no event, and PyTorch's export refuses a tensor with a gradient.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from numpy.typing import NDArray

from gpuferry import _dtypes
from gpuferry._errors import ArgumentError, ArrayTypeError
from gpuferry._native import View


def view_of(tensor: Any, writing: bool) -> View:
    """Of one on a GPU."""
    tensor = _plain(tensor, writing)
    dtype = _dtypes.from_torch(tensor.dtype)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return View(tensor, tensor.data_ptr(), tensor.shape, strides, dtype)


def as_numpy(tensor: Any, writing: bool) -> NDArray[Any]:
    """The memory of one on the host."""
    tensor = _plain(tensor, writing).detach()
    dtype = _dtypes.from_torch(tensor.dtype)
    if dtype.isbuiltin != 1:
        tensor = tensor.view(getattr(sys.modules["torch"], f"int{dtype.itemsize * 8}"))
    try:
        array: NDArray[Any] = tensor.numpy()
    except RuntimeError as error:
        raise _without_memory(tensor) from error
    return array.view(dtype)


def as_integers(array: Any) -> tuple[Any, _dtypes.Dtype | None]:
    """For a plain tensor of a float type that NumPy lacks, a view of its bits and that type
    `without_import`. For any other array, itself and None."""
    torch = sys.modules.get("torch")
    if torch is None or type(array) not in (torch.Tensor, torch.nn.Parameter):
        return array, None
    dtype, integers = _bits_of(array.dtype)
    if dtype is None or is_special(array) or array.is_neg():
        return array, None
    return array.view(integers), dtype


@functools.cache
def _bits_of(element: Any) -> tuple[_dtypes.Dtype | None, Any]:
    with contextlib.suppress(ArrayTypeError):
        dtype = _dtypes.without_import(str(element).removeprefix("torch."))
        if dtype.names and element.is_floating_point:
            return dtype, getattr(sys.modules["torch"], f"int{dtype.itemsize * 8}")
    return None, None


def from_numpy(array: NDArray[Any]) -> Any:
    """A tensor over the same memory."""
    torch, dtype = sys.modules["torch"], _dtypes.to_torch(array.dtype)
    # PyTorch takes only one of NumPy's two 64-bit integers of each kind.
    is_numpys = array.dtype.isbuiltin != 2 and not array.dtype.names
    bits = array.dtype.str if is_numpys else f"i{array.itemsize}"
    return torch.from_numpy(array.view(bits)).view(dtype)


def transposed(tensor: Any, axes: tuple[int, ...]) -> Any:
    """Autograd takes it for a tensor of its own, and not for a view."""
    return tensor.permute(axes).data


def contiguous_on_gpu(leaves: list[Any]) -> tuple[list[int], list[View]]:
    """The positions of the contiguous PyTorch tensors on one GPU, and their views.

    For thousands of small tensors, `view_of` would take several times as long as their copy.
    """
    if (torch := sys.modules.get("torch")) is None:
        return [], []
    kinds, tensor = (torch.Tensor, torch.nn.Parameter), torch.Tensor
    positions = [position for position, each in enumerate(leaves) if type(each) in kinds]
    tensors = [leaves[position] for position in positions]

    def keep(question: Callable[[Any], object], wanted: object) -> None:
        # A pass for each question is faster than a loop that asks them all.
        answers = list(map(question, tensors))
        if answers.count(wanted) < len(answers):
            for column in positions, tensors:
                column[:] = itertools.compress(column, (each == wanted for each in answers))

    if (first := next((each for each in tensors if each.is_cuda), None)) is None:
        return [], []
    keep(tensor.get_device, first.get_device())
    try:
        keep(tensor.is_contiguous, True)
        # A channels-last tensor with one channel, or one pixel, is contiguous with other strides.
        keep(lambda each: each.dim() < 4 or 1 not in each.shape[1:], True)
        keep(tensor.is_neg, False)
        dtypes = list(map(attrgetter("dtype"), tensors))
        if any(each.is_complex for each in set(dtypes)):
            keep(tensor.is_conj, False)
            dtypes = list(map(attrgetter("dtype"), tensors))
        addresses = list(map(tensor.data_ptr, tensors))
        shapes = list(map(attrgetter("shape"), tensors))
        dtypes = list(map(_dtypes.from_torch, dtypes))
    except (RuntimeError, ArrayTypeError):
        # One is sparse, nested or quantized, which `view_of` explains.
        return [], []
    return positions, View.contiguous(tensors, addresses, shapes, dtypes)


def is_special(tensor: Any) -> bool:
    return bool(
        tensor.layout != sys.modules["torch"].strided or tensor.is_nested or tensor.is_quantized
    )


def _plain(tensor: Any, writing: bool) -> Any:
    """A tensor whose memory holds its values as they are."""
    torch = sys.modules["torch"]
    if is_special(tensor):
        raise ArrayTypeError("can't move a sparse, nested or quantized tensor; move its parts")
    if type(tensor) is not torch.Tensor and not _has_memory(tensor):
        raise _without_memory(tensor)
    if tensor.is_conj() or tensor.is_neg():
        if writing:
            raise ArgumentError("out is a lazily conjugated or negated tensor; resolve it first")
        return tensor.detach().resolve_conj().resolve_neg()
    if writing:
        # Autograd then notices that a tensor which it saved has changed.
        with contextlib.suppress(AttributeError):
            torch.autograd.graph.increment_version(tensor)
    return tensor


def _has_memory(tensor: Any) -> bool:
    """A subclass may only wrap other tensors, or have no values yet."""
    try:
        return bool(tensor.untyped_storage().data_ptr() or not tensor.numel())
    except (RuntimeError, ValueError):
        return False


def _without_memory(tensor: Any) -> ArrayTypeError:
    is_distributed = hasattr(tensor, "to_local")
    return ArrayTypeError(
        f"a {type(tensor).__name__} has no values in memory of its own; move "
        + ("its to_local() or its full_tensor()" if is_distributed else "a plain tensor")
    )
