"""Gathers parameters into tensors that belong to the caller, whatever their units are doing."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.layout.buckets import OWN_BUCKET_BYTES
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
    """A large parameter arrives in place. The small ones share one message."""
    mesh_info = params[0].mesh_info
    device, transport = mesh_info.device, mesh_info.shards
    if transport is None:
        return [_values(param.local).to(device, dtype, copy=True) for param in params]
    world, rank = transport.size, transport.rank
    slots = [param.split.slot for param in params]
    rows = [torch.empty(world, slot, dtype=dtype, device=device) for slot in slots]
    small = [i for i, slot in enumerate(slots) if slot * dtype.itemsize < OWN_BUCKET_BYTES]
    sizes = [slots[index] for index in small]
    shared = torch.empty(world, sum(sizes), dtype=dtype, device=device)
    places = dict(zip(small, shared[rank].split(sizes), strict=True)) if small else {}
    for index, param in enumerate(params):
        local = _values(param.local)
        local = local.movedim(param.split.dim, 0) if param.split.dim else local
        own = places[index] if index in places else rows[index][rank]
        own[: local.numel()].view(local.shape).copy_(local)
    messages = [shared, *(each for index, each in enumerate(rows) if index not in places)]
    if outputs := [each.view(-1) for each in messages if each.numel()]:
        for request in transport.plan_gather(outputs)():
            request.wait()
    if small:
        torch.split_with_sizes_copy(shared, sizes, 1, out=[rows[index] for index in small])
    return [_unpadded(each, param) for each, param in zip(rows, params, strict=True)]


def _unpadded(rows: torch.Tensor, param: HSDPParamV2) -> torch.Tensor:
    shape, dim = param.split.shape, param.split.dim
    values = rows.view(-1)[: param.split.numel]
    if not dim:
        return values.view(shape)
    return values.view(shape[dim], *shape[:dim], *shape[dim + 1 :]).movedim(0, dim).contiguous()
