"""The action distributions and the losses of PPO and A2C, with their gradients, compiled.

Callers pass in the outputs. `by_x` is the gradient of the loss by `x`, and B is the batch's size.
"""

from __future__ import annotations

import math

import numpy as np

from envtools._jit import helper, kernel

_LOG_ROOT_OF_2_PI = 0.5 * math.log(2 * math.pi)


@helper
def _log_sum_exp(logits: np.ndarray) -> float:
    largest = logits[0]
    for logit in logits:
        largest = max(largest, logit)
    total = 0.0
    for logit in logits:
        total += np.exp(logit - largest)
    return largest + np.log(total)


@kernel
def categorical_sample(
    logits: np.ndarray, start: int, noise: np.ndarray, part: int, actions: np.ndarray,
    log_probs: np.ndarray,
) -> bool:  # fmt: skip
    """Choose one part of each action, from the logits at `start`. Return False at a NaN.

    With exponential noise, the largest `p / noise` is a sample of `p`. That is how torch draws.
    """
    for row in range(len(logits)):
        own = logits[row, start : start + noise.shape[1]]
        normalizer = _log_sum_exp(own)
        if np.isnan(normalizer):
            return False
        best = -1.0
        for choice in range(len(own)):
            score = np.exp(own[choice] - normalizer) / noise[row, choice]
            if score > best:
                best = score
                actions[row, part] = choice
        log_probs[row] += own[actions[row, part]] - normalizer
    return True


@kernel
def categorical_evaluate(
    logits: np.ndarray, edges: np.ndarray, actions: np.ndarray, log_p: np.ndarray,
    entropies: np.ndarray, log_probs: np.ndarray,
) -> None:  # fmt: skip
    """Find `log_p` of every choice, each part's entropy, and each action's log-probability.

    The logits of a part lie between two `edges`. An action that is no choice gets a NaN.
    """
    for row in range(len(logits)):
        log_probs[row] = 0
        for part in range(len(edges) - 1):
            start = edges[part]
            stop = edges[part + 1]
            normalizer = _log_sum_exp(logits[row, start:stop])
            entropy = 0.0
            chosen = np.nan
            for i in range(start, stop):
                log_p[row, i] = max(logits[row, i] - normalizer, -1e38)  # keeps 0 log 0 at 0
                entropy -= np.exp(log_p[row, i]) * log_p[row, i]
                if actions[row, part] == i - start:
                    chosen = logits[row, i] - normalizer
            entropies[row, part] = entropy
            log_probs[row] += chosen


@kernel
def categorical_backward(
    log_p: np.ndarray, edges: np.ndarray, actions: np.ndarray, entropies: np.ndarray,
    by_log_prob: np.ndarray, by_entropy: float, by_logits: np.ndarray,
) -> None:  # fmt: skip
    """By logit i, `log p(a)` has the slope `[i = a] - p_i`, and entropy H `-p_i (log p_i + H)`."""
    for row in range(len(log_p)):
        for part in range(len(edges) - 1):
            for i in range(edges[part], edges[part + 1]):
                p = np.exp(log_p[row, i])
                is_chosen = np.float32(actions[row, part] == i - edges[part])
                entropy_slope = -p * (log_p[row, i] + entropies[row, part])
                by_logits[row, i] = by_log_prob[row] * (is_chosen - p) + by_entropy * entropy_slope


@kernel
def gaussian_evaluate(
    means: np.ndarray, log_std: np.ndarray, actions: np.ndarray, log_probs: np.ndarray
) -> float:
    """Find each action's log-density, and return the entropy, which is the same for all."""
    log_probs[:] = 0
    entropy = 0.0
    for i in range(len(log_std)):
        std = np.exp(log_std[i])
        entropy += 0.5 + _LOG_ROOT_OF_2_PI + log_std[i]
        for row in range(len(means)):
            z = (actions[row, i] - means[row, i]) / std
            log_probs[row] -= 0.5 * z * z + log_std[i] + _LOG_ROOT_OF_2_PI
    return entropy


