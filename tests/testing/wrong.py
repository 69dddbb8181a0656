"""Wrong implementations, each with the faults that a check should name in it."""

from collections import deque

import numpy as np
import torch

from tests.testing import right
from tests.testing.right import window

WRONG = []


def wrong(check, *faults):
    def register(fn):
        WRONG.append((check, fn, faults))
        return fn

    return register


def discounted(rewards, gamma):
    return sum(gamma**i * reward for i, reward in enumerate(rewards))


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


@wrong("nstep", "crosses")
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


@wrong("gae", "ignores lam")
def gae_own_lam(reward, value, next_value, terminated, truncated, gamma, lam):
    return right.gae_matrix(reward, value, next_value, terminated, truncated, gamma, 0.95)


@wrong("nstep", "ignores gamma")
def nstep_own_gamma(reward, next_value, terminated, truncated, gamma, n):
    return right.nstep_list(reward, next_value, terminated, truncated, 0.99, n)


@wrong("nstep")
def nstep_own_n(reward, next_value, terminated, truncated, gamma, n):
    return right.nstep_list(reward, next_value, terminated, truncated, gamma, 3)


@wrong("nstep")
def nstep_never_bootstraps(reward, next_value, terminated, truncated, gamma, n):
    return right.nstep_list(reward, 0 * next_value, terminated, truncated, gamma, n)


@wrong("nstep")
def nstep_misspelt(reward, next_value, terminated, truncated, gamma, n):
    return reward.cumsumm()


@wrong("nstep")
def nstep_first_row_only(**inputs):
    return right.nstep_list(**inputs)[:1]


@wrong("nstep")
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


def scan(delta, decay):
    out, last = np.zeros(delta.shape), 0.0
    for t in reversed(range(len(delta))):
        out[t] = last = delta[t] + decay[t] * last
    return out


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


@wrong("gae", "shifted", "time limit", "wrong row")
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


class Deque:
    """A right buffer, in parts for the wrong ones to replace."""

    def __init__(self, n, gamma):
        self.n, self.gamma, self.steps = n, gamma, deque()

    def add_step(self, obs, action, reward, next_obs, terminated, truncated):
        self.steps.append((obs, action, reward, next_obs, terminated, truncated))
        out = [self.pop()] if len(self.steps) == self.n else []
        return out + self.end() if terminated or truncated else out

    def end(self):
        return [self.pop() for _ in range(len(self.steps))]

    def pop(self):
        obs, action, reward, next_obs, terminated, truncated = zip(*self.steps, strict=True)
        discount = self.discount(len(obs), terminated[-1], truncated[-1])
        self.steps.popleft()
        return obs[0], action[0], self.total(reward), discount, next_obs[-1]

    def total(self, rewards):
        return discounted(rewards, self.gamma)

    def discount(self, k, terminated, truncated):
        return self.gamma**k * (not terminated)


@wrong("buffer", "time limit")
class StoresDone(Deque):
    def discount(self, k, terminated, truncated):
        return self.gamma**self.n * (1 - (terminated or truncated))


@wrong("buffer", "terminal")
class StoresNoFlag(Deque):
    def discount(self, k, terminated, truncated):
        return self.gamma**k


@wrong("buffer", "gamma**n")
class FullPower(Deque):
    def discount(self, k, terminated, truncated):
        return self.gamma**self.n * (1 - terminated)


@wrong("buffer", "gamma")
class PlainGamma(Deque):
    def discount(self, k, terminated, truncated):
        return self.gamma * (1 - terminated)


@wrong("buffer", "both")
class TimeoutsWin(Deque):
    def discount(self, k, terminated, truncated):
        return self.gamma**k * (1 - (terminated or truncated) * (1 - truncated))


@wrong("buffer", "reverse")
class FoldsForwards(Deque):
    def total(self, rewards):
        return np.polyval(rewards, self.gamma)


@wrong("buffer", "tail")
class Clears(Deque):
    def end(self):
        self.steps.clear()
        return []


@wrong("buffer", "tail", "time limit")
class ClearsAndStoresDone(Clears, StoresDone):
    pass


@wrong("buffer", "crosses")
class NeverClears(Deque):
    def end(self):
        return []


@wrong("buffer", "crosses")
class FlushesOnlyOnTermination(Deque):
    def end(self):
        return super().end() if self.steps and self.steps[-1][4] else []


