"""Wrong functions for n-step targets and plain returns."""

import numpy as np
import torch

from tests.testing import right
from tests.testing.right import window
from tests.testing.wrong import discounted, scan, wrong


@wrong("nstep", "time limit")
def nstep_done(reward, next_value, terminated, truncated, gamma, n):
    done, out = terminated | truncated, np.zeros(len(reward))
    for t in range(len(reward)):
        for k in range(min(n, len(reward) - t)):
            out[t] += gamma**k * reward[t + k]
            if done[t + k]:
                break
        else:
            out[t] += gamma ** (k + 1) * next_value[t + k]
    return out


@wrong("nstep", "terminal")
def nstep_always_bootstraps(reward, next_value, terminated, truncated, gamma, n):
    windows = (window(t, n, terminated | truncated) for t in range(len(reward)))
    return [discounted([*reward[w], next_value[w[-1]]], gamma) for w in windows]


@wrong("nstep", "crosses")
def nstep_convolved(reward, next_value, terminated, truncated, gamma, n):
    t = np.arange(len(reward))
    last = np.minimum(t + n - 1, t[-1])
    total = np.convolve(reward[::-1], gamma ** np.arange(n))[: len(t)][::-1]
    return total + gamma ** (last - t + 1) * next_value[last] * ~terminated[last]


@wrong("nstep", "crosses")
def nstep_ignores_truncated(reward, next_value, terminated, truncated, gamma, n):
    return right.nstep_matrix(reward, next_value, terminated, terminated, gamma, n)


@wrong("nstep")
def nstep_masks_only_the_next_reward(reward, next_value, terminated, truncated, gamma, n):
    done, out = terminated | truncated, reward.astype(float)
    for t in range(len(reward)):
        for k in range(1, min(n, len(reward) - t)):
            out[t] += gamma**k * reward[t + k] * (1 - done[t + k - 1])
        w = window(t, n, done)
        out[t] += gamma ** len(w) * next_value[w[-1]] * (not terminated[w[-1]])
    return out


@wrong("nstep", "long")
def nstep_inclusive_range(reward, next_value, terminated, truncated, gamma, n):
    target = reward + gamma * next_value * ~terminated
    for _ in range(n):
        going = ~(terminated | truncated)[:-1]
        target[:-1] = np.where(going, reward[:-1] + gamma * target[1:], target[:-1])
    return target


@wrong("nstep", "short")
def nstep_exclusive_range(reward, next_value, terminated, truncated, gamma, n):
    out = []
    for t in range(len(reward)):
        total, last = float(reward[t]), t
        for k in range(1, n - 1):
            if terminated[last] or truncated[last] or last + 1 == len(reward):
                break
            last += 1
            total += gamma**k * reward[last]
        out.append(total + gamma ** (last - t + 1) * next_value[last] * (not terminated[last]))
    return out


@wrong("nstep", "gamma")
def nstep_plain_gamma(reward, next_value, terminated, truncated, gamma, n):
    windows = (window(t, n, terminated | truncated) for t in range(len(reward)))
    value = next_value * ~terminated
    return torch.tensor([discounted(reward[w], gamma) + gamma * value[w[-1]] for w in windows])


@wrong("nstep", "gamma**n")
def nstep_full_power(reward, next_value, terminated, truncated, gamma, n):
    windows = (window(t, n, terminated | truncated) for t in range(len(reward)))
    value = next_value * ~terminated
    return [discounted(reward[w], gamma) + gamma**n * value[w[-1]] for w in windows]


@wrong("nstep", "time limit", "gamma**n")
def nstep_as_in_rainbow(reward, next_value, terminated, truncated, gamma, n):
    done = terminated | truncated
    return nstep_full_power(reward, next_value, done, done, gamma, n)


@wrong("nstep", "terminal", "gamma")
def nstep_plain_gamma_without_a_mask(reward, next_value, terminated, truncated, gamma, n):
    windows = (window(t, n, terminated | truncated) for t in range(len(reward)))
    return [discounted(reward[w], gamma) + gamma * next_value[w[-1]] for w in windows]


@wrong("nstep", "reverse")
def nstep_horner_forwards(reward, next_value, terminated, truncated, gamma, n):
    out = []
    for t in range(len(reward)):
        w = window(t, n, terminated | truncated)
        bootstrap = 0 if terminated[w[-1]] else next_value[w[-1]]
        out.append(np.polyval(reward[w], gamma) + gamma ** len(w) * bootstrap)
    return out


@wrong("nstep", "reverse")
def nstep_folds_forwards_from_the_value(reward, next_value, terminated, truncated, gamma, n):
    out = []
    for t in range(len(reward)):
        w = window(t, n, terminated | truncated)
        total = 0 if terminated[w[-1]] else next_value[w[-1]]
        for r in reward[w]:
            total = r + gamma * total
        out.append(total)
    return out


