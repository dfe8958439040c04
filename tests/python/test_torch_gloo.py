"""Which programs that ask for Gloo get Rondo, and what they are told."""

import os
import sys
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")
dist = torch.distributed
# DDP imports it, which would take each forked rank seconds.
pytest.importorskip("torch._dynamo")

BANNER = "Gloo interface, served by Rondo"


@pytest.fixture
def job(fork, built_backend, tmp_path):
    """Runs a function on each rank, with a store. `last` adds variables for the last rank."""

    def run(function, *arguments, size=2, last=None, **variables):
        def enter(rank):
            function(dist.FileStore(str(tmp_path / "store")), rank, size, *arguments)

        shared = {"RONDO_REPLACE_GLOO": 1, "GLOO_SOCKET_IFNAME": "lo", **variables}
        children = [fork(enter, rank, **shared) for rank in range(size - 1)]
        children.append(fork(enter, size - 1, **{**shared, **(last or {})}))
        return [child.output() for child in children]

    return run


@pytest.fixture
def no_compiler(tmp_path):
    return {"RONDO_CACHE_DIR": tmp_path / "empty", "CXX": "absent++"}


def check(group, expected):
    """Takes a process group, or a bare backend."""
    is_bare = not isinstance(group, dist.ProcessGroup)
    assert (group if is_bare else group._get_backend(torch.device("cpu"))).name() == expected
    total = torch.tensor([group.rank() + 1])
    group.allreduce([total]).wait()
    assert total == sum(range(group.size() + 1))


def check_ddp(group, rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    model(torch.tensor([4.0 * rank])).backward()
    assert model.module.weight.grad == 2


def create_fake(_store, rank, size, _timeout):
    return torch._C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)


def make_groups(store, rank, size, backend, expected):
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    check(dist.group.WORLD, expected)
    check(dist.new_group(), expected)
    check(dist.new_group(backend="gloo"), expected)
    bare = dist.ProcessGroupGloo(dist.PrefixStore("bare", store), rank, size)
    assert isinstance(bare, dist.ProcessGroupGloo)
    check(bare, expected)
    check_ddp(dist.group.WORLD, rank)
    if backend == "gloo":
        assert dist.get_backend() == "gloo"
        dist.monitored_barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", None])
def test_gloo_and_no_backend_get_rondo_and_one_line_says_so(job, backend):
    outputs = job(make_groups, backend, "rondo", CUDA_VISIBLE_DEVICES="")
    assert [output.count(BANNER) for output in outputs] == [1, 0]


@pytest.mark.parametrize("setting", ["0", ""])
def test_the_setting_turns_it_off(job, setting):
    assert "Rondo" not in "".join(job(make_groups, "gloo", "gloo", RONDO_REPLACE_GLOO=setting))


def test_a_bad_setting_is_named(job):
    def make_group(store, rank, size):
        with pytest.raises(ValueError, match="RONDO_REPLACE_GLOO is 'some', but it takes 0, 1"):
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size)

    job(make_group, size=1, RONDO_REPLACE_GLOO="some")


def test_all_ranks_stay_on_gloo_if_one_cannot_build(job, no_compiler):
    first, last = job(make_groups, "gloo", "gloo", last=no_compiler)
    assert first.count("stays on Gloo, since rank 1 has no backend") == 1
    assert last.count("stays on Gloo") == last.count("'absent++' was not found") == 1
    assert BANNER not in first


def test_a_program_that_asks_for_rondo_never_gets_gloo(job, no_compiler):
    def make_group(store, rank, size):
        with pytest.raises(RuntimeError, match=r"'absent\+\+' was not found"):
            dist.init_process_group("rondo", store=store, rank=rank, world_size=size)

    job(make_group, size=1, **no_compiler)


