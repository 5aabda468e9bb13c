"""Fails if source files of a crate or of the Python package import each other.

A Rust name counts for the file that defines it, so a module may re-export what its files define.
"""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTENSION = ROOT / "crates/gpuferry-python/src"
PACKAGE = ROOT / "python/gpuferry"
USE = re.compile(r"^\s*(pub(?:\([\w ]+\))? )?use ([^;]+);", re.M)
UNCOUNTED = re.compile(r"//.*|#\[cfg\(doc\)\]\nuse [^;]+;|#\[cfg\(test\)\]\nmod tests \{[\s\S]*")

Name = tuple[str, ...]
Graph = dict[Path, set[Path]]


def flatten(tree: str) -> Iterator[list[str]]:
    """The paths in a `use` tree such as `a::{b, c::{self, d}}`."""
    tree = re.sub(r" as \w+|\s", "", tree)
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        paths = ",".join(group[1] + each for each in group[2].split(",") if each)
        tree = tree[: group.start()] + paths + tree[group.end() :]
    return (path.removesuffix("::self").split("::") for path in tree.split(","))


def rust_graph(folder: Path) -> Graph:
    files: dict[Name, Path] = {}
    for file in folder.rglob("*.rs"):
        parts = file.relative_to(folder).with_suffix("").parts
        files[parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts] = file

    def absolute(module: Name, path: list[str]) -> Name | None:
        if path[0] == "crate":
            return tuple(path[1:])
        if path[0] == "super":
            return absolute(
                module[:-1], path[1:] if path[1:2] == ["super"] else ["self", *path[1:]]
            )
        return (*module, *path[1:]) if path[0] == "self" else None

    exported: dict[Name, Name] = {}
    imported: dict[Path, list[Name]] = {file: [] for file in files.values()}
    for module, file in files.items():
        for public, tree in USE.findall(UNCOUNTED.sub("", file.read_text())):
            for name in filter(None, (absolute(module, path) for path in flatten(tree))):
                if public:
                    exported[*module, name[-1]] = name
                else:
                    imported[file].append(name)

    def defining_file(name: Name) -> Path:
        if name in files:
            return files[name]
        return defining_file(exported.get(name, name[:-1]))

    return {file: set(map(defining_file, names)) - {file} for file, names in imported.items()}


def python_graph() -> Graph:
    graph: Graph = {}
    for file in PACKAGE.glob("*.py"):
        modules = []
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "gpuferry":
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("gpuferry."):
                modules.append(str(node.module).removeprefix("gpuferry."))
        graph[file] = {PACKAGE / f"{module}.py" for module in modules}
    return graph


def problems() -> Iterator[str]:
    for graph in [*map(rust_graph, ROOT.glob("crates/*/src")), python_graph()]:
        while True:
            try:
                graphlib.TopologicalSorter(graph).prepare()
                break
            except graphlib.CycleError as error:
                cycle = error.args[1][::-1]
                yield " imports ".join(str(file.relative_to(ROOT)) for file in cycle)
                graph[cycle[0]].remove(cycle[1])
    for file in EXTENSION.glob("*.rs"):
        if re.search(r'import\("gpuferry|import_exception!', file.read_text()):
            yield f"{file.relative_to(ROOT)} imports the Python package, which imports it"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)
