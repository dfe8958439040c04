"""`rondo run`. The command is copied beside a marker library, which any program can preload."""

import json
import os
import pty
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

TIME_LIMIT = 30
MARKER = 4242
PRELUDE = """
import ctypes, json, os, signal, subprocess, sys, time
rank = int(os.environ.get("RANK", -1))
def say(*words): os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""
PRINT_MARKER = "say(ctypes.CDLL(None).marker())"
PRINT_ENVIRONMENT = "open(f'{rank}.json', 'w').write(json.dumps(dict(os.environ)))"


def python(code):
    return [sys.executable, "-c", PRELUDE + code]


@pytest.fixture(scope="session")
def install(rondo_path, compile_library):
    def copy_to(prefix):
        (prefix / "bin").mkdir(parents=True)
        source = prefix / "marker.c"
        source.write_text(f"int marker(void) {{ return {MARKER}; }}\n")
        compile_library(prefix / "lib/rondo/libnccl.so.2", source)
        return Path(shutil.copy(rondo_path, prefix / "bin"))

    return copy_to


@pytest.fixture(scope="session")
def installed(install, tmp_path_factory):
    return install(tmp_path_factory.mktemp("prefix"))


@pytest.fixture
def start(installed, tmp_path):
    """Starts `rondo run` in a session of its own, and ends it after the test."""
    launchers = []
    inherited = {
        name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ
    }

    def start_launcher(*arguments, command=installed, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        launcher = subprocess.Popen(
            [command, "run", *map(str, arguments)],
            env={**inherited, "ASAN_OPTIONS": "verify_asan_link_order=0", **(env or {})},
            cwd=tmp_path,
            start_new_session=True,
            **{**pipes, **options},
        )
        launchers.append(launcher)
        return launcher

    yield start_launcher
    for launcher in launchers:
        with launcher:
            launcher.kill()


def finish(launcher, stdin=b""):
    """Returns once every process that holds the pipes, not only the launcher, has ended."""
    output, errors = launcher.communicate(stdin, timeout=TIME_LIMIT)
    return launcher.returncode, sorted(output.decode().splitlines()), errors.decode()


def read_until(descriptor, word, count):
    text = ""
    deadline = time.monotonic() + TIME_LIMIT
    while text.count(word) < count:
        assert select.select([descriptor], [], [], max(deadline - time.monotonic(), 0))[0], text
        chunk = os.read(descriptor, 4096)
        assert chunk, text
        text += chunk.decode()
    return text


def environments(start, folder, *flags, env=None):
    assert finish(start(*flags, *python(PRINT_ENVIRONMENT), env=env))[0] == 0
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def test_ranks_get_torchruns_variables(start, tmp_path):
    ranks = environments(start, tmp_path, "-n", 3, env={"RANK": "9", "MASTER_ADDR": "stale"})
    assert len(ranks) == 3
    for rank, found in enumerate(ranks):
        expected = {
            **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), "3"),
            "GROUP_RANK": "0",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": ranks[0]["MASTER_PORT"],
            "OMP_NUM_THREADS": "1",
        }
        assert {name: found.get(name) for name in expected} == expected
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", int(ranks[0]["MASTER_PORT"])))


def test_users_variables_are_kept(start, installed, tmp_path):
    given = {"MASTER_PORT": "1234", "OMP_NUM_THREADS": "7", "LD_PRELOAD": "libm.so.6"}
    found = environments(start, tmp_path, "-n", 2, env=given)[1]
    given["LD_PRELOAD"] = f"{installed.parents[1]}/lib/rondo/libnccl.so.2:libm.so.6"
    assert {name: found[name] for name in given} == given


def test_a_single_rank_keeps_all_its_threads(start, tmp_path):
    assert "OMP_NUM_THREADS" not in environments(start, tmp_path, "-n", 1)[0]


def test_share_gpus_deals_the_visible_ones_in_turn(start, tmp_path):
    visible = {"CUDA_VISIBLE_DEVICES": "3,GPU-ab12"}
    ranks = environments(start, tmp_path, "-n", 3, "--share-gpus", env=visible)
    assert [found["CUDA_VISIBLE_DEVICES"] for found in ranks] == ["3", "GPU-ab12", "3"]
    assert [found["LOCAL_RANK"] for found in ranks] == ["0", "0", "0"]


def test_share_gpus_needs_a_gpu(start):
    launcher = start("-n", 2, "--share-gpus", "true", env={"CUDA_VISIBLE_DEVICES": ""})
    status, _, errors = finish(launcher)
    assert status == 1
    assert "no GPU" in errors


def test_without_n_it_becomes_the_command(start):
    launcher = start(*python(f"{PRINT_MARKER}; say(os.getpid(), rank); sys.exit(5)"))
    assert finish(launcher) == (5, sorted([str(MARKER), f"{launcher.pid} -1"]), "")


def test_arguments_reach_the_command_untouched(start):
    arguments = ["-n", "a b", "$HOME", "--help", ""]
    launcher = start("-n", 1, *python("say(json.dumps(sys.argv[1:]))"), *arguments)
    assert finish(launcher) == (0, [json.dumps(arguments)], "")


@pytest.mark.parametrize("name", ["script.py", "./script.py", "a b/script.py"])
@pytest.mark.parametrize("mode", [0o644, 0o755])
@pytest.mark.parametrize("first_line", ["", "#!/no/such/python"])
def test_a_python_script_is_run_by_python3(start, tmp_path, name, mode, first_line):
    script = tmp_path / name
    script.parent.mkdir(exist_ok=True)
    script.write_text(f"{first_line}{PRELUDE}{PRINT_MARKER}; say('rank', rank, *sys.argv[1:])")
    script.chmod(mode)
    expected = [str(MARKER)] * 2 + ["rank 0 -n x", "rank 1 -n x"]
    assert finish(start("-n", 2, name, "-n", "x")) == (0, expected, "")
    assert finish(start(name)) == (0, [str(MARKER), "rank -1"], "")


def test_an_executable_script_keeps_its_own_interpreter(start, tmp_path):
    script = tmp_path / "bin/script.py"
    script.parent.mkdir()
    script.write_text("#!/bin/sh\necho shell $RANK")
    script.chmod(0o755)
    expected = (0, ["shell 0", "shell 1"], "")
    assert finish(start("-n", 2, "bin/script.py")) == expected
    assert finish(start("-n", 2, "script.py", env={"PATH": str(script.parent)})) == expected


@pytest.mark.parametrize(
    ("name", "words"), [("script.py", "no python3 on PATH"), ("program", "write ./program")]
)
def test_a_file_that_cannot_be_run_gets_the_cause(start, tmp_path, name, words):
    (tmp_path / name).touch()
    status, _, errors = finish(start("-n", 2, name, env={"PATH": "/no/such/folder"}))
    assert status == 127
    assert words in errors


@pytest.mark.parametrize("folder", ["plain", "with space"])
def test_the_drop_in_is_preloaded(start, install, tmp_path, folder):
    link = tmp_path / "link"
    link.symlink_to(install(tmp_path / folder))
    launcher = start("-n", 2, *python(PRINT_MARKER), command=link)
    assert finish(launcher) == (0, [str(MARKER)] * 2, "")


def test_a_path_that_cannot_be_preloaded_is_refused(start, install, tmp_path):
    status, _, errors = finish(start("true", command=install(tmp_path / "a:b")))
    assert status == 1
    assert "a:b" in errors


def test_a_missing_drop_in_is_an_error(start, install, tmp_path):
    command = install(tmp_path / "prefix")
    (tmp_path / "prefix/lib/rondo/libnccl.so.2").unlink()
    status, _, errors = finish(start("true", command=command))
    assert status == 1
    assert "lib/rondo/libnccl.so.2" in errors


def test_only_rank_0_reads_stdin(start):
    launcher = start("-n", 3, *python("time.sleep(0.2 * (rank == 0)); say(rank, sys.stdin.read())"))
    assert finish(launcher, b"hello") == (0, ["0 hello", "1 ", "2 "], "")


def test_an_early_success_ends_nobody(start):
    launcher = start("-n", 2, *python("time.sleep(0.3 * rank); say(rank)"))
    assert finish(launcher) == (0, ["0", "1"], "")


@pytest.mark.parametrize(
    ("failure", "expected"), [("sys.exit(7)", 7), ("os.kill(os.getpid(), signal.SIGKILL)", 137)]
)
def test_a_failure_ends_the_others_and_gives_its_status(start, failure, expected):
    code = f"""
