"""`rondo status` on real jobs. scripted_job.c explains the letters of the ranks' scripts."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

PATIENCE = 30
NOBODY = 65534
FIRST_CALL = "call 1 (all_reduce of 4 int8 (sum))"


@pytest.fixture
def start():
    """Starts a process group that ends with the test."""
    started = []

    def run(*command, **options):
        started.append(subprocess.Popen(command, start_new_session=True, **options))
        return started[-1]

    yield run
    for process in started:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate(timeout=PATIENCE)


@pytest.fixture
def job(start, build_dir):
    """Gives the pid of the launcher, and those of the ranks."""

    def run(*scripts, name="first", **options):
        program = build_dir / "tests" / "scripted_job"
        launcher = start(program, name, *scripts, stdout=subprocess.PIPE, **options)
        return launcher.pid, [int(launcher.stdout.readline()) for _ in scripts]

    return run


@pytest.fixture
def holder(start):
    """Starts a process that holds a communicator's file with the given bytes, and gives its pid."""

    def run(content, **options):
        with open(os.memfd_create("rondo"), "wb", buffering=0) as file:
            file.write(content)
            return start("sleep", "120", pass_fds=[file.fileno()], **options).pid

    return run


@pytest.fixture
def look(rondo):
    def run(*pid):
        result = rondo("status", *pid, "--json")
        assert result.returncode == 0, result.stderr
        report = json.loads(result.stdout)
        assert report["version"] == 1
        return report["communicators"]

    return run


@pytest.fixture
def wait_for(look):
    """Gives a communicator once it has that verdict and its ranks have those states."""

    def run(pid, verdict, states, also=lambda comm: True):
        deadline = time.monotonic() + PATIENCE
        while True:
            found = look(pid)
            for comm in found:
                if (comm["verdict"], column(comm, "state")) == (verdict, states) and also(comm):
                    return comm
            assert time.monotonic() < deadline, found
            time.sleep(0.05)

    return run


def column(comm, field):
    return [rank[field] for rank in comm["ranks"]]


def all_have_called(comm):
    return column(comm, "latest_collective") == [FIRST_CALL] * len(comm["ranks"])


@pytest.mark.parametrize("size", [2, 20])  # 20 entries outgrow the first mapping
def test_healthy(job, wait_for, look, size):
    launcher, pids = job(*["ja"] * size)
    comm = wait_for(launcher, "healthy", ["alive"] * size, all_have_called)
    assert (comm["name"], comm["suspect"]) == ("first", None)
    assert column(comm, "pid") == pids
    assert column(comm, "device") == ["host"] * size
    assert column(comm, "call") == column(comm, "waited_seconds") == [None] * size
    for arguments in [launcher], [pids[1]], []:
        assert [each["id"] for each in look(*arguments)].count(comm["id"]) == 1


def test_a_pid_leaves_other_jobs_out(job, wait_for, look):
    launchers = {name: job("j", "j", name=name)[0] for name in ("one", "other")}
    for launcher in launchers.values():
        wait_for(launcher, "healthy", ["alive"] * 2)
    for name, launcher in launchers.items():
        assert [comm["name"] for comm in look(launcher)] == [name]


def test_a_running_call_has_a_name_but_no_duration(job, wait_for):
    launcher, _ = job("jl")
    comm = wait_for(launcher, "healthy", ["running"], lambda comm: comm["ranks"][0]["call"])
    assert f"all_reduce of {64 << 20} int8" in comm["ranks"][0]["call"]
    assert comm["ranks"][0]["waited_seconds"] is None


def test_missing_ranks(job, wait_for):
    launcher, _ = job("j", "", "j", "")
    comm = wait_for(launcher, "starting", ["alive", "missing"] * 2)
    assert (comm["summary"], comm["suspect"]) == ("starting: missing ranks 1, 3", 1)