@kernel
def gaussian_sample(
    means: np.ndarray, log_std: np.ndarray, noise: np.ndarray, actions: np.ndarray
) -> bool:
    """Scale and shift standard normal noise. Return False at a NaN, or a deviation of 0."""
    for i in range(len(log_std)):
        std = np.exp(log_std[i])
        for row in range(len(means)):
            actions[row, i] = means[row, i] + noise[row, i] * std
            if std == 0 or np.isnan(actions[row, i]):
                return False
    return True


@kernel
def gaussian_backward(
    means: np.ndarray, log_std: np.ndarray, actions: np.ndarray, by_log_prob: np.ndarray,
    by_entropy: float, by_means: np.ndarray, by_log_std: np.ndarray,
) -> None:  # fmt: skip
    """With `z = (a - mean) / std`, `log p(a)` has the slopes `z / std` and `z^2 - 1`."""
    for i in range(len(log_std)):
        std = np.exp(log_std[i])
        total = 0.0
        for row in range(len(means)):
            z = (actions[row, i] - means[row, i]) / std
            by_means[row, i] = by_log_prob[row] * z / std
            total += by_log_prob[row] * (z * z - 1) + by_entropy
        by_log_std[i] = total


@helper
def _mean_and_squares(values: np.ndarray) -> tuple[np.float64, np.float64]:
    """Return the mean, and the sum of the squared distances from it."""
    mean = np.float64(0)
    for value in values:
        mean += value
    mean /= len(values)
    squares = np.float64(0)
    for value in values:
        squares += (value - mean) ** 2
    return mean, squares


@kernel
def variance(values: np.ndarray) -> float:
    return _mean_and_squares(values)[1] / len(values)


@kernel
def standardize(values: np.ndarray) -> None:
    """Give the values, in place, a mean of 0 and a sample deviation of 1."""
    mean, squares = _mean_and_squares(values)
    deviation = np.sqrt(squares / (len(values) - 1))
    for i in range(len(values)):
        values[i] = (values[i] - mean) / (deviation + 1e-8)


@kernel
def clipped_surrogate(
    log_probs: np.ndarray, old_log_probs: np.ndarray, advantages: np.ndarray, clip: float,
    by_log_prob: np.ndarray,
) -> tuple[float, float, float]:  # fmt: skip
    """Schulman et al. (2017), equation 7: the loss is `-mean(min(r A, clip(r) A))`.

    Returns:
        The loss, the share of ratios `r` beyond the clip, and `mean(r - 1 - log r)`, which
        estimates the KL divergence from the old policy.
    """
    size = len(log_probs)
    objective = 0.0
    beyond = 0
    divergence = 0.0
    for i in range(size):
        log_ratio = log_probs[i] - old_log_probs[i]
        ratio = np.exp(log_ratio)
        gain = ratio * advantages[i]
        clipped_gain = np.float32(min(max(ratio, 1 - clip), 1 + clip)) * advantages[i]
        if clipped_gain < gain:
            objective += clipped_gain
            by_log_prob[i] = 0 * gain  # as in torch, an infinite ratio spoils the gradient
        else:
            objective += gain
            by_log_prob[i] = -gain / size
        beyond += int(abs(ratio - 1) > clip)
        divergence += ratio - 1 - log_ratio
    return -objective / size, beyond / size, divergence / size


@kernel
def squared_error(
    values: np.ndarray, old_values: np.ndarray, returns: np.ndarray, clip: float, weight: float,
    by_value: np.ndarray,
) -> float:  # fmt: skip
    """Return `mean((v - return)^2)`, with `v` held within `clip` of the old value.

    The gradient is that of `weight` times this.
    """
    size = len(values)
    total = 0.0
    for i in range(size):
        change = values[i, 0] - old_values[i]
        if abs(change) > clip:
            error = old_values[i] + np.sign(change) * clip - returns[i]
            by_value[i, 0] = 0
        else:
            error = values[i, 0] - returns[i]
            by_value[i, 0] = weight * 2 * error / size
        total += error * error
    return total / size
