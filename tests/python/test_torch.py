"""The backend "rondo" under torchrun."""

import os
import re
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
FOR_ANY_SIZE = ("torch_calls", "torch_models", "torch_failures")
FILES = {
    2: ("torch_tools", *FOR_ANY_SIZE),
    3: ("torch_transfers", "torch_mixed", *FOR_ANY_SIZE, "torch_groups"),
}

pytestmark = pytest.mark.usefixtures("built_backend")


def on_one_host(size):
    return [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={size}"]


@pytest.mark.parametrize("size", [2, 3])
def test_on_cpus(run, cases, size):
    run([*on_one_host(size), *cases(*FILES[size])])


def test_pytorch_s_own_suite(need, run):
    need("expecttest")
    output = run([sys.executable, HERE / "pytorch_suite.py"], RONDO_REPLACE_GLOO="1", seconds=900)
    assert int(re.search(r"^(\d+) passed", output, re.M)[1]) >= 90


def test_across_two_namespaces(run, cases, two_hosts):
    meeting = ["--nnodes=2", f"--master-addr={two_hosts[0].address}", "--master-port=29500"]
    commands = [
        [*host.enter, *TORCHRUN, *meeting, f"--node-rank={index}", f"--nproc-per-node={2 - index}"]
        for index, host in enumerate(two_hosts)
    ]
    arguments = cases("torch_calls", "torch_transfers", "torch_models")
    run(*([*command, *arguments] for command in commands), NCCL_SOCKET_IFNAME="eth0")


@pytest.mark.parametrize("size", [2, 3])
def test_with_cuda_tensors(gpu, run, cases, size):
    run([*on_one_host(size), *cases("torch_cuda", *FILES[size])], TEST_DEVICE="cuda")


@pytest.mark.skipif(not os.environ.get("TEST_LONG"), reason="slow: set TEST_LONG=1")
def test_with_cuda_tensors_on_the_simulator(build_dir, rondo_run, run, cases, tmp_path):
    from ranks import simulated_cuda

    if simulated_cuda.torch.version.cuda or not (build_dir / "bin/rondo-sim").exists():
        pytest.skip("it needs the simulator, and a PyTorch that was built without CUDA")
    simulated_cuda.build(build_dir / "tests/sim/libcuda.so.1", tmp_path / "cuda.so")
    files = cases("torch_cuda", "torch_calls", "torch_tools", "torch_groups", "torch_failures")
    # The simulated device has no sparse tensors, and PyTorch takes it for no accelerator.
    chosen = ["-k", "not sparse and not made_again"]
    variables = {"TEST_DEVICE": "cuda", "TEST_SIMULATED_CUDA": str(tmp_path / "cuda.so")}
    for size in (2, 3):
        machine = [build_dir / "bin/rondo-sim", "--gpus", str(size), "--delays", "1"]
        run([*machine, *rondo_run(size), *files, *chosen], **variables)


def test_nothing_runs_behind_a_failed_cuda_operation(gpu, run):
    program = """if True:
        import os, pytest, torch, torch.distributed as dist
        from datetime import timedelta
        dist.init_process_group("rondo")
        group = dist.new_group()
        tensor, consumed = torch.ones(4, device="cuda"), torch.zeros(4, pin_memory=True)
        dist.all_reduce(tensor, group=group)
        torch.cuda.synchronize()
        group.set_timeout(timedelta(seconds=0.3))
        if dist.get_rank() == 0:
            dist.all_reduce(tensor, group=group)
            consumed.copy_(tensor, non_blocking=True)
            with pytest.raises(RuntimeError, match="device-side assert"):
                torch.cuda.synchronize()
            assert not consumed.any()
        dist.barrier()
        os._exit(0)
    """
    output = run([*on_one_host(2), "--no-python", sys.executable, "-c", program])
    assert re.search(r"fails the CUDA context.*rank 1.*has not called", output)


def test_importing_torch_registers_the_backend_and_loads_no_more(run):
    program = """if True:
        import sys
        import torch.distributed as dist
        assert "rondo" in dist.Backend.backend_list
        assert "rondo" not in sys.modules
    """
    run([sys.executable, "-c", program])


def test_the_analyser_finds_the_communication_in_a_profile_of_ddp(run, rondo_path, tmp_path):
    program = """if True:
        import sys, torch, torch.distributed as dist
        dist.init_process_group("rondo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64, bias=False))
        path = f"{sys.argv[1]}/{dist.get_rank()}.json"
        with torch.profiler.profile(
            record_shapes=True,
            schedule=torch.profiler.schedule(wait=0, warmup=2, active=3, repeat=1),
            on_trace_ready=lambda profile: profile.export_chrome_trace(path),
        ) as profile:
            for _ in range(5):
                model(torch.ones(64)).sum().backward()
                profile.step()
        dist.destroy_process_group()
    """
    run([*on_one_host(2), "--no-python", sys.executable, "-c", program, tmp_path])
    report = run([rondo_path, "analyze", tmp_path / "0.json", tmp_path / "1.json"])
    steps = re.findall(r"^  (\d) +[\d.]+ +([\d.]+) .*% +(\d+) +0$", report, re.M)
    assert [(step, calls) for step, _, calls in steps] == 2 * [("2", "1"), ("3", "1"), ("4", "1")]
    assert all(float(communication) > 0 for _, communication, _ in steps)
    assert re.search(r"all_reduce +16\.0 KiB +2 +6 ", report)


def test_the_benchmark_compares_every_part(run):
    script = HERE.parents[1] / "bench/beside_gloo.py"
    flags = ["--sizes", "8", "--rounds", "1", "--seconds", "0"]
    output = run([*on_one_host(2), script, *flags], GLOO_SOCKET_IFNAME="lo")
    rows = re.findall(r"^(\S.*?) +[\d.]+ +[\d.]+ +[\d.]+x", output, re.M)
    assert rows == ["all-reduce of 8 B", "DDP step", "decoded token"]


def test_the_benchmark_of_a_call_s_cost_has_every_row(run):
    flags = ["--sizes", "1024", "--rounds", "1", "--seconds", "0", "--without-deepspeed"]
    output = run([*on_one_host(1), HERE.parents[1] / "bench/call_cost.py", *flags])
    rows = re.findall(r"^(\d+) B of (\w+) +[\d.]+", output, re.M)
    assert rows == [("8", "float32"), *2 * [("1024", "float32")], ("1024", "bfloat16")]
