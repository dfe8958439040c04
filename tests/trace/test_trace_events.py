"""What a trace says."""

from collections import Counter, defaultdict
from statistics import median

import pytest
from traces import MILLISECOND, Trace, contains, namespace

DELAY = 20 * MILLISECOND
PHASES = {
    "Send": ["BufferWait", "GPUWait", "SendWait"],
    "Recv": ["BufferWait", "RecvWait", "FlushWait", "GPUWait"],
}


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


def test_ranks_of_one_process_that_have_the_same_number_keep_their_own_files(job):
    job.run(3, "join barrier threads")
    traces = [Trace(path) for path in job.folder.glob("*.json")]
    assert len(traces) == 6
    assert sum(len(trace.of("operation")) for trace in traces) == 9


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


@pytest.mark.parametrize("hosts", [None, "ab"])
def test_a_tagged_transfer_has_its_tag_and_its_wait(job, hosts):
    receives = [(name, count) for name in ("recv_tagged", "recv_any") for count in (5, 90000)]
    actions = [
        f"1@group 1@{name}:{count} 1@submit barrier 0@send_tagged:{count} 1@wait"
        for name, count in receives
    ]
    job.run(2, f"join {' '.join(actions)} barrier destroy", hosts=hosts)
    sender, receiver = job.traces()
    sends, recvs = sender.of("operation", "send"), receiver.of("operation", "recv")
    for events, peer in ((sends, 1), (recvs, 0)):
        facts = [(e["args"]["peer"], e["args"]["seq"], e["args"]["count"]) for e in events]
        assert facts == [(peer, 77, count) for _, count in receives]
        assert not any("unfinished" in event["args"] for event in events)
    for recv, barrier in zip(recvs, receiver.of("operation", "barrier"), strict=False):
        assert recv["start"] < barrier["start"] < recv["arrived"] <= recv["end"]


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
    job.run(3, "join " + f"barrier 1@sleep:20 time {call} " * 40, **options)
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


def test_a_planted_delay_appears_across_hosts_despite_a_skewed_clock(job):
    skew = namespace("--time", "--monotonic", "98765", "--kill-child")
    check_planted_delay(job, "all_reduce:50000", wrappers={1: skew}, hosts="abb")


def test_a_host_with_a_wrong_wall_clock_is_put_on_the_same_timeline(job):
    skew = ["env", "TEST_WALL_CLOCK_AHEAD=1000"]
    job.run(2, "join sleep:1000 " + "barrier " * 20, wrappers={1: skew}, hosts="ab")
    first, second = job.traces()
    assert first.header["clockOffsetNanoseconds"] == 0
    assert abs(second.header["clockOffsetNanoseconds"] + 1000 * 10**9) < DELAY / 10
    for a, b in zip(first.of("operation"), second.of("operation"), strict=True):
        assert max(a["start"], b["start"]) < min(a["end"], b["end"]) + DELAY / 10


def messages(trace, direction):
    """Those of one direction, each checked to be made of its phases."""
    found = [event for event in trace.of("NET") if event["name"].startswith(f"{direction}-")]
    phases = defaultdict(list)
    for event in trace.of("NET"):
        if event["name"].endswith("Wait"):
            phases[event["tid"], event["args"]["step"]].append(event)
    for message in found:
        facts = message["args"]
        assert message["name"] == f"{direction}-{facts['peer']}-{facts['step']}"
        inside = [each for each in phases[message["tid"], facts["step"]] if contains(message, each)]
        assert sorted(phase["name"] for phase in inside) == sorted(PHASES[direction])
        inside.sort(key=lambda phase: PHASES[direction].index(phase["name"]))
        assert [message["start"], *(phase["end"] for phase in inside)] == [
            *(phase["start"] for phase in inside),
            message["end"],
        ]
    return found


