"""The estimate that `rondo plan` gives for a cluster of GPUs, and the manual's copy of it."""

import re
from pathlib import Path

import pytest

MANUAL = (Path(__file__).resolve().parents[2] / "docs/reference/estimates.md").read_text()
GIB = 1 << 30


@pytest.fixture
def plan(rondo):
    def run(arguments):
        result = rondo("plan", *arguments.split(), env={"RONDO_ALGO": "", "NCCL_ALGO": ""})
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def figures(output, label):
    """The microseconds and GB/s on one line."""
    found = re.search(rf"^{label}: ([\d.]+) us, ([\d.]+) GB/s", output, re.MULTILINE)
    return float(found[1]), float(found[2])


@pytest.mark.parametrize(
    ("arguments", "gigabytes_a_second", "bottleneck"),
    [
        # The whole buffer crosses once, over one NIC of 12.5 GB/s.
        ("all_reduce --placement 2x8 --nic 100", 12.5, "NICs"),
        ("all_reduce --placement 4x8 --rails 2 --nic 200", 50 / 1.5, "NICs"),
        ("all_reduce --placement 2x8 --rails 8 --nvlink 100", 150 / 1.875, "ports"),
        ("all_reduce --ranks 4", 300 / 1.5, "ports"),
        ("all_gather --placement 2x4", 100, "NICs"),
        ("all_to_all --placement 4x4 --rails 4", 50 / 0.75, "NICs"),
        ("broadcast --placement 3x1", 50, "NICs"),
    ],
)
def test_the_limit_follows_from_the_links(plan, arguments, gigabytes_a_second, bottleneck):
    output = plan(f"{arguments} --device cuda --bytes 64M --brief")
    assert figures(output, "limit of the links")[1] == pytest.approx(gigabytes_a_second, abs=0.06)
    assert re.search(rf"^limit of the links: .* {bottleneck}$", output, re.MULTILINE)


@pytest.mark.parametrize("placement", ["2", "8", "2x1", "2x8", "3+2", "4x1", "512x8"])
@pytest.mark.parametrize(
    "call",
    ["all_reduce", "reduce_scatter", "reduce", "all_gather", "broadcast", "gather", "all_to_all"],
)
def test_the_model_never_beats_the_limit(plan, call, placement):
    for links in ("--rails 8", "--rails 1 --nic 25", "--rails 8 --nvlink 20"):
        output = plan(f"{call} --device cuda --placement {placement} --bytes 1G --brief {links}")
        assert figures(output, "model")[0] >= figures(output, "limit of the links")[0], links


def test_described_links_change_the_estimate_but_not_the_choice(plan):
    call = "all_reduce --device cuda --placement 4x8 --rails 8 --bytes 16M --brief"
    usual = plan(call)
    assert plan(f"{call} --nic 400 --nvlink 300 --latency 10") == usual
    for flag, assumption in [
        ("--nic 10", "8 x 10 Gbit/s"),
        ("--nvlink 30", "at 30 GB/s"),
        ("--latency 500", "takes 500 us"),
    ]:
        slower = plan(f"{call} {flag}")
        assert figures(slower, "model")[0] > 2 * figures(usual, "model")[0]
        assert assumption in slower
        assert slower.partition("model:")[0] == usual.partition("model:")[0]


@pytest.mark.parametrize(
    "arguments", ["", "--device cuda --take-turns", "--device cuda --hosts 2 --loopback"]
)
def test_only_a_gpu_for_each_rank_gets_an_estimate(plan, rondo, arguments):
    assert "model:" not in plan(f"all_reduce {arguments}")
    result = rondo("plan", "all_reduce", "--nic=100", *arguments.split())
    assert result.returncode == 2
    assert "need --device cuda with a GPU for each rank" in result.stderr


def test_the_manuals_example_is_what_the_command_prints(plan):
    arguments, output = re.search(r"^\$ rondo plan (.*?)\n(.*?)^```", MANUAL, re.M | re.S).groups()
    assert plan(arguments) == output


def test_the_manuals_table_is_what_the_model_gives(plan):
    row = r"^\| (\d+).8 \| `(\w+)` \| (\d+) ([MG])iB \| `(\w+)` \| ([\d,]+) \| (\d+) \| (\d+) \|"
    rows = re.findall(row, MANUAL, re.MULTILINE)
    assert {hosts for hosts, *_ in rows} == {"2", "512"}
    for hosts, call, size, unit, algorithm, microseconds, model, limit in rows:
        buffer = int(size) * (GIB if unit == "G" else 1 << 20)
        count = buffer if call in ("all_reduce", "broadcast") else buffer // (8 * int(hosts))
        cluster = f"--device cuda --placement {hosts}x8 --rails 8"
        output = plan(f"{call} {cluster} --bytes {count} --brief")
        assert f"algorithm: {algorithm}\n" in output
        printed = (*figures(output, "model"), figures(output, "limit of the links")[1])
        stated = (int(microseconds.replace(",", "")), int(model), int(limit))
        assert printed == pytest.approx(stated, abs=0.5)
