"""The units and parameter groups that `auto_shard` would make, as shapes and dtypes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

from hyper_parallel.blocks import UnitChoice, find_units
from hyper_parallel.sharding import Dtypes, StoragePolicy


@dataclass(frozen=True)
class Group:
    """Equal for equal blocks, so that their layout is planned once."""

    shapes: tuple[tuple[int, ...], ...]
    trainable: tuple[bool, ...]
    dtype: torch.dtype
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype
    grad_dtype: torch.dtype


@dataclass(frozen=True)
class Inventory:
    groups: tuple[Group, ...]
    members: tuple[tuple[str, ...], ...]
    """The names of each group's parameters."""
    units: dict[str, tuple[int, ...]]
    """Each unit's groups, by its path in the model. The root's is empty."""
    stepped: tuple[tuple[int, int], ...]
    """The trainable parameters in an optimizer's order: each one's group, and its place in it."""
    parameters: int
    buffer_bytes: int


def dtypes_of(name: str, param: torch.Tensor, policy: fsdp.MixedPrecisionPolicy) -> Dtypes:
    storage = StoragePolicy.of(policy, fsdp.OffloadPolicy())
    return storage.for_param(name, param, policy).dtypes(param)


def compute_dtype(param: torch.Tensor, policy: fsdp.MixedPrecisionPolicy) -> torch.dtype:
    return dtypes_of("a parameter", param, policy).compute


def take_inventory(
    model: nn.Module, policy: fsdp.MixedPrecisionPolicy, chosen: Sequence[UnitChoice] = ()
) -> Inventory:
    names = {param: name for name, param in model.named_parameters()}
    if not names:
        raise ValueError(f"This {type(model).__name__} has no parameters, so nothing to plan.")
    for param, name in names.items():
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{name} has no shape yet. Run the lazy module once, then plan it.")
    if any(isinstance(each, fsdp.FSDPModule | DTensor) for each in (*model.modules(), *names)):
        raise ValueError(
            "This model is sharded already, in whole or part. Call plan or auto_shard(memory=) "
            "before any of it is, or see summary(model)."
        )
    dtypes = {param: dtypes_of(name, param, policy) for param, name in names.items()}
    units = {unit.module: unit.name for unit in chosen or find_units(model)}

    def own_parameters(module: nn.Module) -> Iterator[nn.Parameter]:
        yield from module.parameters(recurse=False)
        for child in module.children():
            if child not in units:
                yield from own_parameters(child)

    owners: defaultdict[nn.Parameter, dict[str, None]] = defaultdict(dict)
    for module, name in units.items():
        for param in own_parameters(module):
            owners[param][name] = None
    members: defaultdict[Any, list[nn.Parameter]] = defaultdict(list)
    for param, its_units in owners.items():
        tied = len(its_units) > 1
        key = (*its_units, dtypes[param], str(getattr(param, "color", None)))
        members[id(param) if tied else key].append(param)
    groups_of: dict[str, list[int]] = {name: [] for name in units.values()}
    for index, params in enumerate(members.values()):
        for name in owners[params[0]]:
            groups_of[name].append(index)
    places = {p: (g, i) for g, params in enumerate(members.values()) for i, p in enumerate(params)}
    return Inventory(
        tuple(_describe(params, dtypes[params[0]]) for params in members.values()),
        tuple(tuple(names[param] for param in params) for params in members.values()),
        {name: tuple(indices) for name, indices in groups_of.items()},
        tuple(places[param] for param in names if param.requires_grad),
        sum(param.numel() for param in names),
        sum(buffer.numel() * buffer.dtype.itemsize for buffer in model.buffers()),
    )


def _describe(params: list[nn.Parameter], dtypes: Dtypes) -> Group:
    shapes = tuple(tuple(param.shape) for param in params)
    return Group(shapes, tuple(p.requires_grad for p in params), *dtypes)
