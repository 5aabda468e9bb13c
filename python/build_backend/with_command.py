"""Maturin's build backend, with the command in each wheel. Maturin builds only one Cargo target."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def build_command() -> str:
    line = ["cargo", "build", "--release", "--locked", "--package=gpuferry-cli"]
    line += ["--message-format=json-render-diagnostics"]
    messages = subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    [command] = filter(None, (json.loads(each).get("executable") for each in messages))
    return str(command)


def build_wheel(wheel_directory: str, *arguments: Any, **keywords: Any) -> str:
    if Path("PKG-INFO").exists():
        # An sdist's files are dated long ago, so Cargo would reuse a build of other sources.
        for source in Path("crates").rglob("*"):
            source.touch()
    with tempfile.TemporaryDirectory() as scratch:
        name: str = maturin.build_wheel(scratch, *arguments, **keywords)
        project = "-".join(name.split("-")[:2])
        wheel = [sys.executable, "-m", "wheel"]
        subprocess.run([*wheel, "unpack", name], cwd=scratch, check=True)
        # pip installs this folder's files beside `python`.
        scripts = Path(scratch, project, f"{project}.data/scripts")
        scripts.mkdir(parents=True)
        subprocess.run(["strip", "-o", scripts / "gpuferry", build_command()], check=True)
        subprocess.run([*wheel, "pack", Path(scratch, project), "-d", wheel_directory], check=True)
    return name
