"""Across ranks: waiting, stragglers, bandwidth and the common timeline."""

import gzip
import json

import pytest
from trace_builder import FIXTURES, NCCL, kernel, span, step, strict_json, write, write_ranks

GPU_PAIR = [FIXTURES / f"kineto-gpu-{rank}.json" for rank in (0, 1)]


def job(lateness_by_step, skews=None, args=None):
    """Steps of 1000 us. Each has one collective, which takes 100 us once all have arrived."""
    ranks = [[] for _ in lateness_by_step[0]]
    for number, lateness in enumerate(lateness_by_step, start=1):
        for rank, late in enumerate(lateness):
            base = 1000 * number + (skews[rank] if skews else 0)
            ranks[rank].append(step(number, base, base + 1000))
            end = base + 200 + max(lateness)
            ranks[rank] += kernel(NCCL, base + 5, base + 100 + late, end, args)
    return ranks


def delays(report):
    return [(each["rank"], each["delay_ns"] / 1000) for each in report["stragglers"]]


@pytest.mark.parametrize(
    ("lateness", "named"),
    [
        ([(0, 0, 0)] * 2, []),
        ([(0, 0, 100)] * 2, []),
        ([(0, 0, 101)] * 2, [(2, 202)]),
        ([(0, 250, 400)] * 2, [(2, 300)]),
        ([(600, 0), (0, 200)], []),
        ([(601, 0), (0, 200)], []),
        ([(300, 0), (0, 150)] * 2, []),
        ([(600, 0), (0, 150)] * 2, [(0, 1200)]),
        ([(0, 300, 0, 0), (0, 0, 0, 500)], []),
        ([(0, 400, 0, 0), (0, 0, 0, 500)] * 2, [(3, 1000), (1, 800)]),
        ([(0, 500, 20, 500)] * 2, [(1, 960), (3, 960)]),
    ],
)
def test_who_is_named(analyze, tmp_path, lateness, named):
    skews = [0, 7_000_000, -300, 50]
    assert delays(analyze(write_ranks(tmp_path, job(lateness, skews)))) == named


def test_waiting_against_transferring(analyze, tmp_path):
    report = analyze(write_ranks(tmp_path, job([(0, 250, 400), (30, 0, 0)])))
    assert [rank["transfer_ns"] for rank in report["ranks"]] == [200_000] * 3
    assert [rank["wait_ns"] for rank in report["ranks"]] == [400_000, 180_000, 30_000]
    assert report["ranks"][1]["waits_for"] == [
        {"rank": 0, "wait_ns": 30_000},
        {"rank": 2, "wait_ns": 150_000},
    ]


def test_concurrent_collectives_count_one_delay_once(analyze, tmp_path):
    ranks = [
        [step(1, 0, 1000), *(span("cpu_op", "gloo:all_reduce", start + n, 600) for n in range(4))]
        for start in (100, 500)
    ]
    assert delays(analyze(write_ranks(tmp_path, ranks))) == [(1, 403)]


def test_groups_are_matched_apart(analyze, tmp_path):
    def group(name):
        return {"Collective name": "allreduce", "Process Group Name": name}

    ranks = job([(0, 0)], args=group("1")) + job([(500, 700)], args=group("2"))
    assert delays(analyze(write_ranks(tmp_path, ranks))) == [(3, 200)]


def test_a_missing_collective_spoils_only_its_step(analyze, tmp_path):
    ranks = job([(0, 400)] * 3)
    del ranks[0][2]
    ranks[1] += kernel(NCCL, 1900, 1910, 1920)
    ranks[0] += kernel(NCCL, 1900, 1910, 1920)
    report = analyze(write_ranks(tmp_path, ranks))
    assert delays(report) == [(1, 800)]
    assert report["warnings"][0].endswith("different numbers of them: 3")


def test_rondo_s_own_arrivals(analyze):
    report = analyze(FIXTURES / "rondo-0.json", FIXTURES / "rondo-1.json")
    assert delays(report) == [(1, 400)]
    assert report["stragglers"][0]["caused_wait_ns"] == 400_000


def test_a_root_that_does_not_wait_accuses_nobody(analyze, tmp_path):
    for rank, start in enumerate((100, 900)):
        args = {"comm": "a", "seq": 1, "arrived": start}
        write(tmp_path / str(rank), [span("operation", "broadcast", start, 950, args, pid=rank)])
    assert delays(analyze(tmp_path)) == []


def rows(report):
    keys = ("kind", "bytes", "group_size", "calls", "algbw_gb_per_s", "busbw_gb_per_s")
    return [tuple(row[key] for key in keys) for row in report["collectives"]]


