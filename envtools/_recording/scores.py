"""Episodes' scores: a tracker that finds them in the steps, and a board that keeps them."""

from __future__ import annotations

import copy
import dataclasses
import struct
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from envtools._data.arrays import as_numpy
from envtools._data.saving import PublicName
from envtools._envs import modes
from envtools._envs.decoder import Decoder
from envtools._envs.dialect import VectorStep
from envtools._envs.info import only
from envtools.vector._adapters import Adapter, EnvPoolAdapter

_KEY = "episode"  # of the info in which an env reports a score
_MAX_LIVES = 100  # a lane with more endings than this and no report is not going to give one
_PACKED = struct.Struct("<IdI")  # a lane, a score and a length
# Wrappers go by name, as they may live in workers.
_REPORTERS = {"RecordEpisodeStatistics", "Monitor", "VecMonitor"}
_TRANSFORMS = {"TransformReward", "VectorizeTransformReward"}
_HIDE_REWARDS = {"NormalizeReward", "ClipReward", "ClipRewardEnv", *_TRANSFORMS}


class _ScoreFields(NamedTuple):
    lane: int
    score: float
    length: int


class EpisodeScore(_ScoreFields):
    """A finished episode, as `pop_episodes` reports it: the named tuple `(lane, score, length)`.

    A score is the game's own. `Collector`, `ActorPool` and `evaluate` read it in the same way:

    - With `make_atari` or EnvPool's Atari, it is the whole game's, unclipped, whatever `scores` is.
    - With Gymnasium's `RecordEpisodeStatistics`, or SB3's `Monitor` or `VecMonitor`, it is what
      that reports. So wrappers outside it may change rewards, or end an episode at each lost life.
    - Inside `VecNormalize`, it is the sum of the original rewards.
    - Under `NormalizeReward`, `TransformReward`, `ClipReward`, `ClipRewardEnv` or a subclass, with
      no report from inside it, there is none. `evaluate` and `pop_episodes` then raise, though
      collecting goes on.
    - Otherwise it is the sum of the rewards, after any wrapper of your own, and after a
      `TransformReward` that the env was registered with.

    Pass `scores="info"` if episodes end at lost lives, and a wrapper of your own reports
    `info["episode"] = {"r": score, "l": length}`. Until its first report, a life would otherwise
    look like an episode.

    Attributes:
        lane: Where it ran.
        score: The sum of its rewards.
        length: Its number of steps.
    """

    lane: int
    score: float
    length: int

    @property
    def info(self) -> dict[str, Any]:
        """The last step's values of `evaluate`'s `info_keys`. It is no part of the tuple."""
        return vars(self).setdefault("info", {})

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles of 0.2.0 name this module, so the class must stay in it.
        return PublicName("envtools:EpisodeScore"), tuple(self), vars(self) or None


