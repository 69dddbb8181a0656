"""Wrong functions for GAE."""

import numpy as np
import torch

from tests.testing import right
from tests.testing.wrong import discounted, scan, wrong


@wrong("gae", "ignores lam")
def gae_own_lam(reward, value, next_value, terminated, truncated, gamma, lam):
    return right.gae_matrix(reward, value, next_value, terminated, truncated, gamma, 0.95)


@wrong("batched gae", "time limit")
def gae_as_in_cleanrl(reward, value, next_value, terminated, truncated, gamma, lam):
    values, going = np.concatenate([value[1:], next_value[-1:]]), 1.0 - (terminated | truncated)
    return torch.tensor(scan(reward + gamma * values * going - value, gamma * lam * going))


@wrong("gae", "terminal")
def gae_masks_only_the_trace(reward, value, next_value, terminated, truncated, gamma, lam):
    return scan(reward + gamma * next_value - value, gamma * lam * ~(terminated | truncated))


@wrong("gae", "crosses")
def gae_filtered(reward, value, next_value, terminated, truncated, gamma, lam):
    delta = reward + gamma * next_value * ~terminated - value
    return [discounted(delta[t:], gamma * lam) for t in range(len(delta))]


@wrong("gae", "crosses")
def gae_one_mask(reward, value, next_value, terminated, truncated, gamma, lam):
    return scan(reward + gamma * next_value * ~terminated - value, gamma * lam * ~terminated)


@wrong("gae", "crosses", "terminal")
def gae_no_masks(reward, value, next_value, terminated, truncated, gamma, lam):
    return scan(reward + gamma * next_value - value, np.full(len(reward), gamma * lam))


@wrong("gae", "wrong row")
def gae_value_of_the_reset(reward, value, next_value, terminated, truncated, gamma, lam):
    delta = reward + gamma * np.append(value[1:], next_value[-1]) * ~terminated - value
    return scan(delta, gamma * lam * ~(terminated | truncated))


@wrong("gae", "shifted")
def gae_reads_the_next_flags(reward, value, next_value, terminated, truncated, gamma, lam):
    flags = (np.append(x[1:], False) for x in (terminated, truncated))
    return right.gae_float32(reward, value, next_value, *flags, gamma, lam)


@wrong("gae")
def gae_cleanrl_on_other_flags(reward, value, next_value, terminated, truncated, gamma, lam):
    """CleanRL's `dones[t + 1]` is the flag of step t."""
    done = terminated | truncated
    going = 1.0 - np.append(done[1:], done[-1])
    delta = reward + gamma * np.append(value[1:], next_value[-1]) * going - value
    return scan(delta, gamma * lam * going)


@wrong("gae", "both")
def gae_folds_every_truncation(reward, value, next_value, terminated, truncated, gamma, lam):
    reward, going = reward + gamma * next_value * truncated, ~(terminated | truncated)
    return scan(reward + gamma * next_value * going - value, gamma * lam * going)


@wrong("gae", "reverse")
def gae_forwards(reward, value, next_value, terminated, truncated, gamma, lam):
    delta = reward + gamma * next_value * ~terminated - value
    return scan(delta[::-1], gamma * lam * ~(terminated | truncated)[::-1])[::-1]


@wrong("gae", "decay")
def gae_decays_by_lam(reward, value, next_value, terminated, truncated, gamma, lam):
    return scan(reward + gamma * next_value * ~terminated - value, lam * ~(terminated | truncated))


@wrong("gae", "decay", "time limit")
def gae_forgets_lam(reward, value, next_value, terminated, truncated, gamma, lam):
    going = ~(terminated | truncated)
    return scan(reward + gamma * next_value * going - value, gamma * going)


@wrong("gae", "target")
def gae_adds_the_value(value, **rest):
    return right.gae_float32(value=value, **rest) + value


@wrong("gae", "tail")
def gae_skips_the_last_row(reward, value, next_value, terminated, truncated, gamma, lam):
    delta = reward + gamma * next_value * ~terminated - value
    return np.append(scan(delta[:-1], gamma * lam * ~(terminated | truncated)), 0)


@wrong("gae", "end of the data")
def gae_appends_a_zero(reward, value, next_value, terminated, truncated, gamma, lam):
    next_value = np.append(next_value[:-1], 0)
    return right.gae_float32(reward, value, next_value, terminated, truncated, gamma, lam)


@wrong("gae", "in place")
def gae_overwrites_rewards(reward, value, next_value, terminated, truncated, gamma, lam):
    reward += gamma * next_value * (truncated & ~terminated)
    return gae_as_in_cleanrl(reward, value, next_value, terminated, truncated, gamma, lam)


@wrong("gae", "crash")
def gae_squeezes(**inputs):
    return right.gae_float32(**{k: np.squeeze(x)[()] for k, x in inputs.items()})


@wrong("batched gae", "normalised")
def gae_normalises(**inputs):
    out = right.gae_float32(**inputs)
    return (out - out.mean()) / (out.std() + 1e-8)


@wrong("gae")
def gae_swaps_gamma_and_lam(gamma, lam, **rest):
    return right.gae_float32(gamma=lam, lam=gamma, **rest)


@wrong("gae")
def gae_never_filled_in(reward, **rest):
    return np.zeros_like(reward)


