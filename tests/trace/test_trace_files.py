"""When and where traces are written, and what survives."""

import json
import os
import random
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from traces import Trace, contains, namespace, read_traces, wait_until

MIB = 1 << 20
SMALL = {"RONDO_TRACE_MEMORY": "1"}
SMALL_CAPACITY = MIB // 64


def sequence_numbers(trace):
    return [event["args"]["seq"] for event in trace.of("operation")]


def on_file_system(folder, *mount_flags, then=":"):
    """Wraps a rank, so that it sees a file system of its own there. `then` runs after the rank."""
    folder.mkdir()
    script = f'mount {" ".join(mount_flags)} none "$0" && "$@"; status=$?; {then}; exit $status'
    return {0: [*namespace("--mount"), "sh", "-c", script, folder]}


@pytest.mark.parametrize("ending", ["destroy vanish", ""])
def test_it_is_written_at_destroy_and_at_exit(job, ending):
    job.run(2, f"join barrier fork {ending}")
    for trace in job.traces():
        assert trace.header["complete"] and len(trace.events) == 1
    assert len(list(job.folder.iterdir())) == 2


def test_it_goes_on_after_the_last_communicator(job):
    job.run(1, "join barrier destroy begin:between end join all_reduce:1 destroy begin:after end")
    names = [event["name"] for event in job.traces()[0].events]
    assert names == ["barrier", "between", "all_reduce", "after"]


def test_it_is_written_on_an_error(job):
    job.start(2, "join barrier 0@all_reduce:4 1@all_reduce:5", env=SMALL)
    assert job.finish() == [3, 3]
    for trace in job.traces():
        (error,), (failed,) = trace.of("error"), trace.of("operation", "all_reduce")
        assert error["args"]["message"] in job.errors[trace.rank]
        assert failed["args"]["unfinished"] and failed["end"] == error["start"]


def test_calls_start_and_stop_it_and_overwrite_nothing(job):
    start = f"start:{job.folder}/made/here"
    actions = f"join barrier begin:early {start} many:2 end stop stop barrier {start} barrier stop"
    job.run(1, f"{actions} vanish", env={"RONDO_TRACE": ""})
    traces = [Trace(path) for path in (job.folder / "made/here").iterdir()]
    assert sorted(map(sequence_numbers, traces)) == [[2, 3], [5]]


@pytest.mark.parametrize(
    ("action", "message"),
    [("start", "folder is NULL"), ("begin", "name is NULL"), ("end", "no open range")],
)
def test_misuse_is_named(job, action, message):
    job.start(1, action)
    assert job.finish() == [3] and message in job.errors[0]


def test_nccl_proxy_profile_gives_each_rank_a_file(job):
    env = {"RONDO_TRACE": "", "NCCL_PROXY_PROFILE": str(job.folder / "proxy.json")}
    job.run(2, "join barrier", env=env)
    assert [trace.path.name[:11] for trace in job.traces()] == ["proxy.rank0", "proxy.rank1"]


def test_the_newest_events_are_kept_and_the_rest_counted(job):
    job.run(1, "join begin:all many:50000 end", env=SMALL)
    (trace,) = job.traces()
    kept = sequence_numbers(trace)
    assert kept == list(range(50001 - len(kept), 50001))
    assert SMALL_CAPACITY - 128 <= len(kept) <= SMALL_CAPACITY
    assert trace.header["dropped"] == 50000 - len(kept)
    (whole,) = trace.of("compute", "all")
    assert all(contains(whole, event) for event in trace.events)


def test_ten_million_calls_stay_within_the_stated_memory(job):
    actions = f"join memory start:{job.folder} many:10000000 memory stop memory"
    job.run(1, actions, env={"RONDO_TRACE": ""})
    before, recording, writing = job.notes(0, "memory")
    assert recording - before <= 17 * MIB and writing - before <= 34 * MIB
    with next(job.folder.iterdir()).open() as file:
        assert f'"dropped":{10_000_000 - 16 * MIB // 64},' in file.readline()