@pytest.mark.parametrize("default", ["cuda:nccl2", "cpu:gloo,cuda:nccl2"])
@pytest.mark.parametrize(("setting", "expected"), [("1", "gloo"), ("all", "rondo")])
def test_beside_nccl(job, default, setting, expected):
    def make_side_group(store, rank, size):
        # This PyTorch may have no NCCL, so a backend that does nothing takes one of its names.
        dist.Backend.register_backend("nccl2", create_fake, devices=["cuda"])
        dist.Backend.backend_type_map["nccl2"] = dist.ProcessGroup.BackendType.NCCL
        dist.init_process_group(default, store=store, rank=rank, world_size=size)
        check(dist.new_group(backend="gloo"), expected)
        if "gloo" in default:
            check(dist.group.WORLD, expected)

    job(make_side_group, RONDO_REPLACE_GLOO=setting)


def test_a_group_with_another_custom_backend_keeps_both(job):
    def make_group(store, rank, size):
        dist.Backend.register_backend("other", create_fake, devices=["cuda"])
        dist.init_process_group("cpu:gloo,cuda:other", store=store, rank=rank, world_size=size)
        check(dist.group.WORLD, "gloo")
        assert dist.group.WORLD._get_backend(torch.device("cuda")).name() == "fake"

    job(make_group)


@pytest.mark.parametrize("backend", ["gloo", "rondo"])
def test_ddp_takes_a_shrunk_group(job, backend):
    def shrink(store, rank, size):
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        group = dist.new_group()
        if rank < 2:
            check_ddp(dist.shrink_group([2], group), rank)
        dist.barrier()

    job(shrink, size=3)


def test_pytorchs_own_checks_can_be_turned_on(job):
    def make_checked_groups(*arguments):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        make_groups(*arguments, "gloo", "rondo")

    job(make_checked_groups)


def test_gloos_own_options_and_subclasses_keep_gloo(job):
    def make_backends(store, rank, size):
        class Subclass(dist.ProcessGroupGloo):
            pass

        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
        plain = dist.ProcessGroupGloo(dist.PrefixStore("a", store), rank, size, options)
        derived = Subclass(dist.PrefixStore("b", store), rank, size)
        check(plain, "gloo")
        check(derived, "gloo")
        assert [isinstance(each, Subclass) for each in (plain, derived)] == [False, True]

    job(make_backends)


def test_errors_give_the_groups_name_and_the_jobs_ranks(job):
    def disagree(store, rank, size):
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        group = dist.new_group([1, 2])
        if rank > 0:
            with pytest.raises(RuntimeError, match=r"rank [12] of the job") as caught:
                dist.all_reduce(torch.ones(rank), group=group)
            assert f'"{group.group_name}"' in str(caught.value)
        dist.barrier()
        if rank == 2:
            with pytest.raises(
                RuntimeError, match=r'ranks \[0\] of the job did not join group "2"'
            ):
                dist.new_group([0, 2], timeout=timedelta(seconds=0.1))

    job(disagree, size=3)


def test_rondo_run_needs_no_setting_and_no_path(built_backend, run, rondo_run):
    program = """if True:
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        print("served by", dist.group.WORLD._get_backend(torch.device("cpu")).name())
    """
    assert "served by rondo" in run([*rondo_run(1), "-c", program], PYTHONPATH="")


def test_rondo_info_says_that_pytorch_sees_the_backend(built_backend, rondo):
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    line = f"PyTorch: {torch.__version__} sees the backend, which is built"
    assert line in rondo("info", env={"PATH": path}).stdout.splitlines()


def test_rondo_info_says_what_is_in_the_way(fork, no_compiler):
    def expect(text, is_registered=True):
        from rondo.pytorch.info import describe

        if not is_registered:
            dist.Backend.backend_list.remove("rondo")
        assert text in describe()

    fork(expect, "cannot build it: the C++ compiler 'absent++'", **no_compiler).output()
    fork(expect, "first use builds it", **{**no_compiler, "CXX": ""}).output()
    fork(expect, "does not see the backend", False).output()
    assert not no_compiler["RONDO_CACHE_DIR"].exists()
