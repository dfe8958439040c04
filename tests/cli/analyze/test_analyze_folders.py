"""Folders as the profilers save them."""

import gzip
import json
import re
import shlex
import sqlite3

import pytest
from trace_builder import FIXTURES, NCCL, kernel, kineto, span, step, strict_json, times, write

XLA = (FIXTURES / "xla-cpu.json").read_bytes()


def labels(rank):
    return [each["step"] for each in rank["steps"]]


def sources(report):
    return {rank["rank"]: rank["source"].rsplit("/", 1)[1] for rank in report["ranks"]}


def cycle(rank, numbers, start=0):
    """Rank 1 comes 600 us late to each step's all-reduce."""
    events = []
    for number in numbers:
        events += [step(number, start, start + 1000), *kernel("gemm", start, start + 1, start + 99)]
        events += kernel(NCCL, start + 2, start + 100 + 600 * rank, start + 800)
        start += 1000
    return events


@pytest.mark.parametrize(
    ("second", "expected"), [((7, 8), ["2", "3", "7", "8"]), ((2, 3), ["2", "3", "2.2", "3.2"])]
)
def test_a_rank_s_recordings_are_joined(analyze, tmp_path, second, expected):
    for rank in (0, 1):
        # The later one has the earlier name, and another base for its times.
        write(tmp_path / "in" / f"b{rank}", kineto(cycle(rank, (2, 3)), rank, 2))
        later = kineto(cycle(rank, second), rank, 2, baseTimeNanoseconds=5_000_000)
        write(tmp_path / "in" / f"a{rank}", later)
    report = analyze(tmp_path / "in", "--merge", tmp_path / "merged")
    assert [labels(rank) for rank in report["ranks"]] == [expected] * 2
    assert times(report["ranks"][0]["all"])[:3] == (4000, 2800, 392)
    assert [(each["rank"], each["delay_ns"]) for each in report["stragglers"]] == [(1, 2_400_000)]
    merged = strict_json((tmp_path / "merged").read_text())["traceEvents"]
    starts = sorted(e["ts"] for e in merged if e["name"].startswith("ProfilerStep"))
    assert starts == sorted([0, 1000, 5000, 6000] * 2)


@pytest.mark.parametrize("lacking", [0, 1, 2])
def test_a_rank_that_lacks_a_recording_is_matched_by_the_clock(analyze, tmp_path, lacking):
    expected = [["2", "3"], ["2.2", "3.2"], ["2.3", "3.3"]]
    for rank in (0, 1):
        for place in range(3):
            if (rank, place) != (0, lacking):
                events = cycle(rank, (2, 3), 10_000 * place)
                write(tmp_path / f"{rank}-{place}", kineto(events, rank, 2))
    del expected[lacking]
    report = analyze(tmp_path)
    assert labels(report["ranks"][0]) == expected[0] + expected[1]
    assert [each["late_steps"] for each in report["stragglers"]] == [expected[0] + expected[1]]


def test_recordings_of_different_jobs_are_not_joined(rondo, tmp_path):
    write(tmp_path / "a", kineto(cycle(0, [1]), 0, 2))
    write(tmp_path / "b", kineto(cycle(0, [1], 9000), 0, 4))
    assert "both claim rank 0" in rondo("analyze", tmp_path).stderr


def test_cycles_of_workers_with_no_rank(analyze, tmp_path):
    for rank, number in ((0, 1), (0, 5), (1, 1), (1, 5)):
        events = cycle(rank, [number], 1000 * number)
        write(tmp_path / f"host_7{rank}.1{number}.pt.trace.json", kineto(events, None))
    report = analyze(tmp_path)
    assert [labels(rank) for rank in report["ranks"]] == [["1", "5"]] * 2


def test_xla_s_runs_are_recordings_and_its_copy_is_skipped(analyze, tmp_path, with_zlib):
    for run in ("2026_01_01_10_00_00", "2026_01_01_10_05_00"):
        folder = tmp_path / "plugins" / "profile" / run
        write(folder / "host.trace.json.gz", gzip.compress(XLA))
        write(folder / "perfetto_trace.json.gz", gzip.compress(XLA))
        write(folder / "host.xplane.pb", b"\n\xff")
    write(folder / "host.trace.json", XLA)
    write(tmp_path / "events.out.tfevents.1.host", b"\x18")
    report = analyze(tmp_path)
    assert [labels(rank) for rank in report["ranks"]] == [["0", "0.2"]] * 2
    assert [each.endswith("a copy of the trace beside it") for each in report["warnings"]] == [
        True
    ] * 3
    assert len(analyze(folder / "perfetto_trace.json.gz")["ranks"]) == 2


@pytest.mark.parametrize("stride", [2048, 131072])
def test_jax_s_processes_are_numbered_without_gaps(analyze, tmp_path, stride):
    for name, process in (("a", 2), ("b", 0), ("c", 1)):
        text = re.sub(
            r'(?<="device_ordinal": ")\d',
            lambda match, first=process * stride: str(first + int(match[0])),
            XLA.decode(),
        )
        write(tmp_path / name, text.encode())
    assert sources(analyze(tmp_path)) == dict(enumerate("bbccaa"))


