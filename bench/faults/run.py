#!/usr/bin/env python3
"""Plants faults in real PyTorch jobs, and checks what `rondo analyze` says of them.

    PYTHONPATH=build/python bench/faults/run.py record FOLDER
    bench/faults/run.py score FOLDER

Recording needs PyTorch, root, `ip` and `tc`. It makes network namespaces of its own, which vanish
with it, and leaves alone the runs that FOLDER has already. Scoring exits with 1 if a target is
missed.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from plans import RANKS, Job, job_of

ROOT = Path(__file__).resolve().parents[2]
LEAST_SHARE_RIGHT = 0.95
LARGEST_ERROR = 0.1
Report = dict[str, Any]
Causes = set[tuple[str, int]]


def runs_of(job: Job, name: str, options: argparse.Namespace) -> list[Path]:
    # A job with no fault has no prediction to check.
    count = 1 if job.fault == "none" and name.startswith("seed") else options.runs
    return [options.folder / name / str(run) for run in range(count)]


def seeded_runs(seed: int, options: argparse.Namespace) -> list[Path]:
    return runs_of(job_of(seed), f"seed{seed}", options)


def healthy_runs(job: Job, options: argparse.Namespace) -> list[Path]:
    name = f"{job.workload}-{job.without_fault().profiler}{'-hosts' if job.has_hosts else ''}"
    return runs_of(job, name, options)


def is_recorded(run: Path) -> bool:
    return len(list(run.glob("steps*.json"))) == RANKS


def record(options: argparse.Namespace) -> bool:
    if "INSIDE_NAMESPACES" not in os.environ:
        os.environ["INSIDE_NAMESPACES"] = "1"
        os.execvp("unshare", ["unshare", "--net", "--mount", sys.executable, *sys.argv])
    import jobs

    jobs.make_hosts()
    wanted: dict[Path, Job] = {}
    for seed in options.seeds:
        job = job_of(seed)
        wanted |= dict.fromkeys(seeded_runs(seed, options), job)
        if job.fault != "none":
            wanted |= dict.fromkeys(healthy_runs(job, options), job.without_fault())
    deadline = time.monotonic() + options.seconds
    # The jobs take turns, so that a change in the machine's speed falls on all.
    for folder in sorted(wanted, key=lambda path: int(path.name)):
        if is_recorded(folder):
            continue
        if time.monotonic() > deadline:
            print("the time is up: run it again to record the rest")
            return False
        shutil.rmtree(folder, ignore_errors=True)
        jobs.record(wanted[folder], folder)
    return True


def analyze(rondo: Path, run: Path) -> Report:
    if not is_recorded(run):
        raise SystemExit(f"{run} has not been recorded")
    command: list[str | Path] = [rondo, "analyze", "--format", "json", run / "traces"]
    report: Report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return report


def named_causes(report: Report) -> Causes:
    causes = {("slow", each["rank"]) for each in report["stragglers"]}
    for each in report["late_arrivals"]:
        causes.add(("late start" if each["at_start"] else "late once", each["rank"]))
    # Two milder verdicts are given only in words.
    for finding in report["findings"]:
        if mild := re.search(r"rank (\d+) keeps losing|or ranks (\d+).* are slow", finding):
            causes.add(("suspected", int(mild[1] or mild[2])))
    # A link has two ends, of which only one need be at fault.
    ends = [{link["from"], link["to"]} for link in report["slow_links"]]
    shared = set.intersection(*ends) if ends else set()
    if len(shared) == 2:
        shared = {report["slow_links"][0]["from"]}
    return causes | {("slow link", rank) for rank in shared or set().union(*ends)}


def planted_causes(job: Job) -> Causes:
    return {("slow" if job.fault.endswith("slow") else job.fault, rank) for rank in job.culprits}


def measured_milliseconds(run: Path) -> float:
    lengths = [json.loads(path.read_text()) for path in run.glob("steps*.json")]
    return 1e3 * statistics.fmean(length for rank in lengths for length in rank)


def predicted_milliseconds(report: Report) -> float:
    what_if = report["what_if"]
    key = "without_slow_links_ns" if report["slow_links"] else "without_stragglers_ns"
    return float(what_if[key] or "inf") / 1e6


def score(options: argparse.Namespace) -> bool:
    right_jobs = right_runs = runs = innocents = 0
    errors = []
    print("seed  job                 fault       ranks   right  step ms  predicted  healthy  error")
    for seed in options.seeds:
        job = job_of(seed)
        folders = seeded_runs(seed, options)
        reports = [analyze(options.rondo, run) for run in folders]
        named = [named_causes(report) for report in reports]
        right = [causes == planted_causes(job) for causes in named]
        right_jobs, right_runs, runs = (
            right_jobs + right[0],
            right_runs + sum(right),
            runs + len(right),
        )
        innocents += sum(rank not in job.culprits for causes in named for _, rank in causes)
        line = f"{seed:4}  {job.workload:6}{job.profiler:6}{job.slow_part:8}{job.fault:12}"
        line += f"{','.join(map(str, job.culprits)):8}{sum(right)}/{len(right)}"
        line += f"{statistics.median(map(measured_milliseconds, folders)):11.1f}"
        if job.fault != "none":
            predicted = statistics.median(map(predicted_milliseconds, reports))
            healthy = statistics.median(map(measured_milliseconds, healthy_runs(job, options)))
            errors.append(predicted / healthy - 1)
            line += f"{predicted:11.1f}{healthy:9.1f}{errors[-1]:+7.1%}"
        print(line, *(sorted(causes) for causes in named if causes != planted_causes(job)))
    close = sum(abs(error) <= LARGEST_ERROR for error in errors)
    print(f"\nthe cause is named in {right_jobs} of {len(options.seeds)} jobs by their first run,")
    print(f"and in {right_runs} of all {runs} runs, which name {innocents} innocent ranks")
    print(f"the prediction is within {LARGEST_ERROR:.0%} in {close} of {len(errors)} jobs,")
    print(f"and at worst {max(errors, key=abs, default=0):+.1%} off")
    is_right = right_jobs >= LEAST_SHARE_RIGHT * len(options.seeds)
    return is_right and innocents == 0 and close == len(errors)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("record", "score"))
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=40)
    parser.add_argument("--runs", type=int, default=5, help="of each job with a fault")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="to record for")
    parser.add_argument("--rondo", type=Path, default=ROOT / "build" / "bin" / "rondo")
    options = parser.parse_args()
    options.seeds = range(options.first_seed, options.first_seed + options.jobs)
    return 0 if {"record": record, "score": score}[options.action](options) else 1


if __name__ == "__main__":
    sys.exit(main())
