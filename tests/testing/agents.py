"""Agents for `check_agent`: a table or a network, several ways to make targets, and each fault."""

import gymnasium as gym
import numpy as np

LANES = 4
ROWS = 25

# Each fault, and words from the name that it must get.
FAULTS = {
    "late rewards": "step after its own",
    "early rewards": "step before its own",
    "gamma 0.9": "a wrong discount",
    "gamma squared": "a wrong discount",
    "merged flags": "time limit is treated as an ending",
    "own value": "observation before its step",
    "terminal bootstrap": "terminal state",
    "reset observation": "time limit bootstraps from the reset observation",
    "late flags": "flags are read a step too late",
    "early flags": "flags are read a step too early",
    "filler": "filler",
    "no cut": "next episode",
    "no cut at time limits": "next episode after a time limit",
    "flat lanes": "lanes leak",
    "rolled values": "lanes leak",
    "shared flags": "lanes leak",
    "lam alone": "the trace decays by about 0.9",
}


class Table:
    def __init__(self, rng):
        self.values = np.zeros(8)

    def __call__(self, obs):
        return obs @ self.values

    def fit(self, obs, targets):
        errors = (targets - self(obs)) @ obs
        self.values += 0.5 * errors / np.maximum(obs.sum(0), 1)


class Network:
    """One hidden layer, and Adam on shuffled halves of each rollout."""

    def __init__(self, rng):
        self.rng = rng
        self.weights = [rng.normal(0, 0.5, (8, 32)), np.zeros(32), rng.normal(0, 0.2, 32), [0.0]]
        self.weights = [np.array(weight) for weight in self.weights]
        self.means = [0 * weight for weight in self.weights]
        self.squares = [0 * weight for weight in self.weights]
        self.updates = 0

    def hidden(self, obs):
        return np.tanh(obs @ self.weights[0] + self.weights[1])

    def __call__(self, obs):
        return self.hidden(obs) @ self.weights[2] + self.weights[3]

    def fit(self, obs, targets):
        for _ in range(2):
            for rows in np.array_split(self.rng.permutation(len(obs)), 2):
                self.step(obs[rows], targets[rows])

    def step(self, obs, targets):
        hidden = self.hidden(obs)
        error = (self(obs) - targets) / len(obs)
        inner = np.outer(error, self.weights[2]) * (1 - hidden**2)
        gradients = [obs.T @ inner, inner.sum(0), error @ hidden, error.sum(keepdims=True)]
        self.updates += 1
        for i, gradient in enumerate(gradients):
            self.means[i] += 0.1 * (gradient - self.means[i])
            self.squares[i] += 0.01 * (gradient**2 - self.squares[i])
            scale = np.sqrt(self.squares[i] / (1 - 0.99**self.updates)) + 1e-5
            self.weights[i] -= 5e-3 * self.means[i] / (1 - 0.9**self.updates) / scale


def rollouts(make_env, count, seed, filler):
    """Yield `[T, N]` arrays. Without `filler`, an env that ends is reset within that step."""
    envs = [make_env() for _ in range(LANES)]
    current = [env.reset(seed=seed + i)[0] for i, env in enumerate(envs)]
    ended = [False] * LANES
    for _ in range(count):
        steps = []
        for _ in range(ROWS):
            for i, env in enumerate(envs):
                if ended[i]:
                    final, reward, terminated, truncated = env.reset()[0], 0.0, False, False
                else:
                    final, reward, terminated, truncated, _ = env.step(0)
                ended[i] = filler and (terminated or truncated)
                following = env.reset()[0] if (terminated or truncated) and not filler else final
                steps.append((current[i], reward, terminated, truncated, final, following))
                current[i] = following
        columns = map(np.array, zip(*steps, strict=True))
        yield [column.reshape(ROWS, LANES, *column.shape[1:]) for column in columns]


def lambda_returns(reward, value, next_value, discount, goes_on, lam):
    advantage = np.zeros_like(reward)
    carry = 0
    for t in reversed(range(len(reward))):
        carry = reward[t] + discount[t] * next_value[t] - value[t] + goes_on[t] * lam * carry
        advantage[t] = carry
    return advantage + value


def nstep_returns(reward, next_value, discount, goes_on, n):
    one_step = reward + discount * next_value
    targets = one_step
    for _ in range(n - 1):
        longer = np.where(goes_on[:-1], reward[:-1] + goes_on[:-1] * targets[1:], one_step[:-1])
        targets = np.concatenate([longer, one_step[-1:]])
    return targets


