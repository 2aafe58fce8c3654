"""`generate` encodes images before any forward, and only on the ranks that have some."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from hyper_parallel.integrations.common import on_sharded
from hyper_parallel.integrations.patching import check_patches, patch
from hyper_parallel.sharding.state import HSDPStateV2
from hyper_parallel.sharding.tree import units_in


def _carrier(model: Any) -> HSDPStateV2 | None:
    """The unit of `model`, or the one around it, if it gathers conditional units on entry."""
    units = units_in(model) if isinstance(model, nn.Module) else []
    parents = (unit.parent for unit in units if unit.settings.conditional and unit.parent)
    return next((unit for unit in parents if model in unit.own_modules), None)


def _generate(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    check_patches(model)
    if (unit := _carrier(model)) is None:
        return original(model, *args, **kwargs)
    with torch.no_grad():
        return unit.run(model, original, (model, *args), kwargs, model not in unit.modules)


def adapt(module: ModuleType) -> None:
    patch(module, "GenerationMixin.generate", _generate, on_sharded)
