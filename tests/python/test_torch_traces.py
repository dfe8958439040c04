"""`rondo analyze` on what real PyTorch jobs record."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("built_backend")

STEPS = 4
PAUSE = 0.05


@pytest.fixture
def job(fork, rondo_path, tmp_path):
    """Runs a function on two ranks, and gives the report on the folder that they fill."""
    # Optimizers import this, and the children need not each do so.
    pytest.importorskip("torch._dynamo")

    def run(function, *arguments):
        folder = tmp_path / "traces"
        folder.mkdir()
        ranks = [
            fork(join, rank, tmp_path, function, *arguments, RONDO_TRACE=folder) for rank in (0, 1)
        ]
        for rank in ranks:
            rank.output()
        command = [rondo_path, "analyze", "--format", "json", folder]
        return json.loads(subprocess.check_output(command, timeout=60))

    return run


def join(rank, folder, function, *arguments):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    os.chdir(folder)
    dist.init_process_group("rondo", f"file://{folder}/store", rank=rank, world_size=2)
    function(rank, *arguments)
    dist.destroy_process_group()


def ddp(rank):
    import torch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    return model, lambda: model(torch.ones(8)).sum().backward()


def fsdp(rank):
    import torch
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(torch.nn.Linear(8, 8))
    return model, lambda: model(torch.ones(8)).sum().backward()


def pipeline(rank):
    import torch
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model = torch.nn.Linear(8, 8)
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    batch = torch.ones(4, 8)
    return model, lambda: schedule.step(batch) if rank == 0 else schedule.step(target=batch)


def train(rank, make, has_optimizers):
    import torch

    model, find_gradients = make(rank)
    # With one for each parameter, an iteration steps two.
    optimizers = [torch.optim.SGD([each], lr=0.01) for each in model.parameters()]
    for _ in range(STEPS):
        time.sleep(PAUSE)
        find_gradients()
        for optimizer in optimizers * has_optimizers:
            optimizer.step()


@pytest.mark.parametrize(
    ("make", "has_optimizers", "calls"),
    [(ddp, True, 1), (ddp, False, 1), (fsdp, True, 2), (pipeline, True, 8)],
)
def test_steps_are_found_with_no_marks(job, make, has_optimizers, calls):
    report = job(train, make, has_optimizers)
    assert len(report["ranks"]) == 2
    for rank in report["ranks"]:
        assert [step["step"] for step in rank["steps"]] == [str(n) for n in range(STEPS)]
        assert rank["all"]["computation_ns"] == 0
        # DDP arranges its buckets anew in the second step.
        for step in rank["steps"][2:]:
            assert step["cpu_communication_calls"] == calls
            assert step["step_ns"] >= PAUSE * 1e9


def train_with_marks(rank):
    import rondo

    _, find_gradients = ddp(rank)
    with rondo.trace.step(7):
        find_gradients()
        find_gradients()


def test_the_user_s_marks_win(job):
    assert [step["step"] for step in job(train_with_marks)["ranks"][0]["steps"]] == ["7"]


def profile_in_cycles(rank, records_shapes):
    import torch
    import torch.distributed as dist

    alone = [dist.new_group([each]) for each in range(2)][rank]
    with torch.profiler.profile(
        record_shapes=records_shapes,
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=2),
        on_trace_ready=torch.profiler.tensorboard_trace_handler("traces"),
    ) as profile:
        for _ in range(6):
            dist.all_reduce(torch.ones(3), group=alone)
            dist.all_reduce(torch.ones(5))
            dist.send(torch.ones(7), 1) if rank == 0 else dist.recv(torch.ones(7), 0)
            profile.step()


@pytest.mark.parametrize("records_shapes", [False, True])
def test_a_profile_in_cycles_beside_a_trace(job, tmp_path, records_shapes):
    report = job(profile_in_cycles, records_shapes)
    for rank in report["ranks"]:
        assert rank["format"] == "kineto"
        assert [step["step"] for step in rank["steps"]] == ["1", "2", "4", "5"]
    rows = {(r["kind"], r["bytes"], r["group_size"], r["calls"]) for r in report["collectives"]}
    assert rows == {
        ("all_reduce", 12, 1, 8),
        ("all_reduce", 20, 2, 8),
        ("send", 28, 2, 4),
        ("recv", 28, 2, 4),
    }
    assert any("two profilers" in warning for warning in report["warnings"])
    peers = {
        (trace["distributedInfo"]["rank"], key, event["args"][key])
        for trace in (json.loads(path.read_text()) for path in tmp_path.glob("*/*.pt.trace.json"))
        for event in trace["traceEvents"]
        for key in {"Src Rank", "Dst Rank"} & event.get("args", {}).keys()
    }
    assert peers == {(0, "Dst Rank", 1), (1, "Src Rank", 0)}


@pytest.mark.skipif(not os.environ.get("TEST_LONG"), reason="slow: set TEST_LONG=1")
def test_the_rank_is_named_in_planted_hangs(run, rondo_path):
    script = Path(__file__).resolve().parents[2] / "bench" / "hangs.py"
    assert "20 of 20" in run([sys.executable, script, "--rondo", rondo_path])