def agent(model=Table, *faults, lam=0.95, n=None, updates=40, seed=0):
    """Return a `train` function. `lam=1` is Monte Carlo, and `lam=0` is one-step TD."""

    def train(make_env, gamma):
        critic = model(np.random.default_rng(seed))
        if "gamma 0.9" in faults:
            gamma = 0.9
        if "gamma squared" in faults:
            gamma = gamma**2
        for rollout in rollouts(make_env, updates, seed, "filler" in faults):
            obs, reward, terminated, truncated, final, following = rollout
            if "late rewards" in faults:
                reward = np.concatenate([0 * reward[:1], reward[:-1]])
            if "early rewards" in faults:
                reward = np.concatenate([reward[1:], 0 * reward[:1]])
            if "reset observation" in faults:
                final = following
            if "own value" in faults:
                final = np.where(truncated[..., None], obs, final)
            if "late flags" in faults or "early flags" in faults:
                shift = 1 if "late flags" in faults else -1
                terminated, truncated = np.roll([terminated, truncated], shift, axis=1)
            if "shared flags" in faults:
                terminated = terminated | terminated.any(1, keepdims=True)
            done = terminated | truncated
            stops = done if "merged flags" in faults else terminated
            discount = gamma * (~stops | ("terminal bootstrap" in faults and terminated))
            cuts = terminated if "no cut at time limits" in faults else done
            goes_on = gamma * (~cuts | ("no cut" in faults))
            if "lam alone" in faults:
                goes_on = goes_on / gamma
            value, next_value = critic(obs), critic(final)
            if "rolled values" in faults:
                next_value = np.roll(next_value, 1, axis=1)
            arrays = [reward, value, next_value, discount, goes_on]
            if "flat lanes" in faults:
                arrays = [array.reshape(-1) for array in arrays]
            if n:
                targets = nstep_returns(arrays[0], *arrays[2:], n)
            else:
                targets = lambda_returns(*arrays, lam)
            kept = ~(truncated.reshape(-1) & ("no truncated step" in faults))
            critic.fit(obs.reshape(-1, 8)[kept], targets.reshape(-1)[kept])
        return critic

    return train


def batch_agent(*, merged=False, passes=1, lam=0.95, n=None, in_order=False):
    """Return a `train` function that fits a table to all its steps, with new targets each pass."""

    def train(make_env, gamma):
        columns = zip(*rollouts(make_env, 10, 0, filler=False), strict=True)
        obs, reward, terminated, truncated, final, _ = map(np.concatenate, columns)
        done = terminated | truncated
        flags = gamma * ~(done if merged else terminated), gamma * ~done
        critic = Table(None)
        for _ in range(passes):
            if n:
                targets = nstep_returns(reward, critic(final), *flags, n)
            else:
                targets = lambda_returns(reward, critic(obs), critic(final), *flags, lam)
            for rows in range(len(obs)) if in_order else [slice(None)] * 10:
                critic.fit(obs[rows].reshape(-1, 8), targets[rows].reshape(-1))
        return critic

    return train


def queue_agent(fault="", *, n=1, steps=1000, start=0.0):
    """Return a `train` function: tabular n-step TD on one env, with a queue of recent steps."""

    def train(make_env, gamma):
        env = make_env()
        values = np.full(8, start)
        queue = []
        obs, _ = env.reset()
        terminated_before = False
        for _ in range(steps):
            next_obs, reward, terminated, truncated, _ = env.step(0)
            done = terminated or truncated
            queue.append((next_obs if fault == "overwritten obs" else obs, reward))
            final = terminated_before if fault == "late flags" else terminated
            if (done and fault == "no last step") or (truncated and fault == "no truncated step"):
                queue.clear()
            while len(queue) == n or (queue and done and fault != "no flush"):
                target = sum(gamma**k * paid for k, (_, paid) in enumerate(queue))
                power = n if fault == "gamma**n" else len(queue)
                target += gamma**power * (values @ next_obs) * (not final)
                first, _ = queue.pop(0)
                values += 0.1 * (target - values @ first) * first
            obs = next_obs
            terminated_before = terminated
            if done:
                queue.clear()
                fresh, _ = env.reset()
                obs = next_obs if fault == "stale obs" else fresh
        return lambda batch: batch @ values

    return train


def vector_q_learning(make_env, gamma, *, mode="NextStep", skip_filler=True, kind="sync"):
    """Tabular Q-learning with a constant step size, on one of Gymnasium's own vector envs."""
    vector = gym.vector.SyncVectorEnv if kind == "sync" else gym.vector.AsyncVectorEnv
    envs = vector([make_env] * 2, autoreset_mode=mode)
    q = np.zeros((8, 2))
    envs.action_space.seed(0)
    obs, _ = envs.reset(seed=0)
    filler = np.zeros(2, bool)
    for _ in range(1000):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        for i in np.flatnonzero(~(filler & skip_filler)):
            target = reward[i] + gamma * (next_obs[i] @ q).max() * (not terminated[i])
            q[obs[i].argmax(), action[i]] += 0.1 * (target - obs[i] @ q[:, action[i]])
        obs = next_obs
        filler = (terminated | truncated) & (mode == "NextStep")
    envs.close()
    return lambda batch: batch @ q
