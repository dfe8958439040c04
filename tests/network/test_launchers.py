"""Jobs start from what launchers put in the environment. NCCL_HOSTID makes two hosts of one."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).resolve().parents[2] / "examples" / "launch"
FOUR_RANKS = "4 ranks have the sum 10\n"
TIME_LIMIT = 120


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Jobs on several hosts keep a key there."""
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def program(build_dir):
    return build_dir / "examples" / "launched"


def free_port():
    """The port before it is free too, for torchrun."""
    while True:
        with socket.socket() as one, socket.socket() as other:
            one.bind(("127.0.0.1", 0))
            port = one.getsockname()[1]
            try:
                other.bind(("127.0.0.1", port - 1))
            except OSError:
                continue
            return port


def run_all(commands_and_variables):
    processes = [
        subprocess.Popen(
            command,
            env={**os.environ, "RONDO_LOG": "info", **{k: str(v) for k, v in variables.items()}},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for command, variables in commands_and_variables
    ]
    try:
        outputs = [process.communicate(timeout=TIME_LIMIT) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return "".join(out for out, _ in outputs), "".join(errors for _, errors in outputs)


def torchrun(hosts, port):
    return "RANK", {
        "WORLD_SIZE": 4,
        "LOCAL_WORLD_SIZE": 4 // hosts,
        "MASTER_ADDR": "127.0.0.1" if hosts > 1 else "not-needed.invalid",
        "MASTER_PORT": port - 1,
    }


def open_mpi(hosts, port):
    return "OMPI_COMM_WORLD_RANK", {
        "OMPI_COMM_WORLD_SIZE": 4,
        "OMPI_COMM_WORLD_LOCAL_SIZE": 4 // hosts,
        "PMIX_NAMESPACE": f"job-{port}",
        "RONDO_ROOT": f"127.0.0.1:{port}" if hosts > 1 else "",
    }


def mpich(hosts, port):
    return "PMI_RANK", {
        "PMI_SIZE": 4,
        "MPI_LOCALNRANKS": 4 // hosts,
        "RONDO_ROOT": f"127.0.0.1:{port}" if hosts > 1 else "",
    }


def slurm(hosts, port):
    return "SLURM_PROCID", {
        "SLURM_STEP_NUM_TASKS": 4,
        "SLURM_STEP_NUM_NODES": hosts,
        "SLURM_STEP_NODELIST": "127.0.0.[1-2,7],other",
        "SLURM_JOB_ID": port,
        "SLURM_STEP_ID": 0,
    }


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("launcher", [torchrun, open_mpi, mpich, slurm])
def test_each_launchers_variables(program, launcher, hosts):
    rank_name, common = launcher(hosts, free_port())
    output, log = run_all(
        ([program], {**common, rank_name: rank, "NCCL_HOSTID": rank // 2 if hosts > 1 else ""})
        for rank in range(4)
    )
    assert output == FOUR_RANKS, log
    assert log.count("reaches the others over TCP") == (4 if hosts > 1 else 0)


def test_hosts_may_count_torchruns_restarts_differently(program):
    rank_name, common = torchrun(2, free_port())
    common["RONDO_INIT_TIMEOUT"] = 60
    on_host = [{"NCCL_HOSTID": host, "TORCHELASTIC_RESTART_COUNT": host} for host in range(2)]
    output, log = run_all(
        ([program], {**common, **on_host[rank // 2], rank_name: rank}) for rank in range(4)
    )
    assert output == FOUR_RANKS, log


def test_rondo_run(rondo, program):
    assert rondo("run", "-n", 4, program).stdout == FOUR_RANKS


def test_rondo_run_makes_a_new_secret_that_is_never_shown(rondo):
    first, second = (rondo("run", "-n", 1, "printenv", "RONDO_SECRET").stdout for _ in range(2))
    assert len(first.strip()) == 32
    assert first != second
    shown = rondo("info", env={"RONDO_SECRET": "open-sesame"}).stdout
    assert "RONDO_SECRET" in shown
    assert "open-sesame" not in shown


@pytest.mark.parametrize(
    ("script", "needs"), [("mpich.sh", "mpiexec.hydra"), ("open_mpi.sh", "ompi_info")]
)
def test_real_mpi_launchers(program, script, needs):
    if not shutil.which(needs):
        pytest.skip(f"it needs {needs}")
    variables = {
        "PORT": free_port(),
        "NCCL_SHM_DISABLE": 1,
        "HYDRA_LAUNCHER": "fork",
        "OMPI_ALLOW_RUN_AS_ROOT": 1,
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",  # its name from Open MPI 5 on
    }
    output, log = run_all([([SCRIPTS / script, "127.0.0.1:4", program], variables)])
    assert output == FOUR_RANKS, log
    assert log.count("reaches the others over TCP") == 4


def test_real_torchrun(program):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if not shutil.which("torchrun", path=path):
        pytest.skip("it needs torchrun")
    port = free_port() - 1
    output, log = run_all(
        (
            [SCRIPTS / "torchrun.sh", "127.0.0.1", str(host), program],
            {"PATH": path, "PORT": port, "NCCL_HOSTID": host},
        )
        for host in range(2)
    )
    assert output == FOUR_RANKS, log


@pytest.mark.parametrize(
    ("variables", "part"),
    [
        ({"RANK": "one", "WORLD_SIZE": 2}, 'RANK is "one"'),
        ({"RANK": 2, "WORLD_SIZE": 2}, "RANK is 2, but WORLD_SIZE is 2"),
        ({"PMI_RANK": 0, "PMI_SIZE": 2, "MPI_LOCALNRANKS": 1}, "set RONDO_ROOT"),
        ({"RANK": 0, "WORLD_SIZE": 2, "RONDO_ROOT": "127.0.0.1:99999"}, "RONDO_ROOT gives"),
        ({"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}, "MASTER_PORT is"),
    ],
)
def test_a_bad_environment_is_named(program, variables, part):
    output, log = run_all([([program], variables)])
    assert not output
    assert part in log