signal.signal(signal.SIGTERM, lambda *_: (say("terminated", rank), sys.exit(1)))
say("ready")
if rank == 0: sys.stdin.read(); {failure}
time.sleep(100)
"""
    launcher = start("-n", 3, *python(code))
    read_until(launcher.stdout.fileno(), "ready", 3)
    status, output, errors = finish(launcher)
    assert (status, output) == (expected, ["terminated 1", "terminated 2"])
    assert errors.startswith("rondo: rank 0 (pid ")
    assert errors.count("\n") == 1


STUBBORN_FAMILY = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "100"], start_new_session=True)
say("ready")
if rank == 0: sys.stdin.read(1); sys.exit(3)
time.sleep(100)
"""


def test_ranks_and_their_children_are_killed_after_the_grace_period(start):
    launcher = start("-n", 2, "--grace", 1, *python(STUBBORN_FAMILY))
    read_until(launcher.stdout.fileno(), "ready", 2)
    assert finish(launcher)[0] == 3


def test_ranks_and_their_children_die_with_the_launcher(start):
    launcher = start("-n", 2, "--grace", 100, *python(STUBBORN_FAMILY))
    read_until(launcher.stdout.fileno(), "ready", 2)
    launcher.kill()
    launcher.wait()
    assert finish(launcher)[0] == -signal.SIGKILL


