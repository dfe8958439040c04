"""Files as people really have them."""

import gzip
import json
import os
import random
import re
from decimal import Decimal

import pytest
from trace_builder import FIXTURES, kineto, span, strict_json, times, write

CLEAN = (FIXTURES / "kineto-gpu-0.json").read_bytes()
FIGURES = (2000, 1000, 600, 200, 600)
LIMIT = 4 << 20


def with_name(name):
    return CLEAN.replace(b'"gemm"', b'"' + name + b'"')


def with_argument(value):
    return CLEAN.replace(b'"args": {"corr', b'"args": {"x": ' + value + b', "corr')


def with_event(text):
    marker = b'{"ph": "X", "cat": "cpu_op"'
    return CLEAN.replace(marker, text + b",\n" + marker)


HARMLESS = {
    "empty event": CLEAN.replace(b"\n]", b",{} ]"),
    "dangling commas": CLEAN.replace(b"\n]", b",\n]").replace(b"}}", b"},}"),
    **{f"bare {word}": with_argument(word.encode()) for word in ("inf", "-inf", "N/A", "nan")},
    **{f"bare {word}": with_argument(word.encode()) for word in ("NaN", "Infinity", "0x262ca50")},
    "bare type": with_argument(b"ncclFloat32"),
    "no value": with_argument(b""),
    "byte-order mark": b"\xef\xbb\xbf" + CLEAN,
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "one line": json.dumps(json.loads(CLEAN), separators=(",", ":")).encode(),
    "header last": json.dumps(dict(reversed(json.loads(CLEAN).items())), indent="\t").encode(),
    **{
        encoding: ("\ufeff" + CLEAN.decode()).encode(encoding)
        for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    },
    "half a surrogate": CLEAN.decode().replace("mm", "\ud800").encode("utf-16", "surrogatepass"),
    "longest string": with_name(b"x" * LIMIT),
    "deepest nesting": with_argument(b"[" * 124 + b"]" * 124),
}

# What a profiler wrote, and the name that it meant.
NAMES = {
    b"bad \xff\xc3 bytes": "bad \ufffd\ufffd bytes",
    b"raw\n\t\x01\x00 controls": "raw\n\t\x01? controls",
    rb"C:\new\Users\x.py(3): f": r"C:\new\Users\x.py(3): f",
    b"C:\\Users\\": "C:\\Users\\",
    b'say "hi"': 'say "hi"',
    b'f("a", "b")': 'f("a", "b")',
    b'x["a"], y': 'x["a"], y',
    b'{"a": "b", "c": {"d": "e"}}': '{"a": "b", "c": {"d": "e"}}',
    b'[{"a": "b"}, {"c": [{"d": 1}]}] "x"': '[{"a": "b"}, {"c": [{"d": 1}]}] "x"',
    b'one " and {': 'one " and {',
}


@pytest.fixture
def read(analyze, tmp_path):
    def run(content, *arguments):
        report = analyze(write(tmp_path / "trace", content), *arguments)
        return times(report["ranks"][0]["all"]), " ".join(report["warnings"])

    return run


@pytest.mark.parametrize("variant", HARMLESS)
def test_reads_like_the_clean_file(read, tmp_path, variant):
    assert HARMLESS[variant] != CLEAN
    assert read(HARMLESS[variant], "--merge", tmp_path / "merged") == (FIGURES, "")
    assert strict_json((tmp_path / "merged").read_text())["traceEvents"]


def kernel_names(merged):
    events = strict_json(merged.read_text())["traceEvents"]
    return [event["name"] for event in events if event.get("cat") == "kernel"]


@pytest.mark.parametrize("written", NAMES)
def test_unescaped_names(read, tmp_path, written):
    assert read(with_name(written), "--merge", tmp_path / "merged") == (FIGURES, "")
    assert kernel_names(tmp_path / "merged")[::2] == [NAMES[written]] * 2


