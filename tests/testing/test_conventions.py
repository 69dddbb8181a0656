"""Code in the common layouts is checked as it stands."""

from collections import deque

import numpy as np
import pytest
import torch

from envtools.testing import check_gae, check_nstep, check_nstep_buffer, check_returns
from tests.testing import right
from tests.testing.test_checks import NAMES
from tests.testing.wrong import discounted, scan


def torch_loop(rewards, values, dones, next_value, next_done, gamma, gae_lambda):
    """`dones[t]` says that row t starts an episode, as in CleanRL."""
    advantages, carry = torch.zeros_like(rewards), 0
    for t in reversed(range(len(rewards))):
        last = t + 1 == len(rewards)
        going = 1.0 - (next_done if last else dones[t + 1])
        delta = rewards[t] + gamma * going * (next_value if last else values[t + 1]) - values[t]
        advantages[t] = carry = delta + gamma * gae_lambda * going * carry
    return advantages


def from_starts(rewards, values, episode_starts, last_values, dones, gamma, gae_lambda):
    going = 1.0 - np.concatenate([episode_starts[1:], dones[None]])
    after = np.concatenate([values[1:], last_values[None]])
    return scan(rewards + gamma * after * going - values, gamma * gae_lambda * going)


def long_masks(rewards, value_preds, masks, bad_masks, gamma, gae_lambda):
    delta = rewards + gamma * value_preds[1:] * masks[1:] - value_preds[:-1]
    return scan(delta * bad_masks[1:], gamma * gae_lambda * masks[1:])


def finish_path(rews, vals, last_val, gamma, lam):
    vals = np.append(vals, last_val)
    deltas = rews + gamma * vals[1:] - vals[:-1]
    return [discounted(deltas[t:], gamma * lam) for t in range(len(rews))]


def discounts(r_t, discount_t, lambda_, values, /):
    return scan(r_t + discount_t * values[1:] - values[:-1], discount_t * lambda_)


def merged(reward, value, next_value, done, gamma, lam):
    return scan(reward + gamma * next_value * (1 - done) - value, gamma * lam * (1 - done))


def done_and_terminated(reward, value, next_value, done, terminated, gamma, lam):
    return scan(reward + gamma * next_value * ~terminated - value, gamma * lam * ~done)


def done_and_timeouts(reward, value, next_value, dones, timeouts, gamma, lam):
    return scan(reward + gamma * next_value * (~dones | timeouts) - value, gamma * lam * ~dones)


def long_values(value, **rest):
    return right.gae_float32(value=value[:-1], next_value=value[1:], **rest)


def with_targets(reward, value, done, gamma, lam):
    advantage = merged(reward, value[:-1], value[1:], done, gamma, lam)
    return advantage, advantage + value[:-1]


def targets_first(reward, value, done, gamma, lam):
    return with_targets(reward, value, done, gamma, lam)[::-1]


def skips_time_limits(reward, value, terminated, truncated, gamma, lam):
    delta = reward + gamma * value[1:] * ~terminated - value[:-1]
    return scan(delta * (terminated | ~truncated), gamma * lam * ~(terminated | truncated))


def masked_returns(next_value, rewards, masks, gamma):
    out = [next_value]
    for t in reversed(range(len(rewards))):
        out.insert(0, rewards[t] + gamma * out[0] * masks[t])
    return out[:-1]


def monte_carlo(rewards, dones, gamma):
    return scan(rewards, gamma * ~dones)


def rewards_to_go(rewards, gamma):
    return [discounted(rewards[t:], gamma) for t in range(len(rewards))]


def episode_nstep(rewards, values, gamma, n_steps):
    stops = np.minimum(np.arange(len(rewards)) + n_steps, len(rewards))
    return [discounted([*rewards[t:stop], values[stop]], gamma) for t, stop in enumerate(stops)]


def merged_nstep(reward, next_value, done, gamma, n):
    return right.nstep_list(reward, next_value, done, np.zeros_like(done), gamma, n)


