"""`rondo check`, on the host and on simulated GPUs. faulty_calls.c adds the faults."""

import contextlib
import os
import re
import select
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import pytest

TIME_LIMIT = 120
# Small, and with time to spare on a busy machine.
CHECK = ["check", "--max-bytes", "64K", "--time-limit", "100"]
STAGES = ["start", "pairs", "hashes", "speed", "kill"]
# By the number of ranks. Nothing else may change them.
HASHES = {2: "206b2c672625440d", 4: "15cbc5d27e5066ec"}
ON_HOST = {"RONDO_DEVICE": "host"}


def processes_with(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark.encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def run(*words, env=None, meanwhile=None):
    """Gives the exit status and the report, and sees that no process is left."""
    mark = uuid.uuid4().hex
    with subprocess.Popen(
        list(map(str, words)),
        env={**os.environ, "TEST_MARK": mark, **(env or {})},
        stdout=subprocess.PIPE,
        bufsize=0,
    ) as process:
        try:
            start = meanwhile(process) if meanwhile else b""
            report = start + process.communicate(timeout=TIME_LIMIT)[0]
            assert processes_with(mark) == []
        finally:
            process.kill()
    return process.returncode, report.decode()


def stages_of(report):
    return re.findall(r"^(\w+) +(passed|FAILED) ", report, re.MULTILINE)


def verdict_of(report):
    assert report.count("Verdict: ") == 1, report
    return report.splitlines()[-1]


def passes(*words, ranks, env=None):
    status, report = run(*words, env=env)
    assert verdict_of(report).startswith("Verdict: PASSED"), report
    assert status == 0
    assert stages_of(report) == [(stage, "passed") for stage in STAGES]
    assert f" {ranks} ranks on " in report
    assert f" hash {HASHES[ranks]}\n" in report
    return report


def fails_at(stage, *words, **options):
    status, report = run(*words, **options)
    assert verdict_of(report).startswith(f"Verdict: FAILED at {stage}: "), report
    assert status != 0
    return verdict_of(report)


@pytest.fixture(scope="session")
def command(build_dir):
    """The build of the command that runs on the simulator, and takes TEST_FAULT."""
    path = build_dir / "tests/sim_command"
    if not (build_dir / "bin/rondo-sim").exists():
        pytest.skip("this build has no simulator")
    return path


@pytest.fixture(scope="session")
def sim(build_dir, command):
    return build_dir / "bin/rondo-sim"


def test_host_ranks_pass_and_the_report_keeps_the_secret(rondo_path, rondo):
    secret = uuid.uuid4().hex
    env = {**ON_HOST, "RONDO_SECRET": secret, "RONDO_WARN_AFTER": "70", "RONDO_TIMEOUTT": "1"}
    report = passes(rondo_path, *CHECK, ranks=2, env=env)
    assert "no GPU was tried" in verdict_of(report)
    assert "SHM: 1 pair " in report
    assert rondo("version").stdout.capitalize() in report
    assert "RONDO_WARN_AFTER=70" in report
    assert secret not in report
    warnings = report[report.index("Warnings:") :].splitlines()[1:-2]
    assert len(warnings) == 1
    assert warnings[0].startswith("  rank 0 and 1 more: RONDO_TIMEOUTT ")


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_under_mpirun_each_process_is_a_rank(rondo_path):
    for_open_mpi = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }
    passes("mpirun", "-n", 2, rondo_path, *CHECK, ranks=2, env={**ON_HOST, **for_open_mpi})


@pytest.mark.parametrize(
    ("machine", "ranks", "expected"),
    [
        ("--gpus 2 --links pcie", 2, ["with a GPU each", "PCI: 1 pair ", "Warnings: none"]),
        ("--gpus 4 --no-peer 0,3", 4, ["NV: 5 pairs ", "   3 HOST ", "for 1 pair, because "]),
        ("--gpus 1", 2, ["sharing 1 GPU\n", "GPU: 1 pair ", "killed during an all_reduce"]),
        ("--gpus 1 --mps", 2, ["sharing 1 GPU, under MPS", "killed while idle"]),
    ],
)
def test_a_good_machine_passes(sim, command, machine, ranks, expected):
    report = passes(sim, *machine.split(), command, *CHECK, ranks=ranks)
    assert [text for text in [*expected, "found 0xFF"] if text not in report] == [], report


def test_a_pair_that_drops_writes_passes_with_a_warning(sim, command):
    report = passes(sim, "--links", "pcie", "--drops", "0,1", command, *CHECK, ranks=2)
    assert "HOST: 1 pair " in report
    assert "IOMMU" in report[report.index("Warnings:") :]


