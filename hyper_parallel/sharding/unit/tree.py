"""The units of a model, and ways to get at its shards."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from hyper_parallel.sharding.group.param_group import HSDPParamGroup, showing_shards
from hyper_parallel.sharding.params.param import param_of
from hyper_parallel.sharding.runtime.join import Join
from hyper_parallel.sharding.runtime.unit import Unit, groups_of
from hyper_parallel.sharding.unit.state import HSDPStateV2, get_hsdp_state, states_owning


def states_in(model: nn.Module) -> list[HSDPStateV2]:
    """The states of the units in `model`, outermost first."""
    return list(dict.fromkeys(filter(None, map(get_hsdp_state, model.modules()))))


def state_of_module(module: object) -> HSDPStateV2:
    """The state of a module that the user says is sharded. Raises if it is not."""
    state = get_hsdp_state(module) if isinstance(module, nn.Module) else None
    if state is None:
        raise ValueError(
            f"Expected a module that fully_shard returned, not a {type(module).__name__}."
        )
    return state


def states_under(module: Any, recurse: bool) -> list[HSDPStateV2]:
    """The state of a sharded module and, with `recurse`, those of the units inside it."""
    return states_in(module) if recurse else [state_of_module(module)]


def states_touching(model: nn.Module) -> list[HSDPStateV2]:
    """The states of the units in `model`, and of those outside that hold its parameters."""
    owners = (s for p in filter(None, map(param_of, model.parameters())) for s in states_owning(p))
    return list(dict.fromkeys([*states_in(model), *owners]))


def groups_in(states: Iterable[HSDPStateV2]) -> list[HSDPParamGroup]:
    """The units' groups, each once, after recovering from any failure."""
    return list({group: None for state in states for group in state.param_groups})


def root_of(unit: Unit) -> Unit:
    return unit if unit.parent is None else root_of(unit.parent)


@contextlib.contextmanager
def shards_on_all_ranks(model: nn.Module, *, writing: bool = False) -> Iterator[None]:
    """Make `model.parameters()` the shards for a block. All ranks must enter, for the lazy init.

    With `writing`, what is gathered is dropped, since it is about to be out of date.
    """
    states = states_touching(model)
    units = {state.unit for state in states}
    for state in states:
        if state.unit.parent not in units:
            state.lazy_init()
    for state in states if writing else ():
        state.before_loading()
    with shards_on_this_rank(states):
        yield


def shards_on_this_rank(states: Iterable[HSDPStateV2]) -> contextlib.AbstractContextManager[None]:
    """Register the shards on the units' modules for a block, without communicating."""
    return showing_shards(groups_of(state.unit for state in states), with_edits=True)


_join: list[Join] = []
"""The outermost block's, which those inside it share."""


@contextlib.contextmanager
def join(model: nn.Module) -> Iterator[None]:
    """A block of forwards without gradients, of which ranks may run unequal numbers.

    A rank that has finished keeps serving its shards until all have. All ranks of the model's mesh
    must enter. Nothing else inside may communicate, and a backward is an error.

    Args:
        model: A sharded model, or a module around several. Blocks may be nested to join more.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"join takes a module, not a {type(model).__name__}.")
    states = states_touching(model)
    if not states:
        raise ValueError(f"This {type(model).__name__} is not sharded, so it needs no join.")
    for state in states:
        if not state.orders or state.unit.parent is None:
            with _join[0].paused() if _join else contextlib.nullcontext():
                state.lazy_init()
    groups = groups_in(states)
    with _join[0].paused() if _join else contextlib.nullcontext():
        for group in groups:
            group.keep_edits()  # while the ranks can still compare them
    if _join:
        _join[0].add(groups)
        yield
        return
    meshes = [*(state.mesh_info for state in states), *(group.mesh_info for group in groups)]
    widest = max(meshes, key=lambda mesh_info: mesh_info.size)
    widest.order.announce_call("enters hp.join", None)
    _join.append(Join(widest))
    try:
        _join[0].add(groups)
        yield
    finally:
        groups_in(states)  # recovers from a forward that failed
        _join.pop().finish()