@wrong("nstep", "both")
def nstep_truncated_wins(reward, next_value, terminated, truncated, gamma, n):
    return right.nstep_float32(reward, next_value, terminated & ~truncated, truncated, gamma, n)


@wrong("nstep", "both")
def nstep_adds_the_flags(reward, next_value, terminated, truncated, gamma, n):
    done = terminated.astype(int) + truncated == 1
    return right.nstep_list(reward, next_value, done & terminated, done & truncated, gamma, n)


@wrong("nstep", "shifted")
def nstep_stores_the_flags_late(reward, next_value, terminated, truncated, gamma, n):
    flags = (np.append(False, x[:-1]) for x in (terminated, truncated))
    return right.nstep_list(reward, next_value, *flags, gamma, n)


@wrong("nstep", "tail")
def nstep_whole_windows_only(reward, next_value, terminated, truncated, gamma, n):
    windows = (window(t, n, terminated | truncated) for t in range(len(reward) - n + 1))
    return [discounted([*reward[w], (next_value * ~terminated)[w[-1]]], gamma) for w in windows]


@wrong("nstep", "tail")
def nstep_leaves_zeros(reward, next_value, terminated, truncated, gamma, n):
    out = np.zeros(len(reward))
    whole = nstep_whole_windows_only(reward, next_value, terminated, truncated, gamma, n)
    out[: len(whole)] = whole
    return out


@wrong("nstep", "crash")
def nstep_reads_past_the_end(reward, next_value, terminated, truncated, gamma, n):
    if not (terminated | truncated)[0]:
        next_value[n - 1]
    return right.nstep_list(reward, next_value, terminated, truncated, gamma, n)


@wrong("nstep", "crash")
def nstep_fixed_weights(reward, next_value, terminated, truncated, gamma, n):
    windows = (window(t, n, terminated | truncated) for t in range(len(reward)))
    value, weights = next_value * ~terminated, gamma ** np.arange(n)
    return [reward[w] @ weights + gamma**n * value[w[-1]] for w in windows]


@wrong("nstep", "in place")
def nstep_masks_in_place(reward, next_value, terminated, truncated, gamma, n):
    torch.from_numpy(next_value)[torch.from_numpy(terminated)] = 0
    return right.nstep_list(reward, next_value, terminated, truncated, gamma, n)


@wrong("nstep", "end of the data")
def nstep_closes_the_last_episode(reward, next_value, terminated, truncated, gamma, n):
    terminated = np.append(terminated[:-1], terminated[-1] or not truncated[-1])
    return right.nstep_list(reward, next_value, terminated, truncated, gamma, n)


@wrong("nstep", "end of the data")
def nstep_pads_with_zeros(gamma, n, **arrays):
    padded = {name: np.pad(x, (0, n)) for name, x in arrays.items()}
    return right.nstep_float32(**padded, gamma=gamma, n=n)[:-n]


@wrong("nstep", "wrong row")
def nstep_first_rows_value(reward, next_value, terminated, truncated, gamma, n):
    windows = (window(t, n, terminated | truncated) for t in range(len(reward)))
    return [discounted([*reward[w], next_value[w[0]] * ~terminated[w[-1]]], gamma) for w in windows]


@wrong("nstep")
def nstep_clips_rewards(reward, next_value, terminated, truncated, gamma, n):
    return right.nstep_list(np.sign(reward), next_value, terminated, truncated, gamma, n)


@wrong("nstep")
def nstep_integer_result(reward, next_value, terminated, truncated, gamma, n):
    return right.nstep_matrix(reward, next_value, terminated, truncated, gamma, n).astype(int)


@wrong("nstep", "ignores gamma")
def nstep_own_gamma(reward, next_value, terminated, truncated, gamma, n):
    return right.nstep_list(reward, next_value, terminated, truncated, 0.99, n)


@wrong("nstep")
def nstep_own_n(reward, next_value, terminated, truncated, gamma, n):
    return right.nstep_list(reward, next_value, terminated, truncated, gamma, 3)


@wrong("nstep")
def nstep_never_bootstraps(reward, next_value, terminated, truncated, gamma, n):
    return right.nstep_list(reward, 0 * next_value, terminated, truncated, gamma, n)


@wrong("nstep", "raises")
def nstep_misspelt(reward, next_value, terminated, truncated, gamma, n):
    return reward.cumsumm()


@wrong("nstep", "lost")
def nstep_first_row_only(**inputs):
    return right.nstep_list(**inputs)[:1]


@wrong("nstep", "raises")
def nstep_tests_a_slice(terminated, n, **rest):
    if terminated[:n]:
        pass
    return right.nstep_list(terminated=terminated, n=n, **rest)


