"""bench/gpu.py, as far as it goes without a GPU."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "bench/gpu.py"


def run_script(*arguments):
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def test_rounds_become_medians_in_the_table_and_the_plot(tmp_path):
    job = {"test": "all_reduce", "sharing": "mps", "ranks": 2, "schedule": "each", "bytes": 1024}
    results = [
        {**job, "time_us": own, "beside": "NCCL", "beside_us": peer}
        for own, peer in ((10, 30), (20, 40), (900, 90))
    ]
    (tmp_path / "gpu.json").write_text(json.dumps({"version": 1, "results": results}))
    shown = run_script("--load", tmp_path / "gpu.json", "--plots", tmp_path / "plots")
    assert shown.returncode == 0, shown.stderr
    assert (
        " ".join(shown.stdout.splitlines()[-1].split()) == "2 under MPS, each 1 KiB 20.0 40.0 2.00"
    )
    (plot,) = (tmp_path / "plots").iterdir()
    assert plot.name == "gpu_mps.svg"
    assert "2 under MPS, each" in ElementTree.parse(plot).getroot().itertext()


@pytest.mark.parametrize(
    ("text", "words"),
    [('{"version": 2}', "version 1"), ('{"version": 1, "results": [{}]}', "damaged")],
)
def test_unusable_results_are_refused(tmp_path, text, words):
    (tmp_path / "gpu.json").write_text(text)
    shown = run_script("--load", tmp_path / "gpu.json")
    assert shown.returncode == 1
    assert words in shown.stderr


def test_a_missing_peer_is_named(tmp_path):
    shown = run_script("--peer", tmp_path / "nothing")
    assert shown.returncode == 2
    assert "--peer must name a file" in shown.stderr