@pytest.mark.parametrize("encoding", ["ascii", "utf-8", "utf-16"])
def test_tolerance_never_misreads_valid_json(analyze, tmp_path, encoding):
    rng = random.Random(encoding)
    parts = [*'"\\{}[],: \na\u00e9\u4e16\U0001f600', '", "', '": ', '"}', "\\u0041", "pid"]
    names = ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(6000)]
    events = [span("kernel", name, 1, 2, {name: [name], "last": name}) for name in names]
    separators = rng.choice([(",", ":"), (", ", ": ")])
    text = json.dumps(kineto(events), ensure_ascii=encoding == "ascii", separators=separators)
    merged = tmp_path / "merged"
    assert not analyze(write(tmp_path / "t", text.encode(encoding)), "--merge", merged)["warnings"]
    copied = strict_json(merged.read_text())["traceEvents"][: len(events)]
    assert [(e["name"], e["args"]) for e in copied] == [(e["name"], e["args"]) for e in events]


def test_a_cut_anywhere_loses_only_what_follows(analyze, tmp_path):
    events = [span("kernel", 'a "b"', 10 * n, 10 * n + 1, {"g": [1, 2]}) for n in range(1, 4)]
    text = json.dumps(events).encode()
    cuts = range(text.index(b"}}") + 2, len(text))
    for cut in cuts:
        write(tmp_path / f"{cut}.json.tmp", text[:cut])
    report = analyze(tmp_path)
    for cut, rank in zip(cuts, report["ranks"], strict=True):
        assert rank["all"]["computation_ns"] == 1000 * text[:cut].count(b"}}")
        warnings = " ".join(each for each in report["warnings"] if rank["source"] in each)
        assert f"cut off at offset {cut}" in warnings
        assert ("dropped: 1," in warnings) != text[:cut].endswith((b"}}", b"}},", b"}}, "))


@pytest.mark.parametrize("junk", [b'{"ph": "X", junk, "args": {"a": [1]}}', b"17", b"\0\0\0"])
def test_junk_among_the_events_costs_only_itself(read, junk):
    figures, warnings = read(with_event(junk))
    assert figures == FIGURES
    offset = int(re.search(r"dropped: 1, the first at offset (\d+)", warnings)[1])
    assert 0 <= offset - with_event(junk).index(junk + b",") <= len(junk)


@pytest.mark.parametrize(
    "times_text", ['"ts": 0, "dur": 0', '"ts": 1200, "dur": -5', '"ts": nan', '"ts": 1e99']
)
def test_lost_times_are_dropped_and_counted(read, times_text):
    lost = f'{{"ph": "X", "cat": "kernel", {times_text}, "args": {{"correlation": 1}}}}'
    figures, warnings = read(with_event(lost.encode()))
    assert figures == FIGURES
    assert warnings.endswith("impossible times: 1")


@pytest.mark.parametrize(
    ("start", "duration", "nanoseconds"),
    [
        ("1.2e3", "25E-1", 2500),
        ("-3.5", "0.0014999", 1),
        ("1", "0.0015", 2),
        ("1.712345678901234567e15", "1e+0", 1000),
    ],
)
def test_times_in_any_notation_keep_their_nanoseconds(
    analyze, tmp_path, start, duration, nanoseconds
):
    """Two kernels start together, so an error in either start would lengthen their union."""
    starts = (start, f"{Decimal(start):f}")
    events = [f'{{"ph": "X", "cat": "kernel", "ts": {ts}, "dur": {duration}}}' for ts in starts]
    report = analyze(write(tmp_path / "t", f"[{','.join(events)}]".encode()))
    assert report["ranks"][0]["all"]["computation_ns"] == nanoseconds


def test_unknown_categories_are_counted(read):
    figures, warnings = read(with_event(json.dumps(span("npu_kernel", "k", 1, 2)).encode()))
    assert figures == FIGURES
    assert warnings.endswith("such as 'npu_kernel', left out: 1")


@pytest.mark.parametrize(
    "event", ['"name": "k"', '"ph": "B", "cat": "kernel", "name": "k"', '"ph": "X", "name": "k"']
)
def test_events_that_are_no_spans_of_the_format_are_counted(read, event):
    figures, warnings = read(with_event(f'{{{event}, "ts": 1200, "dur": 5}}'.encode()))
    assert figures == FIGURES
    assert warnings.endswith("of another format: 1")


def test_a_list_of_objects_after_junk_does_not_end_the_events(read):
    figures, warnings = read(with_event(b'{"ph": "X", junk, "args": {"a": [{"b": 1}, {"c": 2}]}}'))
    assert figures == FIGURES
    assert "dropped: 1," in warnings


