"""The PyTorch guide's recipes, which are the programs in examples/pytorch, as they are."""

import importlib
import json
import os
import random
import re
import runpy
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from forked import wait_until

pytestmark = pytest.mark.skipif(not os.environ.get("TEST_LONG"), reason="slow: set TEST_LONG=1")

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/pytorch"
BANNER = "Gloo interface, served by Rondo"
KILLS = 100


@pytest.mark.parametrize(
    ("name", "package", "flags"),
    [
        ("trainer", "transformers", ["-n", "2"]),
        ("accelerate", "accelerate", ["-n", "2"]),
        ("lightning", "lightning", []),
        ("deepspeed", "deepspeed", ["-n", "2"]),
    ],
)
def test_rondo_gives_gloos_losses(
    need, built_backend, run, rondo_path, tmp_path, monkeypatch, name, package, flags
):
    need(package)
    monkeypatch.chdir(tmp_path)

    def losses(replaces_gloo):
        output = run(
            [rondo_path, "run", *flags, sys.executable, EXAMPLES / f"with_{name}.py"],
            seconds=900,
            RONDO_REPLACE_GLOO="" if replaces_gloo else "0",
            GLOO_SOCKET_IFNAME="lo",
            CUDA_VISIBLE_DEVICES="",
            DS_ACCELERATOR="cpu",
            PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        )
        assert (BANNER in output) == replaces_gloo
        return json.loads(re.search(r"losses: (\[.*\])", output)[1])

    # A sum of two numbers has only one order, so the bits are the same.
    ours = losses(True)
    assert ours == losses(False)
    assert len(ours) == 8
    assert ours[-1] < ours[0]


@pytest.mark.parametrize("module", ["process_group_test", "reconfigure_test"])
def test_torchfts_own_tests_pass(
    need, built_backend, run, rondo_path, tmp_path, monkeypatch, module
):
    need("torchft", "parameterized")
    monkeypatch.chdir(tmp_path)
    command = [rondo_path, "run", sys.executable, "-m", "pytest", "-qs", "--pyargs"]
    assert BANNER in run([*command, f"torchft.{module}"], seconds=1800)


def run_lighthouse():
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(
        "127.0.0.1:0", 2, join_timeout_ms=100, quorum_tick_ms=20, heartbeat_timeout_ms=500
    )
    print("port", server.address().rpartition(":")[2])
    signal.pause()


def run_replica():
    """Runs the example for ever, and prints the weights after each step that counts."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def print_weights(optimizer, *_):
        weights, _bias = optimizer.param_groups[0]["params"]
        print("weights", weights[0].tolist())

    register_optimizer_step_post_hook(print_weights)
    runpy.run_path(str(EXAMPLES / "with_torchft.py"))["train"](steps=sys.maxsize)


def steps_of(replica):
    """Gives the weights after each step in which all three replicas took part."""
    found = re.findall(r"^weights (.*)\nstep (\d+) of 3 replicas", replica.text(), re.MULTILINE)
    return {int(step): json.loads(weights) for weights, step in found}


def test_a_torchft_job_goes_on_through_kills(need, built_backend, fork):
    need("torchft")
    # The replicas are forked, and would otherwise each spend seconds on these.
    importlib.import_module("torchft")
    importlib.import_module("torch._dynamo")
    lighthouse = fork(run_lighthouse)
    port = wait_until(lambda: re.search(r"port (\d+)\n", lighthouse.text()))[1]

    def start():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            store_port = probe.getsockname()[1]
        job = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store_port}
        return fork(run_replica, TORCHFT_LIGHTHOUSE=f"http://127.0.0.1:{port}", **job)

    def have_all_stepped():
        for replica in living:
            assert replica.process.is_alive(), replica.text()[-4000:]
        return len(steps_of(living[-1])) > 1

    living = [start() for _ in range(3)]
    everyone = list(living)
    chance = random.Random(0)
    for kill in range(KILLS):
        if kill % 5 == 4:
            # The newest replica dies at some point of joining.
            time.sleep(chance.random())
            living.pop().kill()
        else:
            wait_until(have_all_stepped)
            living.pop(chance.randrange(3)).kill()
        living.append(start())
        everyone.append(living[-1])
    wait_until(have_all_stepped)

    weights = {}
    for replica in everyone:
        # A replica may have died as the only one that had completed its last step.
        for step, own in list(steps_of(replica).items())[:-1]:
            assert weights.setdefault(step, own) == own, f"the replicas differ at step {step}"
    assert weights[max(weights)] == pytest.approx([1] * 8, abs=0.2)
    print(f"{max(weights)} steps")
