"""Notices that a callback has changed a network, quickly enough to ask on every step."""

from __future__ import annotations

from collections.abc import Mapping, Sized

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from envtools.sb3._direct.mlp import LAYER_TYPES


class Snapshot:
    """What a network's forward pass depends on, apart from the values of its weights.

    It only tells that something changed. Whether that bars the direct path is for the gate to say.

    Attributes:
        attributes: The `vars` of each module.
    """

    def __init__(self, network: nn.Module, *others: object) -> None:
        modules = list(network.modules())
        self.attributes = [vars(module) for module in modules]
        self._holders = [module._parameters for module in modules if module._parameters]
        self._parameters = self._find_parameters()  # kept alive, so that their ids stay unique
        self._addresses = self._find_addresses()

        # A hook, or a method replaced on an instance, makes one of these longer.
        self._sized: list[Sized] = [*self.attributes, *map(vars, others)]
        self._sized += [module._forward_pre_hooks for module in modules]
        self._sized += [module._forward_hooks for module in modules]
        self._sized += torch_modules._global_forward_pre_hooks, torch_modules._global_forward_hooks
        self._sizes = list(map(len, self._sized))

        # A new layer, or a patched class, changes one of these.
        classes = {base for item in (*modules, *others) for base in type(item).__mro__[:-1]}
        tables: list[Mapping[str, object]] = [*map(vars, classes)]
        tables += [module._modules for module in modules if not isinstance(module, LAYER_TYPES)]
        self._tables = tables
        self._copies = [dict(table) for table in self._tables]

    def holds(self) -> bool:
        """Tell whether all is as it was."""
        if list(map(len, self._sized)) != self._sizes:
            return False
        if self._find_addresses() != self._addresses:
            return False
        try:
            return self._tables == self._copies
        except (ValueError, RuntimeError):  # a class attribute has become another array or tensor
            return False

    def _find_parameters(self) -> list[nn.Parameter]:
        return [x for holder in self._holders for x in holder.values() if x is not None]

    def _find_addresses(self) -> list[int]:
        """Locate each parameter and its memory. Either can be replaced without the other."""
        parameters = self._find_parameters()
        return [*map(id, parameters), *map(Tensor.data_ptr, parameters)]
