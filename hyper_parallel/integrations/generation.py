"""`generate` encodes images before any forward, and only on the ranks that have some."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from hyper_parallel.integrations.common import is_sharded
from hyper_parallel.integrations.patching import patch
from hyper_parallel.sharding import HSDPStateV2, state_of, states_in


def _carrier(model: Any) -> HSDPStateV2 | None:
    """The unit of `model`, or the one around it, if it gathers conditional units on entry."""
    units = [state.unit for state in states_in(model)] if isinstance(model, nn.Module) else []
    parents = (state_of(unit.parent) for unit in units if unit.settings.conditional and unit.parent)
    return next((state for state in parents if model in state.members.modules), None)


def _generate(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_sharded(model) or (state := _carrier(model)) is None:
        return original(model, *args, **kwargs)
    with torch.no_grad():
        return state.run(model, original, (model, *args), kwargs, model not in state.unit.modules)


def adapt(module: ModuleType) -> None:
    patch(module, "GenerationMixin.generate", _generate, None)