def test_two_hosts_under_a_launcher(sim, rondo_path, command):
    on_its_host = ["sh", "-c", 'NCCL_HOSTID=node$((RANK / 2)) exec "$@"', "sh"]
    report = passes(sim, rondo_path, "run", "-n", 4, *on_its_host, command, *CHECK, ranks=4)
    assert "4 ranks on 2 hosts, with a GPU each" in report
    assert "NV: 2 pairs " in report
    assert "TCP: 4 pairs " in report


def test_a_rank_without_a_gpu_fails(sim, rondo_path, command):
    hidden = ["sh", "-c", '[ $RANK = 0 ] || export CUDA_VISIBLE_DEVICES=; exec "$@"', "sh"]
    verdict = fails_at("start", sim, rondo_path, "run", "-n", 2, *hidden, command, *CHECK)
    assert re.search(r"rank 1 .* sees no GPU", verdict)


def test_an_output_that_is_not_filled_fails(sim, command):
    verdict = fails_at("kill", sim, command, *CHECK, env={"TEST_FAULT": "no_fill"})
    assert "is not 0xFF" in verdict


def test_too_little_gpu_memory_fails(sim, command):
    verdict = fails_at("start", sim, "--memory", "64K", command, *CHECK)
    assert "out of memory" in verdict


def test_lost_data_names_its_pair(sim, command):
    env = {"TEST_FAULT": "lost_data"}
    verdict = fails_at("pairs", sim, "--gpus", 3, command, *CHECK, env=env)
    assert re.search(r": rank 2 \(.*GPU 2\).* with rank 1 \(.*GPU 1\): wrong result", verdict)


def test_a_crash_under_a_launcher_is_reported(rondo_path, command):
    env = {**ON_HOST, "TEST_FAULT": "crash"}
    verdict = fails_at("pairs", rondo_path, "run", "-n", 4, command, *CHECK, env=env)
    assert re.search(r": rank 2 .* with rank 1 .* ended by signal 9", verdict)


def test_a_hang_names_its_pair(command):
    env = {**ON_HOST, "TEST_FAULT": "hang"}
    verdict = fails_at("pairs", command, *CHECK, "-n", 3, "--time-limit", 20, env=env)
    assert re.search(r": rank 2 .* with rank 1 .* had not finished", verdict)


def test_a_sum_in_another_order_fails(command):
    env = {**ON_HOST, "TEST_FAULT": "wrong_order"}
    verdict = fails_at("hashes", command, *CHECK, "-n", 3, env=env)
    assert re.search(r"of float\d+ \(sum\).*: wrong result", verdict)


def test_an_error_that_names_another_rank_fails(command):
    """Four ranks in reverse give the same sums, but the victim has another number."""
    env = {**ON_HOST, "TEST_FAULT": "wrong_order"}
    verdict = fails_at("kill", command, *CHECK, "-n", 4, env=env)
    assert "does not name the death of rank 3" in verdict


def test_a_rank_that_never_comes_is_named(rondo_path):
    env = {**ON_HOST, "RANK": "0", "WORLD_SIZE": "2", "RONDO_SECRET": uuid.uuid4().hex}
    verdict = fails_at("start", rondo_path, "check", "--time-limit", 8, env=env)
    assert "waiting for rank 1" in verdict


def test_an_interrupted_check_gives_a_verdict(command):
    def interrupt(process):
        start = b""
        while b"start   passed" not in start:
            assert select.select([process.stdout], [], [], TIME_LIMIT)[0]
            piece = process.stdout.read(4096)
            assert piece
            start += piece
        process.send_signal(signal.SIGTERM)
        return start

    env = {**ON_HOST, "TEST_FAULT": "hang"}
    status, report = run(command, *CHECK, "-n", 3, env=env, meanwhile=interrupt)
    assert status == 1
    assert verdict_of(report).startswith("Verdict: FAILED")


def test_a_bad_setting_is_the_verdict(rondo_path):
    assert "RONDO_TIMEOUT" in fails_at("start", rondo_path, *CHECK, env={"RONDO_TIMEOUT": "soon"})


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["-n", 1], {}, "-n must be"),
        (["--max-bytes", "1K"], {}, "--max-bytes must be"),
        (["--time-limit", 0], {}, "--time-limit must be"),
        (["now"], {}, "'now'"),
        (["-n", 2], {"RANK": "0", "WORLD_SIZE": "2"}, "a launcher has started 2 ranks"),
    ],
)
def test_a_bad_command_line_is_refused(rondo, arguments, env, cause):
    result = rondo("check", *arguments, env=env)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
