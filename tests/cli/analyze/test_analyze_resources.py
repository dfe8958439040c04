"""Memory and threads. bench/analyze.py measures the speed."""

import json
import os
import pickle
import subprocess

import pytest
from trace_builder import FIXTURES, span, write


def analyze_within(rondo_path, trace, mebibytes):
    """The limit is on all memory that is mapped, which is never less than what is resident."""
    script = f'ulimit -v {mebibytes * 1024} && exec "$0" analyze "$1"'
    command = ["sh", "-c", script, rondo_path, trace]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_the_large_trace_fits_in_32_mib(rondo_path, real_traces):
    result = analyze_within(rondo_path, real_traces / "kineto-v100-large", 32)
    assert result.returncode == 0, result.stderr


def test_only_what_is_needed_is_kept(rondo_path, tmp_path):
    def trace(cat):
        line = json.dumps(span(cat, "%d" + "f" * 1000, 1, 2)).encode() + b",\n"
        return write(tmp_path / cat, b"[" + b"".join(line % n for n in range(40_000)) + b"]")

    assert analyze_within(rondo_path, trace("python_function"), 32).returncode == 0
    too_much = analyze_within(rondo_path, trace("kernel"), 32)
    assert too_much.returncode == 1
    assert "out of memory" in too_much.stderr


def test_files_are_read_side_by_side(analyze, tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("there is only one core")
    pipes = [tmp_path / str(rank) for rank in (0, 1)]
    for pipe in pipes:
        os.mkfifo(pipe)
    # The second is written first, so one reader alone would wait for ever.
    script = 'cat "$0" > "$1" && cat "$2" > "$3"'
    sources = [FIXTURES / f"kineto-gpu-{rank}.json" for rank in (0, 1)]
    command = ["timeout", "120", "sh", "-c", script, sources[1], pipes[1], sources[0], pipes[0]]
    with subprocess.Popen(command):
        assert len(analyze(*pipes)["ranks"]) == 2


def test_a_dump_with_deep_stacks_takes_little_memory(rondo_path, tmp_path):
    def entry(number):
        frames = [{"name": "f", "filename": "train.py", "line": line} for line in range(40)]
        return {"frames": frames, "profiling_name": "nccl:barrier", "collective_seq_id": number}

    dump = {"pg_config": {}, "entries": [entry(number) for number in range(1, 8001)]}
    result = analyze_within(rondo_path, write(tmp_path / "trace_0", pickle.dumps(dump, 2)), 88)
    assert result.returncode == 0, result.stderr
