"""Wrong streaming n-step buffers."""

from collections import deque

import numpy as np

from tests.testing.wrong import discounted, wrong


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


@wrong("buffer", "lost")
class ReturnsNothing(Deque):
    def add_step(self, *step):
        super().add_step(*step)


@wrong("buffer", "lost")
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


@wrong("buffer", "mixed")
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
