"""Who is slow, why, and what mending it would gain, against jobs that are run on paper."""

import itertools
import json
import random
import re

import pytest
from job_simulator import Job, ddp, fsdp, grid, healthy, hybrid, pipeline, replicated_pipeline, slow
from trace_builder import FIXTURES, NCCL, kernel, kineto, span, step, write, write_ranks

PROFILERS = ("rondo", "torch-rondo", "torch-gloo")
PROGRAMS = (ddp, fsdp, pipeline)


def stragglers(report):
    return sorted(each["rank"] for each in report["stragglers"])


def late_arrivals(report):
    return [(each["rank"], each["at_start"], each["step"]) for each in report["late_arrivals"]]


def reasons(culprit):
    keys = ("kind", "name", "time_ns", "usual_ns")
    return [tuple(reason[key] for key in keys) for reason in culprit["reasons"]]


def predicted(report, key):
    return report["what_if"][f"{key}_ns"] / 1000


def said(report):
    return "\n".join(report["findings"])


@pytest.mark.parametrize("profiler", PROFILERS)
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("culprits", [[], [0], [2], [0, 3], [1, 2]])
def test_slow_ranks_are_named_and_their_cost_is_known(
    analyze, tmp_path, profiler, program, culprits
):
    job = Job(4, program(slow(culprits, "backward", 1800)))
    report = analyze(job.write(tmp_path, profiler))
    assert (stragglers(report), late_arrivals(report)) == (culprits, [])
    assert ("No rank stands out" in said(report)) == (not culprits)
    for straggler in report["stragglers"]:
        assert straggler["late_steps"] == list("012345")
        ((kind, name, time, usual),) = reasons(straggler)
        assert (kind, name, time - usual) == ("work", "backward", 1_800_000)
    assert predicted(report, "step") == pytest.approx(job.mean_step())
    # Without the peers of its sends, a pipeline's step time is only estimated.
    error = 0.01 if program != pipeline else 0.1 if profiler == "torch-gloo" else 0.03
    mended = Job(4, program()).mean_step()
    assert predicted(report, "without_stragglers") == pytest.approx(mended, rel=error)


@pytest.mark.parametrize("profiler", PROFILERS[:2])
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("extra", [healthy, slow([1], "forward", 900)])
def test_free_communication_keeps_the_waits(analyze, tmp_path, profiler, program, extra):
    report = analyze(Job(4, program(extra)).write(tmp_path, profiler))
    free = Job(4, program(extra), transfer_scale=0).mean_step()
    assert predicted(report, "free_communication") == pytest.approx(free, rel=0.02)


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("has_marks", [True, False])
@pytest.mark.parametrize("culprits", [[], [1], [3]])
def test_a_late_start_is_told_apart(analyze, tmp_path, program, has_marks, culprits):
    job = Job(4, program(slow(culprits, "forward", 1500)), steps=8, starts={3: 90_000})
    report = analyze(job.write(tmp_path, has_marks=has_marks))
    assert (stragglers(report), late_arrivals(report)) == (culprits, [(3, True, "0")])
    assert report["late_arrivals"][0]["delay_ns"] == pytest.approx(90e6, rel=0.03)
    assert "Rank 3 started late" in said(report)
    for straggler in report["stragglers"]:
        assert straggler["delay_ns"] <= 1.1 * 8 * 1_500_000


def test_a_late_start_shows_in_the_collectives_before_the_first_step(analyze, tmp_path):
    def program(rank, number):
        yield from rank.call("broadcast" if number == 0 else "all_reduce", 100)
        rank.compute("forward", 1000)

    job = Job(3, program, starts={1: 50_000})
    for rank in job.ranks:
        del rank.steps[0]
    report = analyze(job.write(tmp_path))
    assert (stragglers(report), late_arrivals(report)) == ([], [(1, True, "1")])
    assert [row["kind"] for row in report["collectives"]] == ["all_reduce"]


