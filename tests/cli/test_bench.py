"""`rondo bench`, on the host and, where there is one, on the GPU."""

import json
import os
import shutil
from pathlib import Path

import pytest

QUICK = ("-n", 2, "-w", 0, "--passes", 1)
COLLECTIVES = {
    # With 3 ranks: blocks in the whole array, bus factor, roots, operators, placements.
    "all_reduce": (1, 4 / 3, 1, 6, 2),
    "reduce_scatter": (3, 2 / 3, 1, 6, 2),
    "reduce": (1, 1, 3, 6, 2),
    "all_gather": (3, 2 / 3, 1, 1, 2),
    "broadcast": (1, 1, 3, 1, 2),
    "gather": (3, 2 / 3, 3, 1, 2),
    "scatter": (3, 2 / 3, 3, 1, 2),
    "all_to_all": (3, 2 / 3, 1, 1, 1),
    "sendrecv": (1, 1, 1, 1, 1),
}


@pytest.fixture(scope="session")
def bench(rondo):
    def run(*arguments, **options):
        return rondo("bench", "--device", "host", *QUICK, *arguments, **options)

    return run


@pytest.fixture(scope="session")
def report(bench):
    """The JSON of a run that must succeed."""

    def run(*arguments):
        result = bench(*arguments, "-J", "-")
        assert result.returncode == 0, result.stderr
        document = json.loads(result.stdout)
        assert (document["version"], document["wrong"]) == (1, 0)
        return document

    return run


@pytest.fixture(scope="session")
def drop_in(build_dir):
    return build_dir / "lib/rondo/libnccl.so.2"


@pytest.fixture(scope="session")
def faulty(compile_library, drop_in, tmp_path_factory):
    path = tmp_path_factory.mktemp("faulty") / "libnccl.so.2"
    # Like NCCL before 2.28, it lacks these: dlsym finds a null address.
    missing = [f"-Wl,--defsym=nccl{name}=0" for name in ("Gather", "Scatter", "AlltoAll")]
    return compile_library(path, Path(__file__).with_name("faulty_nccl.c"), drop_in, *missing)


@pytest.fixture(scope="session")
def gpu(rondo):
    info = rondo("info").stdout
    if "\nGPU 0: " not in info or "\nGPU kernels: none" in info:
        pytest.skip("no GPU, or a build without CUDA")


def rows_of(table):
    return [line.split() for line in table.splitlines() if not line.startswith("#")]


def test_the_table_has_nccl_tests_columns(bench):
    result = bench("-b", 8, "-e", "1M", "-f", 16, "-d", "half", "-o", "max")
    assert result.returncode == 0, result.stderr
    rows = rows_of(result.stdout)
    sizes = [8, 128, 2048, 32768, 524288]
    assert [row[:5] for row in rows] == [
        [f"{s}", f"{s // 2}", "float16", "max", "-1"] for s in sizes
    ]
    assert all(len(row) == 13 and row[8] == row[12] == "0" for row in rows)
    assert "# Out of bounds values : 0 OK\n# Avg bus bandwidth" in result.stdout


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_every_collective_type_operator_and_root(report, collective):
    blocks, bus_factor, roots, operators, placements = COLLECTIVES[collective]
    everything = ("-d", "all", "-o", "all", "-r", "all")
    results = report(collective, "--ranks", 3, "--sizes", "0,24,30000", *everything)["results"]
    assert len(results) == 12 * 3 * roots * operators * placements
    for result in results:
        if result["type"] == "float32" and result["bytes"] == 30000:
            assert result["count"] == 7500 // blocks
            assert result["algbw"] == pytest.approx(30 / result["time_us"], rel=0.01)
            assert result["busbw"] == pytest.approx(result["algbw"] * bus_factor, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (("--ranks", 1), 1),
        (("--ranks", 1, "-t", 3), 3),
        (("--ranks", 1, "-g", 3), 3),
        (("-t", 2, "-g", 2), 8),
        (("--ranks", 11, "-d", "f8e5m2"), 11),
        (("-m", 3, "-u", 1, "-c", 2, "-a", 3, "-z", 1), 2),
        (("-R", 1), 2),
        (("-R", 2, "-g", 2), 4),
    ],
)
def test_layouts_and_modes(report, flags, ranks):
    document = report("--sizes", "8,100K", *flags)
    assert document["ranks"] == ranks
    assert len(document["results"]) == 4


def test_steps_cycles_and_placement(report):
    results = report("-b", "1K", "-e", "3K", "-i", "1K", "-N", 2, "--placement", "in")["results"]
    assert [result["bytes"] for result in results] == [1024, 2048, 3072] * 2
    assert all(result["in_place"] and result["iterations"] == 2 for result in results)


def test_ranks_are_pinned_only_when_they_fit(report):
    allowed = os.sched_getaffinity(0)
    ranks = min(len(allowed), 4)
    cpus = report("--sizes", 8, "--ranks", ranks)["cpus"]
    assert len(set(cpus) & allowed) == ranks
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert report("--sizes", 8)["cpus"] == []
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_peer_is_timed_beside_us_and_its_path_stays_text(bench, faulty, tmp_path):
    peer = shutil.copy(faulty, tmp_path / 'a "b" \\ c.so')
    result = bench("--sizes", "64K", "--peer", peer, "-J", tmp_path / "out.json")
    assert result.returncode == 0, result.stderr
    document = json.loads((tmp_path / "out.json").read_text())
    assert str(peer) in document["peer"]
    times = {r["contender"]: r["time_us"] for r in document["results"] if not r["in_place"]}
    speedup = float(rows_of(result.stdout)[0][15])
    assert speedup == pytest.approx(times["peer"] / times["library"], abs=0.011)


