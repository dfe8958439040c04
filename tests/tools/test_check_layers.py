import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "tools" / "check_layers.py"


def check(root, name, included):
    files = {f"{layer}/{layer}.h": "" for layer in ("base", "exec", "comm", "nccl")}
    files[name] = f"/* A file. */\n#include {included}\n"
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return subprocess.run(
        [sys.executable, SCRIPT, root], capture_output=True, text=True, timeout=60, check=False
    )


@pytest.mark.parametrize(
    ("name", "included"),
    [
        ("comm/a.c", '"exec/exec.h"'),
        ("exec/host/a.c", '"exec/exec.h"'),
        ("nccl/a.c", '"rondo.h"'),
        ("nccl/a.c", '"nccl/nccl.h"'),
        ("base/a.c", "<sys/mman.h>"),
    ],
)
def test_accepts(tmp_path, name, included):
    assert check(tmp_path, name, included).returncode == 0


@pytest.mark.parametrize(
    ("name", "included", "message"),
    [
        ("base/a.h", '"comm/comm.h"', "base/a.h:2: base may not include comm"),
        ("base/a.c", '"../comm/comm.h"', "base may not include comm"),
        ("exec/cuda/a.cu", "<comm/comm.h>", "exec may not include comm"),
        ("nccl/a.c", '"base/base.h"', "nccl may not include base"),
        ("algo/a.c", '"exec/exec.h"', "algo may not include exec"),
        ("misc/a.c", '"base/base.h"', "misc is not in the table"),
    ],
)
def test_rejects(tmp_path, name, included, message):
    result = check(tmp_path, name, included)
    assert result.returncode == 1
    assert message in result.stdout
