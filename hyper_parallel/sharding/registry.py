"""Finds what we know of a tensor.

Nothing is stored on the tensors: `Module.to` swaps their attributes away, and refuses to if there
is a weak reference to one.
"""

import weakref
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from hyper_parallel.sharding.param import HSDPParamV2

_by_id: "weakref.WeakValueDictionary[int, HSDPParamV2]" = weakref.WeakValueDictionary()


def register(tensor: torch.Tensor, param: "HSDPParamV2") -> None:
    _by_id[id(tensor)] = param


def param_of(tensor: torch.Tensor) -> "HSDPParamV2 | None":
    """The parameter of which `tensor` is the shard, the gathered form or the original."""
    param = _by_id.get(id(tensor))
    return param if param is not None and param.has_form(tensor) else None