@pytest.mark.parametrize(
    ("name", "sizes", "row"),
    [
        ("allreduce", (250_000, 250_000), ("all_reduce", 10**6, 4, 4, 10, 15)),
        ("_allgather_base", (25_000, 100_000), ("all_gather", 400_000, 4, 4, 4, 3)),
        ("_reduce_scatter_base", (100_000, 25_000), ("reduce_scatter", 400_000, 4, 4, 4, 3)),
        ("broadcast", (25_000, 25_000), ("broadcast", 100_000, 4, 4, 1, 1)),
    ],
)
def test_bandwidth_leaves_out_the_wait(analyze, tmp_path, name, sizes, row):
    args = {"Collective name": name, "dtype": "Float", "Group size": 4}
    args |= {"In msg nelems": sizes[0], "Out msg nelems": sizes[1]}
    assert rows(analyze(write_ranks(tmp_path, job([(0, 0, 0, 300)], args=args)))) == [row]


def test_sizes_come_from_recorded_shapes(analyze, tmp_path):
    assert rows(analyze(FIXTURES / "kineto-gloo.json")) == [
        ("all_reduce", 6000, 4, 1, 0.01, 0.015),
        ("all_gather", 320, 4, 1, 0.0032, 0.0024),
    ]
    shapes = {"Input Dims": [[500]], "Input type": ["double"]}
    events = [span("user_annotation", "nccl:all_to_all", 1, 9, shapes)]
    events += kernel("ncclKernel_SendRecv", 5, 10, 14) + kernel("ncclKernel_SendRecv", 20, 21, 22)
    assert rows(analyze(write_ranks(tmp_path, [events, []]))) == [
        ("all_to_all", 4000, 2, 1, 1, 0.5),
        ("send_recv", None, 2, 1, None, None),
    ]


def merged_kernels(analyze, folder):
    analyze(folder, "--merge", folder / ".merged")
    events = strict_json((folder / ".merged").read_text())["traceEvents"]
    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    return [
        (titles[e["pid"]].split(":")[0], e["ts"] + e["dur"])
        for e in events
        if e.get("cat") == "kernel"
    ]


@pytest.mark.parametrize("skew", [0, 50, -40_000_000])
def test_merge_removes_the_skew_of_clocks(analyze, tmp_path, skew):
    write_ranks(tmp_path, job([(0, 300)] * 3, [10**9, 10**9 + skew]))
    assert merged_kernels(analyze, tmp_path) == [
        (f"rank {rank}", end) for rank in (0, 1) for end in (500, 1500, 2500)
    ]


def test_merge_adds_each_file_s_base_time(analyze, tmp_path):
    for rank, base in enumerate((10**18, 10**18 + 5000)):
        header = {"distributedInfo": {"rank": rank}, "baseTimeNanoseconds": base}
        write(tmp_path / str(rank), {"traceEvents": [span("kernel", "k", 70, 71)], **header})
    assert merged_kernels(analyze, tmp_path) == [("rank 0", 1), ("rank 1", 6)]


def test_merge_keeps_every_event_and_keeps_ranks_apart(analyze, tmp_path, with_zlib):
    analyze(*GPU_PAIR, "--merge", tmp_path / "all.json.gz")
    merged = strict_json(gzip.decompress((tmp_path / "all.json.gz").read_bytes()))["traceEvents"]
    originals = [
        event for path in GPU_PAIR for event in json.loads(path.read_text())["traceEvents"]
    ]

    def unchanged(events):
        kept = [event for event in events if event["ph"] != "M"]
        return [{key: e[key] for key in e.keys() - {"ts", "pid", "id"}} for e in kept]

    assert unchanged(merged) == unchanged(originals)
    assert [event["id"] for event in merged if "id" in event] == [1, 1, 2, 2]
    titles = [event["args"]["name"] for event in merged if event["name"] == "process_name"]
    assert titles == ["rank 0: python", "rank 0: 0", "rank 1: python", "rank 1: 0"]


def test_a_merged_file_is_not_read_as_one_rank(analyze, tmp_path):
    write_ranks(tmp_path, job([(0, 0)]))
    for _ in range(2):
        report = analyze(tmp_path, "--merge", tmp_path / "all.json")
    assert len(report["ranks"]) == 2
    assert "output of --merge" in report["warnings"][0]


@pytest.mark.parametrize("option", ["--merge", "--html"])
def test_output_never_replaces_a_trace_and_failures_are_told(rondo, tmp_path, option):
    victim = write(tmp_path / "rank0.json", GPU_PAIR[0].read_bytes())
    for path, message in ((victim, "will not be overwritten"), ("/dev/full", "No space left")):
        result = rondo("analyze", option, path, GPU_PAIR[1])
        assert result.returncode == 1
        assert message in result.stderr
    assert victim.read_bytes() == GPU_PAIR[0].read_bytes()
