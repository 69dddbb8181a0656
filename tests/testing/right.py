"""Right implementations, in as many styles as people write them."""

from collections import deque, namedtuple

import numpy as np
import torch

Transition = namedtuple("Transition", "next_obs discount reward action obs")


def window(first, n, ended):
    """The rows that row `first` sums."""
    stop = min(first + n, len(ended))
    return range(first, next((t + 1 for t in range(first, stop) if ended[t]), stop))


def nstep_list(reward, next_value, terminated, truncated, gamma, n):
    out = []
    for first in range(len(reward)):
        rows = window(first, n, terminated | truncated)
        total = 0.0 if terminated[rows[-1]] else float(next_value[rows[-1]])
        for t in reversed(rows):
            total = float(reward[t]) + gamma * total
        out.append(total)
    return out


def nstep_float32(reward, next_value, terminated, truncated, gamma, n):
    """n one-step backups, on `[T]` or `[T, N]`."""
    stop = terminated | truncated
    stop[-1] = True
    later = next_value
    for _ in range(n):
        target = reward + np.float32(gamma) * np.where(terminated, 0, later)
        later = np.where(stop, next_value, np.roll(target, -1, axis=0))
    return target


def nstep_matrix(reward, next_value, terminated, truncated, gamma, n):
    ended = terminated | truncated
    episode, t = np.cumsum(ended) - ended, np.arange(len(reward))
    lag = t - t[:, None]
    inside = (lag >= 0) & (lag < n) & (episode == episode[:, None])
    k = inside.sum(1)
    bootstrap = gamma**k * (next_value * ~terminated)[t + k - 1]
    return (inside * gamma ** np.abs(lag)) @ reward.astype(np.float64) + bootstrap


def nstep_cumsum(reward, next_value, terminated, truncated, gamma, n):
    out = []
    for rows in np.split(np.arange(len(reward)), np.flatnonzero(terminated | truncated) + 1):
        t = np.arange(len(rows))
        sums = np.append(np.cumsum((reward[rows] * gamma**t)[::-1])[::-1], 0)
        stop = np.minimum(t + n, len(rows))
        value = (next_value * ~terminated)[rows[stop - 1]]
        out.append((sums[t] - sums[stop] + gamma**stop * value) / gamma**t)
    return np.concatenate(out)


def nstep_tensors_with_grad(reward, next_value, terminated, truncated, gamma, n):
    values, out = torch.tensor(next_value * ~terminated, requires_grad=True), []
    for first in range(len(reward)):
        rows = window(first, n, terminated | truncated)
        total = sum(gamma**i * float(reward[t]) for i, t in enumerate(rows))
        out.append(total + gamma ** len(rows) * values[rows[-1]])
    return out


def gae_float32(reward, value, next_value, terminated, truncated, gamma, lam):
    advantage, last = np.zeros_like(reward), 0
    for t in reversed(range(len(reward))):
        delta = reward[t] + gamma * next_value[t] * ~terminated[t] - value[t]
        advantage[t] = last = delta + gamma * lam * last * ~(terminated[t] | truncated[t])
    return advantage


def gae_from_the_next_row(reward, value, next_value, terminated, truncated, gamma, lam):
    """As CleanRL and SB3 do: value[t + 1], and a time limit's bootstrap folded into the reward."""
    reward = reward + gamma * next_value * (truncated & ~terminated)
    values, going = np.concatenate([value, next_value[-1:]]), 1.0 - (terminated | truncated)
    out, last = [], 0.0
    for t in reversed(range(len(reward))):
        delta = reward[t] + gamma * values[t + 1] * going[t] - values[t]
        last = delta + gamma * lam * going[t] * last
        out.insert(0, last)
    return out


def gae_matrix(reward, value, next_value, terminated, truncated, gamma, lam):
    ended = terminated | truncated
    episode, t = np.cumsum(ended) - ended, np.arange(len(reward))
    weight = np.triu((gamma * lam) ** np.abs(t - t[:, None])) * (episode == episode[:, None])
    return weight @ (reward + gamma * np.where(terminated, 0, next_value) - value)


def gae_tensor_with_grad(reward, value, next_value, terminated, truncated, gamma, lam):
    """The lambda-return less the value."""
    out, later = np.zeros(reward.shape), next_value[-1]
    for t in reversed(range(len(reward))):
        mixed = np.where(truncated[t], next_value[t], (1 - lam) * next_value[t] + lam * later)
        out[t] = later = reward[t] + gamma * np.where(terminated[t], 0, mixed)
    return torch.from_numpy(out) - torch.tensor(value, requires_grad=True)


class WaitsForTheEnd:
    def __init__(self, n, gamma):
        self.n, self.gamma, self.episode = n, gamma, []

    def add_step(self, obs, action, reward, next_obs, terminated, truncated):
        self.episode.append((obs, action, reward, next_obs, terminated))
        if not (terminated or truncated):
            return None
        episode, self.episode, out = self.episode, [], []
        for first, (obs, action, *_) in enumerate(episode):
            rows = episode[first : first + self.n]
            total = sum(self.gamma**i * row[2] for i, row in enumerate(rows))
            discount = self.gamma ** len(rows) * (not rows[-1][4])
            out.append(Transition(rows[-1][3], discount, total, action, obs))
        return out


class OneAtATime:
    """A delay line, which gives out one dict for each step that it takes."""

    def __init__(self, n, gamma):
        self.gamma, self.steps = gamma, deque(maxlen=n)

    def add_step(self, *step):
        self.steps.append(step)
        if len(self.steps) < self.steps.maxlen:
            return []
        out = {"obs": self.steps[0][0], "action": self.steps[0][1], "reward": 0, "discount": 1}
        for _, _, reward, next_obs, terminated, truncated in self.steps:
            out["reward"] += out["discount"] * reward
            out["discount"] *= 0 if terminated else self.gamma
            out["next_obs"] = None if terminated else next_obs
            if terminated or truncated:
                break
        return [out]


def generator_of_tensors(n, gamma):
    pending = []

    def add(obs, action, reward, next_obs, terminated, truncated):
        pending.append([torch.tensor(obs), torch.tensor([action]), 0.0, 1.0])
        for item in pending:
            item[2:] = item[2] + item[3] * reward, item[3] * gamma * (not terminated)
        while pending and (terminated or truncated or len(pending) == n):
            yield *pending.pop(0), torch.tensor(next_obs)

    return add


def returns_backwards(reward, next_value, terminated, truncated, gamma):
    out, later = np.zeros(reward.shape), next_value[-1]
    for t in reversed(range(len(reward))):
        later = np.where(truncated[t], next_value[t], later)
        out[t] = later = reward[t] + gamma * later * ~terminated[t]
    return out


def returns_as_sums(rewards, next_values, terminations, truncations, discount):
    return nstep_list(rewards, next_values, terminations, truncations, discount, len(rewards))
