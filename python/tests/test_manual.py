"""The manual's programs run as they stand, and its links lead somewhere."""

import os
import re
import sys
from pathlib import Path

import pytest

import gpuferry
from c_programs import ROOT, needs_two_cores, run
from rig import COMMAND

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
OPTIONAL = {"cupy", "dask", "h5py", "jax", "safetensors", "scipy", "tifffile", "torch", "zarr"}


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def prose(page):
    return re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    titles = re.findall("^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def errors_of(line, folder, **variables):
    ended = run(*line, cwd=folder, PATH=f"{Path(COMMAND).parent}:{os.environ['PATH']}", **variables)
    assert ended.returncode == 0, ended.stderr
    return ended.stderr


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.relative_to(ROOT)}:{number}")
        for page in PAGES
        for number, code in enumerate(blocks(page, "python"))
    ],
)
def test_a_python_example_runs(code, tmp_path):
    ordinal = gpuferry.get_device().ordinal
    imported = set(re.findall(r"\w+", " ".join(re.findall(".*import .*", code))))
    if ordinal is None and ({"cupy", "cupyx"} & imported or re.search(r'\.cuda\b|"cuda"', code)):
        pytest.skip("needs a GPU")
    for package in OPTIONAL & imported:
        pytest.importorskip(package)
    (tmp_path / "example.py").write_text(code)
    device = "cpu" if ordinal is None else str(ordinal)
    assert errors_of([sys.executable, "example.py"], tmp_path, GPUFERRY_DEVICE=device) == ""


@needs_two_cores
def test_the_example_of_exec_runs(driver, tmp_path):
    script = blocks(ROOT / "docs/exec.md", "sh")[0]
    assert "took 128 MiB in 2 copies" in errors_of(["sh", "-ec", script], tmp_path, **driver)


def test_the_cpp_example_is_the_one_that_is_built():
    example = (ROOT / "crates/gpuferry-c/examples/brighten.cu").read_text()
    assert blocks(ROOT / "docs/c.md", "cpp")[0] == example


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
