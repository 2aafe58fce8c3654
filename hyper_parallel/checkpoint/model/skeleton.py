"""A model's structure without its sharding, its wrappers or its values."""

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from hyper_parallel.torch_internals.checkpoint import bare_copy, own_tensors, set_children
from hyper_parallel.torch_internals.state_dicts import wrapped_child


def unwrapped(module: nn.Module) -> nn.Module:
    while (child := wrapped_child(module)) is not None:
        module = module.get_submodule(child)
    return module


def skeleton(module: nn.Module) -> tuple[nn.Module, dict[nn.Module, nn.Module]]:
    """A copy with the user's own classes and plain meta tensors, and each module's counterpart.

    Code that initialises a model can run on it without touching the real one.
    """
    copies: dict[nn.Module, nn.Module] = {}

    def copy_of(module: nn.Module) -> nn.Module:
        module = unwrapped(module)
        if module not in copies:
            own_class = next(
                cls
                for cls in type(module).__mro__
                if issubclass(cls, nn.Module) and not issubclass(cls, FSDPModule)
            )
            copy = copies[module] = bare_copy(module, own_class)
            set_children(copy, copy_of)
            for table in own_tensors(copy):
                for name, tensor in table.items():
                    if tensor is not None:
                        meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                        is_param = isinstance(tensor, nn.Parameter)
                        table[name] = nn.Parameter(meta, tensor.requires_grad) if is_param else meta
        return copies[module]

    return copy_of(module), copies
