import json
import os
import re
import subprocess

import pytest

COLLECTIVES = [
    "all_reduce",
    "reduce_scatter",
    "reduce",
    "all_gather",
    "broadcast",
    "gather",
    "scatter",
    "all_to_all",
    "barrier",
]


@pytest.fixture
def plan(rondo):
    """Runs `rondo plan` with no inherited choice of algorithm, and expects it to succeed."""

    def run(arguments, **settings):
        env = {"RONDO_ALGO": "", "NCCL_ALGO": "", **settings}
        result = rondo("plan", *arguments.split(), env=env)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def steps(output):
    return re.findall(r"^ +\d+ +\d+ +\S+ +\S+ +(.*)$", output, re.MULTILINE)


def algorithm_of(output):
    return re.search(r"^algorithm: (\w+)", output, re.MULTILINE)[1]


@pytest.mark.parametrize("device", ["host", "cuda", "cuda --take-turns", "cuda --algo mapped"])
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_every_collective_is_printed_and_checked(plan, collective, device):
    output = plan(f"{collective} --ranks 3 --device {device}")
    assert re.findall(r"^rank (\d+):", output, re.MULTILINE) == ["0", "1", "2"]
    assert ("algorithm: mapped\n" in output) == ("mapped" in device and collective != "barrier")
    assert "\ncheck: passed" in output


def test_steps_and_totals_of_one_rank(plan):
    output = plan("all_reduce --ranks 2 --rank 1 --bytes 1M")
    assert "algorithm: direct\n" in output
    assert (
        "rank 1: steps 3, rounds 3, links 1, bytes sent 1048576, bytes received 1048576" in output
    )
    assert steps(output) == [
        "input[0] -> rank 0",
        "rank 0 + input[1] -> output[1], rank 0",
        "rank 0 -> output[0]",
    ]
    assert re.search(r"^estimates: one_shot [\d.]+ us, direct [\d.]+ us", output, re.MULTILINE)
    assert output.endswith("check: passed, in the contract's order\n")


def test_a_mapped_step_names_the_peers_buffers(plan):
    output = plan("reduce --ranks 2 --rank 0 --root 1 --device cuda --mapped-buffers --bytes 4M")
    assert steps(output) == ["rank 0's input[0] + rank 1's input[0] -> rank 1's output[0]"]


@pytest.mark.parametrize(
    ("arguments", "settings", "is_mapped"),
    [
        ("all_reduce --bytes 4M", {}, False),
        ("all_reduce --bytes 4M", {"RONDO_ALGO": "mapped"}, False),
        ("all_reduce --bytes 4M --mapped-buffers", {}, True),
        ("all_reduce --bytes 4095K --mapped-buffers", {}, False),
        ("all_gather --bytes 1M --mapped-buffers", {}, True),
        ("all_reduce --bytes 4M --mapped-buffers --op premul_sum", {}, False),
        ("all_reduce --bytes 4M --mapped-buffers --hosts 2", {}, False),
        ("all_reduce --bytes 4M --mapped-buffers --ranks 65", {}, False),
        ("all_reduce --bytes 4M --mapped-buffers", {"NCCL_P2P_DISABLE": "1"}, False),
        ("all_reduce --bytes 4M --mapped-buffers", {"RONDO_GPU_STAGING": "1"}, False),
    ],
)
def test_only_large_mapped_buffers_get_the_mapped_plan(plan, arguments, settings, is_mapped):
    output = plan(f"{arguments} --device cuda", **settings)
    assert (algorithm_of(output) == "mapped") == is_mapped


def test_ranks_that_take_turns_get_plans_of_few_hops(plan):
    call = "all_reduce --ranks 8 --device cuda --algo halving"
    assert algorithm_of(plan(call)) == "halving"
    assert "since nothing that is allowed" in plan(f"{call} --take-turns")
    assert plan(f"{call} --side-by-side", RONDO_GPU_WAIT="stream") == plan(f"{call} --take-turns")
    assert plan(f"{call} --take-turns", RONDO_GPU_WAIT="kernel") == plan(f"{call} --side-by-side")


