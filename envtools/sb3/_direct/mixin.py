"""The mixin that chooses a model's path, and holds its learner."""

from __future__ import annotations

import inspect
import warnings
from typing import Any, NamedTuple, TypeVar

import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import get_device

from envtools._data import checks
from envtools.sb3._direct import trial
from envtools.sb3._direct.build import Learner, build, stock_class
from envtools.sb3._direct.nets import Unsupported, view_of
from envtools.sb3._direct.predict import predict
from envtools.sb3._direct.watch import Watch, refuse_changed_methods

Model = TypeVar("Model", bound="DirectMixin")

# An update's work is its trained weights times its rows. Up to here, a CPU takes a few
# milliseconds, which is about what SB3's calls cost on a GPU, however little they compute.
_SMALL_WORK = 40_000_000
_NEVER_COPIED = ("_choice", "_trials", "_printed_path")


class UpdatePath(NamedTuple):
    """How a model acts and trains.

    Attributes:
        direct: True for the direct path, and False for SB3's own code.
        reason: Why, and if it is not direct, what to change.
    """

    direct: bool
    reason: str


class _Choice(NamedTuple):
    learner: Learner | None
    reason: str
    watch: Watch | None  # without one, the choice stands until the next `learn` or `update_path`


class DirectMixin(BaseAlgorithm):
    """Gives an algorithm the direct path. List it just before SB3's class among the bases.

    Attributes:
        direct: False always acts and trains through SB3's own code. It is also a keyword.
    """

    direct: bool = True
    _choice: _Choice | None = None
    _trials: dict[object, str | None]  # for each structure that was tried, the difference found
    _printed_path: UpdatePath | None = None

    def __init__(self, *args: Any, direct: bool = True, **kwargs: Any) -> None:
        self.direct = checks.flag("direct", direct)
        given = dict(zip(inspect.signature(super().__init__).parameters, args, strict=False))
        self._chooses_device = (given | kwargs).get("device", "auto") == "auto"
        super().__init__(*args, **kwargs)

    def update_path(self) -> UpdatePath:
        """Say whether the model, as it is now, takes the direct path, and why.

        On the direct path, a model acts and trains on NumPy views of its torch weights. That works
        for `PPO`, `A2C`, `MaskablePPO`, `DQN`, `QRDQN`, `SAC`, `TD3`, `DDPG` and `TQC`, with any
        `net_arch`, features extractor and buffer. Linear layers with Tanh, ReLU, LeakyReLU or ELU
        are the quickest, and other modules run through autograd. Large products follow
        `torch.set_num_threads`. With `verbose=1`, `learn` prints the path once.

        A model takes SB3's own code if it has any of these:

        - `direct=False`, as a keyword of the constructor or of `load`, or as an attribute.
        - A device other than the CPU, autocast, or a compiled policy.
        - An `mlp_extractor` or a distribution of your own.
        - A parameter that is not contiguous float32, or that its optimizer does not hold once.
        - An optimizer other than Adam, AdamW, RMSprop or `RMSpropTFLike`, or one with several
          groups, or with an option such as `amsgrad` or `momentum`.
        - A hook, or an overridden or patched method that would be skipped, such as `train` or the
          policy's `forward`. torch's learning-rate schedulers patch `step`.
        - A tensor as an on-policy `ent_coef` or `vf_coef`.
        - A failed trial. Two copies of the model act and train on made-up data, one on each path,
          and the model warns if they differ. The trial runs again when the model's structure
          changes. It cannot see code that its data does not reach, or a later patch of a helper.

        Updates also take SB3's code while anomaly detection is on, or gradients are off.

        A callback may change the model. New weights and settings count at once, new layers and
        forward hooks from the next step, and changes to optimizers from the next update.

        With a GPU, `device="auto"` picks the CPU for a model that can take the direct path, has no
        convolutions, and has at most 40 million for its trained weights times a batch's rows. The
        defaults of `PPO`, `A2C` and `DQN` are that small, and those of `SAC` are not.

        A direct update builds no graph. So `action_dist.distribution` has none afterwards, and may
        be that of the last acting step, and `backward` through an older graph does not raise. A
        critic's `grad` is that of its own loss. If that loss is NaN, the update raises before a
        network changes.

        Returns:
            A named tuple of `direct`, a bool, and `reason`, which says what to change if it is not.

        Examples:
            >>> from envtools.sb3 import PPO
            >>> PPO("MlpPolicy", "Pendulum-v1", device="cpu").update_path().direct
            True
            >>> PPO("MlpPolicy", "Pendulum-v1", direct=False).update_path()
            UpdatePath(direct=False, reason='direct is False: set it to True')
        """
        if not self.direct:
            return UpdatePath(False, "direct is False: set it to True")
        choice = self._choose()
        return UpdatePath(choice.learner is not None, choice.reason)

    def _learner(self) -> Any:
        """Return a learner that is fit to act, or None if the model takes SB3's own code."""
        if not self.direct:
            return None
        choice = self._choice
        if choice is None or (choice.watch and not choice.watch.acts_alike(self)):
            choice = self._choose()
        return choice.learner

    def _learner_to_train(self) -> Any:
        """Do as `_learner` does, and also check the optimizers and the gradients."""
        if self._choice and self._choice.watch and not self._choice.watch.trains_alike():
            self._choice = None
        # Without gradients SB3's code raises, and anomaly detection needs them to be torch's.
        is_usual = torch.is_grad_enabled() and not torch.is_anomaly_enabled()
        return self._learner() if is_usual else None

    @torch.inference_mode(False)  # which also turns gradients on, as the trial needs
    def _choose(self) -> _Choice:
        """Build a learner and try it, or find the reason against one."""
        watch = None
        try:
            stock_class(self)
            if self.device.type != "cpu":
                raise Unsupported(f"the device is {self.device}: pass device='cpu'")
            watch = Watch(self)
            watch.refuse_bypassed_code(self)
            if torch.is_autocast_enabled("cpu"):
                raise Unsupported("torch's autocast is on: turn it off")
            for state in (s for each in watch.optimizers for s in each.state.values()):
                for moment in filter(torch.is_tensor, state.values()):
                    view_of(moment)  # a learner would find this out in the middle of an update
            learner = build(self)
        except Unsupported as obstacle:
            self._choice = _Choice(None, str(obstacle), watch)
        except Exception as error:  # a policy of a user's may lack any part that SB3's have
            self._choice = _Choice(None, f"the policy is unlike SB3's own: {error!r}", watch)
        else:
            self._choice = _Choice(learner, "in a trial, it matched this SB3", watch)
            self._try(watch)
        return self._choice

    def _try(self, watch: Watch) -> None:
        """Give the learner up if it fails its trial, which runs once for each structure."""
        structure = (
            *map(type, [*self.policy.modules(), *watch.optimizers]),
            *((each.shape, each.requires_grad) for each in watch.parameters),
        )
        trials = vars(self).setdefault("_trials", {})
        is_new = structure not in trials
        if is_new:
            trials[structure] = trial.difference(self)
        if trials[structure]:
            reason = f"{trials[structure]}: undo any patch of SB3, or pass direct=False"
            self._choice = _Choice(None, reason, watch)
            if is_new:
                warnings.warn(f"envtools' direct path is off, since {reason}", stacklevel=2)

    def train(self, *args: Any, **kwargs: Any) -> None:
        """Do as SB3 does, on the path that `update_path` names."""
        if learner := self._learner_to_train():
            learner.update(*args, **kwargs)
        else:
            super().train(*args, **kwargs)  # type: ignore[misc]

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """Do as SB3 does, with the same arguments. `MaskablePPO` also takes `action_masks`."""
        masks = (*args, *kwargs.values())
        is_known = not masks or (
            len(masks) == 1 and isinstance(self, MaskablePPO) and {*kwargs} <= {"action_masks"}
        )
        if is_known and (learner := self._learner()):
            learner.set_training_mode(False)
            actions = predict(self, learner, observation, deterministic, *masks)
            if actions is not None:
                return actions, state
        return super().predict(observation, state, episode_start, deterministic, *args, **kwargs)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        path = self.update_path()
        if self.verbose >= 1 and path != self._printed_path:
            self._printed_path = path
            name = "envtools' direct path" if path.direct else "SB3's own code"
            print(f"Using {name}, since {path.reason}")
        return super()._setup_learn(*args, **kwargs)

    def _setup_model(self) -> None:
        chooses = vars(self).pop("_chooses_device", False)
        if chooses and (gpu := get_device("auto")).type != "cpu":
            self.device = torch.device("cpu") if self._is_small_and_direct() else gpu
            if self.verbose >= 1 and self.device != gpu:
                print("Using cpu device instead, since the network is small")
            if (buffer := getattr(self, "replay_buffer", None)) is not None:
                buffer.device = self.device
        super()._setup_model()  # type: ignore[safe-super]

    def _is_small_and_direct(self) -> bool:
        """Set a twin up on the CPU, without a seed or room for steps, and judge its networks."""
        try:
            twin = trial.stock_twin(self)
            vars(twin).update(device=torch.device("cpu"), seed=None, n_steps=1, replay_buffer=())
            with trial.generators_kept():
                twin._setup_model()
            watch = Watch(twin)
            watch.refuse_bypassed_code(twin)
            refuse_changed_methods(type(self))
            build(twin)
        except Exception:  # the real set-up raises any error that matters
            return False
        weights = watch.optimized
        rows = getattr(self, "batch_size", None) or twin.n_envs * vars(self)["n_steps"]  # A2C
        has_convolutions = any(each.ndim > 2 for each in weights)  # they use each weight many times
        is_small = not has_convolutions and rows * sum(map(torch.numel, weights)) <= _SMALL_WORK
        return self.direct and is_small

    @classmethod
    def load(
        cls: type[Model],
        path: Any,
        env: Any = None,
        device: Any = "auto",
        *args: Any,
        **kwargs: Any,
    ) -> Model:
        """Do as SB3 does. `device="auto"` chooses as it does for a new model."""
        if device == "auto" and get_device("auto").type != "cpu":
            model = super().load(path, env, "cpu", *args, **kwargs)  # the choice needs its settings
            if model._is_small_and_direct():
                return model
        return super().load(path, env, device, *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_NEVER_COPIED]

    def __getstate__(self) -> dict[str, Any]:
        """Leave the learner out of copies and pickles, since its views are of this model."""
        return {name: value for name, value in vars(self).items() if name not in _NEVER_COPIED}
