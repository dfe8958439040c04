"""bench/compare.py and its modules. No test installs an MPI: one runs if the script has done so."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BENCH = Path(__file__).resolve().parents[2] / "bench"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


def run_script(*arguments, env=None):
    return subprocess.run(
        [sys.executable, BENCH / "compare.py", *arguments],
        env=env,
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )


def test_each_turn_is_compared_with_the_peers_turns_beside_it(load):
    compare = load("compare")
    samples = {
        8: {"Rondo": [1, 1, 10], "A": [8, 8, 80], "B": [2, 9, 20]},
        2048: {"Rondo": [400, 400, 400], "A": [300, 300, 300], "B": [200, 200, 200]},
    }
    lines = compare.format_table(compare.summarize(samples)).splitlines()
    assert lines[1].split() == ["8", "B", "1.00", "8.00", "9.00", "B", "2.00"]
    assert lines[2].split() == ["2", "KiB", "400", "300", "200", "B", "0.50"]
    assert lines[3].endswith("geometric mean: 1.00")


def test_a_ucc_that_runs_no_calls_is_refused(load):
    side_by_side = load("side_by_side")
    with pytest.raises(side_by_side.CompareError, match="UCC did not run"):
        load("peers").require_ucc_in_use(side_by_side.Library("UCC", ["true"], {}), [])


def bench_as(side_by_side, build_dir, name, *flags):
    command = [str(build_dir / "bin/rondo"), "bench", "--device", "host", "-n", "2"]
    return side_by_side.Library(name, command, {}, list(flags))


def test_libraries_get_a_sample_for_each_turn(load, build_dir):
    side_by_side = load("side_by_side")
    pair = [bench_as(side_by_side, build_dir, name, "-d", name) for name in ("int8", "float64")]
    samples, _ = side_by_side.run_rounds(pair, ["--placement", "out"], [8, 4096], 2, 2)
    counts = [len(samples[size][name]) for size in (8, 4096) for name in ("int8", "float64")]
    assert counts == [2 * side_by_side.TURNS_PER_ROUND] * 4


def test_a_library_that_fails_is_named_with_its_output(load, build_dir):
    side_by_side = load("side_by_side")
    pair = [bench_as(side_by_side, build_dir, name, "-d", name) for name in ("int8", "int7")]
    with pytest.raises(side_by_side.CompareError, match=r"(?s)int7 ended with status 2.*-d must"):
        side_by_side.run_rounds(pair, [], [8], 2, 1)


def test_a_chart_keeps_names_as_text_and_ratios_as_distances(load, tmp_path):
    load("plot").chart(tmp_path / "a.svg", "<title>", "x", [8, 1024, 4096], {"a & b": [1, 2, 4]})
    root = ElementTree.parse(tmp_path / "a.svg").getroot()
    assert {"<title>", "a & b", "1 KiB"} <= {element.text for element in root}
    points = root.find("{*}polyline").get("points").split()
    low, middle, high = (int(point.split(",")[1]) for point in points)
    assert low > middle > high
    assert abs((low - middle) - (middle - high)) <= 1


def test_a_missing_peer_with_no_micromamba_is_explained(build_dir, tmp_path):
    result = run_script("--build", build_dir, "--peers", tmp_path, env={"PATH": str(tmp_path)})
    assert result.returncode == 1
    assert "no micromamba" in result.stderr


def test_a_round_beside_every_peer(load, build_dir, tmp_path):
    if not all((build_dir / "peers" / package).is_dir() for package in load("peers").PACKAGES):
        pytest.skip("the MPI peers are not installed: run bench/compare.py once")
    path = tmp_path / "out.json"
    result = run_script("--build", build_dir, "--sizes", "8,64K", "--rounds", "1", "--json", path)
    assert result.returncode == 0, result.stderr
    results = json.loads(path.read_text())["results"]
    assert [row["bytes"] for row in results] == [8, 65536]
    assert [len(times) for times in results[1]["rounds_us"].values()] == [7] * 6
