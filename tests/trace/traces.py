"""Runs ranks that take scripted actions, and reads their traces."""

import json
import os
import subprocess
import time
from collections import defaultdict
from decimal import Decimal

import pytest

TIME_LIMIT = 100
MILLISECOND = 1_000_000


class Trace:
    """One file, checked for what every trace must satisfy. Times are wall-clock nanoseconds."""

    def __init__(self, path):
        self.path = path
        document = json.loads(path.read_bytes().decode("utf-8"), parse_float=Decimal)
        self.header = document["rondoTrace"]
        self.rank = self.header["rank"]
        assert self.header["version"] == 1
        assert document["distributedInfo"]["rank"] == self.rank
        self.threads = {}
        self.events = []
        base = document["baseTimeNanoseconds"]
        for event in document["traceEvents"]:
            assert event["pid"] == self.rank
            if event["name"] == "thread_name" and event["ph"] == "M":
                self.threads[event["tid"]] = event["args"]["name"]
            elif event["ph"] != "M":
                event["start"] = base + int(event["ts"] * 1000)
                event["end"] = event["start"] + int(event.get("dur", 0) * 1000)
                for moment in {"submitted", "arrived"} & event["args"].keys():
                    event[moment] = base + int(event["args"][moment] * 1000)
                assert event.get("submitted", 0) <= event["start"] <= event["end"]
                assert event["start"] <= event.get("arrived", event["end"]) <= event["end"]
                self.events.append(event)
        self.events.sort(key=lambda event: (event["start"], -event["end"]))
        self.check_nesting()

    def check_nesting(self):
        stacks = defaultdict(list)
        for event in self.events:
            assert self.threads[event["tid"]]
            stack = stacks[event["tid"]]
            while stack and stack[-1]["end"] <= event["start"]:
                stack.pop()
            assert not stack or event["end"] <= stack[-1]["end"], (event, stack[-1])
            stack.append(event)

    def of(self, category, name=None):
        return [e for e in self.events if e["cat"] == category and name in (None, e["name"])]

    def thread_of(self, event):
        return self.threads[event["tid"]]


def read_traces(folder, size):
    traces = sorted(map(Trace, folder.glob("*.json")), key=lambda trace: trace.rank)
    assert [trace.rank for trace in traces] == list(range(size))
    return traces


def contains(outer, inner):
    return outer["start"] <= inner["start"] and inner["end"] <= outer["end"]


def wait_until(condition):
    deadline = time.monotonic() + TIME_LIMIT
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def namespace(*flags):
    """The command that runs another in new namespaces, if this machine allows that."""
    command = ["unshare", "--map-root-user", *flags]
    if subprocess.run([*command, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip(f"{' '.join(command)} is not allowed here")
    return command


class Job:
    """The actions are those of traced_rank.c, in a list or separated by spaces."""

    def __init__(self, program, scratch):
        self.command = [program, scratch / "id"]
        self.folder = scratch / "traces"
        self.processes = []
        self.outputs = []
        self.errors = []

    def start(self, size, actions, env=None, wrappers=None, hosts=None):
        self.size = size
        actions = actions.split() if isinstance(actions, str) else actions
        env = {"RONDO_TRACE": str(self.folder), "WORLD_SIZE": str(size), **(env or {})}
        for rank in range(size):
            host = {"NCCL_HOSTID": hosts[rank], "NCCL_SOCKET_IFNAME": "lo"} if hosts else {}
            process = subprocess.Popen(
                [*(wrappers or {}).get(rank, []), *self.command, *actions],
                env={**os.environ, **env, **host, "RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            )
            self.processes.append(process)

    def finish(self):
        for process in self.processes:
            output, errors = process.communicate(timeout=TIME_LIMIT)
            self.outputs.append(output)
            self.errors.append(errors)
        return [process.returncode for process in self.processes]

    def run(self, size, actions, **options):
        self.start(size, actions, **options)
        assert self.finish() == [0] * size, self.errors

    def traces(self):
        return read_traces(self.folder, self.size)

    def notes(self, rank, name):
        lines = map(str.split, self.outputs[rank].splitlines())
        return [int(words[1]) for words in lines if words[0] == name]

    def end(self):
        for process in self.processes:
            process.kill()
            process.wait()
            process.stdin.close()
            process.stdout.close()
            process.stderr.close()
