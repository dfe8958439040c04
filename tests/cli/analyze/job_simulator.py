"""Runs small parallel programs on paper, and writes their traces. Times are microseconds.

It knows nothing of the analyser. A program is a generator that gets a Rank and yields what it
waits for, so a job can be run again without its fault to see what a step then takes.
"""

import collections
import statistics
from dataclasses import dataclass

from trace_builder import kineto, span, write


@dataclass
class Call:
    kind: str
    group: str
    issued: int
    length: int
    peer: int | None
    previous: "Call | None"  # in its queue
    fellows: list
    size: int
    number: int
    known_end: int | None = None

    def start(self):
        freed = self.previous.end() if self.previous else 0
        return None if freed is None else max(self.issued, freed)

    def end(self):
        """None until all that it depends on has been issued. A send is buffered."""
        if self.known_end is None and (self.kind == "send" or len(self.fellows) == self.size):
            starts = [call.start() for call in ([self] if self.kind == "send" else self.fellows)]
            self.known_end = None if None in starts else max(starts) + self.length
        return self.known_end


class Rank:
    def __init__(self, job, number):
        self.job, self.number, self.now = job, number, 0
        self.steps, self.work, self.ranges, self.waits, self.calls = [], [], [], [], []
        self.queues, self.counts = {}, collections.Counter()

    def idle(self, length, annotation=None):
        if annotation:
            self.ranges.append((annotation, self.now, self.now + length))
        self.now += length

    def compute(self, name, length):
        self.work.append((name, self.now, self.now + length))
        self.now += length

    def issue(self, kind, length, group="world", peer=None):
        ends = {"send": (self.number, peer), "recv": (peer, self.number)}.get(kind)
        queue = (group, ends)
        self.counts[queue] += 1
        fellows = self.job.meetings.setdefault((queue, self.counts[queue]), [])
        size = 2 if ends else len(self.job.groups[group])
        length *= self.job.transfer_scale
        previous = self.queues.get(queue)
        call = Call(
            kind, group, self.now, length, peer, previous, fellows, size, self.counts[queue]
        )
        self.queues[queue] = call
        fellows.append(call)
        self.calls.append(call)
        return call

    def wait(self, call):
        while call.end() is None:
            yield
        if call.end() > self.now:
            self.waits.append((self.now, call.end()))
            self.now = call.end()

    def call(self, *arguments, **options):
        yield from self.wait(self.issue(*arguments, **options))

    def run(self, step, count, start):
        self.now = start
        for number in range(count):
            began = self.now
            yield from step(self, number)
            self.steps.append((number, began, self.now))


class Job:
    """`step(rank, number)` is the program of one step. `starts` has the ranks that start late."""

    def __init__(self, size, step, steps=6, groups=None, starts=None, transfer_scale=1):
        self.groups = {"world": list(range(size)), **(groups or {})}
        self.meetings, self.transfer_scale = {}, transfer_scale
        self.ranks = [Rank(self, number) for number in range(size)]
        running = [r.run(step, steps, (starts or {}).get(r.number, 0)) for r in self.ranks]
        for _ in range(1000):
            running = [program for program in running if next(program, "done") != "done"]
        assert not running, "the program deadlocks"

    def mean_step(self):
        return statistics.mean(end - start for r in self.ranks for _, start, end in r.steps)

    def groups_of(self, rank):
        return {name: ranks for name, ranks in self.groups.items() if rank.number in ranks}

    def as_rondo(self, rank, host, has_marks):
        events = [span("compute", *work) for work in rank.work]
        events += [span("wait", "wait", *wait) for wait in rank.waits]
        for number, start, end in rank.steps if has_marks else []:
            events.append(span("step", f"Step {number}", start, end, {"step": number}))
        for call in rank.calls:
            args = {"comm": call.group, "seq": call.number, "submitted": call.issued, "bytes": 8}
            args |= {} if call.peer is None else {"peer": call.peer}
            events.append(span("operation", call.kind, call.start(), call.end(), args, tid=10**7))
        communicators = [
            {"id": name, "rank": ranks.index(rank.number), "size": len(ranks)}
            for name, ranks in self.groups_of(rank).items()
        ]
        header = {"version": 1, "rank": rank.number, "size": len(self.ranks), "host": host}
        return {"rondoTrace": {**header, "communicators": communicators}, "traceEvents": events}

    def as_kineto(self, rank, host, has_marks, backend):
        """Gloo's spans name neither their group nor their peer."""
        events = [span("cpu_op", *work) for work in rank.work]
        events += [span("user_annotation", *each) for each in rank.ranges]
        for number, start, end in rank.steps if has_marks else []:
            events.append(span("user_annotation", f"ProfilerStep#{number}", start, end))
        for call in rank.calls:
            args = {}
            if backend == "rondo":
                args = {"Collective name": call.kind, "Process Group Name": call.group}
                args |= {"Dst Rank": call.peer} if call.kind == "send" else {}
                args |= {"Src Rank": call.peer} if call.kind == "recv" else {}
            start = call.issued if backend == "rondo" else call.start()
            name = f"{backend}:{call.kind}"
            operator = f"c10d::{call.kind.replace('all_', 'all')}_"
            events += [span("cpu_op", operator, call.issued, call.issued, tid=3)] * (
                backend == "gloo"
            )
            events.append(span("user_annotation", name, start, call.end(), args, tid=2))
        document = kineto(events, rank.number, len(self.ranks), host_name=host)
        groups = [{"pg_name": name, "ranks": ranks} for name, ranks in self.groups_of(rank).items()]
        document["distributedInfo"] |= {"pg_count": len(self.groups), "pg_config": groups}
        return document

    def write(self, folder, profiler="rondo", has_marks=True, ranks_per_host=1000):
        """The profiler is "rondo", or PyTorch's on a backend: "torch-rondo" or "torch-gloo"."""
        for rank in self.ranks:
            host = f"node{rank.number // ranks_per_host}"
            if profiler == "rondo":
                document = self.as_rondo(rank, host, has_marks)
            else:
                document = self.as_kineto(rank, host, has_marks, profiler.removeprefix("torch-"))
            write(folder / f"rank{rank.number}.json", document)
        return folder


