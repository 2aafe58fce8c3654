"""The units of a model, for code outside this package's sharding layer."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from hyper_parallel.sharding import registry
from hyper_parallel.sharding.scan import state_of
from hyper_parallel.sharding.state import HSDPStateV2


def get_hsdp_state(module: nn.Module) -> HSDPStateV2 | None:
    """The unit that `fully_shard` made of `module`, or `None` if it is not one."""
    return state_of(module)


def units_in(model: nn.Module) -> list[HSDPStateV2]:
    return list({unit: None for m in model.modules() if (unit := state_of(m)) is not None})


def _units_touching(model: nn.Module) -> list[HSDPStateV2]:
    """Also those that hold its parameters from outside, where it is a part of a unit."""
    params = filter(None, map(registry.param_of, model.parameters()))
    return list(dict.fromkeys([*units_in(model), *(u for param in params for u in param.units)]))


@contextlib.contextmanager
def showing_shards(model: nn.Module, *, writing: bool = False) -> Iterator[None]:
    """Inside, `model.parameters()` are the shards. All ranks must enter.

    With `writing`, what is gathered is dropped, since it is about to be out of date.
    """
    units = _units_touching(model)
    members = set(units)
    for unit in units:
        if unit.parent not in members:
            unit.lazy_init()
    if writing:
        for unit in units:
            unit.before_loading()
    with shards_shown(units):
        yield


@contextlib.contextmanager
def shards_shown(units: Iterable[HSDPStateV2]) -> Iterator[None]:
    """Changes nothing that is gathered, so one rank may do it alone."""
    shown = [group for unit in units for group in unit.param_groups if group.shows_full]
    for group in shown:
        group.keep_edits(together=False)
        group.show_shards()
    try:
        yield
    finally:
        for group in shown:
            if group.is_gathered:
                group.show_full()


@torch.no_grad()
def materialize(model: nn.Module) -> None:
    """Give each parameter on the meta device uninitialised memory, where it is meant to live."""
    units = _units_touching(model)
    device = units[0].parallel.device if units else torch.device("cpu")
    for tensor in model.parameters():
        if tensor.is_meta:
            param = registry.param_of(tensor)
            real = torch.empty_like(tensor, device=device if param is None else param.home)
            replacement = nn.Parameter(real, tensor.requires_grad)
            vars(replacement).update(vars(tensor))
            torch.utils.swap_tensors(tensor, replacement)  # an optimizer may hold it already
    for unit in units:
        unit.resync(keep_ties=True)
