"""Wrappers that move facts about a state from its info into its observation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsFloat, TypeAlias, TypeVar

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from envtools._data import arrays, checks, nest
from envtools._data.spec import spec_of
from envtools._envs import conversion, modes
from envtools._envs.decoder import Decoder
from envtools._envs.dialect import GymnasiumDialect
from envtools._envs.info import Info, only, split_infos
from envtools._envs.spaces import MASK_KEY, MaskLayout, as_gymnasium, is_maskable

Keys: TypeAlias = str | Iterable[str] | Mapping[str, spaces.Space[Any] | None]
Observation: TypeAlias = dict[str, Any]
Action = TypeVar("Action")


class ObserveInfo(gymnasium.Wrapper[Observation, Action, Any, Action], RecordConstructorArgs):
    """Move keys of the info into the observation, where a policy and `next_obs` get them rightly.

    The observation becomes `{"observation": ..., key: ...}`. A Dict just gains the keys.

    A final state's mask may allow nothing, as on a full board. So hide illegal actions with a
    finite number such as -1e9: with `-inf`, that state's value and probabilities become NaN.

    The mask is flat, in sb3-contrib's layout. The env may also give it in these forms:

    - `Discrete(n, start=s)`: `n` flags in any shape, such as a board's. Flag `i` is action `s + i`.
    - `MultiDiscrete`: an array for each component. Each is masked by itself, so to forbid one cell
      of a board, number the cells and use `Discrete`.
    - `MultiBinary(n)`: `n` booleans, for whether each bit may be set. Or Gymnasium's `n` integers,
      where 0 or 1 fixes a bit and 2 leaves it free.
    - `Dict`, `Tuple`: a dict or tuple of masks, with None for a free part. A Box has no flags.

    A mask under another name needs its space, as does one for any other action space. Random
    actions ignore such masks.

    Args:
        env: A `gymnasium.Env` that reports the keys from both `reset` and `step`.
        keys: A name, names, or a dict of names and spaces. A name without a space is one number,
            except for `"action_mask"`. That is a flat int8 array whose size comes from the action
            space, and an `action_masks()` method gives it if the info does not.

    Examples:
        >>> env = ObserveInfo(gymnasium.make("FrozenLake-v1"), "prob")
        >>> obs, info = env.reset(seed=0)
        >>> int(obs["observation"]), float(obs["prob"])
        (0, 1.0)
    """

    def __init__(self, env: gymnasium.Env[Any, Action], keys: Keys = MASK_KEY) -> None:
        env = as_gymnasium(env, "a gymnasium.Env (for a vector env, use VectorObserveInfo)")
        self._keys = _ObservedKeys(keys, env.observation_space, env.action_space)
        RecordConstructorArgs.__init__(self, keys=self._keys.as_argument)
        gymnasium.Wrapper.__init__(self, env)
        self.observation_space = self._keys.observation_space
        self._converter = conversion.Converter(env.observation_space)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Reset the env.

        Args:
            seed: Passed to the env.
            options: Passed to the env.

        Returns:
            The observation with the keys, and the env's info.
        """
        obs, info = conversion.reset_result(self.env.reset(seed=seed, options=options), None)
        return self._observe(obs, info, "the info of reset()"), info

    def step(self, action: Action) -> tuple[Observation, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the env.

        Args:
            action: Passed to the env.

        Returns:
            What the env returned, with the keys in the observation.
        """
        result = self._converter.step(self.env.step(action), None, any_reward=True)
        obs, reward, terminated, truncated, info = result
        return self._observe(obs, info, "the info of step()"), reward, terminated, truncated, info

    def _observe(self, obs: object, info: Mapping[str, object], where: str) -> Observation:
        if self._keys.lacks_mask(info) and self.env.has_wrapper_attr("action_masks"):
            info = {**(info or {}), MASK_KEY: self.env.get_wrapper_attr("action_masks")()}
        return self._keys.join(obs, self._keys.read(info, where))


class VectorObserveInfo(VectorWrapper):
    """Do what `ObserveInfo` does for a vector env, in any autoreset mode.

    Final observations get the values of their own states, and a masked reset leaves the other
    lanes' values as they were. A same-step env is refused if its masks come from `action_masks()`,
    or if it has no `final_info`: it has left a final state before that state can be asked.
    Wrap each env in `ObserveInfo` then. Do so too for a same-step `AsyncVectorEnv` whose envs
    rewrite one mask in place, since Gymnasium copies the final info only after the reset.

    Args:
        envs: A `gymnasium.vector.VectorEnv`.
        keys: As for `ObserveInfo`. Spaces are those of one env.
        autoreset_mode: How the env resets, if it does not declare that itself.

    Examples:
        >>> envs = VectorObserveInfo(gymnasium.make_vec("FrozenLake-v1", 3), "prob")
        >>> obs, info = envs.reset(seed=0)
        >>> obs["prob"]
        array([1., 1., 1.])
    """

    _keeps_conventions = True  # it changes neither the mode nor the keys of the info

    def __init__(
        self,
        envs: VectorEnv,
        keys: Keys = MASK_KEY,
        *,
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        wanted = "a gymnasium.vector.VectorEnv (for a single env, use ObserveInfo)"
        checks.instance("envs", envs, VectorEnv, wanted)
        super().__init__(envs)
        self._keys = _ObservedKeys(keys, envs.single_observation_space, envs.single_action_space)
        self._decoder = Decoder.for_env(envs, autoreset_mode)
        GymnasiumDialect(envs).check_setup(self._decoder.mode, ())
        self._same_step = self._decoder.mode is AutoresetMode.SAME_STEP
        self.metadata = {**envs.metadata, "autoreset_mode": self._decoder.mode}
        self.single_observation_space = self._keys.observation_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._values = self._keys.spec.zeros(self.num_envs)  # of each lane's current state
        self._lanes_have_masks = False  # they are known to have `action_masks()`

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, Any]:
        """Reset the envs.

        Args:
            seed: Passed to the env.
            options: Passed to the env. Its `reset_mask`, `[N]` bool, picks the lanes to reset.

        Returns:
            The `[N, ...]` observations with the keys, and the env's info.
        """
        lanes = np.arange(self.num_envs)
        if options is not None and "reset_mask" in options:  # read first, as the env may pop it
            lanes = lanes[checks.flags("reset_mask", options["reset_mask"], lanes.shape)]
        obs, info = self.env.reset(seed=seed, options=options)  # type: ignore[arg-type]
        return self._observe(obs, info, lanes.tolist()), info

    def step(self, actions: Any) -> tuple[Observation, Any, Any, Any, Any]:
        """Step the envs.

        Args:
            actions: `[N, ...]`, passed to the env.

        Returns:
            What the env returned, with the keys in the observations and in `info["final_obs"]`.
        """
        obs, reward, terminated, truncated, info = self.env.step(actions)
        observed = self._observe(obs, info, range(self.num_envs))
        if self._same_step:
            terminal = arrays.as_numpy(terminated)
            ended = np.flatnonzero(np.logical_or(terminal, arrays.as_numpy(truncated)))
            if len(ended):
                info = self._with_final_obs(obs, info, ended, terminal)
        return observed, reward, terminated, truncated, info

    def _observe(self, obs: object, info: Info, lanes: Sequence[int]) -> Observation:
        """Take in the values of `lanes`, and add those of all lanes to `obs`."""
        infos = self._split(info)
        unmasked = [lane for lane in lanes if self._keys.lacks_mask(infos[lane])]
        if unmasked and (masks := self._call_action_masks()) is not None:
            for lane in unmasked:
                infos[lane][MASK_KEY] = masks[lane]
        for lane in lanes:
            values = self._keys.read(infos[lane], f"the info of lane {lane}")
            self._keys.spec.write(self._values, lane, values)
        return self._keys.join(obs, nest.apply(_copy_of_batch, self._values))

    def _call_action_masks(self) -> Sequence[object] | None:
        """Return each lane's mask from the vector env's method, or its envs', if there is one."""
        layers = modes.layers(self.env)
        owners = [layer for layer in layers if hasattr(layer, "action_masks")]
        base = layers[-1]
        if not (owners or self._lanes_have_masks):
            # Ask first, since calling a method that is not there ends AsyncVectorEnv's workers.
            if not (hasattr(base, "call") and all(base.call("has_wrapper_attr", "action_masks"))):
                return None
            self._lanes_have_masks = True
        if self._same_step:
            raise ValueError(
                "a same-step env resets before action_masks() can be asked about a final state; "
                "wrap each env in ObserveInfo, as in make_vec(lambda: ObserveInfo(make_env()), n), "
                "or build the env with autoreset_mode=AutoresetMode.NEXT_STEP"
            )
        return owners[0].action_masks() if owners else base.call("action_masks")

    def _with_final_obs(
        self, obs: object, info: Any, lanes: np.ndarray, terminated: np.ndarray
    ) -> Any:
        """Return a copy of a same-step info in which the final observations have the keys."""
        originals = self._decoder.read_final_obs(obs, info, lanes, terminated)
        # Where an episode ended, the rest of the info describes the reset, and must not stand in.
        if isinstance(info, Mapping):
            final_infos = self._split(self._decoder.dialect.final_info(info) or {})
        else:
            final_infos = [item.get("final_info") for item in info]
        finals = np.full(self.num_envs, None)
        for i, lane in enumerate(lanes.tolist()):
            where = f"info['final_info'] of lane {lane}"
            advice = "; if only final_info is at fault, build the env in next-step mode"
            values = self._keys.read(final_infos[lane], where, advice)
            finals[lane] = self._keys.join(nest.view(originals, i), values)
        if isinstance(info, Mapping):
            return {**info, "final_obs": finals}
        return [
            item if final is None else {**item, "final_obs": final}
            for item, final in zip(info, finals, strict=True)
        ]

    def _split(self, info: Info) -> list[dict[str, Any]]:
        """Return a new dict for each lane, with just the observed keys."""
        return split_infos(only(info, self._keys.as_argument), self.num_envs)


class _ObservedKeys:
    """The keys that join one env's observation, and how their values are read.

    Attributes:
        as_argument: `keys` as a dict, with None where no space was given.
        observation_space: The env's, with the keys.
        spec: The shapes and dtypes of one state's values.
    """

    def __init__(
        self, keys: Keys, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]
    ) -> None:
        wanted = "a name such as 'action_mask', a list of names, or a dict of names and spaces"
        checks.instance("keys", keys, Iterable, wanted)
        names = [keys] if isinstance(keys, str) else keys
        self.as_argument = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names)
        pairs = self.as_argument.items()
        fits = [isinstance(k, str) and isinstance(s, spaces.Space | None) for k, s in pairs]
        if not (fits and all(fits)):
            raise TypeError(f"keys must be {wanted}, got {checks.brief(keys)}")

        self._mask_layout: MaskLayout | None = None
        added: dict[str, spaces.Space[Any]] = {}
        for key, space in pairs:
            if space is not None:
                added[key] = space
            elif key != MASK_KEY:
                added[key] = spaces.Box(-np.inf, np.inf, (), np.float64)
            elif is_maskable(action_space):
                self._mask_layout = MaskLayout(action_space)
                added[key] = spaces.MultiBinary(self._mask_layout.size)
            else:
                raise ValueError(
                    f"keys has {key!r}, whose space cannot be told from the action space "
                    f"{action_space}; give it, as in keys={{{key!r}: space}}"
                )
        own = {"observation": observation_space}
        self._is_dict = isinstance(observation_space, spaces.Dict)
        if isinstance(observation_space, spaces.Dict):
            own = observation_space.spaces
        if taken := [key for key in added if key in own]:
            raise ValueError(f"keys has {taken}, which the observation has already; leave it out")
        # Given a list, Dict keeps the order of the env's own keys.
        self.observation_space = spaces.Dict([*own.items(), *added.items()])
        self.spec = spec_of("info", spaces.Dict(list(added.items())), ())

    def lacks_mask(self, info: Mapping[str, object] | None) -> bool:
        """Tell whether a mask is observed, and must come from elsewhere than this info."""
        return MASK_KEY in self.as_argument and MASK_KEY not in (info or ())

    def read(self, info: Mapping[str, object] | None, where: str, advice: str = "") -> Any:
        """Copy one state's values out of its info, which an error calls `where`."""
        info = info or {}
        values = {}
        for key in self.as_argument:
            if key not in info:
                method = ", or have an action_masks() method" if key == MASK_KEY else ""
                raise KeyError(
                    f"{where} has no {key!r}. To be observed, the env must report it from every "
                    f"reset and step{method}{advice}"
                )
            values[key] = info[key]
        if self._mask_layout is not None:
            values[MASK_KEY] = self._mask_layout.flags(MASK_KEY, values[MASK_KEY])
        try:
            copies = self.spec.copy(values)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{where} does not fit the spaces of keys: {error}. Give a key the space of its "
                "values, as in keys={'goal': spaces.Box(-1, 1, (3,))}"
            ) from error
        # Text and other objects come out of the arrays that hold them.
        return nest.apply(lambda leaf: leaf[()] if leaf.dtype.hasobject else leaf, copies)

    def join(self, obs: Any, values: Mapping[str, object]) -> Observation:
        """Return the env's observation with the values of the keys."""
        return {**obs, **values} if self._is_dict else {"observation": obs, **values}


def _copy_of_batch(leaf: np.ndarray) -> object:
    """Copy a batch. Gymnasium batches text and other objects as tuples."""
    return tuple(leaf) if leaf.dtype.hasobject else leaf.copy()
