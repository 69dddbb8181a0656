"""Training one model from several processes, without locks."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from envtools._data import checks


class SharedAdam(torch.optim.Adam):
    """Adam whose moments and step counts, and the parameters, are in shared memory.

    Make it in the parent and pass it to `run_workers` together with the model. The settings in
    `param_groups`, such as `lr`, are not shared: each worker may change its own.

    Args:
        params: The shared model's parameters, or groups of them.
        lr: The learning rate.
        **settings: The other keywords of `torch.optim.Adam`.
    """

    def __init__(self, params: ParamsT, lr: float = 1e-3, **settings: Any) -> None:
        super().__init__(params, lr, **settings)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. Do so before the workers start."""
        super().add_param_group(param_group)
        self._share()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from the state of any Adam. Do so before the workers start."""
        super().load_state_dict(state_dict)
        self._share()

    def _share(self) -> None:
        """Create now the state that Adam would create at its first step, in each process."""
        for group in self.param_groups:
            moments = ["exp_avg", "exp_avg_sq"]
            if group["amsgrad"]:
                moments.append("max_exp_avg_sq")
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    beside = group["fused"] or group["capturable"]
                    device = parameter.device if beside else "cpu"
                    state["step"] = torch.zeros((), dtype=torch.float32, device=device)
                    state.update({name: torch.zeros_like(parameter) for name in moments})
                for tensor in (parameter, *state.values()):
                    tensor.share_memory_()


def move_gradients(local: torch.nn.Module, shared: torch.nn.Module) -> None:
    """Give the shared model the local model's gradients, and leave the local one with none.

    The shared model's old gradients are replaced, so neither model needs `zero_grad`. Gradients
    are private to each process, even where the parameters are shared.

    Args:
        local: The worker's own copy of the model, after `backward()`.
        shared: The model in shared memory, with the same layers.
    """
    checks.instance("local", local, torch.nn.Module, "a torch.nn.Module")
    checks.instance("shared", shared, torch.nn.Module, "a torch.nn.Module")
    pairs = list(itertools.zip_longest(local.parameters(), shared.parameters()))
    for number, (ours, theirs) in enumerate(pairs):
        if ours is None or theirs is None or ours.shape != theirs.shape:
            shapes = ["missing" if x is None else tuple(x.shape) for x in (ours, theirs)]
            raise ValueError(
                f"local and shared must have the same layers, but parameter {number} is "
                f"{shapes[0]} in local and {shapes[1]} in shared"
            )
    if all(ours.grad is None for ours, _ in pairs):
        raise ValueError("local has no gradients: call backward() first, and pass local first")
    for ours, theirs in pairs:
        gradient, ours.grad = ours.grad, None
        theirs.grad = None if gradient is None else gradient.to(theirs.device, theirs.dtype)
