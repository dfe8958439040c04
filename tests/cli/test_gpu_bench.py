"""bench/gpu.py, as far as it goes without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "bench/gpu.py"


# It takes 10 us where its peer takes 30, and fails beside a peer that has no peer access.
FAKE_RONDO = """
import json, os, sys
flags = dict(zip(sys.argv, sys.argv[1:]))
if "--peer" in flags and os.environ.get("NCCL_P2P_DISABLE"):
    sys.exit("the peer hung")
assert os.path.isdir(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
times = {"library": 10, "peer": 30} if "--peer" in flags else {"library": 10}
sizes = map(int, flags["--sizes"].split(","))
rows = [{"contender": c, "bytes": size, "time_us": times[c]} for size in sizes for c in times]
with open(flags["-J"], "w") as file:
    json.dump({"results": rows}, file)
"""
FAKE_STAGED_FLOOR = """
echo '2 ranks,  32 blocks each, 16 KiB tiles:  16 MiB    47.0 us  256 MiB   594.0 us'
echo '2 ranks,  64 blocks each, 16 KiB tiles:  16 MiB    46.0 us  256 MiB   641.0 us'
"""


def write_program(path, interpreter, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!{interpreter}\n{text}")
    path.chmod(0o755)
    return path


def run_script(*arguments, **settings):
    command = [sys.executable, SCRIPT, *arguments]
    environment = {**os.environ, **settings}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=60, check=False
    )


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


def test_a_failure_loses_no_other_result(tmp_path):
    write_program(tmp_path / "bin/rondo", f"{sys.executable} -S", FAKE_RONDO)
    floor = write_program(tmp_path / "floor", "/bin/sh", FAKE_STAGED_FLOOR)
    log = tmp_path / "control.log"
    write_program(tmp_path / "bin/nvidia-cuda-mps-control", "/bin/sh", f"echo $1 $(cat) >> {log}")
    shown = run_script(
        *("--parts", "mps", "--rounds", "1", "--build", tmp_path, "--peer", SCRIPT),
        *("--staged-floor", floor, "--json", tmp_path / "gpu.json", "--plots", tmp_path / "plots"),
        PATH=f"{tmp_path}/bin:{os.environ['PATH']}",
    )
    assert shown.returncode == 1
    assert "the peer hung" in shown.stderr
    rows = {" ".join(line.split()) for line in shown.stdout.splitlines()}
    assert rows >= {
        "2 under MPS 16 MiB 10.0 46.0 4.60",
        "2 under MPS 256 MiB 10.0 594.0 59.40",
        "4 under MPS 256 MiB 10.0 failed",
        "2 under MPS, NCCL_P2P_DISABLE=1 1 KiB 10.0 failed",
        "4 under MPS, NCCL_MAX_CTAS=16 1 KiB 10.0 30.0 3.00",
    }
    # Each of the two failures gets a new daemon.
    assert log.read_text().split() == ["-d", "quit"] * 3
    assert run_script("--load", tmp_path / "gpu.json").stdout == shown.stdout
    assert "NCCL_P2P_DISABLE" not in (tmp_path / "plots/gpu_mps.svg").read_text()


def test_a_missing_peer_is_named(tmp_path):
    shown = run_script("--peer", tmp_path / "nothing")
    assert shown.returncode == 2
    assert "--peer must name a file" in shown.stderr
