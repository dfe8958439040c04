"""A random mix of calls, the same on every rank, while another thread sends and receives."""

import random
import threading

import torch
import torch.distributed as dist

ROUNDS = 60


def pass_around(group, rank, size, received):
    for tag in range(ROUNDS):
        tensor = torch.zeros(4)[::2]
        receiving = dist.irecv(tensor, group=group, tag=tag).get_future()
        dist.send(torch.full((2,), float(tag + rank)), (rank + 1) % size, group, tag)
        received.append(receiving.wait()[0][1].item())


def test_queued_work_has_the_effect_of_its_order(group, rank, size):
    """Each rank also keeps every rank's values, and updates them by itself."""
    shared, own = random.Random(0), random.Random(rank + 1)
    everyone = torch.arange(size * 64).view(size, 8, 8)
    tensor = everyone[rank].clone()
    views = [(slice(None),), (slice(2, 5),), (slice(None), slice(1, 6)), (slice(None), 3)]
    received = []
    messenger = threading.Thread(target=pass_around, args=(group, rank, size, received))
    messenger.start()
    for _ in range(ROUNDS):
        futures = []
        for _ in range(shared.randrange(8)):
            view, root = shared.choice(views), shared.randrange(-1, size)
            expected = everyone[(slice(None), *view)]
            way = own.choice(["blocking", "dropped", "waited", "future"])
            options = {"group": group, "async_op": way != "blocking"}
            if root < 0 or shared.random() < 0.5:
                work = dist.all_reduce(tensor[view], **options)
                expected[:] = expected.sum(0)
            else:
                work = dist.broadcast(tensor[view], root, **options)
                expected[:] = expected[root].clone()
            if way == "waited":
                work.wait()
            elif way == "future":
                futures.append(work.get_future().then(lambda done: len(done.value())))
        dist.barrier(group)
        assert torch.equal(tensor, everyone[rank])
        assert all(future.wait() == 1 for future in futures)
        everyone += torch.arange(size).view(size, 1, 1)
        tensor += rank
    messenger.join()
    assert received == [tag + (rank - 1) % size for tag in range(ROUNDS)]
