"""`SharedAdam` and `move_gradients`, and torch in workers and actors."""

import copy
import shutil
import sys
import time

import pytest
import torch
from torch import nn

from envtools import PolicyOutput
from envtools.parallel import ActorPool, run_workers
from envtools.torch import SharedAdam, move_gradients


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def train(net, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        net(torch.eye(3)).square().sum().backward()
        optimizer.step()


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def all_shared(optimizer):
    return all(x.is_shared() for p, state in optimizer.state.items() for x in (p, *state.values()))


@pytest.mark.parametrize(
    "settings", [{}, {"amsgrad": True, "weight_decay": 0.1}, {"fused": True}, {"foreach": True}]
)
def test_it_steps_exactly_as_adam_does(settings):
    ours, theirs = model(), model()
    optimizer = SharedAdam(ours[0].parameters(), 0.01, **settings)
    optimizer.add_param_group({"params": ours[2].parameters()})
    assert len(optimizer.state) == 4 and all_shared(optimizer)
    train(ours, optimizer, 5)
    train(theirs, torch.optim.Adam(theirs.parameters(), 0.01, **settings), 5)
    assert_alike(ours, theirs)
    assert all_shared(optimizer)


@pytest.mark.parametrize("steps", [0, 3])
def test_it_resumes_from_a_plain_adam(steps):
    theirs = model()
    adam = torch.optim.Adam(theirs.parameters(), 0.01)
    train(theirs, adam, steps)
    ours = copy.deepcopy(theirs)
    optimizer = SharedAdam(ours.parameters())
    optimizer.load_state_dict(copy.deepcopy(adam.state_dict()))
    assert len(optimizer.state) == 4 and all_shared(optimizer)
    train(ours, optimizer, 3)
    train(theirs, adam, 3)
    assert_alike(ours, theirs)


def test_workers_share_one_optimizer_after_the_parent_has_used_threads():
    def work(ctx, shared, optimizer, turn, view):
        local = copy.deepcopy(shared)
        while turn[0] != ctx.rank:  # in turns, so that the result is exact
            time.sleep(0.01)
        for _ in range(3):
            local.load_state_dict(shared.state_dict())
            local(torch.eye(3)).square().sum().backward()
            move_gradients(local, shared)
            optimizer.step()
        view += 1
        (torch.ones(300, 300) @ torch.ones(300, 300)).sum()
        return torch.get_num_threads(), torch.initial_seed() == ctx.seed

    (torch.ones(300, 300) @ torch.ones(300, 300)).sum()
    ours, theirs, turn = model(), model(), torch.zeros(2)
    optimizer = SharedAdam(ours.parameters(), 0.01)
    args = ours, optimizer, turn, turn[:1]
    assert run_workers(work, workers=2, total_steps=1, args=args) == [(1, True)] * 2
    adam = torch.optim.Adam(theirs.parameters(), 0.01)
    train(theirs, adam, 6)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], adam.state_dict()["state"])
    assert all(parameter.grad is None for parameter in ours.parameters())


def test_an_actor_sees_tensors_only_as_they_were_published():
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(1))
            self.register_buffer("coarse", torch.zeros((), dtype=torch.bfloat16))

        def forward(self, obs):
            return (self.weight + self.coarse).detach().long()

    policy = Policy()
    with ActorPool("FrozenLake-v1", lambda: policy, actors=1, length=2, queue_size=0) as pool:
        policy.weight.data += 1
        assert (next(pool).action == 0).all()
        policy.coarse += 2
        pool.publish(policy.state_dict())
        policy.coarse -= 2
        next(pool)
        assert (next(pool).action == 3).all()


def test_gradients_are_moved_and_replace_the_old_ones():
    local, shared = model(), model().double()
    shared(torch.eye(3).double()).sum().backward()
    local[0](torch.eye(3)).sum().backward()
    wanted = local[0].weight.grad.double()
    move_gradients(local, shared)
    torch.testing.assert_close(shared[0].weight.grad, wanted)
    assert shared[2].weight.grad is None
    assert all(parameter.grad is None for parameter in local.parameters())


def test_a_wrong_move_is_refused_and_changes_nothing():
    local = model()
    local(torch.eye(3)).sum().backward()
    for arguments, message in [
        ((model(), local), "pass local first"),
        ((local, model()[:1]), r"parameter 2 is \(1, 4\) in local and missing in shared"),
        ((local, nn.Linear(3, 5)), r"parameter 0 is \(4, 3\) in local and \(5, 3\) in shared"),
        ((local, local.parameters()), "shared must be a torch.nn.Module"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            move_gradients(*arguments)
        assert all(parameter.grad is not None for parameter in local.parameters())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /dev/shm")
def test_a_model_that_does_not_fit_into_shared_memory_is_told_its_size():
    import resource

    model = torch.nn.Linear(1024, 1024)
    size = shutil.disk_usage("/dev/shm").total / 2**20
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))  # shared memory counts as a file
    try:
        with pytest.raises(OSError, match=f"/dev/shm, whose size is {size:.0f} MiB") as caught:
            run_workers(print, workers=1, total_steps=1, args=(model,))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "inside the function" not in str(caught.value)


def test_publish_sends_a_learned_initial_state():
    class Policy(nn.Module):
        def forward(self, obs, state):
            return PolicyOutput([0], extras={"seen": state[0]}, state=(state[0] + 1, state[1]))

    start = nn.Parameter(torch.zeros(())), torch.zeros(1).expand(3)
    options = {"actors": 1, "length": 32, "initial_state": start, "queue_size": 0}
    with ActorPool("CartPole-v1", Policy, **options) as pool:
        for value in (5.0, 7.0):
            nn.init.constant_(start[0], value)
            version = pool.publish({})
            chunk = next(c for c in pool if c.extras["policy_version"].item(0) == version)
            assert set(chunk.extras["seen"][chunk.reset].tolist()) == {value}