def test_status_writes_the_trace_of_a_hung_and_stopped_job(job, rondo):
    job.start(2, "join barrier ready 1@hang all_reduce:4", env=SMALL)
    assert [process.stdout.readline() for process in job.processes] == ["ready\n"] * 2
    waiting, late = job.processes
    wait_until(lambda: '"waiting"' in rondo("status", "--json", waiting.pid).stdout)
    assert "no killed rank" in rondo("status", "--recover", job.folder).stderr
    late.send_signal(signal.SIGSTOP)
    for process in job.processes:
        result = rondo("status", "--json", "--trace", process.pid)
        assert result.returncode == 0 and json.loads(result.stdout)
        assert f"-{process.pid}.json" in result.stderr
    first, second = job.traces()
    assert first.of("operation", "all_reduce")[0]["args"]["unfinished"]
    assert sequence_numbers(second) == [1] and not second.header["complete"]


def test_status_says_when_nothing_is_tracing(job, rondo):
    job.start(1, "join ready hang", env={"RONDO_TRACE": ""})
    job.processes[0].stdout.readline()
    result = rondo("status", "--trace", job.processes[0].pid)
    assert result.returncode == 1 and "RONDO_TRACE" in result.stderr


def test_a_killed_rank_is_recovered_to_its_last_event(job, rondo):
    job.start(1, "join step:3 many:20000 begin:last kill", env=SMALL)
    assert job.finish() == [-signal.SIGKILL]
    assert rondo("status", "--recover", job.folder).returncode == 0
    (trace,) = job.traces()
    assert sequence_numbers(trace)[-1] == 20000
    assert trace.of("compute", "last")[0]["args"] == {"unfinished": True}
    assert list(job.folder.iterdir()) == [trace.path]


def test_run_traces_its_ranks_and_recovers_the_killed(job, rondo):
    flags = ["-n", 2, "--trace", job.folder.name]
    actions = ["join", "many:5", "1@kill", "barrier"]
    assert rondo("run", *flags, *job.command, *actions, cwd=job.folder.parent).returncode != 0
    assert sequence_numbers(read_traces(job.folder, 2)[1]) == [1, 2, 3, 4, 5]
    assert len(list(job.folder.iterdir())) == 2


def test_a_ring_that_cannot_be_mapped_is_copied(job, rondo, tmp_path):
    memory = tmp_path / "ramfs"
    wrappers = on_file_system(memory, "-t ramfs", then=f'cp -r "$0" "{job.folder}"')
    env = {**SMALL, "RONDO_TRACE": str(memory)}
    job.start(1, "test_clock join many:3000 sleep:1000 kill", env=env, wrappers=wrappers)
    job.finish()
    assert rondo("status", "--recover", job.folder).returncode == 0
    assert sequence_numbers(job.traces()[0]) == list(range(1, 3001))


