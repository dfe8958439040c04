"""What is computation and what is communication, in each format."""

import pytest
from trace_builder import NCCL, calls, kernel, kineto, span, step, times, write


@pytest.fixture
def report_of(analyze, tmp_path):
    def run(document, *arguments):
        document = kineto(document) if isinstance(document, list) else document
        return analyze(write(tmp_path / "trace.json", document), *arguments)

    return run


@pytest.fixture
def figures_of(report_of):
    """Communication, computation and overlap, in microseconds."""
    return lambda *arguments: times(report_of(*arguments)["ranks"][0]["all"])[1:4]


def operator(name, start, end, tid=1, args=None):
    return span("cpu_op", name, start, end, args, tid=tid)


def annotation(name, start, end, tid=1, args=None):
    return span("user_annotation", name, start, end, args, tid=tid)


def copy(name, launch, start, end):
    call, event = kernel(name, launch, start, end, {"bytes": 1000})
    return [call, {**event, "cat": "gpu_memcpy"}]


def xla(process, thread, events):
    names = [("process_name", process), ("thread_name", thread)]
    names = [{"ph": "M", "pid": 1, "tid": 1, "name": k, "args": {"name": v}} for k, v in names]
    return {"traceEvents": names + events}


def hlo(name, start, end, pid=1, tid=1, **args):
    event = span("", name, start, end, args, pid, tid)
    del event["cat"]
    return event


# ---- Spans that only enclose other work


@pytest.mark.parametrize(
    "call",
    [
        [annotation("rondo:all_gather", 30, 70)],
        [annotation("ucc:all_gather", 30, 70)],
        [operator("c10d::allreduce_", 28, 29), annotation("gloo:all_reduce", 30, 70, tid=2)],
        [
            operator("_c10d_functional::wait_tensor", 25, 71),
            annotation("gloo:all_reduce", 30, 70, 2),
        ],
        [operator("rondo::all_reduce_", 29, 71), annotation("rondo:all_reduce", 30, 70)],
    ],
)
def test_what_encloses_a_call_on_the_host_is_not_computation(figures_of, call):
    around = [annotation("train", 1, 99), operator("Backward", 5, 95), operator("Hook", 20, 80)]
    within = [operator("aten::mm", 10, 20), operator("aten::add", 72, 75)]
    assert figures_of([step(1, 0, 100), *around, *within, *call]) == (40, 13, 0)


@pytest.mark.parametrize(
    ("name", "end", "computation"),
    [("WaitBackward", 810, 40), ("aten::conv2d", 810, 600), ("CompiledFunction", 1210, 1000)],
)
def test_an_operator_that_stands_still_until_a_collective_ends_has_waited(
    figures_of, name, end, computation
):
    events = [operator("c10d::allreduce_", 190, 195), annotation("gloo:all_reduce", 200, 800, 2)]
    events += [operator(name, 210, end), operator("aten::mm", 210, 250)]
    assert figures_of(events)[:2] == (600, computation)


def test_an_operator_beside_a_collective_on_another_thread_overlaps_it(figures_of):
    gathering = [annotation("gloo:all_gather", 30, 70, tid=2), operator("aten::copy_", 60, 69, 2)]
    assert figures_of([operator("aten::mm", 10, 50), *gathering]) == (40, 40, 20)


@pytest.mark.parametrize("name", ["while.8", "call.1", "conditional", "named_by_the_user"])
def test_xla_s_control_flow_is_not_computation(figures_of, name):
    # A body that runs on another thread is known only by the name around it.
    body = 1 if name == "named_by_the_user" else 2
    spans = [(name, 1, 100, 1), ("dot.1", 10, 30, body), ("all-reduce.2", 30, 70, body)]
    spans += [("copy.3", 70, 80, body), ("copy_add_fusion", 80, 85, body)]
    events = [hlo(n, a, b, tid=tid, hlo_op=n, device_ordinal="0") for n, a, b, tid in spans]
    assert figures_of({"traceEvents": events}) == (40, 25, 0)


def test_a_kernel_of_a_loop_on_a_gpu_is_computation(figures_of):
    events = [hlo("condition", 1, 3, hlo_op="while.1"), hlo("MemcpyP2P", 3, 10)]
    events += [hlo("MemcpyH2D", 10, 30, hlo_op="all-reduce.1")]
    assert figures_of(xla("/device:GPU:0", "Stream #1", events)) == (7, 2, 0)


def test_nested_ranges_count_once_and_not_while_blocked(figures_of):
    ranges = [("outer", 0, 100), ("inner", 10, 60), ("other", 70, 80)]
    events = [span("compute", *each) for each in ranges]
    events += [span("operation", "all_reduce", 20, 50, {"comm": "a", "seq": 1})]
    assert figures_of({"traceEvents": events}) == (30, 70, 0)
    assert figures_of({"traceEvents": events}, "--communication", "other") == (40, 60, 0)


# ---- Time in a queue


@pytest.mark.parametrize(("groups", "transfer"), [("0000", 40), ("0101", 70)])
def test_time_behind_a_group_s_other_collectives_is_not_transfer(report_of, groups, transfer):
    details = {"Collective name": "allreduce", "In msg nelems": 250, "dtype": "Float"}
    events = [
        annotation("rondo:all_reduce", n, 10 * n + 10, args={**details, "Process Group Name": name})
        for n, name in enumerate(groups)
    ]
    [row] = report_of(events)["collectives"]
    # The second group's first call starts 1 us late.
    assert row["transfer_ns"] == 1000 * (transfer - (groups == "0101"))


# ---- Communication on GPUs and TPUs


