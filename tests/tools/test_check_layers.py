import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "tools" / "check_layers.py"


def check(root, name, included):
    files = {f"{layer}/{layer}.h": "" for layer in ("util", "exec", "comm", "nccl")}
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
        ("util/a.c", "<sys/mman.h>"),
    ],
)
def test_accepts(tmp_path, name, included):
    assert check(tmp_path, name, included).returncode == 0


@pytest.mark.parametrize(
    ("name", "included", "message"),
    [
        ("util/a.h", '"comm/comm.h"', "util/a.h:2: util may not include comm"),
        ("util/a.c", '"../comm/comm.h"', "util may not include comm"),
        ("exec/gpu/a.cu", "<comm/comm.h>", "exec may not include comm"),
        ("nccl/a.c", '"util/util.h"', "nccl may not include util"),
        ("algo/a.c", '"exec/exec.h"', "algo may not include exec"),
        ("misc/a.c", '"util/util.h"', "misc is not in the table"),
    ],
)
def test_rejects(tmp_path, name, included, message):
    result = check(tmp_path, name, included)
    assert result.returncode == 1
    assert message in result.stdout