class ScoreTracker:
    """Follows the steps of a vector env, and tells which episodes they finish.

    Summing the rewards is wrong under wrappers that scale them, or that end an episode at each lost
    life. A *reporter* inside those wrappers, such as `RecordEpisodeStatistics` or SB3's `Monitor`,
    knows better, and *reports* the whole game in `info["episode"]`:

        ending     life    life    game over
        report     -       -       r=70, l=300    ->  one episode, with a score of 70

    So an ending with no report is a lost life if the lane has a reporter, and otherwise an episode.
    `make_atari`, EnvPool's Atari and `VecNormalize` need no reporter: they tell the game's rewards.

    Args:
        env: The env, which is asked about its wrappers.
        decoder: Its decoder.
        source: `"reward"` sums the rewards, and reads no report. `"auto"` prefers reports. `"info"`
            does too, and takes every lane to have a reporter, as it may be one that we cannot see.
            `"reports"` never sums, so an ending with no report has no score.
        info_keys: What to keep of each episode's last info, as far as that has them.

    Attributes:
        hidden_by: The names of the wrappers that have made the scores other than the game's own.
    """

    def __init__(
        self, env: VectorEnv, decoder: Decoder, source: str, info_keys: Sequence[str] = ()
    ) -> None:
        lanes = decoder.num_lanes
        layers = _layers(env)
        self._decoder = decoder
        self._info_keys = info_keys
        is_pool = any(isinstance(layer, EnvPoolAdapter) for layer in layers)
        self._is_atari_pool = is_pool and "reward_clip" in layers[-1].config
        knows_scores = decoder.dialect.knows_true_scores or self._is_atari_pool
        self._source = "reward" if knows_scores else source
        self._vec_normalize: Any = None
        self._hiding: set[str] = set()  # the wrappers that keep the game's rewards from the sums
        self.hidden_by: set[str] = set()
        if self._source != "reward":
            self._read_wrappers(env, layers)
        self._lives: list[list[EpisodeScore]] = [[] for _ in range(lanes)]  # awaiting a report
        self._sum = np.zeros(lanes)  # of each lane's rewards since its last ending
        self._began = np.zeros(lanes, np.int64)  # the clock at that ending, plus any filler since
        self._is_first = np.ones(lanes, bool)  # that was no ending, but a reset
        self._clock = 0
        self._warned = False

    def _read_wrappers(self, env: VectorEnv, layers: list[Any]) -> None:
        """Find the reporters, and the wrappers that change rewards."""
        names = [_stock_name(type(layer)) for layer in layers] + _lane_wrappers(env)
        self._hiding = _HIDE_REWARDS.intersection(names)
        if any(lanes_with(env, "return_rms")):  # its subclass may be known only to a worker
            self._hiding.add("NormalizeReward")
        if "VecNormalize" in names:
            depth = names.index("VecNormalize")
            self._vec_normalize = layers[depth]
            if "VecMonitor" in names[:depth]:  # its reports of scaled rewards replace all others
                self._source = "reward"
                self.hidden_by = self._hiding
        # SB3's reporters write over the report of any inside them. Gymnasium's never do.
        reporters = [depth for depth, name in enumerate(names) if name in _REPORTERS]
        monitors = [depth for depth in reporters if "Monitor" in names[depth]]
        if reporters and self._source == "auto":
            depth = monitors[0] if monitors else reporters[-1]
            self.hidden_by = _HIDE_REWARDS.intersection(names[depth:])

        self._key = _lanes_key(env) or next(iter(self._decoder.dialect.wrapper_keys or ()), _KEY)
        self._has_reporter = lanes_with_reporter(env, self._key)  # a first report shows one too
        if self._source == "info":
            self._has_reporter = [True] * env.num_envs

    def check(self) -> None:
        """Raise if the scores so far are not the game's own."""
        if self.hidden_by:
            raise ValueError(
                f"{min(self.hidden_by)} hides the game's scores. Put Gymnasium's "
                "RecordEpisodeStatistics or SB3's Monitor inside it, and neither outside it. To "
                "sum the changed rewards instead, pass scores='reward' to Collector or evaluate"
            )

    def restart(self, lanes: np.ndarray) -> None:
        """Count from here in `lanes`, a mask or an index, which have been reset."""
        self._sum[lanes] = 0.0
        self._began[lanes] = self._clock
        self._is_first[lanes] = True

    def step(self, step: VectorStep) -> list[EpisodeScore]:
        """Count one step of every lane, and return the episodes whose score it settles."""
        reward, ended = self._decoder.dialect.scored(step)
        if self._is_atari_pool:
            reward, ended = self._pool_games(step)
        elif self._vec_normalize is not None:
            reward = self._vec_normalize.get_original_reward()
        if step.filler is not None:
            reward = np.where(step.filler, 0, reward)
            self._began += step.filler
        self._sum += reward
        self._clock += 1
        if ended is None:
            return []
        episodes = []
        infos = self._infos_with_reports(step)
        last_infos = self._decoder.lane_infos(step) if self._info_keys else []
        for lane in ended.nonzero()[0].tolist():
            summed = EpisodeScore(lane, self._sum.item(lane), self._clock - self._began.item(lane))
            for key in self._info_keys:
                if key in last_infos[lane]:
                    summed.info[key] = copy.deepcopy(last_infos[lane][key])
            self._sum[lane] = 0.0
            self._began[lane] = self._clock
            if self._source == "reward":
                episodes.append(summed)
            elif infos and (report := _report(infos[lane].get(self._key))):
                episodes += self._with_report(summed, *report)
            else:
                episodes += self._without_report(summed, step.truncated.item(lane))
        return episodes

    def _pool_games(self, step: VectorStep) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the unclipped rewards of EnvPool's Atari, and a mask of the whole games ended."""
        info: Any = step.info
        if not isinstance(info, Mapping):
            info = {key: np.array([item[key] for item in info]) for key in info[0]}
        if step.ended is None:
            return info["reward"], None
        over = step.truncated | (step.terminated & (info["terminated"] != 0))
        # With episodic_life, a reset leaves a game running. We saw only the rest of such a game.
        length = self._clock + 1 - self._began
        partial = over & self._is_first & (info["elapsed_step"] > length)
        self._is_first &= ~over
        self._sum[partial] = -info["reward"][partial]  # this step's is about to be added
        self._began[partial] = self._clock + 1
        return info["reward"], over & ~partial

    def _infos_with_reports(self, step: VectorStep) -> list[dict[str, Any]] | None:
        """Return an info for each lane, or None if a glance shows that none has a report."""
        if self._source == "reward":
            return None
        info = step.info
        if isinstance(info, dict):
            final = info.get("final_info", {})
            if isinstance(final, dict) and self._key not in final and self._key not in info:
                return None
            step = dataclasses.replace(step, info=only(info, (self._key, "final_info")))
        return self._decoder.lane_infos(step)

    def _with_report(self, summed: EpisodeScore, score: float, length: int) -> list[EpisodeScore]:
        """Settle an ending by its report, whose `length` is 0 if it gave none."""
        lane = summed.lane
        # A report that goes back no further than the last ending shows that to have been no life.
        earlier = self._lives[lane] if length == summed.length else []
        if earlier:
            self._warn(lane)
        self._lives[lane] = []
        self._has_reporter[lane] = True
        return [*earlier, _rescored(summed, score, length or summed.length)]

    def _without_report(self, summed: EpisodeScore, truncated: bool) -> list[EpisodeScore]:
        """Hold back an ending that may be a lost life, unless no report can be coming."""
        lane = summed.lane
        if self._source == "reports":
            if truncated or not self._has_reporter[lane]:
                self._warn(lane)
            return []
        if not self._has_reporter[lane]:
            self.hidden_by = self._hiding
            return [summed]
        lives = self._lives[lane]
        lives.append(summed)
        if not truncated and len(lives) <= _MAX_LIVES:
            return []
        self._warn(lane)
        self._lives[lane] = []
        if truncated:  # a time limit outside the reporter has ended the whole game
            score = sum(life.score for life in lives)
            return [_rescored(summed, score, sum(life.length for life in lives))]
        self._has_reporter[lane] = False
        return lives

    def _warn(self, lane: int) -> None:
        """Say, once, that an ending had no report. It has no right score if rewards are hidden."""
        if self._source != "reports":
            self.hidden_by = self._hiding
        if self._warned:
            return
        self._warned = True
        outcome = "it has no score" if self._source == "reports" else "its rewards were summed"
        warnings.warn(
            f"an episode ended in lane {lane} with no info['episode'], so {outcome}; wrap each env "
            "in gymnasium.wrappers.RecordEpisodeStatistics, outside whatever ends its episodes, "
            "or pass scores='reward'",
            RuntimeWarning,
            stacklevel=6,
        )