def test_a_subgroup_has_its_name_and_the_numbers_of_the_job(job, wait_for, rondo):
    launcher, pids = job("jr", "jr", "jrb")
    comm = wait_for(launcher, "waiting", ["waiting", "alive", "alive"])
    assert (comm["name"], column(comm, "job_rank")) == ("reversed", [2, 1, 0])
    assert comm["summary"].startswith("rank 0 (rank 2 of the job) has waited")
    assert comm["summary"].endswith("ranks 1, 2 (ranks 1, 0 of the job) have not called")
    rows = [line.split()[:3] for line in rondo("status", launcher).stdout.splitlines()]
    assert ["0", "2", str(pids[2])] in rows and ["0", str(pids[0]), "host"] in rows


def test_a_receive_from_any_rank_waits_for_all_others(job, wait_for):
    launcher, _ = job("j2", "j2T", "j2")
    waiting = wait_for(launcher, "waiting", ["alive", "waiting", "alive"])["ranks"][1]
    assert waiting["call"] == "recv from any rank with tag 7 (transfer of 1 int8)"
    assert waiting["waits_for"] == [0, 2]


def test_a_wait_for_a_signal(job, wait_for):
    launcher, _ = job("j", "jw", "j")
    comm = wait_for(launcher, "waiting", ["alive", "waiting", "alive"])
    assert comm["suspect"] == 2
    assert comm["ranks"][1]["call"] == "wait_signal (2 more of signal 3)"


def test_late_rank(job, wait_for, rondo):
    began = time.monotonic()
    launcher, pids = job("ja", "j", "ja")
    comm = wait_for(launcher, "waiting", ["waiting", "alive", "waiting"])
    assert comm["suspect"] == 1
    assert comm["summary"].endswith(f"pid {pids[1]}), which is alive but has not called")
    assert column(comm, "call") == [FIRST_CALL, None, FIRST_CALL]
    assert 0 < comm["ranks"][0]["waited_seconds"] < time.monotonic() - began

    title, _, *rows = rondo("status", launcher).stdout.splitlines()
    assert title.startswith(f'communicator {comm["id"]} "first": rank ')
    assert title.endswith("alive but has not called")
    assert rows[0].split()[:4] == ["0", str(pids[0]), "host", "waiting"]
    assert rows[0].endswith(FIRST_CALL)
    assert rows[1].split() == ["1", str(pids[1]), "host", "alive", "-", "-", "-"]


@pytest.mark.parametrize("scripts", [("jk", "j", "jk", "j"), ("jkk", "jk", "jkk", "jk")])
def test_stalled_key(job, wait_for, look, scripts):
    launcher, pids = job(*scripts)
    comm = wait_for(launcher, "stalled_key", ["alive"] * 4)
    assert comm["suspect"] == 1
    assert comm["summary"].startswith('key "kernel" has waited ')
    assert f"pid {pids[1]}), rank 3 (" in comm["summary"]
    assert comm["summary"].endswith(f"pid {pids[3]}) to submit it")
    stalled = comm["ranks"][2]["stalled_key"]
    assert (stalled["call"], stalled["waits_for"]) == ('key "kernel"', [1, 3])
    assert len(look(launcher)) == 1


def test_each_rank_shows_its_own_stalled_key(job, wait_for, rondo):
    launcher, _ = job("jk", "jK")
    wait_for(launcher, "stalled_key", ["alive"] * 2, lambda comm: all(column(comm, "stalled_key")))
    rows = rondo("status", launcher).stdout.splitlines()[2:]
    assert rows[1].split()[2:] == ["1", "key", '"kernel"']
    assert rows[3].split()[2:] == ["0", "key", '"Kernel\\x1b"']


def await_warning(log, ending):
    """Waits for a line of the log to end so, with T in place of its seconds."""
    deadline = time.monotonic() + PATIENCE
    while f"{ending}\n" not in without_seconds(log.read_text()):
        assert time.monotonic() < deadline, (ending, log.read_text())
        time.sleep(0.05)


def without_seconds(text):
    return re.sub(r"waited \d+\.\d s", "waited T s", text)