def test_the_step_that_holds_the_set_up_is_left_out_of_the_mean(analyze, tmp_path):
    def program(rank, number):
        rank.compute("work", 1300 if number == 0 else 1000)
        yield from rank.call("all_reduce", 100)
        rank.compute(f"torch.optimizer {number}", 50)

    report = analyze(Job(2, program).write(tmp_path, has_marks=False))
    assert (report["what_if"]["startup_step"], predicted(report, "step")) == ("0", 1150)


def test_one_hiccup_makes_no_straggler(analyze, tmp_path):
    report = analyze(Job(4, ddp(slow([2], "loading", 9000, [3]))).write(tmp_path, "torch-gloo"))
    assert (stragglers(report), late_arrivals(report)) == ([], [(2, False, "3")])
    assert reasons(report["late_arrivals"][0]) == [("annotation", "loading", 9_100_000, 100_000)]
    assert predicted(report, "without_stragglers") == pytest.approx(Job(4, ddp()).mean_step())


@pytest.mark.parametrize(
    ("part", "profiler", "reason"),
    [
        ("loading", "torch-gloo", ("annotation", "loading", 4_100_000, 100_000)),
        ("loading", "rondo", ("gap", "forward", 4_100_000, 100_000)),
        ("optimizer", "rondo", ("work", "optimizer", 4_200_000, 200_000)),
    ],
)
def test_the_steps_and_the_reason_are_named(analyze, tmp_path, part, profiler, reason):
    job = Job(4, ddp(slow([1], part, 4000, [1, 2, 3, 6])), steps=9)
    report = analyze(job.write(tmp_path, profiler))
    (straggler,) = report["stragglers"]
    assert (straggler["late_steps"], reasons(straggler)) == (list("1236"), [reason])
    assert "Rank 1 was late in steps 1 to 3 and 6, by 4.00 ms a step." in said(report)
    assert report["ranks"][1]["lost_ns"] == [4e6 * (n in (1, 2, 3, 6)) for n in range(9)]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("seed", range(3))
def test_jitter_accuses_nobody(analyze, tmp_path, program, seed):
    chance = random.Random(seed)
    job = Job(6, program(lambda *_: chance.randrange(600)), steps=12)
    report = analyze(job.write(tmp_path))
    assert (stragglers(report), late_arrivals(report)) == ([], [])


@pytest.mark.parametrize("profiler", PROFILERS)
def test_waits_that_computation_hides_accuse_nobody(analyze, tmp_path, profiler):
    """Rank 1 is a little late for every bucket, which costs the job that little only once."""

    def program(rank, number):
        rank.compute("forward", 1000 + 400 * (rank.number == 1))
        for _ in range(8):
            rank.compute("backward", 500)
            bucket = rank.issue("all_reduce", 50)
        yield from rank.wait(bucket)

    assert stragglers(analyze(Job(4, program).write(tmp_path, profiler))) == []


@pytest.mark.parametrize("after", [20, 1000])
def test_a_range_that_covers_a_wait_does_not_hide_the_straggler(analyze, tmp_path, after):
    def program(rank, number):
        began = rank.now
        rank.idle(1000 + 2000 * (rank.number == 1))
        yield from rank.call("all_reduce", 300)
        rank.idle(after)
        rank.work.append(("train", began + 1, rank.now))
        rank.waits.clear()

    assert stragglers(analyze(Job(3, program).write(tmp_path))) == [1]


def test_an_early_start_that_is_spent_idle_is_no_delay(analyze, tmp_path):
    job = Job(3, ddp(slow([0], "loading", 50_000, [0])), starts={1: 50_000, 2: 50_000})
    report = analyze(job.write(tmp_path))
    assert (stragglers(report), late_arrivals(report)) == ([], [])


@pytest.mark.parametrize("profiler", PROFILERS[:2])
def test_a_rank_that_only_passes_a_delay_on_is_innocent(analyze, tmp_path, profiler):
    job = Job(8, hybrid(4, slow([5], "forward", 800)), groups=grid(8, 4))
    report = analyze(job.write(tmp_path, profiler))
    assert (stragglers(report), report["slow_hosts"]) == ([5], [])
    mended = Job(8, hybrid(4), groups=grid(8, 4)).mean_step()
    assert predicted(report, "without_stragglers") == pytest.approx(mended)
    groups = {group["name"]: (group["ranks"], group["exposed_ns"]) for group in report["groups"]}
    assert groups["tp0"] == ([0, 1, 2, 3], 6 * 4 * 200_000)
    assert groups["tp1"] == ([4, 5, 6, 7], 6 * (4 * 200_000 + 3 * 800_000))
    assert groups["dp2"] == ([2, 6], 6 * (2 * 300_000 + 800_000))


