"""Compares the public API with its listing in api/, which may gain lines and never lose one.

It reads what `cargo doc` wrote, the C header, the installed Python package, and the command's
help and JSON.
"""

import argparse
import dataclasses
import html
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import gpuferry

ROOT = Path(__file__).parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).absolute()
# Which other traits the compiler grants depends on its version.
AUTO_TRAITS = re.compile(r"(?<![!\w])(Send|Sync) for ")
COMPILERS_OWN = re.compile(r"StructuralPartialEq|TrivialClone")
PROTOCOLS = """__array__ __await__ __cuda_array_interface__ __cuda_stream__ __dlpack__
    __dlpack_device__ __enter__ __exit__ __iter__ __len__ __next__""".split()  # noqa: SIM905
CONSTRUCTED = ["Device", "Stream"]


def text_of(markup: str) -> str:
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<div", " <div"))).split())
    return re.sub(r",? \)", ")", text.replace("( ", "(")).rstrip(",")


def rust_page(owner: str, page: str) -> Iterator[str]:
    page = re.split(r'<h2 id="(?:blanket-implementations|deref-methods)', page)[0] + "".join(
        re.findall(
            r'<h2 id="deref-methods.*?(<h2 id="trait-impl.*?)<h2 id="blanket-impl', page, re.S
        )
    )
    declared = re.search(r'<pre class="rust item-decl">(.*?)</pre>', page, re.S)
    assert declared, f"rustdoc's page of {owner} has another form"
    yield re.split(r" ?\{", text_of(declared[1]))[0]
    fields = r'id="(?:structfield|variant\.(\w+)\.field)\.\w+"[^>]*>.*?<code>(.*?)</code>'
    for variant, markup in re.findall(fields, page, re.S):
        yield f"{variant} {{ {text_of(markup)} }}".strip()
    section, block = "", ""
    for heading, level, markup in re.findall(
        r'<h2 id="([\w-]+)|<h([34]) class="code-header">(.*?)</h[34]>', page, re.S
    ):
        text = text_of(markup)
        if heading:
            section = heading
        elif section == "implementations" and level == "3":
            block = text
        elif section == "implementations":
            yield f"{block} {{ {text} }}"
        elif section == "synthetic-implementations":
            yield from [text] if AUTO_TRAITS.search(text) else []
        elif (level == "3" or text.startswith("type ")) and not COMPILERS_OWN.search(text):
            yield text


def rust() -> Iterator[str]:
    yield from rust_crate(TARGET / "doc/gpuferry")
    yield from rust_crate(TARGET / "doc/gpuferry_cudarc")


def rust_crate(folder: Path) -> Iterator[str]:
    for link in re.findall(r'<li><a href="([\w/]+\.\w+\.html)"', (folder / "all.html").read_text()):
        owner = re.sub(r"\w+\.(\w+)\.html", r"\1", link).replace("/", "::")
        yield from (f"{owner}: {line}" for line in rust_page(owner, (folder / link).read_text()))


def c() -> Iterator[str]:
    header = (ROOT / "crates/gpuferry-c/include/gpuferry.h").read_text()
    code = " ".join(re.sub(r"(?s:/\*.*?\*/)|#.*", "", header).split())
    yield from re.findall(r"GPUFERRY_\w+ = \d+", code)
    yield from re.findall(r"(?:enum \w+ |const char \*)gpuferry_\w+\(.*?\)", code)


def parameters(name: str, function: Any) -> Iterator[str]:
    """A line for each, so that adding one loses none."""
    yield f"{name}()"
    listed = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ]
    for position, each in enumerate(listed):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else position
        yield f"{name}({place}: {each.replace(annotation=each.empty)})"


def python() -> Iterator[str]:
    # Their signatures need neither PyTorch nor Dask.
    mocks = dict.fromkeys(["torch", "dask", "dask.array", "dask.system", "dask.utils"], mock.Mock())
    with mock.patch.dict(sys.modules, mocks, distributed=mock.Mock(WorkerPlugin=object)):
        for module in "dask", "torch":
            for name in (members := getattr(gpuferry, module)).__all__:
                yield from parameters(f"{module}.{name}", getattr(members, name))
    for name in gpuferry.__all__:
        thing = getattr(gpuferry, name)
        if not inspect.isclass(thing) or name in CONSTRUCTED:
            yield from parameters(name, thing)
        if inspect.isclass(thing) and issubclass(thing, BaseException):
            yield from (f"{name} is {base.__name__}" for base in thing.__mro__[1:-2])
        elif inspect.isclass(thing):
            fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else []
            for member in {*dir(thing), *(field.name for field in fields)}:
                if inspect.isroutine(getattr(thing, member, None)) and member[0] != "_":
                    yield from parameters(f"{name}.{member}", getattr(thing, member))
                elif member[0] != "_" or member in PROTOCOLS:
                    yield f"{name}.{member}"


def json_paths(path: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from json_paths(f"{path}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from json_paths(f"{path}[]", inner)


def command() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:

        def output(line: str) -> str:
            words = [str(TARGET / "debug/gpuferry"), "--device", "cpu", *line.split()]
            return subprocess.run(
                words, cwd=folder, capture_output=True, text=True, check=True
            ).stdout

        for name in re.findall(r"^  ([a-z]+)  ", output("-h"), re.M):
            text = output(f"help {name}") if name != "help" else ""
            for short, flag in re.findall(r"^ +(?:(-\w), )?(--[\w-]+(?: <)?)", text, re.M):
                yield from (
                    f"{name} {each.replace('<', 'VALUE')}" for each in [short, flag] if each
                )
            yield from (f"{name} {choice}" for choice in re.findall(r"^ +- (\w+): ", text, re.M))
        for line in ["--print-env", "true"]:
            words = [str(TARGET / "debug/gpuferry"), "exec", "--json", line]
            ended = subprocess.run(words, capture_output=True, check=True)
            yield from json_paths("exec --json: ", json.loads(ended.stdout or ended.stderr))
        np.save(Path(folder, "a.npy"), np.ones(9))
        gpuferry.save(Path(folder, "model.safetensors"), {"weight": np.ones(9)})
        for line in [
            "info",
            "load model.safetensors",
            "vecadd --n 9",
            "run add a.npy a.npy -o b.npy --trace t.json",
            "report t.json",
            "bench gather --quick",
        ]:
            report = json.loads(output(f"{line} --json"))
            yield from json_paths(f"{line.split()[0]} --json: ", report)
            if not line.startswith("bench"):
                yield from (
                    f"{line.split()[0]} --json: result {each['name']}" for each in report["results"]
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--add", action="store_true", help="add new entries to the listing")
    add, problems = parser.parse_args().add, []
    for source in [rust, c, python, command]:
        path = ROOT / "api" / f"{source.__name__}.txt"
        listed, found = set(path.read_text().splitlines()), set(source())
        problems += [f"lost or changed in {path.name}: {line}" for line in sorted(listed - found)]
        if add:
            path.write_text("".join(f"{line}\n" for line in sorted(listed | found)))
        else:
            problems += [
                f"not in {path.name}; run with --add: {line}" for line in sorted(found - listed)
            ]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