@pytest.mark.parametrize(
    ("arguments", "algorithm"),
    [
        ("--bytes 1M", "direct"),
        ("--bytes 1M --side-by-side", "one_shot"),
        ("--bytes 32M --side-by-side", "direct"),
        ("--bytes 32M --take-turns", "star"),
    ],
)
def test_the_choice_depends_on_how_a_gpu_is_shared(plan, arguments, algorithm):
    assert algorithm_of(plan(f"all_reduce --ranks 4 --device cuda {arguments}")) == algorithm


@pytest.mark.parametrize("flag", ["--take-turns", "--side-by-side", "--mapped-buffers"])
def test_flags_for_gpus_need_the_device(rondo, flag):
    result = rondo("plan", "all_reduce", flag)
    assert result.returncode == 2
    assert f"{flag} needs --device cuda" in result.stderr


@pytest.mark.parametrize(("gpus", "flags"), [(3, ""), (1, "--take-turns")])
def test_it_names_the_algorithm_that_a_trace_shows(plan, build_dir, tmp_path, gpus, flags):
    sim = build_dir / "bin/rondo-sim"
    if not sim.exists():
        pytest.skip("this build has no simulator")
    job = [build_dir / "tests/sim_command", "check", "-n3", "--max-bytes=2M", "--time-limit=100"]
    env = {**os.environ, "RONDO_TRACE": str(tmp_path), "RONDO_ALGO": "", "NCCL_ALGO": ""}
    subprocess.run([sim, f"--gpus={gpus}", *job], env=env, timeout=120, check=True)
    (trace,) = tmp_path.glob("rank0-*.json")
    calls = {
        (event["name"], *(event["args"][name] for name in ("type", "op", "count", "algorithm")))
        for event in json.loads(trace.read_text())["traceEvents"]
        if event.get("cat") == "gpu_operation" and event["args"]["type"] == "float32"
    }
    assert len({call[-1] for call in calls}) > 1 or flags
    assert calls
    for kind, type_name, op, count, algorithm in calls:
        call = f"{kind} --type {type_name} --op {op} --bytes {4 * count}"
        assert algorithm_of(plan(f"{call} --ranks 3 --device cuda {flags}")) == algorithm, call


def test_partials_of_narrow_floats_are_four_bytes(plan):
    output = plan("reduce --ranks 4 --rank 2 --algo tree --type bfloat16 --bytes 100")
    assert "bytes sent 200, bytes received 100" in output


def test_late_chunks_are_short(plan):
    # Five elements make chunks of 2, 2, 1 and 0.
    output = plan("reduce --ranks 4 --algo direct --bytes 20")
    assert re.findall(r"bytes sent (\d+)", output) == ["12", "20", "20", "20"]
    assert re.findall(r"bytes received (\d+)", output) == ["36", "24", "12", "0"]


def test_a_ring_falls_back_on_a_float_sum(plan):
    assert "nothing that is allowed can serve" in plan("all_reduce --algo ring")
    output = plan("all_reduce --algo ring --op max")
    assert "algorithm: ring\n" in output
    assert output.endswith("check: passed, in its own order\n")


def test_settings_limit_the_choice(plan):
    assert "algorithm: tree\n" in plan("all_reduce", NCCL_ALGO="Tree")
    assert "algorithm: halving\n" in plan("all_reduce --algo halving", RONDO_ALGO="tree")


def test_a_malformed_setting_is_named(rondo):
    result = rondo("plan", "barrier", env={"RONDO_ALGO": "butterfly"})
    assert result.returncode == 1
    assert 'RONDO_ALGO: "butterfly"' in result.stderr


@pytest.mark.parametrize(
    ("arguments", "culprit"),
    [
        ("", "name one collective"),
        ("reduce gather", "name one collective"),
        ("scan", "'scan'"),
        ("reduce --ranks 0", "--ranks"),
        ("reduce --ranks 3 --rank 3", "--rank "),
        ("reduce --ranks 3 --root 3", "--root"),
        ("all_reduce --root 1", "has no root"),
        ("reduce --bytes 6", "multiple of 4"),
        ("reduce --algo butterfly", "'butterfly'"),
        ("reduce --device tpu", "'tpu'"),
        ("reduce --ranks 2 --hosts 3", "--hosts must be at most"),
        ("reduce --placement 2x", "'2x'"),
        ("reduce --placement 0x4", "'0x4'"),
        ("reduce --placement 3+0", "'3+0'"),
        ("reduce --placement 0,,1", "'0,,1'"),
        ("reduce --placement 4096x4096", "at most 16384 ranks"),
        ("reduce --placement 0,7", "below the number of ranks, 2, not 7"),
        ("reduce --placement 2x2 --ranks 5", "--ranks is 5, but --placement has 4"),
        ("reduce --placement 2x2 --hosts 3", "--hosts is 3, but --placement has 2"),
        ("reduce --placement interleaved", "needs --hosts"),
        ("reduce --cores", "needs a value"),
        ("reduce --colour", "--colour"),
    ],
)
def test_bad_arguments_are_named(rondo, arguments, culprit):
    result = rondo("plan", *arguments.split())
    assert result.returncode == 2
    assert culprit in result.stderr
    assert result.stdout == ""