def _rescored(ending: EpisodeScore, score: float, length: int) -> EpisodeScore:
    """Return the whole game of which `ending` is the last part."""
    game = EpisodeScore(ending.lane, score, length)
    vars(game).update(vars(ending))  # its info, if it has any
    return game


def _report(value: Any) -> tuple[float, int] | None:
    """Return a report's score and length, which may be 0. None if `value` means something else."""
    if not isinstance(value, Mapping) or "r" not in value:
        return None
    try:
        score = +as_numpy(value["r"]).item()  # the sign refuses text and None
        return float(score), max(int(as_numpy(value.get("l", 0)).item()), 0)
    except (TypeError, ValueError):
        return None


def _layers(env: Any) -> list[Any]:
    """List the wrappers and the env inside them, through adapters and SB3's wrappers too."""
    layers = modes.layers(env)
    base = layers[-1]
    inner = base.source if isinstance(base, Adapter) else getattr(base, "__dict__", {}).get("venv")
    return layers if inner is None else layers + _layers(inner)


def _stock_name(kind: type) -> str:
    """Name a class after the wrapper that it derives from, if that one bears on scores."""
    known = {"VecNormalize", *_REPORTERS, *_HIDE_REWARDS}
    return next((base.__name__ for base in kind.__mro__ if base.__name__ in known), kind.__name__)