def test_a_failure_spares_the_launchers_earlier_children(installed):
    script = '(sleep 1; echo spared) & exec "$0" run -n 1 false'
    result = subprocess.run(
        ["sh", "-c", script, installed], capture_output=True, timeout=TIME_LIMIT, check=False
    )
    assert (result.returncode, result.stdout) == (1, b"spared\n")


# Rank 0 leaves at once. The others take their time, and count every signal that comes.
COUNT_SIGNALS = """
watched = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
say("ready")
received = [signal.sigwait(watched)]
while rank and (more := signal.sigtimedwait(watched, 0.5)): received.append(more.si_signo)
say("got", *map(int, received), "end")
sys.exit(0 if received[0] == signal.SIGUSR1 else 9)
"""


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_each_rank_once(start, number):
    launcher = start("-n", 3, *python(COUNT_SIGNALS))
    read_until(launcher.stdout.fileno(), "ready", 3)
    launcher.send_signal(number)
    status, output, _ = finish(launcher)
    assert output == [f"got {int(number)} end"] * 3
    assert status == (0 if number == signal.SIGUSR1 else 9)


def test_in_a_terminal_rank_0_reads_and_ctrl_c_comes_once(start):
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)
    launcher = start(
        *("-n", 3, *python("if rank == 0: say(input().upper())" + COUNT_SIGNALS)),
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
        preexec_fn=lambda: os.close(os.open(name, os.O_RDWR)),  # takes it as controlling terminal
    )
    try:
        os.write(keyboard, b"typed\n")
        assert "TYPED" in read_until(keyboard, "ready", 3)
        os.write(keyboard, b"\x03")
        assert read_until(keyboard, " end", 3).count(f"got {int(signal.SIGINT)} end") == 3
        assert launcher.wait(TIME_LIMIT) == 9
    finally:
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "expected", "words"),
    [
        ([], 2, "no command"),
        (["-n"], 2, "-n needs a value"),
        (["-n", "0", "true"], 2, "-n must be"),
        (["-n", "2x", "true"], 2, "'2x'"),
        (["--bogus", "true"], 2, "--bogus"),
        (["--share-gpus", "true"], 2, "needs -n"),
        (["./no-such-program"], 127, "no-such-program"),
        (["-n", "2", "./no-such-program"], 127, "no-such-program"),
        (["-n", "2", "absent.py"], 127, "absent.py: No such file"),
        (["-n", "2", "/dev/null"], 126, "/dev/null"),
    ],
)
def test_bad_command_lines(start, arguments, expected, words):
    status, _, errors = finish(start(*arguments))
    assert status == expected
    assert words in errors
