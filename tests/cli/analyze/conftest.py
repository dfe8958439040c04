"""Fixtures for `rondo analyze`. TEST_TRACES names the folder of real traces."""

import os
from pathlib import Path

import pytest
from trace_builder import TIMES, strict_json

ROOT = Path(__file__).resolve().parents[3]


@pytest.fixture(scope="session")
def analyze(rondo):
    """Returns the JSON report, having checked what must hold of every one."""

    def run(*arguments, **options):
        result = rondo("analyze", "--format", "json", *arguments, **options)
        assert result.returncode == 0, result.stderr
        report = strict_json(result.stdout)
        assert report["version"] == 1
        assert result.stderr.count("rondo: warning: ") == len(report["warnings"])
        numbers = [rank["rank"] for rank in report["ranks"]]
        assert numbers == sorted(set(numbers))
        for rank in report["ranks"]:
            for figures in [*rank["steps"], rank["all"]]:
                values = [figures[f"{name}_ns"] for name in TIMES]
                assert all(isinstance(value, int) and value >= 0 for value in values)
                step, communication, computation, overlap, others = values
                assert communication + computation - overlap + others == step
                parts = [figures[f"{name}_ns"] for name in ("copies", "host_wait", "idle")]
                assert (sum(parts), min(parts) >= 0) == (others, True)
        return report

    return run


@pytest.fixture(scope="session")
def with_zlib(rondo):
    if "zlib: none" in rondo("info").stdout:
        pytest.skip("this build has no zlib")


@pytest.fixture(scope="session")
def real_traces(with_zlib):
    folder = Path(os.environ.get("TEST_TRACES", ROOT.parent / "shared" / "traces"))
    if not (folder / "expected.json").exists():
        pytest.skip("the real traces are not here: set TEST_TRACES")
    return folder