@wrong("gae")
def gae_divides_by_lam(reward, value, next_value, terminated, truncated, gamma, lam):
    delta, out = reward + gamma * next_value * ~terminated - value, []
    for part in np.split(delta, np.flatnonzero(terminated | truncated) + 1):
        weight = (gamma * lam) ** np.arange(len(part))
        with np.errstate(invalid="ignore"):
            out += list(np.cumsum((part * weight)[::-1])[::-1] / weight)
    return out


@wrong("gae")
def gae_returns_a_pair(**inputs):
    return right.gae_float32(**inputs), inputs["value"]


@wrong("batched gae", "lanes")
def gae_carries_over_lanes(reward, value, next_value, terminated, truncated, gamma, lam):
    delta = reward + gamma * next_value * ~terminated - value
    going = ~(terminated | truncated)
    return scan(delta.T.ravel(), gamma * lam * going.T.ravel()).reshape(delta.T.shape).T


@wrong("batched gae", "lanes")
def gae_reshapes_without_transposing(gamma, lam, **arrays):
    rows, lanes = arrays["reward"].shape
    each = ({name: x[:, lane] for name, x in arrays.items()} for lane in range(lanes))
    return np.reshape([right.gae_float32(**x, gamma=gamma, lam=lam) for x in each], (rows, lanes))


@wrong("gae", "own value")
def gae_bootstraps_a_time_limit_from_value(value, next_value, truncated, **rest):
    next_value = np.where(truncated, value, next_value)
    return right.gae_float32(value=value, next_value=next_value, truncated=truncated, **rest)


@wrong("gae", "zeroed")
def gae_as_in_brax(reward, value, next_value, terminated, truncated, gamma, lam):
    delta = (reward + gamma * next_value * ~terminated - value) * ~truncated
    return scan(delta, gamma * lam * ~(terminated | truncated))


@wrong("gae", "zeroed")
def gae_masked_afterwards(terminated, truncated, **rest):
    advantage = right.gae_float32(terminated=terminated, truncated=truncated, **rest)
    return advantage * ~(truncated & ~terminated)


@wrong("gae", "zeroed")
def gae_zeroed_unless_terminated(reward, value, next_value, terminated, truncated, gamma, lam):
    delta = (reward + gamma * next_value * ~terminated - value) * ~(truncated & ~terminated)
    return scan(delta, gamma * lam * ~(terminated | truncated))


@wrong("gae", "normalised", "time limit")
def gae_normalises_in_torch(**inputs):
    out = gae_as_in_cleanrl(**inputs)
    return out if len(out) == 1 else (out - out.mean()) / (out.std() + 1e-5)


@wrong("gae", "terminal")
def gae_forgets_next_done(terminated, **rest):
    return right.gae_float32(terminated=np.append(terminated[:-1], False), **rest)


@wrong("gae", "time limit")
def gae_merges_the_last_flags(terminated, truncated, **rest):
    terminated = np.append(terminated[:-1], terminated[-1] | truncated[-1])
    return right.gae_float32(terminated=terminated, truncated=truncated, **rest)


@wrong("gae", "time limit")
def gae_merges_all_flags_but_the_last(terminated, truncated, **rest):
    terminated = np.append((terminated | truncated)[:-1], terminated[-1])
    return right.gae_float32(terminated=terminated, truncated=truncated, **rest)


@wrong("gae", "crosses")
def gae_misses_the_first_time_limit(truncated, **rest):
    return right.gae_float32(truncated=np.append(False, truncated[1:]), **rest)


@wrong("gae", "wrong row")
def gae_repeats_the_last_value(value, next_value, **rest):
    return right.gae_float32(value=value, next_value=np.append(next_value[:-1], value[-1]), **rest)


@wrong("gae", "terminal", "decay")
def gae_forgets_next_done_and_gamma(terminated, **rest):
    return gae_decays_by_lam(terminated=np.append(terminated[:-1], False), **rest)


@wrong("gae")
def gae_of_done_with_scaled_rewards(reward, **rest):
    return gae_as_in_cleanrl(reward=0.1 * reward, **rest)


@wrong("batched gae", "zeroed")
def gae_masked_by_truncated(truncated, **rest):
    return right.gae_float32(truncated=truncated, **rest) * ~truncated


@wrong("gae", "first row")
def gae_stops_before_row_zero(**inputs):
    return np.append(0, right.gae_float32(**inputs)[1:])


@wrong("gae", "rewards")
def gae_reads_the_next_reward(reward, **rest):
    return right.gae_float32(reward=np.append(reward[1:], 0), **rest)


@wrong("gae", "power")
def gae_adds_the_final_value_undiscounted(reward, next_value, terminated, truncated, gamma, **rest):
    reward = reward + next_value * (truncated & ~terminated)
    ended = terminated | truncated
    flags = {"terminated": ended, "truncated": truncated}
    return right.gae_float32(reward=reward, next_value=next_value, gamma=gamma, **flags, **rest)


@wrong("gae")
def gae_masks_both_values(reward, value, next_value, terminated, truncated, gamma, lam):
    delta = reward + (gamma * next_value - value) * ~terminated
    return scan(delta, gamma * lam * ~(terminated | truncated))


@wrong("batched gae", "normalised")
def gae_normalises_beside_its_targets(**inputs):
    return right.gae_float32(**inputs) + inputs["value"], gae_normalises(**inputs)
