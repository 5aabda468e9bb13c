"""Builds the fake driver and the C programs of the tests, and runs programs under `exec`."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from rig import COMMAND, run_command

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
NVIDIA = Path(sysconfig.get_path("purelib"), "nvidia")
OLDEST_HEADERS = NVIDIA / "cuda_runtime/include"
NVCC = shutil.which("nvcc")
TOOLKIT = Path(NVCC or "/usr/local/cuda/bin/nvcc").resolve().parents[1]

needs_nvcc = pytest.mark.skipif(not NVCC, reason="needs nvcc")
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def compile_c(source, output, *flags):
    headers = [each for each in [OLDEST_HEADERS, TOOLKIT / "include"] if (each / "cuda.h").exists()]
    if not headers:
        pytest.skip("needs scripts/requirements.txt")
    line = ["cc", "-O1", "-Wall", "-Werror", f"-I{headers[0]}", HERE / source, "-o", output]
    subprocess.run([*line, *flags], check=True)
    return output


def compile_cuda(source, output, *flags):
    subprocess.run([NVCC, "-O2", "-arch=native", source, "-o", output, *flags], check=True)
    return output


def fake_driver(folder, *flags):
    """Builds one in this folder, and gives the variables that load it."""
    shared = ["-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,libcuda.so.1"]
    compile_c("fake_driver.c", folder / "libcuda.so.1", *shared, *flags)
    return library_path(folder)


def library_path(folder, variables=os.environ):
    return {"LD_LIBRARY_PATH": f"{folder}:{variables.get('LD_LIBRARY_PATH', '')}".rstrip(":")}


def run(*line, cwd=None, **variables):
    variables = os.environ | variables
    return subprocess.run(line, cwd=cwd, env=variables, capture_output=True, text=True, timeout=240)


def run_under_exec(*line, options=(), **variables):
    """It has to succeed. Gives its output and the report, with the copies by reason as `left`."""
    ended = run(COMMAND, "exec", "--json", *options, "--", *line, **variables)
    assert ended.returncode == 0, ended.stderr
    report = json.loads(ended.stderr[ended.stderr.rindex('{\n  "schema"') :])
    report["left"] = {each["reason"]: each["copies"] for each in report["passed"]}
    return ended.stdout, report


def printed_variables(*options, **variables):
    ended = run_command("exec", "--print-env", "--json", *options, **variables)
    return json.loads(ended.stdout)["variables"]
