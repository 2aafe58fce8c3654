"""Gathers parameters into tensors that belong to the caller, whatever their units are doing."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from hyper_parallel.checkpoint.model.adapters import is_packed
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.comm.whole.gather import Assembly, all_gather
from hyper_parallel.sharding import param_of
from hyper_parallel.torch_internals import dtensor


def gather_whole(
    wanted: Mapping[torch.Tensor, torch.dtype | None], device: torch.device
) -> dict[torch.Tensor, torch.Tensor]:
    """A plain, whole copy of each tensor. If it is floating, it is in the dtype given for it."""
    by_group: dict[Any, list[Assembly]] = defaultdict(list)
    wholes = {}
    for tensor, dtype in wanted.items():
        dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        dtype = tensor.dtype if is_packed(tensor) else dtype
        if (param := param_of(tensor)) is None:
            local = _values(dtensor.local_or_self(tensor))
            wholes[tensor] = sharded_like(tensor, local.to(device, dtype, copy=True))
            continue
        whole = torch.empty(param.split.shape, dtype=dtype, device=param.mesh_info.device)
        groups = (shards.group,) if (shards := param.mesh_info.shards) else ()
        by_group[groups].append(Assembly(_values(param.local), [Shard(param.split.dim)], whole))
        if (source := param.sharding_spec.source) is not None:  # a tensor-parallel slice
            whole = dtensor.wrap(
                whole, dtensor.make_spec(*source, param.sharding_spec.shape, dtype)
            )
        wholes[tensor] = whole
    for groups, assemblies in by_group.items():
        all_gather(assemblies, RankSet(groups), assemblies[0].whole.device, to_all=True)
    return {tensor: _finish(tensor, wholes[tensor], dtype) for tensor, dtype in wanted.items()}


def _values(local: torch.Tensor) -> torch.Tensor:
    """Without its subclass. torchao's NF4 dequantizes when it is asked for a dtype."""
    if type(local) is torch.Tensor:
        return local
    if not hasattr(local, "__tensor_flatten__"):
        return local.data.as_subclass(torch.Tensor)
    plain = torch.empty(local.shape, dtype=local.dtype, device=local.device)
    plain.copy_(local.to(local.dtype))
    return plain


def _finish(tensor: Any, whole: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if isinstance(whole, DTensor):
        whole = whole.full_tensor()
    if is_packed(tensor):
        from bitsandbytes.functional import dequantize_4bit

        whole = dequantize_4bit(whole, tensor.quant_state).to(dtype)
    return whole