# ---- Programs. `extra(rank, step, part)` is the time that a fault adds to a part of a step. ----


def healthy(rank, step, part):
    return 0


def slow(ranks, part, length, steps=None):
    def extra(rank, step, asked):
        is_hit = rank in ranks and asked == part and (steps is None or step in steps)
        return length if is_hit else 0

    return extra


def ddp(extra=healthy):
    def step(rank, number):
        rank.idle(100 + extra(rank.number, number, "loading"), "loading")
        rank.compute("forward", 1000 + extra(rank.number, number, "forward"))
        for _ in range(4):
            rank.compute("backward", 500 + extra(rank.number, number, "backward") // 4)
            bucket = rank.issue("all_reduce", 600)
        yield from rank.wait(bucket)
        rank.compute("optimizer", 200 + extra(rank.number, number, "optimizer"))

    return step


def fsdp(extra=healthy):
    def step(rank, number):
        rank.idle(100 + extra(rank.number, number, "loading"), "loading")
        for _ in range(3):
            yield from rank.call("all_gather", 100)
            rank.compute("forward", 300 + extra(rank.number, number, "forward") // 3)
        for _ in range(3):
            rank.compute("backward", 600 + extra(rank.number, number, "backward") // 3)
            yield from rank.call("reduce_scatter", 100)
        rank.compute("optimizer", 200 + extra(rank.number, number, "optimizer"))

    return step


def pipeline(extra=healthy):
    """All microbatches go forward, and then all go back."""

    def step(rank, number):
        for part, length, way in (("forward", 200, 1), ("backward", 400, -1)):
            for _ in range(6):
                if rank.number - way in rank.job.groups["world"]:
                    yield from rank.call("recv", 20, peer=rank.number - way)
                rank.compute(part, length + extra(rank.number, number, part) // 6)
                if rank.number + way in rank.job.groups["world"]:
                    rank.issue("send", 10, peer=rank.number + way)
        rank.compute("optimizer", 100)

    return step


def replicated_pipeline(width, extra=healthy):
    """Two stages, each a row of the grid. The second has more work."""

    def step(rank, number):
        is_last = rank.number >= width
        peer = (rank.number + width) % (2 * width)
        for _ in range(4):
            if is_last:
                yield from rank.call("recv", 20, peer=peer)
            rank.compute("layers", 600 + 300 * is_last + extra(rank.number, number, "forward") // 4)
            if not is_last:
                rank.issue("send", 10, peer=peer)
        yield from rank.call("send" if is_last else "recv", 20, peer=peer)
        yield from rank.call("all_reduce", 300, f"tp{rank.number // width}")
        yield from rank.call("barrier", 10)

    return step


def grid(size, width):
    """Rows of `width` ranks for tensor parallelism, and columns for data parallelism."""
    rows = {f"tp{n}": list(range(n * width, (n + 1) * width)) for n in range(size // width)}
    return rows | {f"dp{n}": list(range(n, size, width)) for n in range(width)}


def hybrid(width, extra=healthy):
    def step(rank, number):
        for part in ("forward", "backward"):
            rank.compute(part, 1000 + extra(rank.number, number, part))
            yield from rank.call("all_reduce", 100, f"tp{rank.number // width}")
        yield from rank.call("all_reduce", 300, f"dp{rank.number % width}")
        rank.compute("optimizer", 200)

    return step
