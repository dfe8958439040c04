"""Dumps of PyTorch's Flight Recorder. bench/hangs.py plants hangs in real jobs."""

import gzip
import json
import os
import pickle
import struct

import pytest
from trace_builder import FIXTURES, write

RECORDED = FIXTURES.parent / "dumps"
GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3]}


def call(name="all_reduce", line=1, group="0", count=8, state="completed"):
    """The group "pair" is the rank's own pair."""
    return {"name": name, "line": line, "group": group, "count": count, "state": state}


def waiting(*arguments, **keywords):
    return call(*arguments, **keywords, state="started")


IN_PAIR, IN_ALL = {"line": 11, "group": "pair"}, {"line": 12}
HISTORY = [call(**IN_PAIR), call(**IN_ALL)] * 3


def dump_of(rank, calls, groups=GROUPS):
    own = {name: ranks for name, ranks in groups.items() if rank in ranks}
    entries, counts = [], dict.fromkeys(own, 0)
    for each in calls:
        group = str(1 + rank // 2) if each["group"] == "pair" else each["group"]
        is_p2p = each["name"].startswith(("send", "recv"))
        counts[group] += not is_p2p
        frames = [("f", "/lib/torch/distributed/c10d.py", 999), ("g", "train.py", each["line"])]
        entry = {
            "frames": [dict(zip(("name", "filename", "line"), f, strict=True)) for f in frames],
            "record_id": len(entries),
            "pg_id": list(own).index(group),
            "process_group": (group, "default_pg" if group == "0" else "undefined"),
            "collective_seq_id": counts[group],
            "profiling_name": f"nccl:{each['name']}",
            "time_created_ns": 1_800_000_000_000_000_000 + len(entries),
            "duration_ms": 0.5,
            "input_sizes": [[each["count"]]],
            "input_dtypes": ["Float"],
            "state": each["state"],
            "retired": each["state"] == "completed",
            "is_p2p": is_p2p,
        }
        entries.append(entry)
    return {
        "version": "2.10",
        "pg_config": {
            name: {"name": name, "desc": "default_pg" if name == "0" else "", "ranks": str(ranks)}
            for name, ranks in own.items()
        },
        "pg_status": {
            str(number): {"last_enqueued_collective": count}
            for number, count in enumerate(counts.values())
        },
        "entries": entries,
    }


FORMS = {
    "protocol 2": lambda dump: pickle.dumps(dump, 2),
    "protocol 5": lambda dump: pickle.dumps(dump, 5),
    "json": lambda dump: json.dumps(dump, sort_keys=True).encode(),
}


def write_job(folder, endings, form="protocol 2", history=HISTORY):
    """Each rank makes the calls of the history, and then its own. None leaves no dump."""
    for rank, ending in enumerate(endings):
        if ending is not None:
            write(folder / f"trace_{rank}", FORMS[form](dump_of(rank, history + ending)))
    return folder


def verdicts(report):
    return [
        (hang["cause"], hang["ranks"], hang["call"] and hang["call"]["line"])
        for hang in report["hangs"]
    ]


IN_STEP = [call(**IN_PAIR), waiting(**IN_ALL)]
UNSTARTED = [call(**IN_PAIR), call(**IN_ALL, state="scheduled")]
AHEAD = [call(**IN_PAIR, state="scheduled"), call(**IN_ALL, state="scheduled")]

# The ranks' last calls; and the cause, the culprits and the line of their call.
HANGS = {
    "another call": (
        [IN_STEP, IN_STEP, [call(**IN_PAIR), waiting("broadcast", 30)], IN_STEP],
        ("other_call", [2], 30),
    ),
    "another size": (
        [[call(**IN_PAIR), waiting(line=31, count=9)], IN_STEP, IN_STEP, IN_STEP],
        ("other_call", [0], 31),
    ),
    "another call in a pair, told by habit": (
        [IN_STEP, IN_STEP, [waiting(**IN_PAIR)], [waiting("barrier", 32, "pair")]],
        ("other_call", [3], 32),
    ),
    "no call": ([IN_STEP, [call(**IN_PAIR)], IN_STEP, IN_STEP], ("no_call", [1], 11)),
    "no call, which holds up a partner": (
        [IN_STEP, IN_STEP, [waiting(**IN_PAIR)], []],
        ("no_call", [3], 12),
    ),
    "no call on most ranks": (
        [[call(**IN_PAIR)], IN_STEP, [call(**IN_PAIR)], [call(**IN_PAIR)]],
        ("no_call", [0, 2, 3], 11),
    ),
    "a call of one rank alone": ([[waiting(line=33)], [], [], []], ("lone_call", [0], 33)),
    "a call that is skipped in a pair": (
        [IN_STEP, IN_STEP, [waiting(**IN_ALL)], [waiting(**IN_PAIR)]],
        ("other_group", [2], 12),
    ),
    "a call too many in a pair": (
        [IN_STEP, IN_STEP, IN_STEP, [call(**IN_PAIR), waiting(line=34, group="pair")]],
        ("other_group", [3], 34),
    ),
    "no dump": ([IN_STEP, IN_STEP, [waiting(**IN_PAIR)], None], ("no_dump", [3], None)),
    "no dump from an innocent rank": (
        [None, IN_STEP, IN_STEP, [call(**IN_PAIR)]],
        ("no_call", [3], 11),
    ),
    "a GPU that never starts": (
        [IN_STEP, UNSTARTED, IN_STEP, IN_STEP],
        ("not_started", [1], 12),
    ),
    "a GPU that never starts, and hosts that enqueue ahead": (
        [IN_STEP + AHEAD, UNSTARTED + AHEAD, IN_STEP, IN_STEP + AHEAD],
        ("not_started", [1], 12),
    ),
    "the network, and hosts that enqueue ahead": (
        [IN_STEP + AHEAD, IN_STEP + AHEAD[:1], IN_STEP, IN_STEP + AHEAD * 2],
        ("incomplete", [], None),
    ),
    "a call too many, of the usual size": (
        [[call(line=12)] * 3] * 3 + [[call(line=40), *[call(line=12)] * 2, waiting(line=12)]],
        ("other_call", [3], 40),
    ),
    "a call that is skipped, of the usual size": (
        [[call(line=12)] * 3] + [[call(line=40), *[call(line=12)] * 2, waiting(line=12)]] * 3,
        ("other_call", [0], 12),
    ),
    "no call, after a line that is one rank's by design": (
        [[call(line=40), call(line=13), waiting(line=12)]] + [[call(line=41), call(line=13)]] * 3,
        ("lone_call", [0], 12),
    ),
    "the network": ([IN_STEP] * 4, ("incomplete", [], None)),
    "two against two": (
        [[waiting("barrier", 35)]] * 2 + [[waiting("broadcast", 36)]] * 2,
        ("disagreement", [], 36),
    ),
    "a pipeline": (
        [[waiting("send 0->1")], [], [waiting("recv 2<-1")], [waiting("recv 3<-2")]],
        ("no_call", [1], 12),
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", HANGS)
def test_the_culprit_is_named(analyze, tmp_path, case, form):
    endings, verdict = HANGS[case]
    assert verdicts(analyze(write_job(tmp_path, endings, form))) == [verdict]


def test_what_pytorch_wrote(rondo):
    """Rank 1 of a job on Gloo called broadcast, and the recorder of 2.14 names no groups."""
    result = rondo("analyze", RECORDED)
    assert (result.returncode, result.stderr) == (0, "")
    assert (
        "Rank 1 called broadcast 3 of the default group from train.py line 9, "
        "where ranks 0 and 2 called all_reduce 3 of the default group from train.py line 10."
    ) in " ".join(result.stdout.split())


def test_a_healthy_job_has_no_hang(analyze, tmp_path):
    shares = [[call("all_gather", count=rank), call("all_to_all", count=rank)] for rank in range(4)]
    report = analyze(write_job(tmp_path, shares))
    assert (report["hangs"], report["warnings"]) == ([], [])
    assert "no hang" in report["findings"][0]


def test_a_mismatch_that_the_job_outlived_is_not_the_cause(analyze, tmp_path):
    endings = [[call(count=9 if rank == 0 else 8), *HISTORY * 6] for rank in range(4)]
    endings = [ending + [waiting(**IN_ALL)] * (rank != 2) for rank, ending in enumerate(endings)]
    assert verdicts(analyze(write_job(tmp_path, endings))) == [("no_call", [2], 12)]


def write_changed(folder, endings, change):
    for rank, ending in enumerate(endings):
        dump = dump_of(rank, HISTORY + ending)
        change(rank, dump["entries"])
        write(folder / f"trace_{rank}", pickle.dumps(dump))
    return folder


def test_a_type_that_differed_in_a_completed_call_is_not_the_cause(analyze, tmp_path):
    def change(rank, entries):
        entries[1]["input_dtypes"] = ["Float" if rank else "Int"]

    report = analyze(write_changed(tmp_path, HANGS["no call"][0], change))
    assert verdicts(report) == [("no_call", [1], 11)]


def test_a_rank_is_absent_though_its_calls_in_the_group_are_overwritten(analyze, tmp_path):
    def change(_, entries):
        del entries[: len(HISTORY)]

    report = analyze(write_changed(tmp_path, HANGS["no call"][0], change))
    assert verdicts(report) == [("no_call", [1], 11)]


def test_a_missing_dump_does_not_hide_a_gpu_that_never_starts(analyze, tmp_path):
    report = analyze(write_job(tmp_path, [IN_STEP, UNSTARTED, IN_STEP, None]))
    assert verdicts(report) == [("no_dump", [3], None), ("not_started", [1], 12)]


def test_dumps_of_a_running_job_get_a_caveat(analyze, tmp_path):
    running = analyze(write_job(tmp_path / "running", [HISTORY, HISTORY, HISTORY, []]))
    hung = analyze(write_job(tmp_path / "hung", HANGS["no call"][0]))
    assert "may only have been running" in running["findings"][0]
    assert "may only have been running" not in hung["findings"][0]


def test_dumps_with_no_calls_prove_nothing(analyze, tmp_path):
    assert "hold no calls" in analyze(write_job(tmp_path, [[]] * 4, history=[]))["findings"][0]


def test_the_line_is_the_program_s(analyze, tmp_path):
    def change(_, entries):
        for entry in entries:
            entry["frames"][1]["filename"] = "/home/torch/train.py"
            entry["frames"].insert(1, {"filename": "/site-packages/wrapper.py", "line": 7})

    report = analyze(write_changed(tmp_path, HANGS["no call"][0], change))
    assert "wrapper.py line 7 under /home/torch/train.py line 12," in report["findings"][0]


def test_a_rank_whose_old_calls_are_overwritten_is_not_taken_to_be_absent(analyze, tmp_path):
    for rank in range(4):
        dump = dump_of(rank, [call(group="pair"), call(), call()])
        del dump["entries"][: rank % 2]
        write(tmp_path / f"trace_{rank}", pickle.dumps(dump))
    assert analyze(tmp_path)["hangs"] == []


@pytest.mark.parametrize("form", FORMS)
def test_a_cut_anywhere_blames_no_innocent_rank(analyze, tmp_path, form):
    write_job(tmp_path, HANGS["no call"][0], form)
    whole = (tmp_path / "trace_3").read_bytes()
    for cut in range(0, len(whole), len(whole) // 40):
        write(tmp_path / "trace_3", whole[:cut])
        report = analyze(tmp_path)
        assert verdicts(report) == [("no_call", [1], 11)], cut
        assert any("trace_3" in warning for warning in report["warnings"])


def test_the_status_in_a_cut_pickle_still_shows_the_culprit(analyze, tmp_path):
    culprit = write_job(tmp_path, HANGS["no call"][0]) / "trace_1"
    os.truncate(culprit, culprit.stat().st_size - 150)
    assert verdicts(analyze(tmp_path)) == [("no_call", [1], None)]


def test_a_size_that_cannot_be_read_is_no_mismatch(analyze, tmp_path):
    path = write_job(tmp_path, HANGS["no call"][0], "json") / "trace_3"
    path.write_text(path.read_text().replace("[[8]]", "[[NaN]]", 1))
    report = analyze(tmp_path)
    assert verdicts(report) == [("no_call", [1], 11)]
    assert "entries left out" in report["warnings"][0]


def test_the_fullest_of_a_rank_s_dumps_counts(analyze, tmp_path, with_zlib):
    write_job(tmp_path / "earlier", [[]] * 4, "json")
    for path in write_job(tmp_path / "later", HANGS["another call"][0]).glob("trace_?"):
        write(path.with_suffix(".pkl.gz"), gzip.compress(path.read_bytes()))
        path.unlink()
    report = analyze(tmp_path)
    assert verdicts(report) == [("other_call", [2], 30)]
    assert len(report["warnings"]) == 4


def test_dumps_beside_traces(analyze, rondo, tmp_path):
    dumps = write_job(tmp_path, HANGS["no call"][0])
    report = analyze(dumps, FIXTURES / "kineto-gpu-0.json")
    assert len(report["ranks"]) == len(report["hangs"]) == 1
    refused = rondo("analyze", dumps, "--html", tmp_path / "page")
    assert refused.returncode == 1
    assert "no timeline" in refused.stderr


def test_a_file_s_name_cannot_steer_the_terminal(rondo, tmp_path):
    for path in write_job(tmp_path, HANGS["no call"][0]).iterdir():
        path.write_bytes(path.read_bytes().replace(b"train.py", b"\x1b[2Jn.py"))
    assert "\\x1b[2Jn.py" in rondo("analyze", tmp_path).stdout


def test_a_pickle_runs_no_code(rondo, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = write(tmp_path / "trace_0", pickle.dumps({**dump_of(0, HISTORY), "x": Payload()}))
    result = rondo("analyze", path)
    assert result.returncode == 1
    assert "more than plain data" in result.stderr
    assert not (tmp_path / "ran").exists()


def repeating():
    dump = dump_of(0, HISTORY)
    entry = dump["entries"][0]
    entry["frames"] = entry["frames"][:1] * 10_000
    return pickle.dumps({**dump, "entries": [entry] * 10_000})


REFUSED = {
    "other data": (lambda: pickle.dumps({"segments": []}), "no dump of PyTorch's Flight Recorder"),
    "a list that holds itself": (lambda: b"\x80\x02]q\0h\0a.", "no dump of"),
    "repetition": (repeating, "repeats its data more than 64 times"),
    "a long string": (lambda: b"\x80\x02X" + struct.pack("<I", 1 << 31), "longer than the limit"),
    "a far memo": (lambda: b"\x80\x02Nr\xff\xff\xff\xff.", "offset 8: the pickle is damaged"),
    "too many lists": (lambda: b"\x80\x02" + b"]" * (1 << 21), "than the limit of 8388608"),
    "too many values": (lambda: b"\x80\x02" + b"\x80\x02" * (1 << 23), "than the limit of 8388608"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_limits(rondo, tmp_path, case):
    make, message = REFUSED[case]
    result = rondo("analyze", write(tmp_path / "trace_0", make()))
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_a_dump_s_name_must_give_its_rank(rondo, tmp_path):
    result = rondo("analyze", write(tmp_path / "dump", pickle.dumps(dump_of(0, HISTORY))))
    assert result.returncode == 1
    assert "must end in that" in result.stderr


def test_a_number_outside_the_job_is_no_rank(rondo, tmp_path):
    result = rondo("analyze", write(tmp_path / "dump_31410", pickle.dumps(dump_of(0, HISTORY))))
    assert (result.returncode, result.stdout) == (1, "")
    assert "must end in a rank below 4" in result.stderr


def test_a_worker_s_number_is_no_rank(analyze, tmp_path):
    for path in list(write_job(tmp_path, HANGS["no call"][0]).iterdir()):
        path.rename(path.with_name(f"worker0_{path.name}"))
    assert verdicts(analyze(tmp_path)) == [("no_call", [1], 11)]
