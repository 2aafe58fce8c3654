"""Cuts and copies tensor subclasses that bring FSDP2's gather hooks, such as torchao's.

They implement few operators. Only those that FSDP2 itself uses can be relied on.
"""

from typing import Any

import torch

from hyper_parallel.layout.splits import Split
from hyper_parallel.torch_internals.dtensor import contiguous_strides


def has_hooks_and_parts(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "fsdp_pre_all_gather") and hasattr(tensor, "__tensor_flatten__")


def chunk_of(name: str, whole: torch.Tensor, split: Split, rank: int) -> torch.Tensor:
    """The shard of `whole` for `rank`. Every rank checks every chunk, so all raise or none."""
    refusal = ValueError(
        f"{name} is a {type(whole).__name__} of shape {tuple(whole.shape)}, which cannot be cut "
        f"into {split.world} shards along dimension {split.dim}. List it in ignored_params, or "
        "quantize it in blocks that the shards divide evenly."
    )
    try:
        chunks = list(torch.chunk(whole, split.world, split.dim))
        while len(chunks) < split.world:
            chunks.append(whole.narrow(split.dim, 0, 0))
    except (AssertionError, NotImplementedError) as error:
        raise refusal from error
    if any(chunk.shape != split.local_shape(index) for index, chunk in enumerate(chunks)):
        raise refusal
    return chunks[rank]


def copy_of(tensor: Any) -> torch.Tensor:
    """A contiguous copy, equal bit for bit. The `clone` of torchao's NF4 quantizes afresh."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.clone(memory_format=torch.contiguous_format)
    names, context = tensor.__tensor_flatten__()
    parts = {name: copy_of(getattr(tensor, name)) for name in names}
    strides = contiguous_strides(tensor.shape)
    try:
        return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, strides)
    except NotImplementedError:  # FSDP2 never calls it, so a subclass may leave it unfinished
        return tensor.clone(memory_format=torch.contiguous_format)
