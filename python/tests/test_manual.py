"""The examples in the manual run."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpuferry
from rig import run_alone

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "docs/checkpoints.md", "docs/models.md", "docs/python.md", "docs/tracing.md"]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("code", [code for page in PAGES for code in examples(page)], ids=len)
def test_an_example_runs(code):
    if re.search(r"import .*(torch|cupy)", code) and gpuferry.get_device().ordinal is None:
        pytest.skip("needs a GPU")
    assert run_alone(code)[1] == ""


def test_the_dask_recipe_runs_on_a_cluster_of_processes():
    pytest.importorskip("distributed")
    script = ROOT / "python/examples/dask_blocks.py"
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert ended.returncode == 0, ended.stderr
    devices, error = ended.stdout.splitlines()
    count = gpuferry.device_count()
    expected = [f"cuda:{place % count}" if count else "cpu" for place in range(max(count, 2))]
    assert sorted(ast.literal_eval(devices).values()) == sorted(expected)
    assert float(error.removeprefix("largest error:")) < 1e-6