@wrong("nstep", "normalised")
def nstep_normalises(reward, next_value, terminated, truncated, gamma, n):
    out = right.nstep_matrix(reward, next_value, terminated, truncated, gamma, n)
    return (out - out.mean()) / (out.std() + 1e-8)


@wrong("nstep", "last first")
def nstep_left_reversed(reward, next_value, terminated, truncated, gamma, n):
    return right.nstep_list(reward, next_value, terminated, truncated, gamma, n)[::-1]


@wrong("batched nstep", "lanes")
def nstep_lanes_end_to_end(reward, next_value, terminated, truncated, gamma, n):
    flat = (x.T.ravel() for x in (reward, next_value, terminated, truncated))
    return right.nstep_float32(*flat, gamma, n).reshape(reward.T.shape).T


@wrong("batched nstep", "lanes")
def nstep_stops_when_any_lane_does(reward, next_value, terminated, truncated, gamma, n):
    stop = (terminated | truncated).any(1, keepdims=True) | truncated
    return right.nstep_float32(reward, next_value, terminated, stop, gamma, n)


@wrong("batched nstep", "time limit")
def nstep_batched_done(reward, next_value, terminated, truncated, gamma, n):
    return right.nstep_float32(reward, next_value, terminated | truncated, truncated, gamma, n)


@wrong("nstep", "ignores n", "crosses")
def nstep_to_the_next_termination(terminated, truncated, n, **rest):
    return right.nstep_list(terminated=terminated, truncated=terminated, n=1000, **rest)


@wrong("nstep", "ignores n")
def nstep_of_one_step(reward, next_value, terminated, truncated, gamma, n):
    return reward + gamma * next_value * ~terminated


@wrong("nstep", "tail", "time limit")
def nstep_whole_windows_of_done(terminated, truncated, **rest):
    return nstep_whole_windows_only(terminated=terminated | truncated, truncated=truncated, **rest)


@wrong("nstep", "tail", "time limit")
def nstep_leaves_zeros_of_done(terminated, truncated, **rest):
    return nstep_leaves_zeros(terminated=terminated | truncated, truncated=truncated, **rest)


@wrong("nstep", "in place", "time limit")
def nstep_merges_in_place(terminated, truncated, **rest):
    terminated |= truncated
    return right.nstep_list(terminated=terminated, truncated=truncated, **rest)


@wrong("batched nstep", "lanes", "time limit")
def nstep_lanes_and_done(terminated, truncated, **rest):
    return nstep_lanes_end_to_end(terminated=terminated | truncated, truncated=truncated, **rest)


@wrong("nstep", "terminal")
def nstep_forgets_the_last_flag(terminated, **rest):
    return right.nstep_list(terminated=np.append(terminated[:-1], False), **rest)


@wrong("batched returns", "time limit")
def returns_of_done(terminated, truncated, **rest):
    return right.returns_backwards(terminated=terminated | truncated, truncated=truncated, **rest)


@wrong("returns", "crosses")
def returns_ignore_truncated(terminated, truncated, **rest):
    return right.returns_backwards(terminated=terminated, truncated=terminated, **rest)


@wrong("returns", "terminal")
def returns_always_bootstrap(terminated, truncated, **rest):
    ended = terminated | truncated
    return right.returns_backwards(terminated=ended & False, truncated=ended, **rest)


@wrong("returns", "end of the data")
def returns_start_from_zero(reward, next_value, terminated, truncated, gamma):
    reward = reward + gamma * next_value * (truncated & ~terminated)
    return scan(reward, gamma * ~(terminated | truncated))


@wrong("returns", "crosses", "end of the data")
def returns_of_rewards_alone(reward, next_value, terminated, truncated, gamma):
    return [discounted(reward[t:], gamma) for t in range(len(reward))]


@wrong("returns", "undiscounted")
def returns_forget_gamma(gamma, **rest):
    return right.returns_backwards(gamma=1.0, **rest)


@wrong("returns", "from the start")
def returns_weighted_by_the_row(reward, gamma, **rest):
    weight = gamma ** np.arange(len(reward))
    return weight * right.returns_backwards(reward=reward, gamma=gamma, **rest)


@wrong("returns", "normalised")
def returns_as_in_reinforce(**inputs):
    out = right.returns_backwards(**inputs)
    return (out - out.mean()) / (out.std() + 1e-8)


@wrong("returns", "rewards")
def returns_of_the_reward_before(reward, **rest):
    return right.returns_backwards(reward=np.roll(reward, 1), **rest)


@wrong("returns", "inverted")
def returns_take_terminated_for_a_mask(terminated, **rest):
    return right.returns_backwards(terminated=~terminated, **rest)
