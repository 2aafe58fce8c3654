"""Tensor subclasses that keep their values in other tensors, and list them in `__tensor_flatten__`.

A transparent one only changes how operations run, as a float8 weight does: its one inner tensor
holds its values, and is saved, resharded and exported in its place. Any other is opaque, as 8-bit
optimizer state is: nothing says how its inner tensors would be cut, so each shard is saved as is.
"""

import re
import sys
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.device.discovery import HOST
from hyper_parallel.torch_internals.dtensor import local_or_self


def wraps_others(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its own memory holds its values, one after another."""
    has_no_memory = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested
    return not (has_no_memory or is_special)


def without_place(settings: str) -> str:
    """The `repr` of a subclass's context, less what says where it is and whether it trains."""
    return re.sub(
        r" at 0x[0-9a-f]+|device\(type=[^)]*\)|, device='[^']*'|requires_grad=\w+", "", settings
    )


def class_name(tensor: torch.Tensor) -> str:
    return f"{type(tensor).__module__}:{type(tensor).__qualname__}"


def flattened(tensor: Any) -> tuple[dict[str, torch.Tensor], Any]:
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, from inside any transparent subclass. It shares the tensor's memory."""
    local = local_or_self(tensor).detach()
    while wraps_others(local) and (inner := _seen_through(local)) is not None:
        local = inner.detach()
    return local


def _seen_through(tensor: Any) -> torch.Tensor | None:
    inner, context = flattened(tensor)
    large = [name for name, each in inner.items() if each.ndim]
    if [(inner[name].shape, inner[name].dtype) for name in large] != [(tensor.shape, tensor.dtype)]:
        return None
    # The context or a scalar might be a scale. So see what comes out of a small one of its kind.
    probe = torch.tensor([3, 5], device=HOST).to(tensor.dtype).view(-1, *[1] * (tensor.ndim - 1))
    try:
        parts = {name: torch.tensor(7, dtype=t.dtype, device=HOST) for name, t in inner.items()}
        parts[large[0]] = probe
        small = type(tensor).__tensor_unflatten__(parts, context, probe.shape, probe.stride())
        result = torch.zeros_like(probe)
        result.copy_(small)
    except Exception:  # the class is the user's, and may raise anything
        return None
    return inner[large[0]] if torch.equal(result, probe) else None


def as_plain(tensor: torch.Tensor, name: object) -> torch.Tensor:
    """The same values and sharding with no subclass, for putting the tensor together."""
    if not wraps_others(local_or_self(tensor)):
        return tensor
    if wraps_others(local := local_values(tensor)):
        raise TypeError(
            f"{name} is a {class_name(local)}, which cannot be put together, resharded or made a "
            "plain tensor. save_checkpoint saves it as it is."
        )
    return sharded_like(tensor, local)


def imported_class(name: str, where: str) -> Any:
    """The subclass that a file names. Nothing is imported, and nothing else can be named."""
    module, _, qualified = name.partition(":")
    pending = [torch.Tensor]
    while pending:
        cls = pending.pop()
        pending += cls.__subclasses__()
        is_named = (cls.__module__, cls.__qualname__) == (module, qualified)
        if is_named and hasattr(cls, "__tensor_unflatten__") and not issubclass(cls, DTensor):
            return cls
    remedy = "It has no such tensor class." if module in sys.modules else "Import it, then load."
    raise ValueError(f"{where} was saved as a {qualified} of the module {module}. {remedy}")
