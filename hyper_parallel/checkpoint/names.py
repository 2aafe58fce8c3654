"""Canonical names: a model's own, without the prefixes that wrappers add."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hyper_parallel.torch_internals.state_dicts import wrapped_child


def check_is_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be an nn.Module, not a {type(model).__name__}. Check the order of the "
            "arguments."
        )


def canonical_name(model: nn.Module, name: str, modifiers: str | None = None) -> str:
    """`name` without what DDP, `torch.compile` and checkpoint wrappers put into it.

    `modifiers` names a module's method that maps a key of its state dict to the child that holds
    it, where its hooks leave that child out of the key.
    """
    kept = []
    module: Any = model
    for part in name.split("."):
        child = None
        while module is not None and child != part and (child := wrapped_child(module)):
            module = getattr(module, child)
        if child == part:
            continue
        hidden = getattr(module, modifiers)() if modifiers and hasattr(module, modifiers) else {}
        if part not in hidden.values():
            kept.append(part)
        if part in hidden:
            module = getattr(module, hidden[part], module)
        module = getattr(module, part, None)
        module = module if isinstance(module, nn.Module) else None
    return ".".join(kept)


def parameter_names(model: nn.Module) -> dict[torch.Tensor, list[str]]:
    """Each parameter's canonical names. A tied one has several, and is saved under the first."""
    names: dict[torch.Tensor, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(param, []).append(canonical_name(model, name))
    return names


@dataclass(frozen=True, eq=False)
class Member:
    """A parameter in an optimizer."""

    param: torch.Tensor
    names: Sequence[str]
    """Empty if the model does not have it."""
    group: int
    index: int
    """Its key in `optimizer.state_dict()`."""

    def __str__(self) -> str:
        return repr(self.names[0]) if self.names else f"the optimizer's parameter {self.index}"

    @property
    def name(self) -> str:
        if not self.names:
            raise ValueError(
                f"Parameter {self.index} of the optimizer, of shape {tuple(self.param.shape)}, is "
                "not in the model, so it has no name. Build the optimizer after `fully_shard`, "
                "and pass a module that holds all of its parameters."
            )
        return self.names[0]


def members_of(
    optimizer: torch.optim.Optimizer, names: Mapping[torch.Tensor, Sequence[str]]
) -> Iterator[Member]:
    """In the optimizer's order. A parameter that is listed twice has one index, as in torch."""
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"Expected an optimizer, but got a {type(optimizer).__name__}.")
    indices: dict[torch.Tensor, int] = {}
    listed = ((g, p) for g, group in enumerate(optimizer.param_groups) for p in group["params"])
    for position, (group, param) in enumerate(listed):
        yield Member(param, names.get(param, ()), group, indices.setdefault(param, position))