def test_help(plan):
    assert plan("--help").startswith("usage: rondo plan")


def totals(output, table):
    """The rows of the table "per rank" or "per host", as (least, most, total)."""
    body = output.split(f"\n{table} ")[1].split("\n\n")[0]
    rows = re.findall(r"^  (\D+?) +(\d+) +(\d+) +(\d+)$", body, re.MULTILINE)
    return {label: tuple(map(int, figures)) for label, *figures in rows}


@pytest.mark.parametrize(
    ("arguments", "hosts"),
    [
        ("--hosts 2", "0011"),
        ("--ranks 5 --hosts 2", "00011"),
        ("--placement 3x2", "001122"),
        ("--placement 3+2", "00011"),
        ("--placement 2x2+1 --ranks 5 --hosts 3", "00112"),
        ("--placement 2,0,0,2", "0110"),
        ("--placement interleaved --ranks 5 --hosts 2", "01010"),
    ],
)
def test_ranks_are_placed_on_hosts(plan, arguments, hosts):
    output = plan(f"all_reduce {arguments}")
    assert "".join(re.findall(r"^  on host (\d+);", output, re.MULTILINE)) == hosts
    assert output.endswith("check: passed, in the contract's order\n")


def test_two_hosts_exchange_the_data_once(plan):
    output = plan("all_reduce --placement 2x2 --bytes 64M --rank 1")
    half = 32 << 20
    assert f"network: connections 1, bytes sent {half}, bytes received {half}\n" in output
    assert totals(output, "per rank")["local bytes sent"] == (2 * half, 2 * half, 8 * half)
    assert totals(output, "per host")["network bytes sent"] == (2 * half, 2 * half, 4 * half)


@pytest.mark.parametrize(
    ("settings", "messages"),
    [({}, 48), ({"NCCL_PXN_DISABLE": "1"}, 192), ({"NCCL_P2P_PXN_LEVEL": "0"}, 192)],
)
def test_relaying_bundles_messages(plan, settings, messages):
    output = plan("all_to_all --placement 4x4 --bytes 64", **settings)
    assert totals(output, "per rank")["network messages a tile"][2] == messages


@pytest.mark.parametrize(
    ("placement", "advice"),
    [
        ("interleaved --ranks 16 --hosts 2", "4.5 times .* number them host by host"),
        ("3+4", "1.5 times .* host by host, from the host with the most ranks .* the fewest"),
    ],
)
def test_a_poor_numbering_is_named(plan, placement, advice):
    call = f"all_reduce --placement {placement} --rank 0"
    assert re.search(f"^warning: the numbering .* {advice}$", plan(f"{call} --bytes 64M"), re.M)
    assert "warning" not in plan(f"{call} --bytes 64K")
    assert "warning" not in plan(f"{call} --bytes 64M --op max")


@pytest.mark.parametrize("placement", ["2x8", "4+3", "4x6", "4+8", "4+4+8"])
def test_a_good_numbering_is_not_named(plan, placement):
    assert "warning" not in plan(f"all_reduce --placement {placement} --rank 0 --bytes 64M")


def test_a_large_job_is_summed_up(plan):
    output = plan("all_reduce --ranks 4096 --hosts 512 --bytes 8")
    assert steps(output) == []
    assert totals(output, "per rank")["network connections"] == (0, 9, 512 * 9)
    assert output.endswith("check: passed, in the contract's order\n")


def test_a_long_check_is_skipped_and_says_so(plan):
    output = plan("all_gather --placement 2x1024 --bytes 4 --algo leader")
    assert "\ncheck: skipped" in output