@pytest.mark.parametrize("culprits", [[], [6]])
def test_a_stage_with_more_work_is_no_straggler(analyze, tmp_path, culprits):
    job = Job(8, replicated_pipeline(4, slow(culprits, "forward", 1600)), groups=grid(8, 4))
    report = analyze(job.write(tmp_path, ranks_per_host=4))
    assert (stragglers(report), report["slow_hosts"]) == (culprits, [])
    assert report["heavy_stages"] == [{"ranks": [4, 5, 6, 7], "lost_per_step_ns": 1_200_000}]
    mended = Job(8, replicated_pipeline(4), groups=grid(8, 4)).mean_step()
    assert predicted(report, "without_stragglers") == pytest.approx(mended, rel=0.01)


def test_time_between_the_marks_of_steps_counts(analyze, tmp_path):
    job = Job(3, ddp(slow([1], "loading", 9000)))
    steps = job.ranks[1].steps
    steps[:] = [(number, start + 9000, end) for number, start, end in steps]
    report = analyze(job.write(tmp_path))
    assert stragglers(report) == [1]
    assert float(re.search(r"([\d.]+)% of its step time", said(report))[1]) < 100


def test_a_whole_host_is_named(analyze, tmp_path):
    job = Job(12, hybrid(4, slow(range(4, 8), "backward", 700)), groups=grid(12, 4))
    report = analyze(job.write(tmp_path, ranks_per_host=4))
    assert (stragglers(report), report["slow_hosts"]) == ([4, 5, 6, 7], ["node1"])
    assert "Ranks 4 to 7 are stragglers" in said(report)
    assert "Every rank on the host node1" in said(report)


def test_when_most_ranks_are_slow_the_one_that_waits_is_named(analyze, tmp_path):
    report = analyze(Job(4, fsdp(slow([0, 1, 3], "loading", 600))).write(tmp_path))
    assert stragglers(report) == []
    assert "Rank 2 waits for most of the others" in said(report)
    assert "or ranks 0, 1 and 3 are slow" in said(report)
    assert "No rank stands out" not in said(report)


@pytest.mark.parametrize(("delay", "early"), [(600, []), (1800, [2])])
def test_few_steps_need_a_wider_gap_to_call_a_rank_early(analyze, tmp_path, delay, early):
    report = analyze(Job(4, fsdp(slow([0, 1, 3], "loading", delay)), steps=3).write(tmp_path))
    assert [rank["rank"] for rank in report["ranks"] if rank["is_early"]] == early


def test_one_step_shows_who_came_last_and_clears_nobody(analyze, rondo, tmp_path):
    report = analyze(Job(4, ddp(), steps=1, starts={2: 1500}).write(tmp_path))
    assert stragglers(report) == []
    assert "the others waited most for rank 2" in said(report)
    assert "No rank stands out" not in said(report)
    assert "cannot be told" in rondo("analyze", "--compare", tmp_path, tmp_path).stdout


@pytest.mark.parametrize("seed", range(8))
def test_pauses_that_strike_every_rank_alike_make_no_straggler(analyze, tmp_path, seed):
    chance = random.Random(seed)
    program = ddp(lambda rank, step, part: 5000 * (part == "forward" and chance.random() < 0.05))
    assert stragglers(analyze(Job(8, program, steps=40).write(tmp_path))) == []


def test_rare_long_pauses_make_a_straggler(analyze, tmp_path):
    job = Job(4, ddp(slow([2], "forward", 5000, range(5, 60, 12))), steps=60)
    (straggler,) = analyze(job.write(tmp_path))["stragglers"]
    assert (straggler["rank"], straggler["late_steps"]) == (2, ["5", "17", "29", "41", "53"])


