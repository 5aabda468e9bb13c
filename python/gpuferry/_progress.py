"""The progress bar."""

import contextlib
import importlib
from collections.abc import Callable, Iterator

from gpuferry._errors import LibraryError


@contextlib.contextmanager
def bar(total_bytes: int, is_shown: bool) -> Iterator[Callable[[int], object]]:
    """Gives a function that counts some bytes as done."""
    if not is_shown:
        yield lambda _: None
        return
    try:
        tqdm = importlib.import_module("tqdm.auto").tqdm
    except ImportError as error:
        raise LibraryError("progress=True needs the package tqdm; install it") from error
    with tqdm(total=total_bytes, unit="B", unit_scale=True) as shown:
        yield shown.update
