"""Hands a sharded model's weights to an inference engine, a bucket at a time."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from hyper_parallel.checkpoint.model.names import check_is_model
from hyper_parallel.checkpoint.model.skeleton import skeleton, unwrapped
from hyper_parallel.integrations.common import rank_set_of
from hyper_parallel.integrations.whole_tensors import gather_whole, is_packed
from hyper_parallel.sharding import param_of, shards_on_all_ranks, states_touching
from hyper_parallel.torch_internals.modules import own_buffers, own_modules, own_parameters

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
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise ValueError(f"dtype must be a floating torch.dtype or None, not {dtype!r}.")
    action = f"calls whole_parameters(dtype={dtype}, merge_adapters={bool(merge_adapters)})"
    rank_set = rank_set_of(model).announce(action)
    with shards_on_all_ranks(model):
        entries = list(_entries(model, "", merge_adapters, set()))
    states = states_touching(model)
    units = (sum(p.split.numel * p.dtype.itemsize for p in s.hsdp_params) for s in states)
    for bucket in _buckets(entries, min(max(units, default=BUCKET_BYTES), BUCKET_BYTES)):
        rank_set.announce(action)  # another rank may have left the loop
        device = states[0].mesh_info.device if states else bucket[0].tensors[0].device
        yield from _gathered(bucket, dtype, device)


def _shard(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (param := param_of(tensor)) is None else param.sharded_param


def _entries(module: Any, prefix: str, merge: bool, seen: set[torch.Tensor]) -> Iterator[_Weights]:
    module, peft = unwrapped(module), sys.modules.get("peft") if merge else None
    if peft is not None and isinstance(module, peft.PeftModel):
        config = module.active_peft_config
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise ValueError(
                f"A {config.peft_type.value} adapter cannot be merged into the weights. Leave "
                "merge_adapters off."
            )
        module = unwrapped(module.get_base_model())
    if peft is not None and isinstance(module, _adapter_classes()):
        yield _Weights(prefix[:-1], list(map(_shard, module.parameters())), module)
        return
    for name, param in own_parameters(module).items():
        if param is not None and param not in seen:
            seen.add(param)
            yield _Weights(prefix + name, [_shard(param)])
    for name, child in own_modules(module).items():
        if child is not None:
            yield from _entries(child, f"{prefix}{name}.", merge, seen)


def _adapter_classes() -> tuple[type[Any], ...]:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    return BaseTunerLayer, AuxiliaryTrainingWrapper


def _buckets(entries: Sequence[_Weights], limit: int) -> Iterator[list[_Weights]]:
    bucket: list[_Weights] = []
    held = 0
    for entry in entries:
        size = sum(tensor.numel() * tensor.dtype.itemsize for tensor in entry.tensors)
        if bucket and held + size > limit:
            yield bucket
            bucket, held = [], 0
        bucket.append(entry)
        held += size
    if bucket:
        yield bucket


def _gathered(
    bucket: Sequence[_Weights], dtype: torch.dtype | None, device: torch.device
) -> Iterator[Named]:
    alone = {entry.tensors[0]: dtype for entry in bucket if entry.layer is None}
    # A layer is merged in its own dtypes, and on copies that no other name shares.
    to_merge = {tensor: None for entry in bucket if entry.layer for tensor in entry.tensors}
    wholes, operands = gather_whole(alone, device), gather_whole(to_merge, device)
    for name, tensors, layer in bucket:
        if layer is None:
            yield name, wholes.pop(tensors[0])
            continue
        for key, param in _merged(layer, operands, device).named_parameters(name):
            yield key, param.data.to(dtype) if param.is_floating_point() else param.data


def _merged(
    layer: nn.Module, wholes: Mapping[torch.Tensor, torch.Tensor], device: torch.device
) -> nn.Module:
    """peft does the arithmetic, on a copy of the layer, so every kind of adapter follows it."""
    from peft.tuners import lora

    plain: Any
    plain, copies = skeleton(layer)
    for original, copy in copies.items():
        for name, param in own_parameters(original).items():
            if param is not None:
                own_parameters(copy)[name] = nn.Parameter(wholes[_shard(param)].clone(), False)
        for name, buffer in own_buffers(original).items():
            own_buffers(copy)[name] = None if buffer is None else buffer.to(device, copy=True)
        if "merged_adapters" in vars(copy):
            vars(copy)["merged_adapters"] = list(vars(copy)["merged_adapters"])
    if isinstance(layer, lora.LoraLayer) and any(is_packed(_shard(p)) for p in layer.parameters()):
        plain.__class__, plain.fan_in_fan_out = lora.Linear, False  # its own would quantize again
    is_on = not plain.disable_adapters
    if hasattr(plain, "unload_and_optionally_merge_module"):
        return plain.unload_and_optionally_merge_module(is_on, safe_merge=False, adapter_names=None)
    if is_on and not set(plain.active_adapters) <= set(plain.merged_adapters):
        plain.merge()
    return plain.get_base_layer()
