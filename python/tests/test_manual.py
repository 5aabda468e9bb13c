"""The examples in the manual run."""

import re
from pathlib import Path

import pytest

import gpuferry
from rig import run_alone

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "docs/large-arrays.md",
    "docs/checkpoints.md",
    "docs/models.md",
    "docs/reference/python.md",
    "docs/tracing.md",
]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("code", [code for page in PAGES for code in examples(page)], ids=len)
def test_an_example_runs(code):
    if re.search(r"import .*(torch|cupy)", code) and gpuferry.get_device().ordinal is None:
        pytest.skip("needs a GPU")
    for package in {"dask", "h5py", "scipy", "zarr"} & set(re.findall(r"\w+", code)):
        pytest.importorskip(package)
    assert run_alone(code)[1] == ""
