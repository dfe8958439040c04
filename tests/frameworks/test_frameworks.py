"""PyTorch, JAX and CuPy, unmodified, over the drop-in. The programs are in programs/."""

import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import Job, run_job
from programs.scenarios import EXIT, gpu_count

TORCH_SCENARIOS = [
    "ddp",
    "reducing_collectives",
    "moving_collectives",
    "premul_sum",
    "fsdp2",
    "tensor_parallel",
    "uneven_all_to_all",
    "pipeline_batched",
    "pipeline_unbatched",
    "subgroups",
    "freed_and_reused_memory",
    "captured_graph",
]

JOBS = [
    Job("torch_2_lazy", "torch", 2, TORCH_SCENARIOS),
    Job("torch_4_eager", "torch", 4, TORCH_SCENARIOS, {"EAGER_INIT": "1"}),
    Job("torch_2_hosts", "torch", 2, TORCH_SCENARIOS, {"HOST_PER_RANK": "1"}),
    Job(
        "torch_2_expandable",
        "torch",
        2,
        ["segments_are_expandable", "ddp", "uneven_all_to_all", "freed_and_reused_memory"],
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    ),
    Job(
        "torch_3_nonblocking",
        "torch",
        3,
        ["ddp", "subgroups", "pipeline_unbatched"],
        {"TORCH_NCCL_USE_COMM_NONBLOCKING": "1"},
    ),
    Job(
        "jax_2",
        "jax",
        2,
        ["psum", "psum_scatter", "all_gather", "all_to_all", "ppermute"],
        {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    ),
    Job(
        "cupy_3",
        "cupy",
        3,
        [
            "reducing_collectives",
            "moving_collectives",
            "send_and_receive",
            "split",
            "one_thread_drives_every_rank",
        ],
    ),
]


def reason_to_skip(job):
    if gpu_count() == 0:
        return "there is no GPU"
    if not importlib.util.find_spec(job.framework):
        return f"{job.framework} is not installed"
    return None


@pytest.fixture(scope="module")
def running(request, build_dir, tmp_path_factory):
    """Starts the jobs of the selected tests side by side, and maps their names to futures."""
    selected = [
        item.callspec.params for item in request.session.items if item.module is request.module
    ]
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as pool:
        futures = {}
        for job in JOBS:
            stages = [params["stage"] for params in selected if params["job"] is job]
            if stages and not reason_to_skip(job):
                folder = tmp_path_factory.mktemp(job.name, numbered=False)
                futures[job.name] = pool.submit(
                    run_job, build_dir / "bin/rondo", job, stages, folder
                )
        yield futures


@pytest.mark.parametrize(
    ("job", "stage"),
    [
        pytest.param(job, stage, id=f"{job.name}-{stage}")
        for job in JOBS
        for stage in [*job.scenarios, EXIT]
    ],
)
def test_framework(running, job, stage):
    if reason := reason_to_skip(job):
        pytest.skip(reason)
    failures = running[job.name].result()
    if stage in failures:
        pytest.fail(failures[stage], pytrace=False)
