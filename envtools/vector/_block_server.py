"""A worker's side of `make_vec`: a block of envs whose arrays go through shared memory."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from envtools._data import nest
from envtools._processes import protocol
from envtools._processes.channel import Channel
from envtools._processes.doorbell import Doorbell
from envtools._processes.seeding import seed_everything, seed_for
from envtools._processes.serialization import Payload
from envtools.vector._base import Final
from envtools.vector._block import Actions, Block, Description, Infos, Method
from envtools.vector._home_core import HomeCore
from envtools.vector._info_transport import pickled_apart
from envtools.vector._step_memory import StepMemory

# The observations, infos and finals that do not go through shared memory. A named tuple would have
# its class pickled on every step.
Unshared = tuple[list[object], Infos, list[Final]]


class BlockServer:
    """The handler that holds a `Block`."""

    _block: Block
    _unshared: Unshared  # of the last reset or step

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._home: HomeCore | None = None

    def build(
        self,
        payload: Payload,
        lanes: range,
        mode: AutoresetMode,
        memory: StepMemory,
        rank: int,
        allows_loss: bool,
        has_doorbell: bool,
    ) -> list[Description]:
        os.set_inheritable(memory.descriptor, False)
        if has_doorbell:
            bell = memory.map_doorbells()[rank]
            self._channel.doorbell = Doorbell(bell, self._channel.descriptor, is_parent=False)
            self._home = HomeCore(rank, memory.workers)
        self._memory = memory
        self._lanes = slice(lanes.start, lanes.stop)
        running_lane = memory.map_running_lanes()[rank]
        self._block = Block(payload.load(), mode, lanes.start, running_lane, allows_loss)
        return self._block.describe()

    def attach(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> None:
        """Map the shared arrays, once the parent has made room for them."""
        self._arrays = self._memory.map_arrays(observation_space, action_space, self._lanes)
        if self._arrays.obs is None:
            self._block.stack = list  # the parent batches them

    def reset(self, seeds: dict[int, int | None], options: dict[str, Any] | None) -> bytes | None:
        # Many envs draw from the global generators, and those of a worker serve only its envs.
        own_seeds = [seeds.get(lane) for lane in range(self._lanes.start, self._lanes.stop)]
        given = [seed for seed in own_seeds if seed is not None]
        if given:
            seed_everything(seed_for(*given))
        obs, infos = self._block.reset(seeds, options)
        return self._share(obs, infos, [])

    def step(self, actions: Actions | None = None) -> bytes | None:
        """Step with `actions`, or with those in shared memory."""
        if self._home is not None:
            self._home.return_if_due()
        arrays = self._arrays
        if actions is None:
            assert arrays.action is not None
            actions = arrays.action.copy()  # an env may keep its action
        obs, reward, terminated, truncated, infos, finals = self._block.step(actions)
        arrays.reward[...] = reward
        arrays.terminated[...] = terminated
        arrays.truncated[...] = truncated
        return self._share(obs, infos, finals)

    def resend(self) -> Unshared:
        """Return what the last reset or step could not share, with each info value packed apart."""
        obs, infos, finals = self._unshared
        infos = [(lane, pickled_apart(info)) for lane, info in infos]
        finals = [(lane, final_obs, pickled_apart(info)) for lane, final_obs, info in finals]
        return obs, infos, finals

    def call(
        self, lanes: set[int], name: Method, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> dict[int, Any]:
        return self._block.call(lanes, name, args, kwargs)

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        self._block.set_attr(name, values)

    def close(self) -> None:
        if hasattr(self, "_block"):
            self._block.close()

    def _share(self, obs: Any, infos: Infos, finals: list[Final]) -> bytes | None:
        """Put the observations into shared memory if they fit, and pickle whatever is left."""
        if self._arrays.obs is not None:
            nest.put(self._arrays.obs, ..., obs)
            obs = []
        if finals:
            finals = [final for final in finals if not self._share_final(*final)]
        self._unshared = (obs, infos, finals)
        if not (obs or infos or finals):
            return None
        try:
            return cloudpickle.dumps(self._unshared)
        except Exception:
            return b""  # which the parent cannot load, so it asks for `resend`

    def _share_final(self, lane: int, obs: object, info: dict[str, Any]) -> bool:
        """Put an ending into shared memory if it is just an array, and tell whether it was."""
        arrays = self._arrays
        if info or arrays.final_obs is None or type(obs) is not np.ndarray:
            return False
        if obs.dtype != arrays.final_obs.dtype:  # a final observation keeps the env's own dtype
            return False
        row = lane - self._lanes.start
        arrays.final_obs[row] = obs
        arrays.has_final[row] = True
        return True


def main(channel: Channel) -> None:
    protocol.serve(channel, BlockServer(channel))
