"""Real traces, against what VisualDL and PyTorch's TensorBoard plugin made of them."""

import gzip
import json

import pytest
from trace_builder import by_step, calls, times

COMPARED = ("communication", "computation", "overlap")
CASES = "paddle-synthetic-cases"

# Where VisualDL is at fault: step 1 in microseconds, and its calls.
DIFFERENCES = {
    "bare-launch-on-second-thread": ((1000, 400, 100, 0, 500), (0, 1)),
    "broadcast-tensors-false-match": ((1000, 0, 400, 0, 600), (0, 0)),
    "event-before-first-step": ((1000, 0, 500, 0, 500), (0, 0)),
    "nested-op-counted-twice": ((1000, 300, 0, 0, 700), (1, 1)),
    "second-thread-op-crosses-step-end": ((1000, 0, 110, 0, 890), (0, 0)),
    "underscore-name-missed": ((1000, 450, 0, 0, 550), (1, 1)),
    "kernel-outlives-step": ((1500, 0, 1300, 0, 200), (0, 0)),
    "nested-communication-calls": ((1000, 400, 100, 0, 500), (2, 1)),
}


@pytest.fixture(scope="module")
def expected(real_traces):
    return json.loads((real_traces / "expected.json").read_text())["files"]


def close_to(nanoseconds):
    return pytest.approx(nanoseconds, abs=1000, rel=1e-4)


def steps_of(rank):
    return {each["step"]: each for each in rank["steps"]} | {"All": rank["all"]}


def assert_agree(rank, references, name):
    steps = steps_of(rank)
    for label, reference in references.items():
        for figure in COMPARED:
            key = f"{figure}_ns"
            assert steps[label][key] == close_to(reference[key]), (name, label, key)


@pytest.mark.parametrize("tool", ["visualdl", "visualdl_kernels_only"])
def test_visualdl(analyze, real_traces, expected, tool):
    names = [name for name in expected if tool in expected[name]]
    names = [name for name in names if name.split("/")[1].split(".")[0] not in DIFFERENCES]
    assert len(names) >= 4
    for name in names:
        [rank] = analyze(real_traces / name)["ranks"]
        assert_agree(rank, expected[name][tool], name)
        for label, reference in expected[name][tool].items():
            assert calls(steps_of(rank)[label]) == calls(reference), (name, label)


@pytest.mark.parametrize("case", DIFFERENCES)
def test_deliberate_difference(analyze, real_traces, expected, case):
    name = f"{CASES}/{case}.paddle_trace.json.gz"
    [step] = analyze(real_traces / name)["ranks"][0]["steps"]
    theirs = expected[name]["visualdl"]["1"]
    assert (times(step), calls(step)) == DIFFERENCES[case] != (times(theirs), calls(theirs))


def test_an_empty_step_is_listed(analyze, real_traces):
    [rank] = analyze(real_traces / CASES / "empty-step.paddle_trace.json.gz")["ranks"]
    assert by_step(rank)["2"] == (1000, 0, 0, 0, 1000)


def test_custom_collectives_are_communication(analyze, real_traces):
    assert calls(analyze(real_traces / "kineto-b200-nosteps")["ranks"][0]["all"]) == (0, 74)


def test_tensorboard_plugin_on_gloo(analyze, real_traces, expected):
    """Its computation differs on purpose: it counts the spans that only enclose other work."""
    names = [name for name in expected if name.startswith("kineto-gloo")]
    assert len(names) == 3
    for name in names:
        steps = steps_of(analyze(real_traces / name)["ranks"][0])
        events = json.loads(gzip.decompress((real_traces / name).read_bytes()))["traceEvents"]
        for reference in expected[name]["tb_plugin"]["steps"]:
            step = steps[reference["step"]]
            assert step["communication_ns"] == close_to(1000 * reference["communication_us"])
            assert step["computation_ns"] == close_to(operators_time(events, reference["step"]))


def operators_time(events, label):
    """The union of the step's operators, but for those in which a collective is called."""
    spans = [{**e, "end": e["ts"] + e["dur"]} for e in events if e["ph"] == "X"]
    [step] = [e for e in spans if e["name"] == f"ProfilerStep#{label}"]
    made = [e for e in spans if e["name"].startswith(("c10d::", "gloo:"))]
    total, time = 0, step["ts"]
    for e in sorted((e for e in spans if e["cat"] == "cpu_op"), key=lambda e: e["ts"]):
        if not any(c["tid"] == e["tid"] and e["ts"] <= c["ts"] < e["end"] for c in made):
            total += max(0, min(e["end"], step["end"]) - max(e["ts"], time))
            time = max(time, e["end"])
    return 1000 * total


@pytest.mark.parametrize("folder", ["kineto-dlrm-8rank", "kineto-a100-alltoall"])
def test_older_traces_have_kinds_and_sizes(analyze, real_traces, folder):
    report = analyze(real_traces / folder)
    assert {row["kind"] for row in report["collectives"]} == {"all_reduce", "all_to_all"}
    assert all(row["bytes"] for row in report["collectives"])
    assert len(report["ranks"]) == 1 or {rank["matched_calls"] for rank in report["ranks"]} == {8}


def test_xla_on_cpu(analyze, real_traces, expected):
    name = "xla-jax-cpu-4dev/host.trace.json.gz"
    devices = expected[name]["direct"]["xla_cpu"]
    ranks = analyze(real_traces / name)["ranks"]
    assert [str(rank["rank"]) for rank in ranks] == list(devices)
    for rank in ranks:
        assert_agree(rank, devices[str(rank["rank"])], name)


def test_xla_on_gpus(analyze, real_traces, expected):
    name = "xla-jax-mi300/host.trace.json.gz"
    ranks = analyze(real_traces / name)["ranks"]
    assert {f"/device:GPU:{rank['rank']}": rank["all"]["computation_ns"] for rank in ranks} == {
        device: close_to(figures["busy_ns"])
        for device, figures in expected[name]["direct"]["xla_device"].items()
    }


def test_proxy(analyze, real_traces, expected):
    name = "nccl-proxy-synthetic/proxy.json.gz"
    reference = expected[name]["direct"]["nccl_proxy"]
    [rank] = analyze(real_traces / name)["ranks"]
    assert rank["all"]["communication_ns"] == close_to(1000 * reference["busy_us"])
    assert calls(rank["all"]) == (reference["transfers"], 0)
    assert {phase["name"]: phase["total_ns"] for phase in rank["phases"]} == {
        state: close_to(1000 * time) for state, time in reference["state_us"].items()
    }


@pytest.mark.parametrize(
    ("folder", "named"), [("kineto-gloo-2rank", [1]), ("kineto-h100-nccl-2rank", [])]
)
def test_stragglers(analyze, real_traces, folder, named):
    report = analyze(real_traces / folder)
    assert all(rank["matched_calls"] >= 15 for rank in report["ranks"])
    assert [straggler["rank"] for straggler in report["stragglers"]] == named
