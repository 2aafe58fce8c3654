"""Hands a sharded model's weights to an inference engine, a bucket at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from hyper_parallel.checkpoint.export import check_dtype
from hyper_parallel.checkpoint.huggingface.hub_files import batches, bytes_of
from hyper_parallel.checkpoint.model import adapters
from hyper_parallel.checkpoint.model.names import check_is_model
from hyper_parallel.checkpoint.model.skeleton import unwrapped
from hyper_parallel.integrations.common import rank_set_of
from hyper_parallel.integrations.whole_tensors import gather_whole
from hyper_parallel.sharding import param_of, shards_on_all_ranks, states_touching
from hyper_parallel.torch_internals.modules import own_modules, own_parameters

BUCKET_BYTES = 128 << 20
"""A bucket holds at most this, and no more than the largest unit, unless one tensor is larger."""

Named = tuple[str, torch.Tensor]


class _Weights(NamedTuple):
    """One parameter, or a layer of peft's with all of its own."""

    name: str
    tensors: Sequence[torch.Tensor]
    layer: nn.Module | None = None


@torch.no_grad()
def whole_parameters(
    model: nn.Module, *, dtype: torch.dtype | None = None, merge_adapters: bool = False
) -> Iterator[Named]:
    """Yield each parameter's name and a whole copy of it, on the device that the model computes on.

    All ranks of the model's mesh must iterate alike. The model does not change, and may be
    offloaded. Only one bucket is gathered at a time, but a tensor that is kept stays valid.

    Args:
        model: The model. Names are its own, without what compiling and checkpointing add. A tied
            weight comes once, and a 4-bit one comes dequantized.
        dtype: What floating tensors are cast to. By default, each keeps its shard's.
        merge_adapters: Yield the parameters that peft's `merge_and_unload` would leave, under the
            base model's names.
    """
    check_is_model(model)
    check_dtype(dtype)
    action = f"calls whole_parameters(dtype={dtype}, merge_adapters={bool(merge_adapters)})"
    rank_set = rank_set_of(model).announce(action)
    with shards_on_all_ranks(model):
        entries = {entry.name: entry for entry in _entries(model, "", merge_adapters, set())}
    states = states_touching(model)
    units = (sum(p.split.numel * p.dtype.itemsize for p in s.hsdp_params) for s in states)
    limit = min(max(units, default=BUCKET_BYTES), BUCKET_BYTES)
    for batch in filter(None, batches(entries, limit, lambda e: sum(map(bytes_of, e.tensors)))):
        bucket = list(batch.values())
        rank_set.announce(action)  # another rank may have left the loop
        device = states[0].mesh_info.device if states else bucket[0].tensors[0].device
        yield from _gathered(bucket, dtype, device)


def _shard(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (param := param_of(tensor)) is None else param.sharded_param


def _entries(module: Any, prefix: str, merge: bool, seen: set[torch.Tensor]) -> Iterator[_Weights]:
    module = adapters.mergeable(module) if merge else unwrapped(module)
    if merge and adapters.is_adapted_layer(module):
        yield _Weights(prefix[:-1], list(map(_shard, module.parameters())), module)
        return
    for name, param in own_parameters(module).items():
        if param is not None and param not in seen:
            seen.add(param)
            yield _Weights(prefix + name, [_shard(param)])
    for name, child in own_modules(module).items():
        if child is not None:
            yield from _entries(child, f"{prefix}{name}.", merge, seen)


def _gathered(
    bucket: Sequence[_Weights], dtype: torch.dtype | None, device: torch.device
) -> Iterator[Named]:
    alone = {entry.tensors[0]: dtype for entry in bucket if entry.layer is None}
    # A layer is merged in its own dtypes, and on copies that no other name shares.
    to_merge = {tensor: None for entry in bucket if entry.layer for tensor in entry.tensors}
    wholes, operands = gather_whole(alone, device), gather_whole(to_merge, device)

    def value_of(_: str, tensor: torch.Tensor) -> torch.Tensor:
        return operands.get(_shard(tensor), tensor).to(device, copy=True)

    for name, tensors, layer in bucket:
        if layer is None:
            yield name, wholes.pop(tensors[0])
            continue
        for key, param in adapters.merged(layer, value_of).named_parameters(name):
            yield key, param.data.to(dtype) if param.is_floating_point() else param.data