@pytest.mark.parametrize("collective", ["gather", "scatter", "all_to_all"])
def test_an_older_library_gets_sends_and_receives(report, faulty, collective):
    document = report(collective, "--ranks", 3, "-r", 1, "--sizes", "24K", "--peer", faulty)
    assert {result["contender"] for result in document["results"]} == {"library", "peer"}


def wrong_counts(result):
    """Ours out of place and in place, then the peer's."""
    assert result.returncode == 1
    assert "FAILED" in result.stdout
    assert "rank 1: wrong result" in result.stderr
    (row,) = rows_of(result.stdout)
    return [int(row[column]) for column in (8, 12, 14, 17)]


@pytest.mark.parametrize(
    ("fault", "size", "expected"),
    [
        ("last", "8", [0, 0, 1, 1]),
        ("last", "3M", [0, 0, 1, 1]),
        ("in_place", "64K", [0, 0, 0, 1]),
        ("unwritten", "64K", [0, 0, 1, 1]),
        ("misplaced", "64K", [0, 0, 8192, 8192]),
    ],
)
def test_a_wrong_peer_is_caught(bench, faulty, fault, size, expected):
    result = bench(
        "--sizes", size, "--peer", "libnccl.so.2", cwd=faulty.parent, env={"FAULT": fault}
    )
    assert wrong_counts(result) == expected


def test_a_peer_runs_its_own_code_when_ours_is_preloaded(rondo, rondo_path, faulty):
    if b"san_init" in rondo_path.read_bytes():
        pytest.skip("sanitizers forbid deep binding")
    flags = ("--device", "host", "--sizes", 8, *QUICK, "--peer", faulty)
    result = rondo("run", rondo_path, "bench", *flags, env={"FAULT": "last"})
    assert wrong_counts(result) == [0, 0, 1, 1]


def test_a_second_rondo_that_would_run_the_firsts_code_is_refused(bench, drop_in, tmp_path):
    result = bench("--sizes", 8, "--peer", shutil.copy(drop_in, tmp_path))
    assert result.returncode == 1
    assert "another build of Rondo" in result.stderr


@pytest.mark.parametrize(
    ("fault", "words"),
    [("error", "rank 1: all_reduce failed"), ("crash", "1 (pid "), ("hang", "time limit")],
)
def test_a_failing_rank_ends_the_run(bench, faulty, fault, words):
    limit = 2 if fault == "hang" else 0
    result = bench("--sizes", "64K", "--peer", faulty, "-T", limit, env={"FAULT": fault})
    assert result.returncode != 0
    assert words in result.stderr


def test_setup_sees_the_communicators_memory_and_not_the_buffers(report):
    (result,) = report("setup", "--ranks", 3, "--sizes", "8,64M")["results"]
    assert result["median_ms"] > 0
    assert 0 < result["rss_bytes"] < 64 << 20
    assert result["device_bytes"] == result["further_device_bytes"] == 0


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("all_gather", "--ranks", 1, "-g", 2),
        ("-G", 2),
        ("--between", "nothing"),
        ("setup", "-n", 1),
    ],
)
def test_on_the_gpu(report, flags):
    document = report("--device", "cuda", "--sizes", "8,1M", *flags)
    assert document["device"] == "cuda"
    assert document["results"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["all_sorts"], 2, "'all_sorts'"),
        (["barrier"], 2, "no barrier"),
        (["reduce", "gather"], 2, "'gather'"),
        (["-q"], 2, "-q"),
        (["-b"], 2, "-b needs a value"),
        (["-b", "1X"], 2, "'1X'"),
        (["-b", "-1"], 2, "'-1'"),
        (["-e", "99999999999G"], 2, "too large"),
        (["-b", "2K", "-e", "1K"], 2, "larger than -e"),
        (["-b", "1", "-i", "0"], 2, "-i must"),
        (["-b", "1", "-i", "1"], 2, "larger step"),
        (["--sizes", "8,,16"], 2, "--sizes"),
        (["--sizes", "8", "-b", "8"], 2, "either"),
        (["-n", "0"], 2, "-n must"),
        (["-d", "float128"], 2, "'float128'"),
        (["-o", "copy"], 2, "'copy'"),
        (["-r", "2"], 2, "last rank is 1"),
        (["-t", "100", "-g", "100"], 2, "20000 ranks"),
        (["--cpus", "0"], 2, "2 CPUs"),
        (["sendrecv", "--placement", "in"], 2, "in place"),
        (["-G", "1"], 1, "-G needs a GPU"),
        (["--between", "nothing"], 1, "needs a GPU"),
        (["--device", "cuda"], 1, "no GPU"),
        (["--peer", "/no/such.so"], 1, "/no/such.so"),
        (["--peer", __file__], 1, "cannot load"),
        (["--sizes", "8", "-J", "/no/such.json"], 1, "/no/such.json"),
        (["--sizes", "8", "-J", "/dev/full"], 1, "/dev/full"),
    ],
)
def test_bad_command_lines(bench, arguments, status, words):
    result = bench(*arguments, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == status
    assert words in result.stderr