def episode_with_flags(reward, next_value, terminated, truncated, gamma):
    rewards = [*reward, next_value[-1] if truncated[-1] and not terminated[-1] else 0]
    return rewards_to_go(rewards, gamma)[:-1]


def done_buffer(n, gamma, flush=True):
    steps = deque()

    def add(obs, action, reward, next_obs, done):
        steps.append((obs, action, reward))
        while steps and (len(steps) == n or (done and flush)):
            total = discounted([step[2] for step in steps], gamma)
            yield *steps.popleft()[:2], total, next_obs, done
        if done:
            steps.clear()

    return add


ONE = {"one_episode": True}
BATCHED = {"batched": True}


@pytest.mark.parametrize(
    ("check", "fn", "convention", "options", "blind"),
    [
        (check_gae, torch_loop, ("starts", "last_value", "torch"), BATCHED, True),
        (check_gae, from_starts, ("starts", "last_value"), BATCHED, True),
        (check_gae, long_masks, ["masks", "starts", "T+1"], BATCHED, True),
        (check_gae, finish_path, "last_value", ONE, False),
        (check_gae, discounts, ("discounts", "T+1"), {}, True),
        (check_gae, merged, "done", {}, True),
        (check_gae, done_and_terminated, "done", {}, False),
        (check_gae, done_and_timeouts, "done", {}, False),
        (check_gae, long_values, "T+1", {}, True),
        (check_gae, skips_time_limits, "T+1", BATCHED, True),
        (check_gae, with_targets, ("done", "T+1"), BATCHED, True),
        (check_gae, targets_first, ("dones", "t + 1"), {}, True),
        (check_gae, long_values, "T+1", ONE | BATCHED, False),
        (check_returns, masked_returns, ("masks", "last_value"), BATCHED, True),
        (check_returns, monte_carlo, "done", {}, True),
        (check_returns, rewards_to_go, None, ONE, True),
        (check_returns, episode_with_flags, None, ONE, False),
        (check_nstep, episode_nstep, "T+1", ONE, False),
        (check_nstep, merged_nstep, "done", {}, True),
        (check_nstep_buffer, done_buffer, "done", {}, True),
    ],
)
def test_right_code_passes_unless_it_cannot_see_time_limits(check, fn, convention, options, blind):
    check(fn, convention=convention, time_limits=not blind, **options)
    if blind:
        with pytest.raises(AssertionError, match=f"^{fn.__name__} cannot see time limits"):
            check(fn, convention=convention, **options)


def test_time_limits_can_be_left_out_for_code_that_takes_both_flags():
    def stops(reward, value, next_value, terminated, truncated, gamma, lam):
        return merged(reward, value, next_value, terminated | truncated, gamma, lam)

    def runs_on(reward, value, next_value, terminated, truncated, gamma, lam):
        return merged(reward, value, next_value, terminated, gamma, lam)

    def buffer(n, gamma):
        add = done_buffer(n, gamma)

        def add_step(*step):
            for *row, next_obs, done in add(*step[:4], any(step[4:])):
                yield *row, gamma**n * (not done), next_obs

        return add_step

    check_gae(stops, time_limits=False)
    check_gae(finish_path, convention="last_value", one_episode=True, time_limits=False)
    check_nstep_buffer(buffer, time_limits=False)
    with pytest.raises(AssertionError, match=NAMES["crosses"]):
        check_gae(runs_on, time_limits=False)


def reads_its_own_start(reward, value, episode_start, gamma, lam):
    return merged(reward, value[:-1], value[1:], episode_start[:-1], gamma, lam)


def forgets_the_last_flag(dones, rewards, values, episode_starts, last_values, gamma, lam):
    flags = (episode_starts, last_values, dones & False)
    return from_starts(rewards, values, *flags, gamma, lam)


def masks_only_the_value(reward, value, mask, gamma, lam):
    return scan(reward + gamma * value[1:] * mask - value[:-1], np.full(len(reward), gamma * lam))


def drops_last_val(rews, vals, last_val, gamma, lam):
    return finish_path(rews, vals, 0, gamma, lam)


