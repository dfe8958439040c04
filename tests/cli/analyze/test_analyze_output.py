"""The table, the CSV, the page and the progress line."""

import csv
import html
import json
import os
import pty
import re
import select
import shutil
import subprocess
import time

import pytest
from job_simulator import Job, grid, hybrid, slow
from trace_builder import FIXTURES, NCCL, kernel, kineto, span, step, write

GPU_PAIR = [FIXTURES / f"kineto-gpu-{rank}.json" for rank in (0, 1)]
HOSTILE = [
    "</script><img src=x onerror=\"document.title='taken'\"><!--<script>",
    '=HYPERLINK("x"),\r\n"',
    "\x1b[2J\x07\x9b\u202e%s%n",
    "__proto__",
]
TIME_LIMIT = 120

# Runs in the page once it is drawn, and leaves what it saw in the document.
PROBE = """<script>
const $ = (query) => document.querySelector(query);
const count = (query) => document.querySelectorAll(query).length;
const canvas = $("canvas");
const box = canvas.getBoundingClientRect();
const at = (x, y, more) =>
  ({ clientX: box.left + 62 + x * (box.width - 62), clientY: box.top + y, bubbles: true, ...more });
const look = () => [$("#view").textContent, canvas.toDataURL()];
const seen = { errors, title: document.title, images: count("img"), bars: count(".bar"),
  dots: count("#bandwidth circle"), text: document.querySelector("main").innerText,
  cells: count(".cell"), height: document.body.scrollHeight,
  reasons: $("#reasons").innerText, whatIf: $("#what-if").innerText,
  findings: $("#findings").innerText, menus: count("select"), whole: look(),
  waits: [...document.querySelectorAll("#waits td")].map((cell) => cell.textContent) };
canvas.dispatchEvent(new PointerEvent("pointermove", at(0.1, 46)));
seen.tip = $("#tip").textContent;
canvas.dispatchEvent(new WheelEvent("wheel", at(0.5, 40, { deltaY: -500 })));
seen.zoomed = look();
canvas.dispatchEvent(new PointerEvent("pointerdown", at(0.6, 40, { buttons: 1 })));
canvas.dispatchEvent(new PointerEvent("pointermove", at(0.36, 40, { buttons: 1 })));
seen.dragged = look();
$("#zoom-reset").click();
seen.reset = look();
document.body.append(Object.assign(document.createElement("pre"),
  { id: "seen", textContent: JSON.stringify(seen) }));
</script>"""
CATCHER = "<script>const errors = []; onerror = (message) => errors.push(message);</script>"


@pytest.fixture
def hostile_trace(tmp_path):
    events = []
    for number, name in enumerate(HOSTILE, start=1):
        events += [step(name, 1000 * number, 1000 * number + 1000)]
        events += kernel(name, 1000 * number, 1000 * number + 1, 1000 * number + 900)
    return write(tmp_path / "-1+<b>\x1b[31m\n.json", kineto(events, rank=None))