@pytest.mark.parametrize(
    ("extra", "finding"),
    [
        (slow([1], "forward", 400), "rank 1 keeps losing a little"),
        (lambda rank, step, part: 2000 * (part == "forward" and rank == step % 4), "different"),
    ],
)
def test_uneven_ranks_have_a_cost_without_a_straggler(analyze, tmp_path, extra, finding):
    report = analyze(Job(4, ddp(extra), steps=24).write(tmp_path))
    assert (stragglers(report), finding in said(report)) == ([], True)
    assert predicted(report, "even_ranks") == pytest.approx(Job(4, ddp()).mean_step())


def test_a_clock_that_is_off_is_no_late_start(analyze, tmp_path):
    Job(4, pipeline()).write(tmp_path, "torch-gloo", ranks_per_host=1)
    path = tmp_path / "rank2.json"
    write(path, {**json.loads(path.read_text()), "baseTimeNanoseconds": 20_000_000})
    report = analyze(tmp_path)
    assert (stragglers(report), late_arrivals(report)) == ([], [])


@pytest.mark.parametrize("damage", [lambda text: text[:3000], lambda t: t.replace("p#", "p#10")])
def test_a_rank_that_cannot_be_compared_is_not_cleared(analyze, tmp_path, damage):
    path = Job(4, ddp(slow([3], "forward", 2000))).write(tmp_path, "torch-gloo") / "rank3.json"
    path.write_text(damage(path.read_text()))
    report = analyze(tmp_path)
    assert "cannot be told whether rank 3 held the job up" in said(report)
    assert "No rank stands out" not in said(report)
    assert report["what_if"]["without_stragglers_ns"] is None


@pytest.mark.parametrize("profiler", PROFILERS)
def test_a_delay_counts_once_in_several_groups(analyze, tmp_path, profiler):
    job = Job(8, hybrid(4, slow([5], "forward", 1800)), groups=grid(8, 4))
    report = analyze(job.write(tmp_path, profiler, ranks_per_host=4))
    assert [(each["rank"], each["delay_ns"]) for each in report["stragglers"]] == [(5, 6 * 1.8e6)]
    assert predicted(report, "without_stragglers") == pytest.approx(2700)


def test_groups_that_the_trace_does_not_name_are_inferred_with_a_warning(analyze, tmp_path):
    def program(rank, number):
        rank.compute("forward", 5000 if rank.number == 3 else 1000)
        yield from rank.call("all_reduce", 100, f"pair{rank.number // 2}")
        yield from rank.call("barrier", 10)

    job = Job(4, program, groups={"pair0": [0, 1], "pair1": [2, 3]})
    report = analyze(job.write(tmp_path, "torch-gloo"))
    assert stragglers(report) == [3]
    sizes = {row["kind"]: row["group_size"] for row in report["collectives"]}
    assert sizes == {"all_reduce": 2, "barrier": 4}
    assert "groups of some collectives are unknown" in report["warnings"][0]


@pytest.mark.parametrize(("present", "named"), [((0, 1), []), ((0, 2), [2])])
def test_with_ranks_missing_it_says_what_it_cannot_tell(analyze, tmp_path, present, named):
    Job(4, ddp(slow([2, 3], "forward", 2000))).write(tmp_path, "torch-gloo")
    report = analyze(*(tmp_path / f"rank{rank}.json" for rank in present))
    assert stragglers(report) == named
    assert "Only 2 of 4 ranks are here" in said(report)
    assert "No rank stands out" not in said(report)
    assert report["what_if"]["without_stragglers_ns"] is None


def test_a_rank_with_no_number_is_named_by_its_file(analyze, tmp_path):
    for name, arrival in (("early", 100), ("tardy", 700)):
        events = [step(n, 1000 * n, 1000 * n + 1000) for n in (1, 2)]
        events += [
            span("cpu_op", "gloo:barrier", 1000 * n + arrival, 1000 * n + 800) for n in (1, 2)
        ]
        write(tmp_path / name, kineto(events, rank=None))
    assert f"The process of {tmp_path}/tardy is a straggler" in said(analyze(tmp_path))


