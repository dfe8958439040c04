"""Runs a rank's scenarios in turn: `PROGRAM FOLDER SCENARIO...`.

The rank's output goes to FOLDER/rankN.log, with a line as each stage starts and passes. The first
failure ends the process, since its peers can no longer be in step with it.
"""

import ctypes
import faulthandler
import os
import signal
import sys
import time
import traceback
from pathlib import Path

START = "start"
EXIT = "clean_exit"
START_SECONDS = 120
SCENARIO_SECONDS = 40


def gpu_count():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def folder():
    return Path(sys.argv[1])


def begin(stage, seconds):
    """On a hang every rank prints its stacks, and ends once the others have had time to."""
    print(f"== began {stage}", flush=True)
    faulthandler.dump_traceback_later(seconds)
    signal.alarm(seconds + 2)


def run_stage(stage, function, seconds):
    begin(stage, seconds)
    began = time.monotonic()
    try:
        function()
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        # The launcher ends the peers next. Let them log what they have passed.
        time.sleep(1)
        os._exit(1)
    print(f"== passed {stage} in {time.monotonic() - began:.1f} s", flush=True)


def run(functions):
    """`functions` maps names to the scenarios, and to `start` and `finish`."""
    with (folder() / f"rank{os.environ['RANK']}.log").open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    if os.environ.get("HOST_PER_RANK"):
        os.environ["NCCL_HOSTID"] = f"host{os.environ['RANK']}"
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    run_stage(START, functions[START], START_SECONDS)
    for name in sys.argv[2:]:
        run_stage(name, functions[name], SCENARIO_SECONDS)
    begin(EXIT, SCENARIO_SECONDS)
    functions["finish"]()
