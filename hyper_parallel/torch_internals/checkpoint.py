"""What saving and loading need of torch's private parts."""

from collections.abc import Callable
from typing import Any

from torch import nn


def non_persistent_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's live tables of parameters and of buffers. Writing to them runs no hook."""
    return module._parameters, module._buffers


def bare_copy(module: nn.Module, cls: type[nn.Module]) -> nn.Module:
    """An instance of `cls` with the module's attributes, and tables of its own."""
    copy = object.__new__(cls)
    vars(copy).update(vars(module))
    for table in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
        vars(copy)[table] = vars(module)[table].copy()
    return copy


def set_children(module: nn.Module, replace: Callable[[nn.Module], nn.Module]) -> None:
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = replace(child)
