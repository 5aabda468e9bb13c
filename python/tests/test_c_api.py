"""gpuferry.h and its library, as `scripts/install-c` installs them."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from c_programs import ROOT, compile_c, compile_cuda, library_path, needs_nvcc, run
from rig import COMMAND


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    prefix, library = tmp_path_factory.mktemp("prefix"), Path(COMMAND).with_name("libgpuferry_c.so")
    subprocess.run([ROOT / "scripts/install-c", prefix, library], check=True)
    return prefix


@pytest.fixture(scope="module")
def flags(prefix):
    line = "pkg-config", "--cflags", "--libs", "gpuferry"
    if not shutil.which("pkg-config"):
        return [f"-I{prefix}/include", f"-L{prefix}/lib", "-lgpuferry"]
    return shlex.split(run(*line, PKG_CONFIG_PATH=f"{prefix}/lib/pkgconfig").stdout)


@pytest.fixture(scope="module")
def program(prefix, flags):
    return compile_c("programs/c_api.c", prefix / "c_api", "-DBY_DLSYM", *flags)


def test_copies_are_exact_and_each_mistake_has_a_code_and_a_remedy(driver, prefix, program):
    ended = run(program, **driver | library_path(prefix / "lib", os.environ | driver))
    assert ended.returncode == 0, ended.stderr
    expected = [
        ("1", "cudaSetDevice"),
        ("1", "source: it is a null pointer"),
        ("1", "within one allocation"),
        ("1", "200 bytes don't go with a pitch of 199"),
        ("1", "4 rows don't go with layers of 3"),
        ("1", "18446744073709551615"),
        ("3", "graph capture"),
    ]
    for line, (status, words) in zip(ended.stdout.splitlines(), expected, strict=True):
        assert line.startswith(status) and words in line


def test_a_driver_that_does_not_load_is_an_error(prefix, program, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("no library")
    ended = run(program, LD_LIBRARY_PATH=f"{tmp_path}:{prefix}/lib")
    assert ended.stdout.startswith("2 ") and "install NVIDIA driver" in ended.stdout


@pytest.mark.gpu
@needs_nvcc
def test_the_example_passes(prefix, flags):
    source = ROOT / "crates/gpuferry-c/examples/brighten.cu"
    example = compile_cuda(source, prefix / "brighten", *flags)
    assert run(example, **library_path(prefix / "lib")).stdout == "PASS\n"
