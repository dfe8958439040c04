"""Runs clang-tidy on every C file that a build compiles, or on those named.

Usage: tidy.py BUILD_FOLDER [FILE...]

A file that several targets compile is checked once. Given two commands for one file, clang-tidy 14
runs both in one process, where its analyser then takes every va_list for uninitialized.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

DATABASE = "compile_commands.json"


def commands_by_file(build: Path) -> dict[Path, dict[str, str]]:
    commands = json.loads((build / DATABASE).read_text())
    by_file = {Path(command["file"]).resolve(): command for command in reversed(commands)}
    return {file: command for file, command in by_file.items() if file.suffix == ".c"}


def passes(database_folder: str, file: Path) -> bool:
    command = ["clang-tidy", "-p", database_folder, "--quiet", str(file)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(f"{result.stdout}{result.stderr}clang-tidy rejects {file}", flush=True)
    return result.returncode == 0


def main(build: str, *names: str) -> int:
    commands = commands_by_file(Path(build))
    files = [Path(name).resolve() for name in names] or sorted(commands)
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
    ):
        (Path(folder) / DATABASE).write_text(json.dumps(list(commands.values())))
        verdicts = list(pool.map(lambda file: passes(folder, file), files))
    print(f"clang-tidy passed {sum(verdicts)} of {len(files)} files")
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