def test_a_trace_with_no_kernels_gets_no_advice_on_kernels(analyze, tmp_path):
    report = analyze(write(tmp_path / "t", kineto([span("cpu_op", "aten::mm", 1, 9)])))
    assert "no kernels and no collective spans" in said(report)
    assert "--communication" not in said(report)


def test_kernels_that_queued_behind_a_straggler_would_be_hidden(analyze, tmp_path):
    """Three layers of 300 us each start an all-reduce of 200 us, which run one after another."""

    def events_of(own_delay, delay):
        events, length = [], 1100 + delay
        for number in range(3):
            base = 100 + number * length
            events += [step(number, base, base + length)]
            events += kernel("load", base, base + 1, base + 1 + own_delay) if own_delay else []
            free = 0
            for layer in range(3):
                done = 300 * (layer + 1)
                begin = base + own_delay + done - 300
                events += kernel("gemm", base + 2 + 4 * layer, max(begin, base + 3), begin + 300)
                start, free = max(own_delay + done, free), delay + done + 200
                events += kernel(NCCL, base + 4 + 4 * layer, base + start, base + free)
        return events

    report = analyze(write_ranks(tmp_path, [events_of(0, 2000), events_of(2000, 2000)]))
    assert reasons(report["stragglers"][0])[0][:2] == ("work", "load")
    assert predicted(report, "without_stragglers") == pytest.approx(1100, rel=0.01)
    assert predicted(report, "free_communication") == pytest.approx(2900, rel=0.01)


@pytest.mark.parametrize(("delay", "named"), [(300, []), (3000, [1])])
def test_buckets_on_a_gpu_whose_computation_is_unseen(analyze, tmp_path, delay, named):
    def program(rank, number):
        rank.idle(1000 + delay * (rank.number == 1))
        began = rank.now
        for _ in range(12):
            rank.idle(500)
            bucket = rank.issue("all_reduce", 50)
        rank.work.append((f"torch.backward {number}", began, rank.now + 1))
        yield from rank.wait(bucket)
        rank.waits.clear()

    for path in Job(3, program).write(tmp_path).iterdir():
        path.write_text(path.read_text().replace('"operation"', '"gpu_operation"'))
    assert stragglers(analyze(tmp_path)) == named


@pytest.mark.parametrize(
    ("folder", "named", "finding"),
    [
        ("late-start", [1], "Rank 0 started late"),
        ("subgroups", [3], "Rank 3 is a straggler"),
        ("two-slow", [2, 3], "Rank 2 is a straggler"),
        ("missing-ranks", [], "Only 2 of 4 ranks are here"),
        ("paddle-static", [0], "pid_30169"),
        ("paddle-dynamic", [], "no kernels and no collective spans"),
    ],
)
def test_recorded_jobs(analyze, real_traces, folder, named, finding):
    path = real_traces.parent / "cases" / "traces" / folder
    if not path.exists():
        pytest.skip("the recorded jobs are not beside the real traces")
    report = analyze(path)
    assert (stragglers(report), finding in said(report)) == (named, True)


# ---- Links ----


def network(folder, slowness, late=0, rounds=20, seen_in_turn=False):
    """Each of three ranks sends a message to both others in each round. It takes 100 us or more."""
    ranks = [[] for _ in range(3)]
    period = late + 100 * max(slowness.values(), default=1) + 50
    for number in range(rounds):
        starts = [1000 + number * period + (late if rank == 2 else 0) for rank in range(3)]
        for rank, events in enumerate(ranks):
            seen = 0
            for peer in sorted({0, 1, 2} - {rank}, reverse=True):
                arrival = max(starts[peer], starts[rank]) + 100 * slowness.get((peer, rank), 1)
                seen = max(seen + 1, arrival) if seen_in_turn else arrival
                link = {"peer": peer, "channel": 0, "step": number}
                args = {**link, "comm": "c", "link": "collectives", "bytes": 100_000}
                for name, end in (("Send", starts[rank] + 5), ("Recv", seen)):
                    events.append(span("NET", f"{name}-{peer}-{number}", starts[rank], end, args))
                    events.append(span("NET", f"{name}Wait", starts[rank], end, link))
            end = 1000 + (number + 1) * period - 40
            args = {"comm": "c", "seq": number}
            events.append(span("operation", "all_gather", starts[rank], end, args))
    for rank, events in enumerate(ranks):
        communicators = [{"id": "c", "rank": rank, "size": 3}]
        header = {"version": 1, "rank": rank, "size": 3, "communicators": communicators}
        write(folder / str(rank), {"rondoTrace": header, "traceEvents": events})
    return folder


