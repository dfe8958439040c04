"""Starts jobs that import the package from the build folder.

Importing PyTorch is slow, so one job runs many cases: each rank runs pytest on files in ranks/.
"""

import importlib.util
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from forked import Child

RANKS = Path(__file__).resolve().parent / "ranks"
JOB_SECONDS = 300
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@pytest.fixture(scope="session")
def environment(build_dir):
    if not list(build_dir.glob("python/rondo/_native*.so")):
        pytest.skip("the Python package was not built")
    paths = [str(build_dir / "python"), *filter(None, [os.environ.get("PYTHONPATH")])]
    kept = {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES}
    return {**kept, "PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def need():
    def skip_without(*modules):
        for module in modules:
            if importlib.util.find_spec(module) is None:
                pytest.skip(f"{module} is not installed")

    return skip_without


@pytest.fixture(scope="session")
def gpu(rondo_path):
    info = subprocess.check_output([rondo_path, "info"], text=True, timeout=60)
    if "\nGPU 0" not in info:
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def cases():
    """The arguments with which Python runs the cases in some files of ranks/."""

    def arguments(*names):
        files = [RANKS / f"{name}.py" for name in names]
        flags = ["-xq", "--tb=short", "-pno:cacheprovider", f"--confcutdir={RANKS}"]
        return ["-m", "pytest", *flags, *files]

    return arguments


@contextmanager
def _started(command, environment, log):
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, start_new_session=True
        ) as process,
    ):
        try:
            yield process
        finally:
            if process.poll() is None:
                # torchrun's ranks have sessions of their own, so it must end them itself.
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(40)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def run(environment, tmp_path):
    """Runs commands side by side, requires them to succeed, and gives their output."""

    def run_all(*commands, seconds=JOB_SECONDS, **variables):
        logs = [tmp_path / f"command{index}.log" for index in range(len(commands))]
        with ExitStack() as stack, suppress(subprocess.TimeoutExpired):
            processes = [
                stack.enter_context(_started(command, {**environment, **variables}, log))
                for command, log in zip(commands, logs, strict=True)
            ]
            for process in processes:
                process.wait(seconds)
        output = "".join(log.read_text(errors="replace") for log in logs)
        print(output)
        assert [process.returncode for process in processes] == [0] * len(commands)
        return output

    return run_all


@pytest.fixture
def fork(environment, tmp_path):
    """Gives a function that starts a Child. Its keywords are added to the environment."""
    pytest.importorskip("torch")
    importlib.import_module("torch.utils.cpp_extension")
    children = []

    def start(function, *arguments, **variables):
        log = tmp_path / f"child{len(children)}.log"
        variables = {name: str(value) for name, value in variables.items()}
        children.append(Child(function, arguments, {**environment, **variables}, log))
        return children[-1]

    yield start
    for child in children:
        child.kill()


@pytest.fixture
def rondo_run(rondo_path):
    return lambda size: [rondo_path, "run", "-n", str(size), sys.executable]


@pytest.fixture(scope="session")
def built_backend(environment, need):
    """Compiles the backend, so that no test's time limit has to cover that."""
    need("torch")
    command = [sys.executable, "-m", "rondo.pytorch"]
    subprocess.run(command, env=environment, timeout=900, check=True)
