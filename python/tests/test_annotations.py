"""What a type checker makes of the transfers."""

import ast
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

import gpuferry

PACKAGE = Path(gpuferry.__file__).parent
PROGRAM = """
from typing import Any, assert_type
import jax, numpy as np, torch
from numpy.typing import NDArray
from gpuferry import DeviceArray, Transfer, to_device, to_device_async, to_host, to_host_async

x, t = np.zeros(3), torch.zeros(3)
assert_type(to_device(x), DeviceArray)
assert_type(to_device(x, using="torch", order="K"), torch.Tensor)
assert_type(to_device([x], using="jax"), list[jax.Array])
assert_type(to_device(x, out=t), torch.Tensor)
assert_type(to_host(t), NDArray[Any])
assert_type(to_host({"w": t}, using="torch"), dict[str, torch.Tensor])
assert_type(to_device_async(x, using="torch"), Transfer[torch.Tensor])
assert_type(to_host_async(t, snapshot=False).result(), NDArray[Any])
assert_type(to_host((t, 1)), Any)
"""


def test_a_results_type_follows_from_using(torch, jax, tmp_path):
    pytest.importorskip("mypy")
    line = [sys.executable, "-m", "mypy", "--follow-imports=silent", "-c", PROGRAM]
    variables = os.environ | {"MYPYPATH": str(PACKAGE.parent)}
    ended = subprocess.run(line, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout


def test_each_overload_has_the_keywords_of_its_function():
    body = ast.parse((PACKAGE / "_typed_transfers.pyi").read_text()).body
    options = {"TypedDict": set()}
    for node in body:
        if isinstance(node, ast.ClassDef):
            options[node.name] = options[node.bases[0].id] | {each.target.id for each in node.body}
    overloads = [node for node in body if isinstance(node, ast.FunctionDef)]
    assert overloads
    for node in overloads:
        names = {
            each.arg for each in [*node.args.args, node.args.vararg, *node.args.kwonlyargs] if each
        }
        names |= options[node.args.kwarg.annotation.slice.id]
        assert names == set(inspect.signature(getattr(gpuferry, node.name)).parameters)