@pytest.mark.parametrize("seen_in_turn", [False, True])
@pytest.mark.parametrize(
    ("links", "finding"),
    [
        ([(2, 0)], "The link from rank 2 to rank 0 is slow"),
        ([(2, 0), (2, 1)], "The network of rank 2 is slow"),
        ([(0, 2), (2, 0), (2, 1)], "The network of rank 2 is slow"),
    ],
)
def test_a_slow_link_is_named_as_a_link(analyze, tmp_path, links, finding, seen_in_turn):
    report = analyze(network(tmp_path, dict.fromkeys(links, 20), seen_in_turn=seen_in_turn))
    assert sorted((link["from"], link["to"]) for link in report["slow_links"]) == links
    assert report["slow_links"][0]["gb_per_s"] == pytest.approx(0.05, rel=0.01)
    assert (finding in said(report), stragglers(report)) == (True, [])


@pytest.mark.parametrize("seen_in_turn", [False, True])
def test_a_straggler_makes_no_link_slow(analyze, tmp_path, seen_in_turn):
    report = analyze(network(tmp_path, {}, late=3000, seen_in_turn=seen_in_turn))
    assert (report["slow_links"], stragglers(report)) == ([], [2])


@pytest.mark.parametrize(
    ("slowness", "finding"),
    [
        ({(1, 2): 4}, "The link from rank 1 to rank 2 may be to blame"),
        (dict.fromkeys(itertools.permutations(range(3), 2), 20), "slow as a whole"),
    ],
)
def test_with_no_slow_link_long_transfers_are_explained(analyze, tmp_path, slowness, finding):
    report = analyze(network(tmp_path, slowness))
    assert (report["slow_links"], finding in said(report)) == ([], True)


def test_communication_that_cannot_be_replayed_gets_no_prediction(analyze):
    assert analyze(FIXTURES / "proxy.json")["what_if"]["free_communication_ns"] is None


def test_a_sample_of_many_messages_gives_the_same_answer(analyze, tmp_path):
    report = analyze(network(tmp_path, {(1, 0): 20}, rounds=1500))
    (link,) = report["slow_links"]
    assert (link["from"], link["to"]) == (1, 0)
    assert link["delay_ns"] == pytest.approx(1500 * 1_900_000, rel=0.1)
    assert predicted(report, "without_slow_links") == pytest.approx(1500 * 150, rel=0.1)


# ---- Exposed time, others, --steps and --compare ----


def test_exposed_time_goes_to_one_collective(analyze, tmp_path):
    events = [step(1, 0, 1000), *kernel("gemm", 1, 10, 300)]
    events += kernel("ncclKernel_AllGather", 2, 200, 500) + kernel(NCCL, 3, 400, 900)
    report = analyze(write(tmp_path / "t", kineto(events)))
    exposed = {row["kind"]: row["exposed_ns"] for row in report["collectives"]}
    assert exposed == {"all_gather": 200_000, "all_reduce": 400_000}


def test_others_is_split(analyze, tmp_path):
    launch, copy = kernel("Memcpy HtoD (Pinned -> Device)", 120, 250, 400)
    events = [step(1, 100, 1100), launch, {**copy, "cat": "gpu_memcpy"}]
    events += kernel("gemm", 110, 130, 300) + kernel("gemm", 700, 720, 900)
    (rank,) = analyze(write(tmp_path / "t", kineto(events)))["ranks"]
    for figures in (rank["all"], *rank["steps"]):
        parts = [figures[f"{name}_ns"] / 1000 for name in ("copies", "host_wait", "idle")]
        assert parts == [100, 10 + 300, 20 + 20 + 200]


