"""Makes small traces for the tests of `rondo analyze`. Times are microseconds."""

import itertools
import json
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[2] / "data" / "traces"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
TIMES = ("step", "communication", "computation", "overlap", "others")
correlations = itertools.count(1)


def span(cat, name, start, end, args=None, pid=100, tid=1):
    event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid}
    return {**event, "ts": start, "dur": end - start, "args": args or {}}


def step(number, start, end):
    return span("user_annotation", f"ProfilerStep#{number}", start, end)


def kernel(name, launch, start, end, args=None):
    """A launch call and its kernel."""
    link = {"correlation": next(correlations)}
    return [
        span("cuda_runtime", "cudaLaunchKernel", launch, launch + 1, link),
        span("kernel", name, start, end, {**link, **(args or {})}, pid=0, tid=7),
    ]


def kineto(events, rank=0, size=1, **header):
    distributed = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": size}}
    return {"schemaVersion": 1, **distributed, **header, "traceEvents": events}


def write(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
    return path


def write_ranks(folder, events_by_rank):
    for rank, events in enumerate(events_by_rank):
        write(folder / f"rank{rank}.json", kineto(events, rank, len(events_by_rank)))
    return folder


def times(figures):
    """Step, communication, computation, overlap and others, in microseconds."""
    return tuple(figures[f"{name}_ns"] / 1000 for name in TIMES)


def calls(figures):
    return figures["cpu_communication_calls"], figures["gpu_communication_calls"]


def by_step(rank):
    return {each["step"]: times(each) for each in [*rank["steps"], rank["all"]]}


def strict_json(text):
    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)
