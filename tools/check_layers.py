"""Checks that includes point down the layers. Usage: check_layers.py SOURCE_FOLDER"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the top down. A layer may include those below it, or only the ones that it lists.
LAYERS: dict[str, list[str] | None] = {
    "nccl": [],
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

SUFFIXES = {".c", ".h", ".cu", ".cuh"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def allowed_layers(layer: str) -> list[str]:
    names = list(LAYERS)
    listed = LAYERS[layer]
    return names[names.index(layer) :] if listed is None else [layer, *listed]


def layer_of_header(root: Path, including_file: Path, header: str) -> str | None:
    """None for a public, generated or system header."""
    for folder in (including_file.parent, root):
        path = (folder / header).resolve()
        if path.is_file() and path.is_relative_to(root):
            return path.relative_to(root).parts[0]
    return None


def violations(root: Path, path: Path) -> Iterator[str]:
    name = path.relative_to(root.parent)
    layer = path.relative_to(root).parts[0]
    if layer not in LAYERS:
        yield f"{name}: {layer} is not in the table of layers"
        return
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        match = INCLUDE.match(line)
        included = layer_of_header(root, path, match[1]) if match else None
        if included and included not in allowed_layers(layer):
            yield f"{name}:{number}: {layer} may not include {included}"


def main(arguments: list[str]) -> int:
    if len(arguments) != 1:
        print(__doc__, file=sys.stderr)
        return 2
    root = Path(arguments[0]).resolve()
    files = sorted(path for path in root.rglob("*") if path.suffix in SUFFIXES)
    if not files:
        print(f"{arguments[0]} holds no C sources", file=sys.stderr)
        return 2
    found = [violation for path in files for violation in violations(root, path)]
    print("\n".join(found) or f"The includes of {len(files)} files all point down.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