def test_a_damaged_ring_gives_valid_json_or_a_complaint(job, rondo):
    job.start(1, "join step:1 begin:work group send:9 recv:9 many:200 run kill", env=SMALL)
    job.finish()
    (ring,) = job.folder.iterdir()
    whole = ring.read_bytes()
    used = [offset for offset in range(24, 600_000, 4) if any(whole[offset : offset + 4])]
    for seed in range(20):
        chance = random.Random(seed)
        damaged = bytearray(whole)
        for offset in chance.sample(used, 10 * seed):
            damaged[offset + chance.randrange(4)] = chance.randrange(256)
        ring.write_bytes(damaged)
        assert rondo("status", "--recover", job.folder).returncode == 0
        for path in job.folder.iterdir():
            assert json.loads(path.read_text())["traceEvents"]
            path.unlink()
    for damaged in (b"", whole[: len(whole) // 2], b"x" + whole[1:]):
        ring.write_bytes(damaged)
        result = rondo("status", "--recover", job.folder)
        assert result.returncode == 1 and "damaged" in result.stderr and ring.exists()


def check_one_warning(job, cause, **options):
    job.run(1, "join many:20000 destroy join many:5", **options)
    (warning,) = job.errors[0].splitlines()
    assert "cannot write the trace" in warning and cause in warning


def test_a_folder_that_cannot_be_made_gives_one_warning(job):
    job.folder.write_text("a file")
    check_one_warning(job, "Not a directory", env={"RONDO_TRACE": str(job.folder / "below")})


@pytest.mark.parametrize("room", ["64k", "2m"])
def test_a_full_disk_gives_one_warning_and_no_torn_trace(job, room):
    wrappers = on_file_system(job.folder, f"-t tmpfs -o size={room}", then='ls "$0"')
    check_one_warning(job, "No space left", env=SMALL, wrappers=wrappers)
    assert ".json" not in job.outputs[0]


def test_a_limit_on_file_size_raises_no_signal(job):
    check_one_warning(job, "File too large", wrappers={0: ["prlimit", f"--fsize={3 * MIB}"]})


def start_and_pause(job, before, after, **options):
    """The rank goes on when the job is finished. Gives its pid."""
    job.start(1, f"{before} pid ready input {after}", **{"env": SMALL, **options})
    _, pid = job.processes[0].stdout.readline().split()
    assert job.processes[0].stdout.readline() == "ready\n"
    return int(pid)


def is_mapped(pid):
    return ".ring" in Path(f"/proc/{pid}/maps").read_text()


@pytest.mark.parametrize("first", ["", "block", "handle"])
def test_a_ring_that_is_cut_short_raises_no_signal(job, first):
    start_and_pause(job, f"{first} join many:100", "sleep:100 many:5")
    os.truncate(next(job.folder.glob("*.ring")), 0)
    assert job.finish() == [0]
    (trace,) = job.traces()
    assert sequence_numbers(trace)[-5:] == [101, 102, 103, 104, 105]
    assert trace.header["communicators"]


def test_a_ring_that_loses_its_blocks_on_a_full_disk_raises_no_signal(job):
    """As when a file system copies on write, and a snapshot or a reflink holds the old blocks."""
    wrappers = on_file_system(job.folder, "-t tmpfs -o size=4m")
    pid = start_and_pause(job, "join", "many:20000", wrappers=wrappers)
    folder = Path(f"/proc/{pid}/root{job.folder}")
    hole = ["--punch-hole", f"--offset={MIB}", f"--length={MIB // 2}"]
    subprocess.run(["fallocate", *hole, next(folder.glob("*.ring"))], check=True, timeout=60)
    with pytest.raises(OSError, match="No space"):
        (folder / "filler").write_bytes(bytes(4 * MIB))
    assert job.finish() == [0]
    (warning,) = job.errors[0].splitlines()
    assert "No space left" in warning


def test_under_a_later_handler_of_sigbus_the_ring_is_copied(job, rondo):
    pid = start_and_pause(job, "test_clock join many:5 handle", "many:5 sleep:1000 kill")
    wait_until(lambda: not is_mapped(pid))
    job.finish()
    assert rondo("status", "--recover", job.folder).returncode == 0
    assert sequence_numbers(job.traces()[0]) == list(range(1, 11))


@pytest.mark.parametrize(("first", "status"), [("", -signal.SIGBUS), ("handle", 4)])
@pytest.mark.parametrize("is_sent", [False, True])
def test_any_other_sigbus_reaches_the_program(job, first, status, is_sent):
    pid = start_and_pause(job, f"{first} join", "hang" if is_sent else "fault")
    if is_sent:
        os.kill(pid, signal.SIGBUS)
    assert job.finish() == [status]


def test_a_limit_on_file_size_that_comes_later_raises_no_signal(job):
    pid = start_and_pause(job, "join handle", "many:100 destroy")
    wait_until(lambda: not is_mapped(pid))
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (4096, 4096))
    assert job.finish() == [0]
    assert "File too large" in job.errors[0]


def test_a_link_in_the_folder_is_not_followed(job, tmp_path):
    pid = start_and_pause(job, "join barrier", "")
    (ring,) = job.folder.iterdir()
    precious = tmp_path / "precious"
    precious.write_text("mine")
    (job.folder / f"rank0-{ring.stem}.json.{pid}.part").symlink_to(precious)
    assert job.finish() == [0]
    assert precious.read_text() == "mine"
    assert sequence_numbers(job.traces()[0]) == [1]


def test_only_its_owner_may_write_to_a_ring(job):
    start_and_pause(job, "join", "", wrappers={0: ["sh", "-c", 'umask 0; exec "$@"', "sh"]})
    (ring,) = job.folder.iterdir()
    assert ring.stat().st_mode & 0o022 == 0
