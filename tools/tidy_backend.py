"""Runs clang-tidy on the PyTorch backend, against this Python's PyTorch."""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from torch.utils.cpp_extension import include_paths

PROJECT = Path(__file__).resolve().parent.parent
SOURCES = PROJECT / "python" / "rondo" / "pytorch" / "csrc"
# One translation unit includes all the files, as in the build. Its structs have public members.
CHECKS = "-bugprone-suspicious-include,-misc-non-private-member-variables-in-classes"


def main() -> int:
    flags = ["-std=c++20", f"-I{PROJECT / 'include'}"]
    flags += [f"-isystem{path}" for path in (*include_paths(), sysconfig.get_path("include"))]
    # Python's headers do not find the atomics of clang 14 by themselves.
    flags.append("-D_Py_USE_GCC_BUILTIN_ATOMICS=1")
    options = [f"--config-file={PROJECT / '.clang-tidy'}", f"--checks={CHECKS}"]
    options += [f"--header-filter=^{SOURCES}/", "--quiet"]
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        unit.writelines(f'#include "{file}"\n' for file in sorted(SOURCES.glob("*.cpp")))
        unit.flush()
        return subprocess.call(["clang-tidy", *options, unit.name, "--", *flags])


if __name__ == "__main__":
    sys.exit(main())