@pytest.fixture
def browse(rondo, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")

    def run(*traces):
        page = tmp_path / ".page.html"
        assert rondo("analyze", *traces, "--html", page).returncode == 0
        text = page.read_text()
        assert not re.search(r"""\b(src|href)=["']|url\(|@import""", text)
        page.write_text(text.replace("<body>", "<body>" + CATCHER) + PROBE)
        # Its sandbox does not start as root. The page is ours, and no host name resolves.
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1280,1000"]
        command = [chromium, *flags, f"--user-data-dir={tmp_path}/.profile", "--dump-dom"]
        result = subprocess.run(
            [*command, page.as_uri()], capture_output=True, timeout=TIME_LIMIT, check=True
        )
        found = re.search(r'<pre id="seen">(.*)</pre>', result.stdout.decode())
        assert found, result.stderr
        seen = json.loads(html.unescape(found[1]))
        assert (seen["errors"], seen["images"], seen["title"]) == ([], 0, "Rondo trace analysis")
        return seen

    return run


def test_the_table_ends_with_the_findings(rondo):
    table, findings = rondo("analyze", *GPU_PAIR).stdout.split("\nFindings\n")
    assert re.search(r"all +2\.000 +1\.000 +0\.600 +0\.200 +0\.600 +40\.0% +0 +2\n", table)
    assert re.search(r"all_reduce +977 KiB +2 +4 +1\.200 +0\.400 +10\.000 +10\.000\n", table)
    assert "30.0% of the step time. Computation hides 16.7% of it" in findings
    assert "Rank 1 is a straggler: it came last to 2 of 2 collectives" in findings
    assert "held them up by 800 us" in findings


def test_csv_has_the_figures_of_the_json(rondo, analyze):
    rows = csv.DictReader(rondo("analyze", "--format", "csv", *GPU_PAIR).stdout.splitlines())
    assert list(rows) == [
        {"rank": str(rank["rank"]), "source": rank["source"]}
        | {k: str(figures[k]) for k in figures}
        for rank in analyze(*GPU_PAIR)["ranks"]
        for figures in [*rank["steps"], rank["all"]]
    ]


def test_names_stay_text(rondo, analyze, hostile_trace):
    assert [each["step"] for each in analyze(hostile_trace)["ranks"][0]["steps"]] == HOSTILE
    for output in ("table", "csv"):
        arguments = ("analyze", "--format", output, "--", hostile_trace.name)
        result = rondo(*arguments, cwd=hostile_trace.parent)
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()
        assert r"\x1b[2J" in result.stdout
        assert "%s%n" in result.stdout
    rows = list(csv.reader(result.stdout.splitlines()))
    assert {len(row) for row in rows} == {13}
    assert rows[2][1:3] == [r"'-1+<b>\x1b[31m\x0a.json", "'" + r'=HYPERLINK("x"),\x0d\x0a"']


def test_the_page_draws_and_zooms(browse):
    seen = browse(*GPU_PAIR)
    assert (seen["bars"], seen["dots"]) == (4, 1)
    assert seen["waits"] == ["800 µs", ""]
    assert "Rank 1 is a straggler" in seen["findings"]
    assert seen["tip"] == "computation, 300 µs: gemm"
    views = [seen[moment] for moment in ("whole", "zoomed", "dragged")]
    # The pointer moves in whole pixels, of 2 us each.
    readouts = " | ".join(readout for readout, _ in views)
    assert re.fullmatch(
        r"2 ms from 0 ns \| 500 µs from 7[45]\d µs \| 500 µs from 8[67]\d µs", readouts
    )
    assert len({picture for _, picture in views}) == 3
    assert seen["reset"] == seen["whole"]


def test_the_page_keeps_names_as_text(browse, hostile_trace):
    seen = browse(hostile_trace)
    assert seen["tip"].endswith(HOSTILE[0])
    assert "-1+<b>" in seen["text"]
    assert seen["bars"] == len(HOSTILE)


def test_the_page_copes_with_a_large_job_and_an_empty_rank(browse, tmp_path):
    for rank in range(40):
        events = [step(number, 100 * number, 100 * number + 100) for number in range(1, 31)]
        for number in range(1, 31):
            events += kernel(NCCL, 100 * number, 100 * number + rank, 100 * number + 50)
        write(tmp_path / f"{rank}", kineto(events, rank, 40))
    write(tmp_path / "empty", kineto([], 40))
    seen = browse(tmp_path)
    assert seen["menus"] == 4
    assert seen["bars"] == 4 * 40 - 39


@pytest.fixture(scope="module")
def large_job(tmp_path_factory):
    """64 ranks with a slow host, in which the operator and the groups have hostile names."""
    job = Job(64, hybrid(8, slow(range(40, 48), "backward", 900)), groups=grid(64, 8))
    folder = job.write(tmp_path_factory.mktemp("large"), ranks_per_host=8)
    for path in folder.iterdir():
        text = path.read_text().replace('"backward"', json.dumps(HOSTILE[0] + HOSTILE[2]))
        text = text.replace('"node5"', json.dumps(HOSTILE[2]))
        path.write_text(re.sub(r'"(dp\d)"', r'"\1\\u001b<img src=x>"', text))
    return folder


def test_with_many_ranks_the_table_fits_a_screen(rondo, large_job):
    summary = rondo("analyze", large_job).stdout
    assert sum(1 + len(line) // 120 for line in summary.splitlines()) <= 40
    assert re.search(r"computation +2\.200 +2\.200 +0 +3\.100 +47\n", summary)
    assert "Ranks 40 to 47 are stragglers" in summary
    full = rondo("analyze", "--full", large_job).stdout
    assert len(re.findall(r"^Rank \d+:", full, re.M)) == 64
    compared = rondo("analyze", "--compare", large_job / "rank0.json", large_job).stdout
    for output in (summary, full, compared):
        assert output.replace("\n", "").isprintable()
        assert r"\x1b[2J" in output


def test_the_page_of_64_ranks_says_why_and_what_if(browse, large_job):
    seen = browse(large_job)
    assert seen["cells"] == 64 * 6
    assert f"40\t0\N{EN DASH}5\t{HOSTILE[0]}" in seen["reasons"]
    assert re.search(r"as recorded\t3\.6 ms.*the late ranks\t2\.7 ms", seen["whatIf"], re.S)
    assert seen["height"] < 5000


def test_the_page_s_timeline_stays_small(rondo, tmp_path):
    events = [span("kernel", "k", start, start + 1) for start in range(2, 240_000, 2)]
    rondo("analyze", write(tmp_path / "t", events), "--html", tmp_path / "page")
    data = re.search(r'id="timeline-data">(.*?)</script>', (tmp_path / "page").read_text(), re.S)
    track = json.loads(data[1])["ranks"][0][1]
    assert len(track) // 3 <= 100_000
    assert (track[0], track[-3] + track[-2]) == (0, 239_997_000)


def feed_slowly(process, until):
    """Gives the command events until the condition holds."""
    deadline = time.monotonic() + TIME_LIMIT
    process.stdin.write(b"[")
    while not until() and time.monotonic() < deadline:
        process.stdin.write(json.dumps(span("kernel", "k", 1, 2)).encode() + b",")
        process.stdin.flush()
        time.sleep(0.02)
    return process.communicate(b"{}]", timeout=TIME_LIMIT)


def test_progress_shows_only_on_a_terminal(rondo_path):
    command = [rondo_path, "analyze", "-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    screen, terminal = pty.openpty()
    with subprocess.Popen(command, **pipes, stderr=terminal) as process:
        feed_slowly(process, lambda: select.select([screen], [], [], 0)[0])
    shown = b""
    while b"warning" not in shown and select.select([screen], [], [], TIME_LIMIT)[0]:
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert re.match(rb"(\rReading: [\d.]+ MiB\x1b\[K)+\r\x1b\[Krondo: warning", shown)

    later = time.monotonic() + 0.8
    with subprocess.Popen(command, **pipes, stderr=subprocess.PIPE) as process:
        assert b"Reading" not in feed_slowly(process, lambda: time.monotonic() > later)[1]