def test_copies_between_gpus_are_communication(report_of, figures_of):
    events = kernel("gemm", 1, 10, 40) + copy("Memcpy PtoP (Device -> Device)", 2, 20, 70)
    events += copy("Memcpy DtoD (Device -> Device)", 3, 70, 80) + copy("Memcpy HtoD", 4, 80, 90)
    assert figures_of(events) == (50, 30, 20)
    [row] = report_of(events)["collectives"]
    assert (row["kind"], row["bytes"]) == ("peer_copy", 1000)
    assert figures_of([*events, operator("symm_mem::all_gather", 3, 5)]) == (60, 30, 20)


@pytest.mark.parametrize(
    ("name", "is_communication"),
    [
        ("void tensorrt_llm::kernels::moe_comm::moeA2ACombineKernel<8>(int const*)", True),
        ("EpDispatchInterNodeKernel_fp8", True),
        ("void a2a_dispatch_send_kernel<true>(int)", True),
        ("void internode_ll::combine<7168>(void*)", True),
        ("void vllm::moe::moe_align_block_size_kernel<int>(int*)", False),
        ("moe_common::finalizeMoeRoutingKernel", False),
        ("void (anonymous namespace)::dispatchKernel<10, true>(int*)", True),
        ("StepDispatchKernel", False),
        ("funcclamp", False),
        ("Cijk_Ailk_a2a3f_gemm", False),
    ],
)
def test_mixture_of_experts_kernels(report_of, name, is_communication):
    assert calls(report_of(kernel(name, 1, 2, 3))["ranks"][0]["all"]) == (0, is_communication)


def test_events_that_call_themselves_collectives(report_of, figures_of):
    details = {"Collective name": "allreduce", "In msg nelems": 4, "dtype": "Float"}
    assert figures_of(kernel("vendor_kernel_7", 1, 10, 30, details)) == (20, 0, 0)
    assert figures_of([span("npu_comm", "op", 10, 30, details)]) == (20, 0, 0)
    on_host = [operator("vendor::sum", 10, 30, args=details), operator("aten::add", 12, 14)]
    assert figures_of(on_host) == (20, 0, 0)
    assert report_of(on_host)["collectives"][0]["bytes"] == 16


def test_an_older_record_does_not_hide_the_call_within_it(report_of):
    shapes = {"Input Dims": [[25]], "Input type": ["float"]}
    events = [
        operator("record_param_comms", 1, 9),
        annotation("nccl:all_to_all", 2, 8, args=shapes),
    ]
    [row] = report_of(events + kernel("ncclKernel_SendRecv_RING", 3, 10, 30))["collectives"]
    assert (row["kind"], row["bytes"]) == ("all_to_all", 100)


def test_a_tpu_s_fused_collectives_and_copies(figures_of):
    spans = [
        ("fusion.1", 1, 41, "convolution fusion"),
        ("async-collective-done.3", 41, 51, "custom fusion"),
        ("fusion.7", 51, 71, "all-gather fusion"),
        ("copy-done.2", 71, 500, "copy-done"),
    ]
    events = [hlo(name, start, end, hlo_category=what) for name, start, end, what in spans]
    assert figures_of(xla("/device:TPU:0", "XLA Ops", events)) == (30, 40, 0)


@pytest.mark.parametrize("groups", ["{{0,2},{1,3}}", "[2,2]<=[2,2]T(1,0)"])
def test_a_tpu_s_collectives_have_sizes_and_replica_groups(report_of, groups):
    text = "%a = (bf16[8,4]{1,0:T(8,128)}, f32[2]{0}) all-gather(bf16[4,4]{1,0} %b, f32[1]{0} %c)"
    events = []
    for device, start in enumerate([10, 50, 90, 50]):
        call = hlo("all-gather.1", start, 100, long_name=f"{text}, replica_groups={groups}, x=[9]")
        own = xla(f"/device:TPU:{device}", "XLA Ops", [call])["traceEvents"]
        events += [{**event, "pid": device} for event in own]
    report = report_of({"traceEvents": events})
    [row] = report["collectives"]
    assert (row["kind"], row["bytes"], row["group_size"]) == ("all_gather", 72, 2)
    assert [rank["wait_ns"] for rank in report["ranks"]] == [80_000, 0, 0, 0]


# ---- --communication


@pytest.mark.parametrize(
    ("events", "figures"),
    [
        (copy("Memcpy DtoH (halo)", 5, 50, 60), (10, 10, 0)),
        (
            [annotation("halo", 4, 8), *kernel("pack", 5, 50, 60), *copy("Memcpy", 6, 60, 65)],
            (15, 10, 0),
        ),
        ([span("python_function", "a.py(3): halo", 4, 8), *kernel("pack", 5, 50, 60)], (10, 10, 0)),
        ([annotation("gloo:halo", 15, 45, tid=2)], (30, 10, 5)),
        ([span("npu_op", "halo", 15, 45, tid=2)], (30, 10, 5)),
    ],
)
def test_a_pattern_names_any_event_of_a_gpu_trace(figures_of, events, figures):
    events = [step(1, 0, 100), *kernel("gemm", 1, 10, 20), *events]
    assert figures_of(events) != figures
    assert figures_of(events, "--communication", "halo") == figures


def test_a_named_span_stands_for_the_kernel_that_it_launches(figures_of):
    events = [annotation("nccl:all_reduce", 1, 8), *kernel(NCCL, 2, 50, 60)]
    assert figures_of(events, "--communication", "all_?reduce") == (10, 0, 0)


def test_a_pattern_names_an_operator_with_all_that_it_holds(figures_of):
    events = [operator("Layer", 1, 99), operator("my::halo", 10, 30), operator("aten::cat", 12, 20)]
    assert figures_of([*events, operator("aten::mm", 40, 45)], "--communication", "halo") == (
        20,
        5,
        0,
    )
