"""Runs benchmarks side by side. All stay alive, and take turns that last milliseconds.

The latency between cores can change from one second to the next, so only times that were taken
moments apart can be compared.
"""

from __future__ import annotations

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

START_SECONDS = 120
# Of each size, in one life of the processes. Their pages and addresses differ in the next.
TURNS_PER_ROUND = 7

# Microseconds, by size and library: one for each turn.
Samples = dict[int, dict[str, list[float]]]


class CompareError(Exception):
    """A failure that the user can act on."""


@dataclass(frozen=True)
class Library:
    name: str
    command: list[str]  # takes the flags of `rondo bench`
    settings: dict[str, str]
    flags: list[str] = field(default_factory=list)  # override those that all get


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run(
    command: list[str], settings: dict[str, str] | None = None, seconds: float | None = None
) -> str:
    """Gives the output. The benchmarks limit each pass, so `seconds` is seldom needed."""
    try:
        result = subprocess.run(
            command,
            env={**os.environ, **(settings or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise CompareError(f"{command[0]} did not end within {seconds} s") from error
    except OSError as error:
        raise CompareError(f"cannot run {command[0]}: {error.strerror}") from error
    if result.returncode != 0:
        output = result.stdout + result.stderr
        raise CompareError(f"{command[0]} ended with status {result.returncode}:\n{output}")
    return result.stdout


def benchmark(library: Library, flags: list[str], seconds: float | None = None) -> dict[str, Any]:
    """Runs one alone. Its report comes through a file, since libraries write to stdout too."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        run([*library.command, *flags, *library.flags, "-J", str(path)], library.settings, seconds)
        report: dict[str, Any] = json.loads(path.read_text())
    return report


class Running:
    """A library whose ranks wait for their turn."""

    def __init__(self, library: Library, flags: list[str], stack: ExitStack) -> None:
        self.name = library.name
        self.stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.ranks: list[socket.socket] = []
        self.listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        self.listener.bind(str(self.folder / "turns"))
        self.listener.listen()
        self.listener.settimeout(0.1)
        paths = ["--turns", str(self.folder / "turns"), "-J", str(self.folder / "report.json")]
        with (self.folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                [*library.command, *flags, *library.flags, *paths],
                env={**os.environ, **library.settings},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        stack.callback(self.stop)

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

    def failure(self) -> CompareError:
        self.stop()
        output = (self.folder / "output").read_text(errors="replace")
        return CompareError(f"{self.name} ended with status {self.process.returncode}:\n{output}")

    def await_ranks(self, rank_count: int) -> None:
        deadline = time.monotonic() + START_SECONDS
        while len(self.ranks) < rank_count:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure()
            try:
                self.ranks.append(self.stack.enter_context(self.listener.accept()[0]))
            except TimeoutError:
                continue
        self.await_end_of_turn()

    def await_end_of_turn(self) -> None:
        if not all(rank.recv(1) for rank in self.ranks):
            raise self.failure()

    def give_turn(self) -> None:
        for rank in self.ranks:
            rank.sendall(b".")

    def finish(self) -> dict[str, Any]:
        self.give_turn()
        if self.process.wait() != 0:
            raise self.failure()
        report: dict[str, Any] = json.loads((self.folder / "report.json").read_text())
        return report


def run_round(
    libraries: list[Library], flags: list[str], sizes: list[int], rank_count: int
) -> dict[str, dict[str, Any]]:
    """Gives each library's report. The benchmarks have a time limit of their own."""
    table = ["--sizes", ",".join(map(str, sizes)), "--passes", "1", "-N", str(TURNS_PER_ROUND)]
    with ExitStack() as stack:
        started = []
        for library in libraries:
            started.append(Running(library, [*flags, *table], stack))
            started[-1].await_ranks(rank_count)
        for cycle in range(TURNS_PER_ROUND):
            first = cycle % len(started)
            for _ in sizes:
                for running in started[first:] + started[:first]:
                    running.give_turn()
                    running.await_end_of_turn()
        return {running.name: running.finish() for running in started}


def run_rounds(
    libraries: list[Library], flags: list[str], sizes: list[int], rank_count: int, rounds: int
) -> tuple[Samples, dict[str, str]]:
    """Also gives each library's own account of its version."""
    samples: Samples = {size: {library.name: [] for library in libraries} for size in sizes}
    versions = {}
    for index in range(rounds):
        for name, report in run_round(libraries, flags, sizes, rank_count).items():
            versions[name] = report["library"]
            for result in report["results"]:
                samples[result["bytes"]][name].append(result["time_us"])
        note(f"Round {index + 1} of {rounds} done")
    return samples, versions


def ratio(times: list[float], base_times: list[float]) -> float:
    """The median over the turns, each time against its neighbour."""
    return statistics.median(time / base for time, base in zip(times, base_times, strict=True))