@pytest.mark.parametrize(
    ("first", "last", "opening"),
    [
        ("js", "j", "rank 0 has waited T s in {send} for {1}, which is alive but has not called"),
        ("jk", "jk", 'on rank 0: key "kernel" has waited T s for {1} to submit it'),
        ("j2", "j2", "{0} has waited T s in start-up for {1}, which is alive"),
    ],
    ids=["call", "key", "start-up"],
)
def test_one_stall_is_named_alike_everywhere(job, wait_for, tmp_path, first, last, opening):
    """Rank 0 waits for rank 1, which waits for rank 2 to receive."""
    log = tmp_path / "stderr"
    with log.open("w") as file:
        environment = {**os.environ, "RONDO_WARN_AFTER": "0.1"}
        launcher, pids = job(first, "js", last, stderr=file, env=environment)
    names = [f"rank {i} (host {socket.gethostname()}, pid {pid})" for i, pid in enumerate(pids)]
    send = f"send 1 (transfer of {64 << 20} int8)"
    opening = opening.format(*names, send=send)
    states = ["waiting" if first == "js" else "alive", "waiting", "alive"]

    await_warning(log, f"{opening}; the chain of waits ends at {names[2]}, which is alive")
    cause = f"rank 1 has waited T s in {send} for {names[2]}, which is alive but has not called"
    await_warning(log, cause)
    comm = wait_for(launcher, "waiting", states, lambda comm: comm["suspect"] == 2)
    assert without_seconds(comm["summary"]) == cause

    os.kill(pids[2], signal.SIGSTOP)
    await_warning(log, f"{opening}; the chain of waits ends at {names[2]}, which is not responding")
    comm = wait_for(launcher, "not_responding", [*states[:2], "not_responding"])
    assert comm["summary"].startswith(f"{names[2]} is not responding")


def test_a_group_waits_for_several(job, wait_for):
    launcher, _ = job("j", "jg", "j")
    comm = wait_for(launcher, "waiting", ["alive", "waiting", "alive"])
    assert column(comm, "waits_for") == [[], [0, 2], []]


def test_stopped_ranks_and_a_death_that_none_of_them_sees(job, wait_for):
    launcher, pids = job("ja", "j")
    wait_for(launcher, "waiting", ["waiting", "alive"])
    os.kill(pids[1], signal.SIGSTOP)
    comm = wait_for(launcher, "not_responding", ["waiting", "not_responding"])
    assert comm["suspect"] == 1
    assert f"pid {pids[1]}) is not responding" in comm["summary"]

    os.killpg(launcher, signal.SIGSTOP)
    comm = wait_for(launcher, "not_responding", ["not_responding"] * 2)
    assert column(comm, "call") == [FIRST_CALL, None]
    assert column(comm, "waits_for") == [[1], []]

    os.kill(pids[1], signal.SIGKILL)
    assert wait_for(launcher, "died", ["not_responding", "dead"])["suspect"] == 1


def test_a_death_outranks_the_failures_it_causes(job, wait_for):
    launcher, pids = job("ja", "j")
    wait_for(launcher, "waiting", ["waiting", "alive"])
    os.kill(pids[1], signal.SIGKILL)
    comm = wait_for(launcher, "died", ["failed", "dead"])
    assert f"pid {pids[1]}) died" in comm["summary"]
    assert "needed it for" in comm["ranks"][0]["error"]


@pytest.mark.parametrize(
    ("scripts", "verdict", "states", "words"),
    [
        (["ja", "jc"], "failed", ["failed", "failed"], "count"),
        (["ja", "jax"], "failed", ["alive", "aborted"], "aborted the communicator"),
        (["ja", "jad"], "ending", ["alive", "left"], "destroyed the communicator"),
        (["js", "js"], "deadlock", ["failed", "failed"], "waits in send 1"),
    ],
)
def test_endings(job, wait_for, scripts, verdict, states, words):
    launcher, _ = job(*scripts)
    assert words in wait_for(launcher, verdict, states)["summary"]


def test_deadlock_across_communicators(job, wait_for):
    launcher, pids = job("j2ab", "j2ba")
    for states in ["waiting", "alive"], ["alive", "waiting"]:
        summary = wait_for(launcher, "likely_deadlock", states)["summary"]
        assert summary.startswith("likely deadlock: ")
        for part in '"first" for rank 1', '"second" for rank 0', *(f"pid {pid})" for pid in pids):
            assert summary.count(part) == 1