def test_a_front_end_is_no_rank(analyze, tmp_path):
    write(tmp_path / "in" / "server", kineto([span("cpu_op", "aten::empty", 1, 9000)], None))
    assert len(analyze(tmp_path / "in")["ranks"]) == 1
    for rank in (0, 1):
        write(tmp_path / "in" / f"w{rank}", kineto(cycle(rank, [1]), rank, 2))
    report = analyze(tmp_path / "in", "--merge", tmp_path / "merged")
    assert sources(report) == {0: "w0", 1: "w1"}
    assert "server: left out as a front end" in report["warnings"][0]
    assert "aten::empty" in (tmp_path / "merged").read_text()


@pytest.mark.parametrize(
    "name",
    ["dp0_tp1_rank{}.9.json", "trace-Rank_{}", "rank{}/t.json", "17-TP-{}.json", "worker{}.json"],
)
def test_ranks_from_paths(analyze, tmp_path, name):
    for rank in (3, 12):
        write(tmp_path / name.format(rank), kineto(cycle(0, [1]), None))
    report = analyze(tmp_path)
    assert [rank["rank"] for rank in report["ranks"]] == [3, 12]
    [warning] = report["warnings"]
    assert warning.startswith("only 2 of at least 13 ranks")


def test_names_that_count_within_each_host_give_no_ranks(analyze, tmp_path):
    for host in "ab":
        write(tmp_path / host / "rank0.json", kineto(cycle(0, [1]), None))
    assert [rank["rank"] for rank in analyze(tmp_path)["ranks"]] == [0, 1]


@pytest.mark.parametrize(("profiled", "chosen"), [((0, 1), "kineto"), ((0,), "rondo")])
def test_two_profilers_side_by_side(analyze, tmp_path, profiled, chosen):
    for rank in (0, 1):
        write(tmp_path / f"own{rank}", (FIXTURES / f"rondo-{rank}.json").read_bytes())
    for rank in profiled:
        write(tmp_path / f"torch{rank}", kineto(cycle(rank, [1]), rank, 2))
    report = analyze(tmp_path)
    assert [rank["format"] for rank in report["ranks"]] == [chosen] * 2
    assert "two profilers recorded the same ranks" in report["warnings"][0]


def test_missing_ranks_are_listed(analyze, tmp_path):
    for rank in (1, 4):
        write(tmp_path / str(rank), kineto(cycle(0, [1]), rank, 8))
    warning = analyze(tmp_path)["warnings"][0]
    assert warning.startswith("only 2 of 8 ranks are here")
    assert warning.endswith("Missing: 0, 2, 3 and 5 to 7")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("a.nsys-rep", "nsys export"),
        ("a.ncu-rep", "Nsight Compute"),
        ("host.xplane.pb", "XPlane"),
        ("a.paddle_trace.pb", "load_profiler_result"),
        ("a.pftrace", "traceconv"),
        ("a.tar.gz", "unpack"),
    ],
)
def test_a_file_of_another_kind_is_named(rondo, tmp_path, name, advice):
    path = write(tmp_path / name, b"\1\2\3")
    for result in (rondo("analyze", path), rondo("analyze", tmp_path)):
        assert result.returncode == 1
        assert re.search(f"{name}: .*{advice}", result.stderr)


def test_the_query_for_nsight_s_export_gives_a_trace(rondo, analyze, tmp_path):
    advice = rondo("analyze", write(tmp_path / "a.sqlite", b"")).stderr
    query = shlex.split(advice[advice.index("sqlite3 -json") :])[3]
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    database.executescript(f"""
        CREATE TABLE StringIds (id, value);
        CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, "end", deviceId, demangledName);
        INSERT INTO StringIds VALUES (1, 'gemm'), (2, '{NCCL}');
        INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL
            VALUES (1000, 4000, 0, 1), (3000, 9000, 0, 2), (1, 99000, 1, 1);
    """)
    rows = [dict(row) for row in database.execute(query)]
    database.close()
    [rank] = analyze(write(tmp_path / "rank0.json", rows))["ranks"]
    assert times(rank["all"]) == (8, 6, 3, 1, 0)


def test_traces_of_the_first_release_open_whole(analyze):
    """Two ranks over TCP, written by commit 26bc031."""
    folder = FIXTURES.parent / "first-release"
    report = analyze(folder)
    assert report["warnings"] == []
    assert len(report["ranks"]) == 2
    for rank in report["ranks"]:
        events = json.loads((folder / rank["source"]).read_text())["traceEvents"]
        spans = [event for event in events if event["ph"] == "X"]
        steps = [
            (str(e["args"]["step"]), round(1000 * e["dur"])) for e in spans if e["cat"] == "step"
        ]
        assert [(each["step"], each["step_ns"]) for each in rank["steps"]] == steps
        operations = [e for e in spans if e["cat"] == "keyed" or "key" not in e["args"]]
        operations = [e for e in operations if e["cat"] in ("operation", "keyed")]
        assert rank["all"]["cpu_communication_calls"] == len(operations)
        assert rank["all"]["computation_ns"] > 0
        assert "SendWait" in [phase["name"] for phase in rank["phases"]]
