"""What a trace says."""

from statistics import median

import pytest
from traces import MILLISECOND, contains, namespace

DELAY = 20 * MILLISECOND


def test_operations_carry_their_facts_and_match_across_ranks(job):
    job.run(3, "join:world time all_reduce:1000 all_gather:7 broadcast:300000 barrier time destroy")
    traces = job.traces()
    facts = ("seq", "bytes", "count", "type", "op", "root", "transport")
    for trace in traces:
        (comm,) = trace.header["communicators"]
        assert (comm["name"], comm["rank"], comm["size"]) == ("world", trace.rank, 3)
        assert comm["id"] == traces[0].header["communicators"][0]["id"]
        assert (trace.header["dropped"], trace.header["complete"]) == (0, True)
        operations = trace.of("operation")
        assert [(e["name"], *map(e["args"].get, facts)) for e in operations] == [
            ("all_reduce", 1, 4000, 1000, "float32", "sum", None, "shm"),
            ("all_gather", 2, 42, 7, "bfloat16", None, None, "shm"),
            ("broadcast", 3, 300000, 300000, "int8", None, 2, "shm"),
            ("barrier", 4, 0, 0, "uint8", None, None, "shm"),
        ]
        assert {e["args"]["comm"] for e in operations} == {comm["id"]}
        assert {trace.thread_of(e) for e in operations} == {"traced_rank"}
        before, after = job.notes(trace.rank, "time")
        assert before - 10_000 < operations[0]["start"] < operations[-1]["end"] < after + 10_000
    assert sorted(path.suffix for path in job.folder.iterdir()) == [".json"] * 3


@pytest.mark.parametrize("algorithm", ["direct", "tree"])
def test_the_algorithm_is_the_one_that_ran(job, algorithm):
    job.run(2, "join all_reduce:5000", env={"RONDO_ALGO": algorithm})
    assert job.traces()[0].of("operation")[0]["args"]["algorithm"] == algorithm


def test_a_rank_keeps_one_file_for_all_its_communicators(job):
    job.run(2, "join barrier reverse barrier")
    for trace in job.traces():
        first, second = trace.header["communicators"]
        assert (first["rank"], second["rank"]) == (trace.rank, 1 - trace.rank)
        assert [e["args"]["comm"] for e in trace.of("operation")] == [first["id"], second["id"]]


def test_ranks_that_are_threads_get_their_own_files_and_ranges(job):
    job.run(1, "threads")
    job.size = 2
    for trace in job.traces():
        (barrier,), (work,) = trace.of("operation"), trace.of("compute")
        assert work["name"] == trace.thread_of(barrier) == f"worker-{trace.rank}"


def test_the_lanes_of_a_group_lie_on_tracks_and_their_bytes_add_up(job):
    job.run(3, "join group send:900000 send:5 recv:900000 recv:5 all_reduce:9 run")
    for trace in job.traces():
        (wait,) = trace.of("wait")
        assert all(contains(wait, event) for event in trace.of("operation"))
        assert all(event["submitted"] < wait["start"] for event in trace.of("operation"))
        for name, peer in (("send", trace.rank + 1), ("recv", trace.rank - 1)):
            transfers = [event["args"] for event in trace.of("operation", name)]
            assert [(each["peer"], each["seq"], each["bytes"]) for each in transfers] == [
                (peer % 3, 1, 3600000),
                (peer % 3, 2, 20),
            ]


def test_steps_and_ranges_hold_what_happened_in_them(job):
    job.run(1, "join step:7 begin:a begin:b end barrier end step:8 barrier step barrier")
    (trace,) = job.traces()
    (seventh, eighth), (outer, inner) = trace.of("step"), trace.of("compute")
    first, second, third = trace.of("operation")
    assert [(e["name"], e["args"]) for e in trace.of("step")] == [
        ("Step 7", {"step": 7}),
        ("Step 8", {"step": 8}),
    ]
    assert (outer["name"], inner["name"]) == ("a", "b")
    assert contains(seventh, outer) and contains(outer, inner) and contains(outer, first)
    assert inner["end"] <= first["start"] and contains(eighth, second)
    assert eighth["end"] <= third["start"]