@pytest.mark.parametrize(
    ("ending", "threads", "channels"), [("run", "0", 2), ("submit wait", "0", 2), ("run", "2", 5)]
)
def test_network_messages_have_phases_and_their_bytes_add_up(job, ending, threads, channels):
    actions = f"join all_reduce:1500000 group send:2000001 recv:2000001 all_gather:3 {ending}"
    job.run(2, actions, hosts="ab", env={"RONDO_CHANNELS": "2", "NCCL_SOCKET_NTHREADS": threads})
    traces = job.traces()
    facts = ("link", "step", "seq", "channel", "bytes")
    for trace, other in (traces, traces[::-1]):
        assert {event["args"]["transport"] for event in trace.of("operation")} == {"tcp"}
        sent = sorted(tuple(map(each["args"].get, facts)) for each in messages(trace, "Send"))
        received = sorted(tuple(map(each["args"].get, facts)) for each in messages(other, "Recv"))
        assert sent == received
        totals = Counter()
        for link, _, seq, _, size in sent:
            totals[link, seq] += size
        assert totals == {
            ("collectives", 1): 6000000,
            ("collectives", 2): 6,
            ("transfers", 1): 8000004,
        }
        assert {channel for _, _, _, channel, _ in sent} == set(range(channels))


def test_the_wait_for_a_late_sender_is_recv_wait_and_transports_are_told_apart(job):
    job.run(3, "join barrier 1@sleep:300 send:1 recv:1", hosts="aab")
    _, late, waiting = job.traces()
    assert [event["args"]["transport"] for event in late.of("operation")] == [
        "shm+tcp",
        "tcp",
        "shm",
    ]
    (send,) = late.of("operation", "send")
    assert waiting.of("NET", "RecvWait")[-1]["end"] > send["start"] - DELAY / 10


@pytest.mark.parametrize("hosts", [None, "ab"])
def test_each_key_shows_and_the_bytes_of_fused_keys_add_up(job, hosts):
    keys = [f"layer{number}" for number in range(40)]
    forwards, backwards = [f"0@key:{key}" for key in keys], [f"1@key:{key}" for key in keys[::-1]]
    again = ["wait", "key:layer3", "wait", "destroy", "vanish"]
    job.run(2, ["join", *forwards, *backwards, *again], hosts=hosts)
    traces = job.traces()
    for trace in traces:
        uses = sorted((event["args"]["key"], event["args"]["seq"]) for event in trace.of("keyed"))
        assert uses == sorted([("layer3", 2), *((key, 1) for key in keys)])
        assert {event["args"]["bytes"] for event in trace.of("keyed")} == {400}
        assert sum(event["args"]["bytes"] for event in trace.of("operation")) == 41 * 400
        assert {event["args"]["key"] for event in trace.of("operation")} <= set(keys)
        assert trace.header["complete"] and not trace.of("error")
    runs = [[(e["args"]["comm"], e["args"]["seq"]) for e in t.of("operation")] for t in traces]
    assert runs[0] == runs[1]


def test_a_late_key_appears_on_the_right_rank(job):
    job.run(2, "join key:first wait " + "barrier 1@sleep:20 time key:late wait " * 40)
    early, late = (trace.of("keyed")[1:] for trace in job.traces())
    planted = [b - a for a, b in zip(job.notes(0, "time"), job.notes(1, "time"), strict=True)]
    waits = [event["arrived"] - event["start"] for event in early]
    assert median(planted) > DELAY / 2
    assert sorted(abs(a - b) for a, b in zip(waits, planted, strict=True))[2] < DELAY / 10
    assert sorted(event["arrived"] - event["start"] for event in late)[2] < DELAY / 10


def test_any_name_gives_valid_json(job):
    name = b'"\\\n\x01</script>\xff\xc0\x80\xe2\x82\xac'
    text = '"\\\n\x01</script>\ufffd\ufffd\ufffd\u20ac'
    ranges = [b"begin:" + name, b"begin:" + b"x" * 1023 + b"\xe2\x82\xac"]
    job.run(1, [b"join:" + name, b"key:" + name, "wait", *ranges])
    (trace,) = job.traces()
    assert trace.header["communicators"][0]["name"] == text
    assert [event["args"]["key"] for event in trace.of("keyed") + trace.of("operation")] == [
        text
    ] * 2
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
