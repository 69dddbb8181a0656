"""The list of wrong implementations, each with the faults that a check should name in it."""

import numpy as np

WRONG = []


def wrong(check, *faults):
    def register(fn):
        WRONG.append((check, fn, faults))
        return fn

    return register


def discounted(rewards, gamma):
    return sum(gamma**i * reward for i, reward in enumerate(rewards))


def scan(delta, decay):
    out, last = np.zeros(delta.shape), 0.0
    for t in reversed(range(len(delta))):
        out[t] = last = delta[t] + decay[t] * last
    return out