def test_a_request_overlaps_computation_and_the_proxy_shows_its_states(job):
    job.run(2, "join begin:work group all_reduce:1000000 submit sleep:300 end wait barrier destroy")
    for trace in job.traces():
        (work,), (request,) = trace.of("compute"), trace.of("operation", "all_reduce")
        assert work["start"] <= request["submitted"] <= work["end"]
        assert request["tid"] != work["tid"]
        (append,) = trace.of("proxy", "Append")
        assert append["args"] == {"added": 1}
        assert request["submitted"] <= append["start"] <= request["start"]
        for state in ("Idle", "Sleep"):
            assert {trace.thread_of(event) for event in trace.of("proxy", state)} == {"rondo-proxy"}


def check_planted_delay(job, call, **options):
    """A loaded machine stretches sleeps, so the ranks' own clock readings say what was planted."""
    job.run(3, "join " + f"barrier 1@sleep:20 time {call} " * 15, **options)
    name = call.split(":")[0]
    calls = [trace.of("operation", name) for trace in job.traces()]
    entries = [job.notes(rank, "time") for rank in range(3)]
    for rank in (0, 2):
        planted = [late - early for late, early in zip(entries[1], entries[rank], strict=True)]
        gaps = [a["start"] - b["start"] for a, b in zip(calls[1], calls[rank], strict=True)]
        waits = [event["arrived"] - event["start"] for event in calls[rank]]
        assert median(planted) > DELAY / 2
        assert median(abs(a - b) for a, b in zip(gaps, planted, strict=True)) < DELAY / 100
        errors = sorted(abs(a - b) for a, b in zip(waits, planted, strict=True))
        assert errors[2] < DELAY / 10
    assert sorted(event["arrived"] - event["start"] for event in calls[1])[2] < DELAY / 10


@pytest.mark.parametrize("count", [2, 2_000_000])
def test_a_planted_delay_appears_on_the_right_rank(job, count):
    check_planted_delay(job, f"all_reduce:{count}")


def test_a_planted_delay_appears_despite_a_skewed_clock(job):
    skew = namespace("--time", "--monotonic", "98765", "--kill-child")
    check_planted_delay(job, "all_reduce:2", wrappers={1: skew})
    first, skewed, _ = (trace.header["monotonicOffsetNanoseconds"] for trace in job.traces())
    assert round((first - skewed) / 1e9) == 98765


def test_any_name_gives_valid_json(job):
    name = b'"\\\n\x01</script>\xff\xc0\x80\xe2\x82\xac'
    text = '"\\\n\x01</script>\ufffd\ufffd\ufffd\u20ac'
    job.run(1, [b"join:" + name, b"begin:" + name, b"begin:" + b"x" * 1023 + b"\xe2\x82\xac"])
    (trace,) = job.traces()
    assert trace.header["communicators"][0]["name"] == text
    assert [event["name"] for event in trace.of("compute")] == [text, "x" * 1023 + "\ufffd"]


def test_nvtx_ranges_reach_an_attached_tool_without_a_trace(job, build_dir, rondo):
    if "NVTX: yes" not in rondo("info").stdout:
        pytest.skip("this build has no NVTX")
    env = {"NVTX_INJECTION64_PATH": str(build_dir / "tests/libnvtx_tool.so"), "RONDO_TRACE": ""}
    job.run(1, "join step:4 begin:work all_reduce:9 end step", env=env)
    assert [line.removeprefix("nvtx Rondo ") for line in job.outputs[0].splitlines()] == [
        "start 1 step 4",
        "push work",
        "start 2 all_reduce 9",
        "end 2",
        "pop",
        "end 1",
    ]
    assert not job.folder.exists()
