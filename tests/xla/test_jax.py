"""JAX on CPUs, over `rondo run --jax-cpu`. Starting JAX is slow, so a job runs many scenarios."""

import importlib.util
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
long = pytest.mark.skipif(not os.environ.get("TEST_LONG"), reason="it needs TEST_LONG=1")

ROOT = Path(__file__).resolve().parents[2]
SCENARIOS = [sys.executable, Path(__file__).with_name("scenarios.py")]
JOB_SECONDS = 300
MODEL = "model_matches_one_process"
HEALTHY = [
    "some_processes_alone",
    "one_group_from_two_meshes",
    MODEL,
    "every_type_has_the_contracts_bits",
    "float16_in_a_loop_and_from_the_partitioner",
    "groups_in_any_order",
    "resharding",
    "a_branch_that_some_take",
    "collectives_beside_a_loop",
    "computations_in_flight",
    "counts_that_xla_gets_wrong_are_refused",
    "a_result_that_only_one_awaits",
]


@contextmanager
def started(folder, *commands, **variables):
    """The commands write to `folder`/log. Whatever is left of them afterwards is killed."""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **variables}
    with (folder / "log").open("a") as log, ExitStack() as stack:
        options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log}
        processes = [
            stack.enter_context(subprocess.Popen(command, start_new_session=True, **options))
            for command in commands
        ]
        try:
            yield processes
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            print((folder / "log").read_text())


def run(folder, *commands, **variables):
    with started(folder, *commands, **variables) as processes:
        statuses = [process.wait(JOB_SECONDS) for process in processes]
    return statuses, (folder / "log").read_text()


def passes(log, scenario):
    return len(re.findall(rf"^process \d: passed {scenario}$", log, re.MULTILINE))


def errors(log):
    """Each process's exception, in the processes' order."""
    return [
        text for _, text in sorted(re.findall(r"^process (\d): raised (.*)", log, re.MULTILINE))
    ]


@pytest.fixture(scope="module")
def launch(rondo_path):
    def command(size, *scenarios):
        return [
            rondo_path,
            "run",
            "-n",
            str(size),
            "--jax-cpu",
            "--grace",
            "60",
            *SCENARIOS,
            *scenarios,
        ]

    return command


@pytest.fixture(scope="module")
def one_host(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_host")
    statuses, log = run(folder, launch(4, *HEALTHY), RONDO_TRACE=str(folder / "traces"))
    assert statuses == [0], log
    assert not re.search("Rondo (warning|error)", log), log
    return log, folder / "traces"


@pytest.mark.parametrize("scenario", HEALTHY)
def test_on_one_host(one_host, scenario):
    log, _ = one_host
    assert passes(log, scenario) == 4, log


def test_the_calls_are_traced(one_host, rondo):
    _, traces = one_host
    assert len(list(traces.glob("*.json"))) == 4
    for path in traces.glob("*.json"):
        events = json.loads(path.read_text())["traceEvents"]
        operations = {event["name"] for event in events}
        assert {"all_reduce", "all_gather", "reduce_scatter", "send", "recv"} <= operations
    assert rondo("analyze", traces).returncode == 0


def test_on_two_hosts_with_no_launcher_and_a_death(rondo_path, two_hosts, tmp_path):
    """Each host has a row of the mesh."""
    job = [rondo_path, "run", "--jax-cpu", *SCENARIOS, MODEL, "the_last_is_killed"]
    commands = [
        [*host.enter, "env", f"PROCESS={process}", f"NCCL_HOSTID={host.address}", *job]
        for process, host in enumerate(two_hosts[row] for row in (0, 0, 1, 1))
    ]
    variables = {"NCCL_SOCKET_IFNAME": "eth0", "RONDO_LOG": "info"}
    address = f"{two_hosts[0].address}:29500"
    _, log = run(tmp_path, *commands, JAX_COORDINATOR_ADDRESS=address, **variables)
    assert passes(log, MODEL) == 4
    assert "reaches the others over TCP" in log
    assert ["(rank 3 of the job) died" in text for text in errors(log)] == [True] * 3


def test_two_devices_in_a_process_and_a_mismatch(launch, tmp_path):
    scenarios = HEALTHY[:-1] if os.environ.get("TEST_LONG") else HEALTHY[:3]
    command = launch(2, *scenarios, "the_last_has_another_shape")
    _, log = run(tmp_path, command, JAX_NUM_CPU_DEVICES="2")
    assert [passes(log, scenario) for scenario in scenarios] == [2] * len(scenarios)
    assert len(errors(log)) == 2
    for text in errors(log):
        assert re.search(r"rank 1 \(host [^)]*\) called all_reduce of 28 float32", text)


def test_status_shows_who_is_awaited(rondo_path, rondo, tmp_path):
    program = """if True:
        import os, signal, jax
        from jax.experimental.multihost_utils import sync_global_devices
        jax.distributed.initialize(coordinator_bind_address=os.environ["JAX_COORDINATOR_ADDRESS"])
        sync_global_devices("first")
        if jax.process_index() == 1:
            print("pausing", os.getpid(), flush=True)
            signal.pause()
        sync_global_devices("second")
    """
    command = [rondo_path, "run", "-n", "2", "--jax-cpu", sys.executable, "-c", program]
    deadline = time.monotonic() + JOB_SECONDS
    shown = ""
    with started(tmp_path, command) as (launcher,):
        while not re.search(r"all_gather.*for rank 1", shown):
            assert time.monotonic() < deadline and launcher.poll() is None, shown
            time.sleep(0.2)
            if "pausing" in (tmp_path / "log").read_text():
                shown = rondo("status", launcher.pid).stdout
    assert "devices 0," in shown


def test_a_lost_plugin_is_named(rondo_path, tmp_path):
    command = [rondo_path, "run", "-n", "1", "--jax-cpu", "env", "PYTHONPATH=", *SCENARIOS]
    _, log = run(tmp_path, [*command, "without_the_plugin"], JAX_NUM_CPU_DEVICES="4")
    (text,) = errors(log)
    assert "JAX has not loaded Rondo's plugin" in text


@long
@pytest.mark.parametrize(
    ("scenario", "reports", "part"),
    [
        ("the_last_is_killed", 3, "died"),
        ("the_last_is_killed_before_a_new_group", 3, "died"),
        ("the_last_has_another_shape", 4, "28"),
        ("the_last_skips_a_new_group", 4, "different computations"),
        ("the_last_skips_and_exits", 3, "left"),
    ],
)
def test_a_failure_names_its_rank(launch, tmp_path, scenario, reports, part):
    _, log = run(tmp_path, launch(4, scenario))
    assert [part in text and "rank 3" in text for text in errors(log)] == [True] * reports


@long
def test_the_example(rondo_path, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        rondo_path,
        "run",
        "-n",
        "4",
        "--jax-cpu",
        sys.executable,
        ROOT / "examples/jax_mesh.py",
    ]
    variables = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    statuses, log = run(tmp_path, command, **variables)
    losses = [float(loss) for loss in re.findall(r"^step \d+: loss (.*)", log, re.MULTILINE)]
    assert statuses == [0]
    assert len(losses) == 5 and losses == sorted(losses, reverse=True)
