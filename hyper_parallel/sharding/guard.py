"""Serves calls of a unit's submodules from outside the unit's forward, as `generate` makes."""

import copy
import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from hyper_parallel.torch_internals.modules import call_with_hooks, frame_not_compiled

if TYPE_CHECKING:
    from hyper_parallel.sharding.state import HSDPStateV2


class Guard:
    """Takes over a submodule's calls, but only while its unit is idle: a forward never sees it."""

    def __init__(self, unit: "HSDPStateV2", module: nn.Module) -> None:
        self._unit, self._module = unit, module

    @frame_not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call_with_hooks(self._module, *args, **kwargs)
        function = functools.partial(call_with_hooks, self._module)
        return self._unit.run(self._module, function, args, kwargs, True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # A copy of the whole unit puts its own guard here.
        return functools.partial(call_with_hooks, copy.deepcopy(self._module, memo))

    def __reduce__(self) -> Any:
        return functools.partial, (call_with_hooks, self._module)
