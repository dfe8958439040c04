"""The four figures, for each format, against values worked out by hand or by brute force."""

import json
import random

import pytest
from trace_builder import FIXTURES, NCCL, by_step, calls, kernel, kineto, span, step, times, write

# For each rank, each step's times; then the calls of the first rank.
EXPECTED = {
    "kineto-gpu-0": ({0: {"1": (1000, 500, 300, 100, 300), "2": (1000, 500, 300, 100, 300)}}, 0, 2),
    "kineto-2021": ({0: {"5": (500, 0, 100, 0, 400)}}, 0, 0),
    "kineto-gloo": ({0: {"1": (1000, 400, 600, 100, 100), "2": (1000, 300, 100, 0, 600)}}, 2, 0),
    "paddle": ({0: {"3": (1100, 620, 300, 50, 230)}}, 2, 2),
    "xla-gpu": ({0: {"7": (1200, 900, 300, 100, 100)}, 2: {"7": (1000, 0, 100, 0, 900)}}, 0, 1),
    "xla-tpu": ({0: {"4": (500, 150, 200, 0, 150)}}, 0, 1),
    "xla-cpu": ({0: {"0": (1000, 400, 200, 0, 400)}, 1: {"0": (1000, 50, 0, 0, 950)}}, 1, 0),
    "proxy": ({0: {"0": (400, 300.125, 0, 0, 99.875)}}, 2, 0),
    "plugin": ({3: {"0": (200, 200, 0, 0, 0)}}, 1, 0),
    "rondo-1": ({1: {"7": (1000, 250, 800, 100, 50)}}, 2, 0),
}


@pytest.fixture
def rank_of(analyze, tmp_path):
    def run(events, *arguments):
        report = analyze(write(tmp_path / "trace.json", kineto(events)), *arguments)
        return {**report["ranks"][0], "warnings": " ".join(report["warnings"])}

    return run


@pytest.mark.parametrize("name", EXPECTED)
def test_fixture(analyze, name):
    steps, *counts = EXPECTED[name]
    ranks = analyze(FIXTURES / f"{name}.json")["ranks"]
    assert {r["rank"]: {s["step"]: times(s) for s in r["steps"]} for r in ranks} == steps
    assert list(calls(ranks[0]["all"])) == counts


@pytest.mark.parametrize("name", EXPECTED)
def test_the_events_alone_tell_the_format_in_any_order(analyze, tmp_path, name):
    path = FIXTURES / f"{name}.json"
    document = json.loads(path.read_text())
    events = document if isinstance(document, list) else document["traceEvents"]
    turned = [dict(reversed(event.items())) for event in reversed(events)]
    clean, bare = (analyze(each)["ranks"] for each in (path, write(tmp_path / "x", turned)))
    for key in ("format", "rank", "steps", "all", "phases"):
        assert [rank[key] for rank in bare] == [rank[key] for rank in clean]


def test_phases_are_merged_and_added_up(analyze):
    report = analyze(FIXTURES / "proxy.json")
    assert report["ranks"][0]["phases"] == [
        {"name": "SendWait", "spans": 2, "busy_ns": 250_000, "total_ns": 350_000},
        {"name": "Sleep", "spans": 1, "busy_ns": 99_875, "total_ns": 99_875},
    ]
    assert "an end or a start: 1" in report["warnings"][0]


def test_a_kernel_stretches_the_step_that_launched_it(rank_of):
    events = [step(1, 100, 200), step(2, 200, 300), step(3, 400, 450)]
    events += kernel("gemm", 150, 180, 260) + kernel(NCCL, 210, 240, 320)
    assert by_step(rank_of(events)) == {
        "1": (160, 0, 80, 0, 80),
        "2": (120, 80, 0, 0, 40),
        "3": (50, 0, 0, 0, 50),
        "all": (270, 80, 80, 20, 130),
    }


