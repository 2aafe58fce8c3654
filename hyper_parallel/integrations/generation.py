"""`generate` on ranks that take different paths through it, where FSDP2 would deadlock too."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from hyper_parallel.checkpoint.huggingface.transformers_models import is_transformers_model
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.integrations.common import is_sharded
from hyper_parallel.integrations.patching import patch
from hyper_parallel.sharding import (
    HSDPStateV2,
    join,
    param_of,
    state_of,
    states_in,
    states_touching,
)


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


def _rank_sets(model: nn.Module, states: Iterable[HSDPStateV2]) -> list[RankSet]:
    """The different sets of ranks that the model is sharded over, the widest first."""
    sets = [group.mesh_info.ranks for state in states for group in state.param_groups]
    ignored = (p for p in model.parameters() if isinstance(p, DTensor) and param_of(p) is None)
    sets += map(RankSet.of_mesh, dict.fromkeys(param.device_mesh for param in ignored))
    return sorted({tuple(each.ranks): each for each in sets}.values(), key=lambda s: -len(s.ranks))


def _generate_joined(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Tensor-parallel peers have one prompt and so finish together. Experts' peers may not.

    A rank that has finished can serve its shards, but not take part in the experts' all-to-all. So
    there the ranks stay in step, and one that finishes early makes all of them raise.
    """
    states = states_touching(model)
    is_running = any(state.scheduler.is_inside_a_pass() for state in states)
    sets = [] if is_running or _is_joined(states) else _rank_sets(model, states)
    with join(model) if len(sets) == 1 else contextlib.nullcontext():
        if _is_joined(states) and "synced_gpus" in inspect.signature(original).parameters:
            kwargs["synced_gpus"] = False
        result = original(*args, **kwargs)
    if len(sets) > 1:
        sets[0].announce("ends generate, whose steps must be equally many under expert parallelism")
    return result


def join_overrides(modules: Iterable[nn.Module]) -> None:
    """Have transformers' models with a `generate` of their own run it inside `hp.join`.

    transformers keeps ranks in step only within its one loop. Whisper runs that as often as its
    audio is long, and others have loops of their own.
    """
    for module in filter(is_transformers_model, modules):
        owner = next((cls for cls in type(module).__mro__ if "generate" in vars(cls)), None)
        if owner is not None and owner.__module__ != "transformers.generation.utils":
            original: Any = module.generate
            # Unlike a closure, a partial follows a `deepcopy`.
            joined = functools.partial(_generate_joined, original, module)
            vars(module)["generate"] = functools.update_wrapper(joined, original, updated=())


def adapt(module: ModuleType) -> None:
    patch(module, "GenerationMixin.generate", _generate, None)
