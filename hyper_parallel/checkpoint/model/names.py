"""Canonical names: a model's own, without the prefixes that wrappers add."""

from typing import Any

import torch
from torch import nn

from hyper_parallel.torch_internals.state_dicts import WRAPPED_CHILDREN, wrapped_child


def check_is_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be an nn.Module, not a {type(model).__name__}. Check the order of the "
            "arguments."
        )


def check_is_optimizer(optimizer: object) -> None:
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"Expected an optimizer, but got a {type(optimizer).__name__}.")


def canonical_name(model: nn.Module, name: str, modifiers: str | None = None) -> str:
    """`name` without what DDP, `torch.compile` and checkpoint wrappers put into it.

    `modifiers` names a module's method that maps a key of its state dict to the child that holds
    it, where its hooks leave that child out of the key.
    """
    kept, parts = [], name.split(".")
    if not modifiers and WRAPPED_CHILDREN.isdisjoint(parts):
        return name
    module: Any = model
    for part in parts:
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


def parameter_names(
    model: nn.Module, modifiers: str | None = None
) -> dict[torch.Tensor, list[str]]:
    """Each parameter's canonical names. A tied one has several, and is saved under the first."""
    names: dict[torch.Tensor, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(param, []).append(canonical_name(model, name, modifiers))
    return names
