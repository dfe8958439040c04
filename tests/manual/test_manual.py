"""The manual's links lead somewhere, the files that it names exist, and its first steps work."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_source_paths_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    named = re.findall(r"`((?:src|tools|tests|bench|python)/[\w./]*)`", prose_of(page))
    broken += [path for path in named if not (ROOT / path).exists()]
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_first_steps_print_what_they_show(rondo, build_dir, tmp_path):
    pytest.importorskip("numpy")
    if not list(build_dir.glob("python/rondo/_native*.so")):
        pytest.skip("the Python package was not built")
    environment = {
        "PYTHONPATH": str(build_dir / "python"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    blocks = FENCED.findall((ROOT / "docs/first-steps.md").read_text())
    programs = [text for language, text in blocks if language == "python"]
    transcripts = [text.splitlines() for language, text in blocks if language == "console"]
    assert len(programs) == 3

    for program, transcript in zip(programs, transcripts, strict=True):
        commands = [shlex.split(line)[2:] for line in transcript if line.startswith("$ rondo ")]
        (tmp_path / commands[0][-1]).write_text(program)
        results = [rondo(*command, env=environment, cwd=tmp_path) for command in commands]
        output = "".join(result.stdout + result.stderr for result in results)
        for line in transcript[len(commands) :]:
            pattern = ".*".join(map(re.escape, line.split("…")))
            assert re.search(pattern, output), f"{line}\nis not in\n{output}"
