"""Finds what belongs to a unit: its own modules, and the units directly inside it."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from torch import nn

from hyper_parallel.sharding.param import Slot
from hyper_parallel.torch_internals.modules import own_parameters

if TYPE_CHECKING:
    from hyper_parallel.sharding.state import HSDPStateV2

STATE = "_hsdp_state"
"""The attribute under which a sharded module keeps its unit."""
OWNED = "_hsdp_owned"
"""The attribute that marks a module as part of some unit."""


def state_of(module: nn.Module) -> "HSDPStateV2 | None":
    return vars(module).get(STATE)


class Scan:
    def __init__(self, tops: Sequence[nn.Module]) -> None:
        self.names: dict[nn.Module, str] = {}
        """The unit's own modules, each with its path from the top."""
        self.inner: dict[HSDPStateV2, None] = {}
        self.holding: list[nn.Module] = []
        """The own modules that have own parameters in or beneath them."""
        self._tops = tops
        for top in tops:
            self._visit(top, "")

    def _visit(self, module: nn.Module, path: str) -> bool:
        if module in self.names:
            return True
        if (state := state_of(module)) is not None and module not in self._tops:
            self.inner[state] = None
            return False
        self.names[module] = path
        holds = any(param is not None for param in own_parameters(module).values())
        for name, child in module.named_children():
            holds |= self._visit(child, f"{path}.{name}" if path else name)
        if holds:
            self.holding.append(module)
        return holds

    def parameters(self) -> Iterable[tuple[Slot, nn.Parameter]]:
        for module in self.names:
            for name, param in list(own_parameters(module).items()):
                if param is not None:
                    yield (module, name), param


def slot_name(names: dict[nn.Module, str], slot: Slot) -> str:
    path = names.get(slot[0])
    return f"{path}.{slot[1]}" if path else slot[1]
