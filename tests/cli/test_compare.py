"""bench/compare.py. No test installs an MPI: the last runs only if the script has done so."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "bench/compare.py"


@pytest.fixture(scope="module")
def compare():
    spec = importlib.util.spec_from_file_location("compare", SCRIPT)
    module = sys.modules["compare"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_script(*arguments, env=None):
    return subprocess.run(
        [sys.executable, SCRIPT, *arguments],
        env=env,
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )


def test_the_fastest_peer_is_chosen_by_median_at_each_size(compare):
    samples = {
        8: {"Rondo": [1, 1, 50], "A": [8, 8, 900], "B": [0.1, 9, 9]},
        2048: {"Rondo": [400, 400, 400], "A": [300, 300, 300], "B": [200, 200, 200]},
    }
    lines = compare.format_table(compare.summarize(samples)).splitlines()
    assert lines[1].split() == ["8", "B", "1.00", "8.00", "9.00", "A", "8.00"]
    assert lines[2].split() == ["2", "KiB", "400", "300", "200", "B", "0.50"]
    assert lines[3].endswith("geometric mean: 2.00")


def test_a_ucc_that_runs_no_calls_is_refused(compare):
    silent = compare.Contender("UCC", ["true"], {})
    with pytest.raises(compare.CompareError, match="UCC did not run"):
        compare.require_ucc_in_use(silent, [])


def test_a_missing_peer_with_no_micromamba_is_explained(build_dir, tmp_path):
    result = run_script("--build", build_dir, "--peers", tmp_path, env={"PATH": str(tmp_path)})
    assert result.returncode == 1
    assert "no micromamba" in result.stderr


def test_a_round_beside_every_peer(compare, build_dir, tmp_path):
    if not all((build_dir / "peers" / package).is_dir() for package in compare.PACKAGES):
        pytest.skip("the MPI peers are not installed: run bench/compare.py once")
    path = tmp_path / "out.json"
    result = run_script("--build", build_dir, "--sizes", "8,64K", "--rounds", "2", "--json", path)
    assert result.returncode == 0, result.stderr
    results = json.loads(path.read_text())["results"]
    assert [row["bytes"] for row in results] == [8, 65536]
    assert [len(times) for times in results[1]["rounds_us"].values()] == [2] * 6
