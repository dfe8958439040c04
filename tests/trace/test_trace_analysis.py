"""`rondo analyze` on the traces of real jobs."""

import json
import shutil
import subprocess

import pytest
from traces import MILLISECOND, namespace

STEPS = 4


@pytest.fixture
def analyze(rondo, job):
    def run():
        result = rondo("analyze", "--format", "json", job.folder)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def steps(actions, marked):
    mark = "step:{}" if marked else ""
    return " ".join(f"{mark.format(n)} {actions}" for n in range(STEPS)) + " step" * marked


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize(
    "call", ["all_reduce:100000", "group all_gather:8 submit wait", "key:a wait"]
)
def test_a_planted_straggler_is_named_with_its_delay(job, analyze, call, marked):
    # Tracing starts after set-up, in which any rank may be late.
    set_up = ["join", "key:first", "wait", "barrier", f"start:{job.folder}"]
    actions = set_up + steps(f"1@sleep:150 time {call}", marked).split()
    job.run(3, actions, env={"RONDO_TRACE": ""})
    # A loaded machine stretches the sleep, so the ranks note when they really arrive.
    arrivals = zip(*(job.notes(rank, "time") for rank in range(3)), strict=True)
    planted = sum(max(0, late - max(first, third)) for first, late, third in arrivals)
    report = analyze()
    [straggler] = report["stragglers"]
    assert straggler["rank"] == 1
    assert not any("unknown" in warning for warning in report["warnings"])
    assert straggler["delay_ns"] == pytest.approx(planted, rel=0.1)
    labels = [step["step"] for step in report["ranks"][1]["steps"]]
    assert labels == [str(number) for number in range(STEPS if marked else 1)]


def test_nobody_is_named_when_all_are_as_slow(job, analyze):
    job.run(3, "join barrier " + steps("sleep:200 all_reduce:1000 broadcast:10", marked=True))
    report = analyze()
    assert report["stragglers"] == []
    rows = [(r["kind"], r["bytes"], r["group_size"], r["calls"]) for r in report["collectives"]]
    assert rows == [("all_reduce", 4000, 3, 3 * STEPS), ("broadcast", 10, 3, 3 * STEPS)]


def test_a_late_start_is_no_straggler(job, analyze):
    job.run(3, "join 2@sleep:700 barrier " + steps("sleep:100 all_reduce:8", marked=True))
    report = analyze()
    late = report["late_arrivals"][0]
    assert (report["stragglers"], late["rank"], late["at_start"]) == ([], 2, True)


def test_a_throttled_link_is_named(job, analyze):
    if not shutil.which("tc"):
        pytest.skip("tc is not installed")
    script = """
        mount -t tmpfs none /run; ip link add name switch type bridge; ip link set switch up
        for rank in 0 1 2; do
            ip netns add $rank; ip link add port$rank type veth peer name e0 netns $rank
            ip link set port$rank master switch up; ip -n $rank link set lo up
            ip -n $rank address add 10.77.0.1$rank/24 dev e0; ip -n $rank link set e0 up
        done
        tc -n 2 qdisc add dev e0 root tbf rate 20mbit burst 8k latency 1s
        for rank in 0 1 2; do RANK=$rank ip netns exec $rank timeout 100 "$@" & done
        wait"""
    settings = [f"RONDO_TRACE={job.folder}", "WORLD_SIZE=3", "NCCL_SOCKET_IFNAME=e0"]
    command = [*namespace("--net", "--mount"), "env", *settings, "sh", "-ec", script, "sh"]
    subprocess.run([*command, *job.command, "join", *["all_reduce:25000"] * 12], check=True)
    report = analyze()
    assert report["slow_links"]
    assert all(2 in (link["from"], link["to"]) for link in report["slow_links"])
    assert any("rank 2" in text and "is slow" in text for text in report["findings"])


def test_only_background_work_overlaps(job, analyze):
    blocking = "step:0 1@sleep:50 begin:a all_reduce:8 sleep:20 end"
    background = "step:1 1@sleep:400 begin:b group all_reduce:8 submit sleep:100 wait end step"
    job.run(2, f"join barrier {blocking} {background}")
    first, second = analyze()["ranks"][0]["steps"]
    assert first["overlap_ns"] == 0
    assert first["computation_ns"] >= 20 * MILLISECOND

    trace = job.traces()[0]
    operation, wait = trace.of("operation")[-1], trace.of("wait")[-1]
    hidden = max(0, min(operation["end"], wait["start"]) - operation["start"])
    assert second["overlap_ns"] == pytest.approx(hidden, abs=MILLISECOND)
    assert second["communication_ns"] == operation["end"] - operation["start"]


def test_a_killed_rank_s_trace_is_recovered(job, analyze):
    job.start(2, "join barrier all_reduce:8 1@kill barrier")
    job.finish()
    report = analyze()
    assert [rank["matched_calls"] for rank in report["ranks"]] == [2, 2]
