"""`generate` on ranks that take different paths through it, where FSDP2 would deadlock too."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from hyper_parallel.integrations.common import is_sharded
from hyper_parallel.integrations.patching import patch
from hyper_parallel.sharding import HSDPStateV2, join, state_of, states_in, states_touching


def _is_joined(states: Iterable[HSDPStateV2]) -> bool:
    """Inside `hp.join` the ranks may make unequal numbers of calls, so they must not be synced."""
    return any(group.arbiter for state in states for group in state.param_groups)


def _carrier(model: Any) -> HSDPStateV2 | None:
    """The unit of `model`, or the one around it, if it gathers conditional units on entry."""
    units = [state.unit for state in states_in(model)]
    parents = (state_of(unit.parent) for unit in units if unit.settings.conditional and unit.parent)
    return next((state for state in parents if model in state.members.modules), None)


def _generate(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """It encodes images before any forward, and only on the ranks that have some."""
    if not is_sharded(model):
        return original(model, *args, **kwargs)
    if _is_joined(states_touching(model)):
        kwargs["synced_gpus"] = False
    if (state := _carrier(model)) is None:
        return original(model, *args, **kwargs)
    with torch.no_grad():
        return state.run(model, original, (model, *args), kwargs, model not in state.unit.modules)


def _generate_joined(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    states = states_touching(model)
    # Parallel layers communicate by themselves, and a running forward cannot begin a join.
    has_slices = any(p.sharding_spec.source for state in states for p in state.hsdp_params)
    is_running = any(state.scheduler.is_inside_a_pass() for state in states)
    joins = states and not (has_slices or is_running or _is_joined(states))
    with join(model) if joins else contextlib.nullcontext():
        if _is_joined(states) and "synced_gpus" in inspect.signature(original).parameters:
            kwargs["synced_gpus"] = False
        return original(*args, **kwargs)


def join_overrides(modules: Iterable[nn.Module]) -> None:
    """Have transformers' models with a `generate` of their own run it inside `hp.join`.

    transformers keeps ranks in step only within its one loop. Whisper runs that as often as its
    audio is long, and others have loops of their own.
    """
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return
    for module in modules:
        if isinstance(module, modeling.PreTrainedModel):
            owner = next((cls for cls in type(module).__mro__ if "generate" in vars(cls)), None)
            if owner is not None and owner.__module__ != "transformers.generation.utils":
                original: Any = module.generate
                # Unlike a closure, a partial follows a `deepcopy`.
                joined = functools.partial(_generate_joined, original, module)
                vars(module)["generate"] = functools.update_wrapper(joined, original, updated=())


def adapt(module: ModuleType) -> None:
    patch(module, "GenerationMixin.generate", _generate, None)