@pytest.mark.parametrize("cut_after", [b'"gem', b"}},"])
@pytest.mark.parametrize("padding", [0, *range(131030, 131080, 7)])
def test_a_cut_trace_is_not_merged_with_the_next(rondo, tmp_path, cut_after, padding):
    cut = CLEAN[: CLEAN.index(cut_after) + len(cut_after)]
    following = json.dumps(kineto([span("kernel", "k", 1, 2)], rank=1)).encode()
    spaces = b" " * max(0, padding - len(cut) - following.index(b'"traceEvents"'))
    result = rondo("analyze", write(tmp_path / "t", spaces + cut + following))
    assert result.returncode == 1
    offset = (spaces + cut + following).rindex(b'"traceEvents"')
    assert f"offset {offset}: a trace that is cut off runs into another" in result.stderr


@pytest.mark.parametrize("is_first_bare", [False, True])
@pytest.mark.parametrize("is_second_bare", [False, True])
@pytest.mark.parametrize("indent", [None, 1])
def test_a_cut_anywhere_is_told_from_the_next_trace(
    rondo, tmp_path, is_first_bare, is_second_bare, indent
):
    events = [span("kernel", "gemm", n, n + 1, {"grid": [1, 2]}) for n in range(1, 4)]
    first = json.dumps(events if is_first_bare else kineto(events)).encode()
    second = json.dumps(events if is_second_bare else kineto(events), indent=indent).encode()
    cuts = range(first.index(b"}}") + 2, first.rindex(b"}}") + 3)
    for cut in cuts:
        write(tmp_path / f"{cut}.json", first[:cut] + second)
    errors = rondo("analyze", tmp_path).stderr
    found = re.findall(r"/(\d+)\.json: offset (\d+): a trace that is cut off runs into", errors)
    # An array where a value belongs is that value: it is dropped with the event, as damage.
    in_place_of_value = re.compile(rb"(: ?|\[[\d, ]*)$")
    told = [c for c in cuts if not (is_second_bare and in_place_of_value.search(first[:c]))]
    start = second.index(b"[" if is_second_bare else b'"traceEvents"')
    assert sorted((int(cut), int(at)) for cut, at in found) == [(c, c + start) for c in told]


def test_several_gpus_or_ranks_in_one_trace_get_a_warning(analyze, tmp_path):
    kernels = [span("kernel", "k", 1, 2, pid=gpu) for gpu in range(2)]
    assert "several GPUs" in analyze(write(tmp_path / "g", kineto(kernels)))["warnings"][-1]
    calls = [
        span("operation", "all_reduce", 1, 2, {"comm": "a", "seq": 1}, rank) for rank in range(2)
    ]
    assert "several ranks" in " ".join(analyze(write(tmp_path / "r", calls))["warnings"])


def test_gzip(read, with_zlib):
    members = [gzip.compress(part) for part in (CLEAN[:700], b"", CLEAN[700:])]
    assert read(b"".join(members)) == (FIGURES, "")
    assert read(gzip.compress(CLEAN) + bytes(100)) == (FIGURES, "")
    assert read(gzip.compress(CLEAN.decode().encode("utf-16"))) == (FIGURES, "")
    figures, warnings = read(gzip.compress(CLEAN, compresslevel=0)[:-40])
    assert figures == FIGURES
    assert "cut off" in warnings


def test_a_cut_anywhere_in_the_gzip_data_is_told(rondo, tmp_path, with_zlib):
    whole = gzip.compress(CLEAN)
    paths = [write(tmp_path / f"{cut}.gz", whole[:cut]) for cut in range(2, len(whole))]
    result = rondo("analyze", *paths)
    assert result.returncode == 1
    assert result.stderr.count("the gzip data is cut off") == len(paths)
    assert f"rondo: {paths[0]}: the gzip data is cut off" in result.stderr
    assert f"rondo: warning: {paths[-1]}: the gzip data is cut off" in result.stderr


def test_corrupt_gzip_is_an_error(rondo, tmp_path, with_zlib):
    corrupt = gzip.compress(CLEAN, compresslevel=0).replace(b"1100", b"1101")
    result = rondo("analyze", write(tmp_path / "t.gz", corrupt))
    assert result.returncode == 1
    assert re.search(r"t\.gz: offset \d+: the gzip data is corrupt", result.stderr)