def test_kernels_of_no_step_are_counted_in_a_warning(rank_of):
    orphan = kernel("gemm", 110, 150, 160)[1]
    events = [*kernel("gemm", 50, 120, 130), *kernel("gemm", 110, 130, 135), orphan]
    marked = rank_of([step(1, 100, 200), *events])
    assert times(marked["all"]) == (100, 0, 5, 0, 95)
    assert "no step launched them: 2" in marked["warnings"]
    unmarked = rank_of(events)
    assert by_step(unmarked)["0"] == (40, 0, 25, 0, 15)
    assert not unmarked["warnings"]


def test_one_driver_call_on_another_thread_owns_many_kernels(rank_of):
    link = {"correlation": 5}
    events = [step(1, 100, 200), span("cuda_driver", "cuGraphLaunch", 110, 111, link, tid=2)]
    events += [span("kernel", "k", start, start + 2, link) for start in range(120, 170, 10)]
    assert rank_of(events)["all"]["computation_ns"] == 10_000


def test_times_keep_every_nanosecond(analyze, tmp_path):
    text = b"""[{"ph":"X","cat":"kernel","name":"a","ts":1712195495519689.047,"dur":1.2e-2},
        {"ph":"X","cat":"kernel","name":"b","ts":"1.712195495519689101E+15","dur":9.9999995e-04}]"""
    figures = analyze(write(tmp_path / "t", text))["ranks"][0]["all"]
    assert (figures["step_ns"], figures["computation_ns"]) == (55, 13)


@pytest.mark.parametrize(
    ("name", "is_communication"),
    [
        ("void rcclGenericKernel<2, false>(args)", True),
        ("mscclKernel_Sum_half_LL", True),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)", True),
        ("void vllm::cross_device_reduce_1stage<half, 8>(int)", True),
        ("void dpsk::ep::internode::dispatch<8>(int)", True),
        ("tensorrt_llm::kernels::oneShotAllReduceKernel", True),
        ("__amd_rocclr_copyBuffer", False),
        ("small_gather_kernel", False),
        ("void softmax<BlockAllReduce<float>>(float*)", False),
        ("triton_poi_fused_all_reduce_add_1", False),
    ],
)
def test_custom_kernels(rank_of, name, is_communication):
    assert calls(rank_of(kernel(name, 1, 2, 3))["all"]) == (0, is_communication)


def test_users_add_patterns(rank_of, rondo):
    events = kernel("My_Exchange_7", 1, 10, 20) + kernel("halo", 2, 20, 50)
    events += kernel("not_halo", 3, 50, 55)
    rank = rank_of(events, "--communication", "exchange_[0-9]", "--communication", "^halo$")
    assert times(rank["all"]) == (45, 40, 5, 0, 0)
    refused = rondo("analyze", "--communication", "(", FIXTURES)
    assert refused.returncode == 2
    assert "not a regular expression" in refused.stderr


@pytest.mark.parametrize("seed", range(10))
def test_random_traces_agree_with_sets_of_microseconds(rank_of, seed):
    rng = random.Random(seed)
    markers = {str(n): range(100 * n, 100 * n + rng.randint(50, 100)) for n in range(1, 5)}
    events = [step(label, marker.start, marker.stop) for label, marker in markers.items()]
    work = {label: (set(), set()) for label in markers}
    for _ in range(40):
        launch, is_computation = rng.randrange(90, 520), rng.random() < 0.6
        start = launch + rng.randint(1, 60)
        end = start + rng.randint(1, 30)
        events += kernel("gemm" if is_computation else NCCL, launch, start, end)
        for label, marker in markers.items():
            if launch in marker:
                work[label][is_computation].update(range(start, end))
    rng.shuffle(events)

    sets = {
        label: (set(range(marker.start, max({*marker}.union(*work[label])) + 1)), *work[label])
        for label, marker in markers.items()
    }
    sets["all"] = tuple(set().union(*column) for column in zip(*sets.values(), strict=True))
    assert by_step(rank_of(events)) == {
        label: tuple(map(len, (whole, c, k, c & k, whole - c - k)))
        for label, (whole, c, k) in sets.items()
    }
