"""PyTorch's tools that work through its dispatcher, and the operators in torch.ops.rondo."""

import json
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import rondo


def test_comm_debug_mode_counts(device):
    with CommDebugMode() as mode:
        dist.all_reduce(torch.ones(2, device=device))
    assert mode.get_total_counts() == 1


def test_fake_and_meta_tensors_send_nothing(group):
    dist.barrier(group)
    with FakeTensorMode():
        dist.all_reduce(torch.ones(2), group=group)
        torch.ops.rondo.all_reduce_(torch.ones(2), "sum", group.group_name)
    dist.all_reduce(torch.ones(2, device="meta"), group=group)
    counter = group if torch.__version__ >= "2.14" else group._get_backend(torch.device("cpu"))
    assert counter._get_sequence_number_for_group() == 1


def test_wait_tensor_waits_for_an_asynchronous_call(device, rank, size):
    with functional.allow_inflight_collective_as_graph_input_ctx():
        tensor = torch.ones(2, device=device)
        time.sleep(0.05 * rank)  # so that rank 0's work is pending
        dist.all_reduce(tensor, async_op=True)
        assert torch.ops._c10d_functional.wait_tensor(tensor).tolist() == [size] * 2
        registered = torch._C._distributed_c10d._get_work_registry_size()
        dist.all_reduce(tensor)
        assert torch._C._distributed_c10d._get_work_registry_size() == registered


def test_the_flight_recorder_has_the_calls(device, monkeypatch):
    if not hasattr(torch._C._distributed_c10d, "FlightRecorderHook"):
        pytest.skip("this PyTorch records only its own backends")
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "2000")
    group = dist.new_group()
    dist.all_reduce(torch.ones(3, device=device), group=group)
    dist.broadcast(torch.ones(5, device=device), 0, group)
    own_recorder = {"backend": "rondo"} if torch.__version__ >= "2.15" else {}
    dump = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(**own_recorder))
    entries = [each for each in dump["entries"] if each["process_group"][0] == group.group_name]
    assert [each["input_sizes"] for each in entries] == [[[3]], [[5]]]
    assert [each["collective_seq_id"] for each in entries] == [1, 2]
    dist.destroy_process_group(group)


def test_a_span_has_the_group_the_size_and_the_sequence_number(group, size, tmp_path):
    dist.barrier(group)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        for work in [dist.all_reduce(torch.ones(n), group=group, async_op=True) for n in (9, 10)]:
            work.wait()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["name"] == "rondo:all_reduce"]
    first, second = sorted(spans, key=lambda span: span["ts"])
    for span, count, number in ((first, 9, 2), (second, 10, 3)):
        assert span["args"]["Process Group Name"] == group.group_name
        assert span["args"]["Group size"] == size
        assert (span["args"]["In msg nelems"], span["args"]["Seq"]) == (count, number)
    assert first["ts"] + first["dur"] <= second["ts"]


def test_a_range_of_rondo_s_trace_takes_a_group(group, device, size):
    tensor = torch.ones(1, device=device)
    for _ in range(2):
        with rondo.trace.range("summing", on=group):
            dist.all_reduce(tensor, group=group)
    assert tensor.item() == size**2


def exchange(own, size, name):
    total, largest, told = own.clone(), own.clone(), own.clone()
    torch.ops.rondo.all_reduce_(total)
    torch.ops.rondo.all_reduce_(largest, "max", name)
    torch.ops.rondo.broadcast_(told, 1, name)
    block, whole, swapped = own.new_empty(2), own.new_empty(2 * size**2), torch.empty_like(own)
    torch.ops.rondo.reduce_scatter_(block, own, "sum", name)
    torch.ops.rondo.all_gather_(whole, own, name)
    torch.ops.rondo.all_to_all_(swapped, own, name)
    return total + 1, largest, told, block, whole, swapped


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_operators(group, device, rank, size, is_compiled):
    inputs = torch.arange(2.0 * size * size, device=device).view(size, -1)
    compiled = torch.compile(exchange, backend="aot_eager", fullgraph=True)
    results = (compiled if is_compiled else exchange)(inputs[rank], size, group.group_name)
    own_columns = inputs[:, 2 * rank : 2 * rank + 2]
    expected = (
        inputs.sum(0) + 1,
        inputs[-1],
        inputs[1],
        own_columns.sum(0),
        inputs.flatten(),
        own_columns.flatten(),
    )
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_an_operator_follows_queued_work_and_takes_views(device, rank, size):
    whole = torch.ones(4, 4, device=device)
    time.sleep(0.05 * rank)  # so that rank 0's work is pending
    dist.all_reduce(whole[:, :2], async_op=True)
    torch.ops.rondo.all_reduce_(whole)
    torch.ops.rondo.all_reduce_(whole[:, 1::2])
    assert whole[3].tolist() == [size**2, size**3, size, size**2]


def test_modes_and_the_profiler_see_an_operator(device, size):
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, _, arguments=(), keywords=None):
            seen.append(str(function))
            return function(*arguments, **keywords or {})

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    tensor = torch.ones(1, device=device)
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    for context in (Functions(), Operators(), profile, torch.inference_mode()):
        with context:
            torch.ops.rondo.all_reduce_(tensor)
    torch.ops.rondo.all_reduce_(tensor, op="sum")
    assert seen == ["rondo.all_reduce_", "rondo.all_reduce_.default"]
    assert [event.name for event in profile.events()].count("rondo:all_reduce") == 1
    assert tensor.item() == size**5


def test_an_operator_names_a_bad_argument(device):
    with pytest.raises(RuntimeError, match='no operator "mean"'):
        torch.ops.rondo.all_reduce_(torch.ones(1), "mean")
    with pytest.raises(RuntimeError, match="Expected a value of type 'str'"):
        torch.ops.rondo.all_reduce_(torch.ones(1), dist.ReduceOp.SUM)
    with pytest.raises(RuntimeError, match="nonesuch"):
        torch.ops.rondo.all_reduce_(torch.ones(1), "sum", "nonesuch")
