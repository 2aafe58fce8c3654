"""Gathers parameters into tensors that belong to the caller, whatever their units are doing."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.comm.whole.gather import Assembly, all_gather
from hyper_parallel.sharding import HSDPParamV2, param_of
from hyper_parallel.torch_internals import dtensor


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether it is bitsandbytes' 4-bit weight, whose elements are bits that no cast may touch."""
    return getattr(tensor, "quant_state", None) is not None


def gather_whole(
    wanted: Mapping[torch.Tensor, torch.dtype | None], device: torch.device
) -> dict[torch.Tensor, torch.Tensor]:
    """A plain, whole copy of each tensor. If it is floating, it is in the dtype given for it."""
    alike: dict[Any, list[HSDPParamV2]] = defaultdict(list)
    wholes = {}
    for tensor, dtype in wanted.items():
        dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        dtype = tensor.dtype if is_packed(tensor) else dtype
        if (param := param_of(tensor)) is not None:
            alike[param.mesh_info.key, dtype].append(param)
            continue
        local = _values(dtensor.local_or_self(tensor))
        wholes[tensor] = sharded_like(tensor, local.to(device, dtype, copy=True))
    for (_, dtype), params in alike.items():
        for param, whole in zip(params, _all_gather(params, dtype), strict=True):
            if (source := param.sharding_spec.source) is not None:  # a tensor-parallel slice
                spec = dtensor.make_spec(*source, param.sharding_spec.shape, dtype)
                whole = dtensor.wrap(whole, spec)
            wholes[param.sharded_param] = whole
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


def _all_gather(params: Sequence[HSDPParamV2], dtype: torch.dtype) -> list[torch.Tensor]:
    """Undo the data-parallel sharding of parameters that are on one mesh."""
    device, shards = params[0].mesh_info.device, params[0].mesh_info.shards
    assemblies = [
        Assembly(
            _values(param.local),
            [Shard(param.split.dim)],
            torch.empty(param.split.shape, dtype=dtype, device=device),
        )
        for param in params
    ]
    all_gather(assemblies, RankSet([shards.group] if shards else []), device, to_all=True)
    return [each.whole for each in assemblies]
