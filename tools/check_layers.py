"""Checks the shape of the sources. Usage: check_layers.py PROJECT_FOLDER

Includes and struct members in src/ point down the layers. In src/ and tools/, the files of a folder
do not call each other in circles, and no folder has too many files to take in at a glance.
"""

import graphlib
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# From the top down. A layer may use those below it, or only the ones that it lists.
LAYERS: dict[str, list[str] | None] = {
    "nccl": [],
    "xla": [],
    "keyed": None,
    "comm": None,
    "progress": None,
    "exec": None,
    "algo": ["plan", "config", "util"],
    "transport": None,
    "mem": None,
    "monitor": None,
    "bootstrap": None,
    "peers": None,
    "socket": ["config", "util"],
    "topology": ["gpu", "config", "util"],
    "plan": None,
    "reduce": None,
    "trace": None,
    "gpu": None,
    "config": None,
    "util": None,
}
MOST_FILES = 25

HEADERS = {".h", ".cuh"}
SUFFIXES = {".c", ".cu", *HEADERS}
INCLUDE = re.compile(r'^[ \t]*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
COMMENT_OR_STRING = re.compile(
    r"/\*.*?\*/|//[^\n]*|'(?:\\.|[^\\'])'|\"(?:\\.|[^\\\"])*\"", re.DOTALL
)
# The formatter starts a definition in the first column, and ends it there.
STRUCT = re.compile(r"^struct (\w+) \{(.*?)^\}", re.MULTILINE | re.DOTALL)
FUNCTION = re.compile(r"^(\w[^;{}()=]*?)\b(\w+)\([^;{}]*\) \{", re.MULTILINE)
DECLARATION = re.compile(r"^\w[^;{}=]*;", re.MULTILINE)
# A variable may bear the name of a function that its file never sees.
VARIABLE = re.compile(r"\w \**(?<!return )([a-z]\w*)(?: =|[,;)\[])")
# A function is used by calling it or by taking its address. Members and tags are other names.
USE = re.compile(r"(?<![\w.])(?<!->)(?<!struct )(?<!enum )[a-z]\w*")

Sources = dict[Path, str]


def code_of(path: Path) -> str:
    return COMMENT_OR_STRING.sub(" ", path.read_text(encoding="utf-8"))


def layer_of(path: Path) -> str | None:
    return path.parts[1] if path.parts[0] == "src" else None


def may_use(layer: str, other: str) -> bool:
    names = list(LAYERS)
    listed = LAYERS[layer]
    return other in (names[names.index(layer) :] if listed is None else [layer, *listed])


def upward_includes(root: Path, sources: Sources) -> Iterator[str]:
    for path in sources:
        layer = layer_of(path)
        if layer is None:
            continue
        for header in INCLUDE.findall((root / path).read_text(encoding="utf-8")):
            places = ((root / folder / header).resolve() for folder in (path.parent, "src"))
            found = next((place for place in places if place.is_file()), None)
            other = layer_of(found.relative_to(root)) if found else None
            if other and not may_use(layer, other):
                yield f"{path}: {layer} may not include {other} ({header})"


def upward_members(sources: Sources) -> Iterator[str]:
    """A pointer needs no include, so it can tie a struct to a higher layer unseen."""
    structs = [
        (path, layer, name, body)
        for path, code in sources.items()
        if (layer := layer_of(path))
        for name, body in STRUCT.findall(code)
    ]
    homes = defaultdict(set)
    for _, layer, name, _ in structs:
        homes[name].add(layer)
    for path, layer, name, body in structs:
        for member in sorted(set(re.findall(r"struct (\w+)", body))):
            if homes[member] and not any(may_use(layer, home) for home in homes[member]):
                yield f"{path}: struct {name} holds struct {member} of {min(homes[member])}"


def call_cycle(folder: Path, sources: Sources) -> Iterator[str]:
    """A header and the source file of the same name count as one."""
    owners = {}
    private = defaultdict(set)
    for path, code in sources.items():
        for before, name in FUNCTION.findall(code):
            if "static" in before.split() and path.suffix not in HEADERS:
                private[path].add(name)
            else:
                owners[name] = path.stem
    calls: dict[str, dict[str, str]] = defaultdict(dict)
    for path, code in sources.items():
        used = USE.findall(DECLARATION.sub("", code))
        for name in sorted(set(used) - private[path] - set(VARIABLE.findall(code))):
            if owners.get(name, path.stem) != path.stem:
                calls[path.stem].setdefault(owners[name], name)
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        steps = (f"{a} calls {calls[a][b]} of {b}" for a, b in itertools.pairwise(cycle))
        yield f"{folder}: a cycle: {', '.join(steps)}"


def violations(root: Path, sources: Sources) -> Iterator[str]:
    unknown = {layer for path in sources if (layer := layer_of(path))} - set(LAYERS)
    if unknown:
        yield from (f"src/{layer} is not in the table of layers" for layer in sorted(unknown))
        return
    yield from upward_includes(root, sources)
    yield from upward_members(sources)
    for folder in sorted({path.parent for path in sources}):
        inside = {path: code for path, code in sources.items() if path.parent == folder}
        if len(inside) > MOST_FILES:
            yield f"{folder}: {len(inside)} files, and a folder may have {MOST_FILES}"
        yield from call_cycle(folder, inside)


def main(arguments: list[str]) -> int:
    if len(arguments) != 1:
        print(__doc__, file=sys.stderr)
        return 2
    root = Path(arguments[0]).resolve()
    paths = sorted(path for top in ("src", "tools") for path in (root / top).rglob("*"))
    sources = {path.relative_to(root): code_of(path) for path in paths if path.suffix in SUFFIXES}
    if not sources:
        print(f"{arguments[0]} holds no C sources", file=sys.stderr)
        return 2
    found = list(violations(root, sources))
    print("\n".join(found) or f"The layers of {len(sources)} files are in order.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