def one_mask(reward, value, next_value, done, terminated, gamma, lam):
    return merged(reward, value, next_value, done, gamma, lam)


def runs_past_time_limits(reward, value, terminated, truncated, gamma, lam):
    return merged(reward, value[:-1], value[1:], terminated, gamma, lam)


def never_resets(rewards, dones, gamma):
    return rewards_to_go(rewards, gamma)


def ignores_termination(reward, next_value, terminated, truncated, gamma):
    return rewards_to_go([*reward, next_value[-1]], gamma)[:-1]


def takes_done_for_a_mask(rewards, dones, gamma):
    return scan(rewards, gamma * dones)


def sums_forwards(rewards, gamma):
    return rewards_to_go(rewards[::-1], gamma)[::-1]


@pytest.mark.parametrize(
    ("check", "fn", "convention", "options", "fault"),
    [
        (check_gae, reads_its_own_start, ("starts", "T+1"), {}, "shifted"),
        (check_gae, forgets_the_last_flag, ("starts", "last_value"), {}, "terminal"),
        (check_gae, masks_only_the_value, ("masks", "T+1"), {}, "crosses"),
        (check_gae, drops_last_val, "last_value", ONE, "time limit"),
        (check_gae, one_mask, "done", {}, "time limit"),
        (check_gae, runs_past_time_limits, "T+1", {}, "crosses"),
        (check_returns, never_resets, "done", {}, "crosses"),
        (check_returns, takes_done_for_a_mask, "done", {}, "inverted"),
        (check_returns, sums_forwards, None, ONE, "reverse"),
        (check_returns, ignores_termination, None, ONE, "terminal"),
        (check_nstep_buffer, lambda n, gamma: done_buffer(n, gamma, False), "done", {}, "tail"),
    ],
)
def test_wrong_code_is_named(check, fn, convention, options, fault):
    with pytest.raises(AssertionError) as caught:
        check(fn, convention=convention, **options)
    assert str(caught.value).splitlines()[0].partition(" is wrong: ")[2] == NAMES[fault] + "."


def test_gamma_is_not_called_ignored_if_it_acts_at_endings():
    def inverted_and_scaled(rewards, dones, gamma):
        return takes_done_for_a_mask(0.1 * rewards, dones, gamma)

    with pytest.raises(AssertionError) as caught:
        check_returns(inverted_and_scaled, convention="done")
    assert NAMES["ignores gamma"] not in str(caught.value)


def test_a_pair_with_wrong_targets_fails():
    def rewards_as_targets(rews, vals, last_val, gamma, lam):
        return finish_path(rews, vals, last_val, gamma, lam), rews

    with pytest.raises(AssertionError, match="neither is the other plus value"):
        check_gae(rewards_as_targets, convention="last_value", one_episode=True)


def test_the_example_is_in_the_functions_own_layout():
    with pytest.raises(AssertionError) as caught:
        check_gae(forgets_the_last_flag, convention=("starts", "last_value"))
    header, _, after = str(caught.value).split("\n\n")[2].splitlines()
    assert header.split()[1:6] == ["rewards", "values", "last_values", "dones", "episode_starts"]
    assert after.split() == ["1", "10", "True"]
    assert str(caught.value).count("cannot see time limits") == 1


@pytest.mark.parametrize(
    ("check", "convention", "error", "text"),
    [
        (check_gae, "cleanrl", ValueError, "'done', 'masks', .*'T\\+1'.* got 'cleanrl'"),
        (check_returns, ("done", None), ValueError, "convention must be"),
        (check_nstep, 3, TypeError, "'starts'.* got 3"),
        (check_gae, ("done", "masks"), ValueError, "Keep one"),
        (check_gae, None, TypeError, "nothing fills 'done'.* convention: .'done'"),
        (check_nstep_buffer, "T+1", ValueError, "of 'done', 'masks', got"),
    ],
)
def test_a_wrong_convention_lists_those_that_work(check, convention, error, text):
    with pytest.raises(error, match=text):
        check(merged, convention=convention)
