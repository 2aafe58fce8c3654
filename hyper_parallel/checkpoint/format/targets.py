"""Matches a stored tensor with the memory of a model's own, which may be inside a subclass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hyper_parallel.checkpoint.format.pieces import StoredTensor
from hyper_parallel.checkpoint.tensors import subclasses
from hyper_parallel.comm.regions import region_of


class Target(NamedTuple):
    """A dense tensor, and the box of a stored one that belongs in it."""

    source: StoredTensor
    tensor: torch.Tensor
    start: Sequence[int]


def targets_in(name: str, tensor: torch.Tensor, stored: StoredTensor) -> list[Target]:
    box, local = region_of(tensor), subclasses.local_values(tensor)
    if not subclasses.wraps_others(local):
        return [Target(stored, local, box.offsets)]
    if not box.numel:
        return []
    kind, (inner, context) = subclasses.class_name(local), subclasses.flattened(local)
    piece = stored.subclass_at(box)
    if piece is None or piece.class_name != kind or _forms(piece.inner) != _forms(inner):
        raise ValueError(
            f"{name} is a {kind} in the model, which cannot be resharded or converted. It loads "
            "only from a save of that class, with the same settings and sharding. Load other "
            "weights before converting the model."
        )
    saved, own = map(subclasses.without_place, (piece.settings or "", repr(context)))
    if saved != own:
        raise ValueError(
            f"{name} was saved as a {kind} with the settings {saved}, but the model's has {own}. "
            "Convert the model with the settings that it was saved with."
        )
    return [each for n, t in inner.items() for each in targets_in(f"{name}.{n}", t, piece.inner[n])]


def _forms(tensors: dict[str, torch.Tensor] | dict[str, StoredTensor]) -> object:
    return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
