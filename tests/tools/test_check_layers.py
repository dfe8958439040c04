import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "tools" / "check_layers.py"
HEADERS = {f"src/{layer}/{layer}.h": "" for layer in ("util", "exec", "comm", "nccl")}


def check(root, files):
    for path, text in {**HEADERS, **files}.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return subprocess.run(
        [sys.executable, SCRIPT, root], capture_output=True, text=True, timeout=60, check=False
    )


def function(name, body):
    return f"void {name}(void) {{\n    {body}\n}}\n"


def two_files(body_of_a, body_of_b, folder="src/comm"):
    return {f"{folder}/a.c": function("fa", body_of_a), f"{folder}/b.c": function("fb", body_of_b)}


def many_files(count):
    return {f"tools/rondo/{number}.c": "" for number in range(count)}


@pytest.mark.parametrize(
    "files",
    [
        {"src/comm/a.c": '#include "exec/exec.h"'},
        {"src/exec/host/a.c": '#include "exec/exec.h"'},
        {"src/nccl/a.c": '#include "rondo.h"'},
        {"src/nccl/a.c": '#include "nccl/nccl.h"'},
        {"src/util/a.c": "#include <sys/mman.h>"},
        {"src/util/a.h": "struct low {\n};", "src/comm/a.h": "struct high {\n  struct low *p;\n};"},
        two_files("fb();", ""),
        two_files("fb();", '/* fa() */ puts("fa()");'),
        two_files("fb();", "table->fa(); table.fa();"),
        two_files("fb();", "int fa = 1; use(fa);"),
        {**two_files("fb();", "fa();"), "src/comm/a.c": "static " + function("fa", "fb();")},
        many_files(25),
    ],
)
def test_accepts(tmp_path, files):
    result = check(tmp_path, files)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"src/util/a.h": '#include "comm/comm.h"'}, "util/a.h: util may not include comm"),
        ({"src/util/a.c": '#include "../comm/comm.h"'}, "util may not include comm"),
        ({"src/exec/gpu/a.cu": "#include <comm/comm.h>"}, "exec may not include comm"),
        ({"src/nccl/a.c": '#include "util/util.h"'}, "nccl may not include util"),
        ({"src/algo/a.c": '#include "exec/exec.h"'}, "algo may not include exec"),
        ({"src/misc/a.c": '#include "util/util.h"'}, "misc is not in the table"),
        (
            {
                "src/util/a.h": "struct low {\n struct high *p;\n};",
                "src/comm/a.h": "struct high {\n};",
            },
            "struct low holds struct high of comm",
        ),
        (two_files("fb();", "fa();"), "a calls fb of b, b calls fa of a"),
        (two_files("fb();", "return fa();"), "b calls fa of a"),
        (two_files("fb();", "start(fa, 1);"), "b calls fa of a"),
        (two_files("fb();", "fa();", "tools/rondo"), "tools/rondo: a cycle"),
        (
            {**two_files("fb();", "fc();"), "src/comm/c.h": "static " + function("fc", "fa();")},
            "c calls fa of a",
        ),
        (many_files(26), "tools/rondo: 26 files"),
    ],
)
def test_rejects(tmp_path, files, message):
    result = check(tmp_path, files)
    assert result.returncode == 1
    assert message in result.stdout