def _lane_wrappers(env: VectorEnv) -> list[str]:
    """Name the first lane's wrappers from the outside in, each as `_stock_name` does.

    A `TransformReward` in the definition of a registered env is left out: it makes the game's
    rewards, and hides none.
    """
    kinds: list[type] = [gymnasium.Wrapper]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    stock = {kind.__name__: _stock_name(kind) for kind in kinds}
    text = "".join(_ask_lanes(env, "__str__")[:1])  # as in "<Monitor<CartPoleEnv<CartPole-v1>>>"
    names = [stock.get(name, name) for name in text.rstrip(">").split("<")]
    spec = gymnasium.registry.get(names[-1])
    if spec is None or "OrderEnforcing" not in names:
        return names
    # `make` wraps the entry point's env in OrderEnforcing, any TimeLimit, and the spec's wrappers.
    own = names.index("OrderEnforcing")
    own -= (names[own - 1] == "TimeLimit") + len(spec.additional_wrappers)
    return names[:own] + [name for name in names[own:] if name not in _TRANSFORMS]


def _ask_lanes(env: VectorEnv, method: str, *args: object) -> list[Any]:
    """Call a method of each lane's env. A native vector env has no such envs, and gives []."""
    base = modes.layers(env)[-1]
    if isinstance(base, Adapter) and not hasattr(base, "call"):
        base = modes.layers(base.source)[-1]
    try:
        answers = list(base.call(method, *args))
    except (AttributeError, NotImplementedError, TypeError):
        return []
    return answers if len(answers) == env.num_envs else []


def lanes_with(env: VectorEnv, attribute: str) -> list[bool]:
    """Tell which lanes' envs have an attribute."""
    answers = _ask_lanes(env, "has_wrapper_attr", attribute)
    return [answer is True for answer in answers] or [False] * env.num_envs


def _lanes_key(env: VectorEnv) -> str | None:
    """Return the info key of the lanes' own `RecordEpisodeStatistics`, if all have the same."""
    if not all(lanes_with(env, "_stats_key")):
        return None
    keys = set(_ask_lanes(env, "get_wrapper_attr", "_stats_key"))
    return keys.pop() if len(keys) == 1 else None


def lanes_with_reporter(env: VectorEnv, key: str = _KEY) -> list[bool]:
    """Tell which lanes have SB3's `Monitor`, or a `RecordEpisodeStatistics` that writes `key`."""
    if _lanes_key(env) == key:
        return [True] * env.num_envs
    return lanes_with(env, "get_episode_rewards")


class ScoreBoard:
    """The finished episodes, in 16 bytes each, and a bar with their mean score if asked for.

    Attributes:
        recent: The scores that the bar averages.
    """

    def __init__(self, total: int | None, progress: bool, unit: str = "step") -> None:
        self._packed = bytearray()
        self.recent: deque[float] = deque(maxlen=100)
        self._total = total
        self._bar = None
        if progress:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=total, unit=unit, unit_scale=unit == "step")

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_bar": None}  # it holds a stream, and belongs to the original

    def add(self, lane: int, score: float, length: int) -> None:
        """Take note of a finished episode."""
        self._packed += _PACKED.pack(lane, score, length)
        self.recent.append(score)

    def finished(self) -> list[EpisodeScore]:
        """Return the episodes that have not been popped, oldest first."""
        return [EpisodeScore(*row) for row in _PACKED.iter_unpack(bytes(self._packed))]

    def pop(self) -> list[EpisodeScore]:
        """Return the episodes that were added since the last call."""
        episodes = self.finished()
        self._packed.clear()
        return episodes

    def restore(self, finished: list[Any], recent: list[float], steps: int) -> None:
        """Go back to what a board held after so many steps."""
        self._packed = bytearray().join(_PACKED.pack(*episode) for episode in finished)
        self.recent = deque(recent, self.recent.maxlen)
        if self._bar is not None:  # its rate must not count the earlier steps as just taken
            self._bar.initial = min(steps, self._total or steps)
            self._bar.last_print_n = self._bar.initial
            self._bar.n = self._bar.initial

    def show(self, done: int) -> None:
        """Bring the progress bar, if there is one, to so many units."""
        if self._bar is None:
            return
        if recent := self.recent:
            self._bar.set_postfix_str(f"score={sum(recent) / len(recent):.1f}", refresh=False)
        self._bar.update(min(done, self._total or done) - self._bar.n)
        if self._total is not None and done >= self._total:
            self._bar.close()

    def close(self) -> None:
        """Close the progress bar, if there is one."""
        if self._bar is not None:
            self._bar.close()