@wrong("buffer", "long")
class OneMore(Deque):
    def __init__(self, n, gamma):
        super().__init__(n + 1, gamma)


@wrong("buffer", "short")
class OneLess(Deque):
    def __init__(self, n, gamma):
        super().__init__(max(n - 1, 1), gamma)


@wrong("buffer", "crash")
class FlushesAWholeWindow(Deque):
    def end(self):
        return [self.pop() for _ in range(self.n - 1)]


@wrong("buffer", "shifted")
class FlagsOfTheStepBefore(Deque):
    flags = False, False

    def add_step(self, obs, action, reward, next_obs, *flags):
        flags, self.flags = self.flags, flags
        return super().add_step(obs, action, reward, next_obs, *flags)


@wrong("buffer", "twice")
class FlushesWhatItGave(Deque):
    def add_step(self, *step):
        if len(self.steps) == self.n:
            self.steps.popleft()
        self.steps.append(step)
        out = []
        if len(self.steps) == self.n:
            oldest = self.steps[0]
            out.append(self.pop())
            self.steps.appendleft(oldest)
        return out + self.end() if step[4] or step[5] else out


@wrong("buffer", "wrong row")
class KeepsTheFirstNextObs(Deque):
    def pop(self):
        next_obs = self.steps[0][3]
        return *super().pop()[:4], next_obs


@wrong("buffer", "in place")
class ScalesObservationsInPlace(Deque):
    def add_step(self, obs, action, reward, next_obs, terminated, truncated):
        out = super().add_step(obs.copy(), action, reward, next_obs.copy(), terminated, truncated)
        next_obs /= 255
        return out


@wrong("buffer")
class ReturnsNothing(Deque):
    def add_step(self, *step):
        super().add_step(*step)


@wrong("buffer")
class WindowsDoNotOverlap(Deque):
    def pop(self):
        out = super().pop()
        self.steps.clear()
        return out

    def end(self):
        return [self.pop()] if self.steps else []


@wrong("buffer")
class Averages(Deque):
    def total(self, rewards):
        return super().total(rewards) / len(rewards)


@wrong("buffer")
class KeepsTheLastAction(Deque):
    def pop(self):
        action = self.steps[-1][1]
        obs, _, *rest = super().pop()
        return obs, action, *rest


@wrong("buffer", "power")
class CountsFromZero(Deque):
    def discount(self, k, terminated, truncated):
        return self.gamma ** (k - 1) * (not terminated)


@wrong("buffer", "tail", "terminal")
class ClearsAndStoresNoFlag(Clears, StoresNoFlag):
    pass


@wrong("buffer", "tail", "long")
class ClearsAndSumsOneMore(Clears, OneMore):
    pass


@wrong("buffer", "tail", "short")
class ClearsAndSumsOneLess(Clears, OneLess):
    pass


@wrong("buffer", "tail", "both")
class ClearsAndTimeoutsWin(Clears, TimeoutsWin):
    pass


@wrong("buffer", "tail", "reverse")
class ClearsAndFoldsForwards(Clears, FoldsForwards):
    pass


@wrong("buffer", "tail", "gamma")
class ClearsWithPlainGamma(Clears, PlainGamma):
    pass


@wrong("buffer", "tail", "crosses")
class ClearsOnlyOnTermination(Clears):
    def add_step(self, *step):
        self.terminated = step[4]
        return super().add_step(*step)

    def end(self):
        return super().end() if self.terminated else []


@wrong("buffer", "tail", "twice")
class ClearsAndRepeatsTheLast(Clears):
    def add_step(self, *step):
        return super().add_step(*step) * (1 + step[4])


@wrong("buffer", "twice", "time limit")
class RepeatsAndStoresDone(FlushesWhatItGave, StoresDone):
    pass


@wrong("buffer", "tail")
class ClearsAndAverages(Clears, Averages):
    pass


@wrong("buffer", "own value")
class KeepsObsAtATimeLimit(Deque):
    def add_step(self, obs, action, reward, next_obs, terminated, truncated):
        next_obs = obs if truncated else next_obs
        return super().add_step(obs, action, reward, next_obs, terminated, truncated)


@wrong("buffer", "undiscounted")
class Sums(Deque):
    def total(self, rewards):
        return sum(rewards)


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


@wrong("gae", "time limit")
def gae_of_done_with_scaled_rewards(reward, **rest):
    return gae_as_in_cleanrl(reward=0.1 * reward, **rest)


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