@pytest.mark.parametrize("profiler", PROFILERS[::2])
@pytest.mark.parametrize(
    ("picked", "labels", "named"),
    [("-3", "0123", []), ("4-", "4567", [1]), ("0,5-6", "056", [1]), ("7", "7", [1])],
)
def test_steps_are_picked(analyze, tmp_path, profiler, picked, labels, named):
    job = Job(3, ddp(slow([1], "forward", 2000, range(4, 8))), steps=8)
    report = analyze(job.write(tmp_path, profiler), "--steps", picked)
    assert stragglers(report) == named
    whole = analyze(tmp_path)["ranks"][0]["steps"]
    assert report["ranks"][0]["steps"] == [each for each in whole if each["step"] in labels]
    assert report["ranks"][0]["all"]["step_ns"] == sum(whole[int(n)]["step_ns"] for n in labels)
    assert report["collectives"][0]["calls"] == 3 * 4 * len(labels)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        *((("--steps", text), 2, "not a list of steps") for text in ("", "-", "3,", "5-2", "1x")),
        (("--steps", "40-"), 1, "none of the steps"),
        (("--compare",), 2, "takes two paths"),
        (("--compare", "--html", "page", "."), 2, "cannot be used with --html"),
        (("--compare", "absent"), 1, "No such file"),
    ],
)
def test_bad_requests_are_refused(rondo, tmp_path, arguments, status, message):
    Job(2, ddp()).write(tmp_path)
    result = rondo("analyze", *arguments, tmp_path, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr


def steps_of(folder, lengths):
    events, now = [], 10
    for number, length in enumerate(lengths):
        events += [step(number, now, now + length), span("cpu_op", "aten::mm", now, now + length)]
        now += length
    return write(folder / "trace.json", kineto(events)).parent


# The margins are those of Welch's test at 95%, worked out with tables of Student's t.
@pytest.mark.parametrize(
    ("after", "margin", "verdict"),
    [
        ([1100, 1200, 1300, 1200, 1200], 103.1, "more than the steps vary"),
        ([1000, 1100, 1200, 1100, 1100], 103.1, "within what the steps vary"),
        ([1100] * 5, 87.8, "more than the steps vary"),
        ([3000], None, "cannot be told"),
    ],
)
def test_a_change_is_held_against_the_steps_variation(rondo, tmp_path, after, margin, verdict):
    folders = (
        steps_of(tmp_path / "a", [900, 1000, 1100, 1000, 1000]),
        steps_of(tmp_path / "b", after),
    )
    comparison = json.loads(rondo("analyze", "--format", "json", "--compare", *folders).stdout)
    change = comparison["changes"][0]
    assert (change["name"], change["before_ns"]) == ("step", 1_000_000)
    assert change["margin_ns"] == (margin and pytest.approx(1000 * margin, rel=0.01))
    assert verdict in comparison["findings"][0]


def test_many_steps_do_not_make_a_small_change_count(rondo, tmp_path):
    folders = (
        steps_of(tmp_path / "a", [900, 1100] * 200),
        steps_of(tmp_path / "b", [950, 1150] * 200),
    )
    assert "within what the steps vary (100 us)" in rondo("analyze", "--compare", *folders).stdout


def test_a_step_is_not_compared_with_a_whole_recording(rondo, tmp_path):
    folders = [Job(2, ddp()).write(tmp_path / str(marks), has_marks=marks) for marks in (0, 1)]
    result = rondo("analyze", "--compare", *folders)
    assert result.returncode == 1
    assert f"{folders[1]} marks its steps and {folders[0]} does not" in result.stderr


def test_a_comparison_says_what_changed(rondo, tmp_path):
    before = Job(4, fsdp()).write(tmp_path / "before")
    after = Job(4, fsdp(slow([2], "backward", 1200))).write(tmp_path / "after")
    table = rondo("analyze", "--compare", before, after).stdout
    assert "exposed reduce_scatter, from 300 us to 1.20 ms; backward, from 1.80 ms to 2.10" in table
    assert "Before, there is no straggler. After, the straggler is rank 2." in table
    rows = rondo("analyze", "--format", "csv", "--compare", before, after).stdout.splitlines()
    assert rows[1] == "figure,step,3600000,4800000,0"