def test_a_pipe(analyze, rondo, tmp_path):
    assert times(analyze("-", input=CLEAN.decode())["ranks"][0]["all"]) == FIGURES
    result = rondo("analyze", "-", "--merge", tmp_path / "m", input=CLEAN.decode())
    assert result.returncode == 1
    assert "must be a file" in result.stderr


REFUSED = {
    "empty": (b"", "offset 0: not a trace: it is empty"),
    "text": (b"  hello", "offset 2: not a trace: it is not JSON"),
    "UTF-16 with no mark": (CLEAN.decode().encode("utf-16-le"), "not a trace: it is not JSON"),
    "numbers": (b"[1, 2]", "does not hold events"),
    "settings": (b'{"a": 1}', "offset 8: not a trace: it has no traceEvents"),
    "records": (b"[" + b'{"a": 1},' * 100_000, "offset 9009: not a trace: its objects"),
    "browser": (b'[{"ph": "X", "cat": "v8", "ts": 1, "dur": 1}]', "holds no work"),
    "brackets": (b"[" * 100_000, "offset 2: not a trace"),
    "deep": (with_argument(b"[" * 125 + b"]" * 125), "nesting is deeper than the limit of 128"),
    "long": (with_name(b"x" * (LIMIT + 1)), f"offset {CLEAN.index(b'gemm') - 1}: a string is"),
    "long word": (with_argument(b"1" * 3 * LIMIT), f"limit of {LIMIT} bytes"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusal_names_file_offset_and_cause(rondo, tmp_path, case):
    content, message = REFUSED[case]
    result = rondo("analyze", write(tmp_path / "bad.json", content))
    assert (result.returncode, result.stdout) == (1, "")
    assert re.search(r"bad\.json: offset \d+: ", result.stderr)
    assert message in result.stderr


def test_missing_paths_and_empty_folders(rondo, tmp_path):
    assert "absent: No such file" in rondo("analyze", tmp_path / "absent").stderr
    result = rondo("analyze", tmp_path)
    assert (result.returncode, result.stderr) == (1, "rondo: no trace was found\n")
    assert rondo("analyze").returncode == 2


def test_a_folder_is_searched_and_what_is_no_trace_is_named(analyze, tmp_path):
    first = write(tmp_path / "a" / "b" / "first", CLEAN)
    write(tmp_path / "notes.txt", b"hello")
    write(tmp_path / ".hidden", CLEAN)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    report = analyze(tmp_path, first)
    assert [rank["source"] for rank in report["ranks"]] == [str(first)]
    [warning] = report["warnings"]
    assert "notes.txt: skipped: offset 0" in warning


def test_two_claims_to_one_rank_are_refused(rondo, tmp_path):
    result = rondo("analyze", write(tmp_path / "a", CLEAN), write(tmp_path / "b", CLEAN))
    assert result.returncode == 1
    assert f"{tmp_path}/a and {tmp_path}/b both claim rank 0" in result.stderr


def test_files_with_no_rank_get_the_lowest_free_ones(analyze, tmp_path):
    for name, rank in (("w10", None), ("w9", None), ("z", 1)):
        write(tmp_path / name, kineto([span("kernel", "k", 1, 2)], rank))
    report = analyze(tmp_path)
    assert [os.path.basename(rank["source"]) for rank in report["ranks"]] == ["w9", "z", "w10"]
    assert len([each for each in report["warnings"] if "names no rank" in each]) == 2


def test_a_second_host_s_devices_follow_the_first_s(analyze, tmp_path):
    for host in "ab":
        write(tmp_path / host, (FIXTURES / "xla-cpu.json").read_bytes())
    report = analyze(tmp_path)
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1, 2, 3]
    assert "same devices" in report["warnings"][0]


def test_joined_files_stay_two_ranks(analyze, tmp_path):
    joined = CLEAN + (FIXTURES / "kineto-gpu-1.json").read_bytes() + b"done\n"
    report = analyze(write(tmp_path / "joined", joined), "--merge", tmp_path / "merged")
    assert [rank["all"]["computation_ns"] for rank in report["ranks"]] == [600_000, 1_200_000]
    assert "the rest was left out" in report["warnings"][0]
    assert len(kernel_names(tmp_path / "merged")) == 8