@pytest.mark.parametrize("scripts", [("j2g", "j2t", "j2t"), ("j2g", "j2", "j2t")])
def test_deadlock_through_any_peer_of_a_group(job, wait_for, scripts):
    launcher, _ = job(*scripts)
    wait_for(launcher, "likely_deadlock", ["waiting", "alive", "alive"])


def test_a_chain_across_communicators_is_no_deadlock(job, wait_for):
    launcher, _ = job("j2s", "j2t", "j2")
    states = ["waiting", "alive", "alive"]
    comm = wait_for(launcher, "waiting", states, lambda comm: "its process" in comm["summary"])
    assert comm["summary"].endswith('"second" for rank 2')


@pytest.mark.parametrize(
    ("name", "in_table"),
    [
        (b'"}], \\ %s%n $(id)', '"}], \\ %s%n $(id)'),
        (b"a\nb\r\x1b[2J\x7f", r"a\x0ab\x0d\x1b[2J\x7f"),
        ("é漢🙂\x9b\u202e".encode(), r"é漢🙂\xc2\x9b\xe2\x80\xae"),
        (b"\xff\xc0\xaf\xed\xa0\x80", r"\xff\xc0\xaf\xed\xa0\x80"),
        ("é".encode() * 100, "é" * 63 + r"\xc3"),
    ],
)
def test_hostile_names(job, wait_for, rondo, name, in_table):
    launcher, _ = job("j", "j", name=name)
    comm = wait_for(launcher, "healthy", ["alive"] * 2)
    assert comm["name"] == name[:127].decode(errors="replace")
    lines = rondo("status", launcher).stdout.splitlines()
    assert lines[0].startswith(f'communicator {comm["id"]} "{in_table}": ')
    assert len(lines) == 4


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"99.0.0", "from Rondo 99.0.0"), (b"\0", "not set up"), (b"", "not set up")],
)
def test_unreadable_memory(holder, look, content, words):
    [comm] = look(holder(content and content.ljust(1 << 16, b"\0")))
    assert (comm["verdict"], comm["ranks"]) == ("unreadable", [])
    assert words in comm["summary"]


def test_scribbled_memory(job, wait_for, holder, look, rondo):
    launcher, pids = job("ja", "j", "ja")
    comm = wait_for(launcher, "waiting", ["waiting", "alive", "waiting"])
    links = Path(f"/proc/{pids[0]}/fd").iterdir()
    with next(link for link in links if link.stat().st_ino == comm["id"]).open("rb") as file:
        table = file.read(1 << 16)
    header_bytes = 36  # the version and the rank count
    generator = random.Random(1)
    for share in [0.01, 0.1, 0.5] * 8:
        scribbled = bytearray(table)
        for place in generator.sample(range(header_bytes, len(table)), int(share * len(table))):
            scribbled[place] = generator.randrange(256)
        pid = holder(scribbled)
        assert len(look(pid)[0]["ranks"]) == 3
        lines = rondo("status", pid).stdout.split("\n")
        assert len(lines) == 6
        assert all(min(line) >= " " for line in lines[:-1])


def test_no_communicator(start, rondo, look):
    pid = start("sleep", "120").pid
    assert look(pid) == []
    assert "no Rondo communicator" in rondo("status", pid).stdout


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start another user's process")
def test_even_root_may_not_ask_about_another_user(holder, rondo):
    content = b"98.7.6".ljust(1 << 16, b"\0")
    result = rondo("status", holder(content, user=NOBODY))
    assert (result.returncode, result.stdout) == (1, "")
    assert "belongs to another user" in result.stderr
    assert "98.7.6" not in rondo("status").stdout
    holder(content)
    assert "98.7.6" in rondo("status").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([2**31 - 1], 1, "no such process"),
        (["soon"], 2, "PID"),
        ([0], 2, "PID"),
        ([1, 2], 2, "'2'"),
        (["--yaml"], 2, "--yaml"),
    ],
)
def test_bad_arguments(rondo, arguments, status, words):
    result = rondo("status", *arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert words in result.stderr
