"""Buffers that no file holds, such as rotary tables, in a model that was built on meta."""

import weakref

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from hyper_parallel.checkpoint.huggingface.transformers_models import (
    has_had_values,
    initialised,
    is_transformers_model,
)
from hyper_parallel.checkpoint.model.skeleton import skeleton
from hyper_parallel.comm.regions import region_of
from hyper_parallel.device.discovery import HOST, rank_device
from hyper_parallel.sharding import blank_buffers, is_watched
from hyper_parallel.torch_internals.checkpoint import non_persistent_buffer_names, own_tensors
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.tensors import version_of

Place = tuple[nn.Module, str]
_filled: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The modules whose buffers a load has recomputed."""


def recompute_buffers(model: nn.Module) -> dict[Place, torch.Tensor]:
    """Values for the non-persistent buffers that need them. The model is not changed.

    They need them if they are on meta, or `to_empty` has left them. Only a sharded model tells
    that. A transformers model's table that nobody has seen being written is kept or recomputed if
    its history and its values agree on which is right, and is otherwise an error.
    """
    from_transformers = any(map(is_transformers_model, model.modules()))
    blank = set(blank_buffers(model))
    every = {
        (module, name): f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name in sorted(non_persistent_buffer_names(module))
        if own_tensors(module)[1].get(name) is not None
    }
    empty = {place for place, name in every.items() if getattr(*place).is_meta or name in blank}
    wanted = {
        place: name
        for place, name in every.items()
        if place in empty or (from_transformers and not _is_known_to_have_values(place))
    }
    if not wanted:
        return {}
    # What comes out the same from two different beginnings was really written.
    first, second = (_initialise(model, list(wanted), fill, bool(empty)) for fill in (0, 1))
    computed, lost, changed = {}, [], []
    for place, name in wanted.items():
        value, current = first[place], getattr(*place)
        if value.is_meta or value.shape != current.shape or not torch.equal(value, second[place]):
            lost += [name] if place in empty else []
        elif place in empty:
            computed[place] = value
        elif not _is_rounded(held := current.to(HOST), value):
            had_values = has_had_values(place[0]) or place[0] in _filled
            if _has_stray_bits(held, value) or not (had_values or held.any()):
                computed[place] = value
            elif not (had_values and _is_rescaled(held, value)):
                changed.append(name)
    if lost:
        raise ValueError(
            "These buffers have had no values since they were built on the meta device, and no "
            f"checkpoint holds them: {', '.join(lost)}. Give them values before loading, fill them "
            "in their module's reset_parameters(), or register them with persistent=True."
        )
    if changed:
        raise ValueError(
            f"Cannot tell whether you set {', '.join(changed)}, or to_empty() left them without "
            "values. Leave to_empty() out, or call it after fully_shard. Set values of your own "
            "in place, or after the load."
        )
    return computed


def _is_known_to_have_values(place: Place) -> bool:
    """For a buffer that is not blank: whether it is sharded, written, or seen to be filled."""
    buffer = getattr(*place)
    if isinstance(buffer, DTensor) or buffer.is_inference():
        return True
    return version_of(buffer) > 0 or is_watched(*place)


def _has_stray_bits(current: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether it has what no model can compute with: NaNs, or numbers that all but underflow."""
    if not current.is_floating_point():
        return False
    size, usual = current.double().abs(), value.to(current.dtype) == current
    return bool(((size.isnan() | ((size > 0) & (size < 1e-35))) & ~usual).any())


def _is_rounded(current: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether it is `value`, which may have been through a narrower dtype."""
    rtol = 2**-7 * value.is_floating_point()
    return torch.allclose(current.double(), value.double(), rtol=rtol, atol=1e-7)


def _is_rescaled(current: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether each element is near its first value, as in a table that was stretched."""
    is_near = (current == value) | ((current.double() / value.double()).log2().abs() <= 12)
    return value.is_floating_point() and bool(is_near.all())


def _initialise(
    model: nn.Module, places: list[Place], fill: int, may_reset: bool
) -> dict[Place, torch.Tensor]:
    root, copies = skeleton(model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(fill)  # random values cannot be recomputed
        values = initialised(root, [(copies[m], name) for m, name in places], fill, may_reset)
    return dict(zip(places, values, strict=True))


@torch.no_grad()
def place_buffers(model: nn.Module, computed: dict[Place, torch.Tensor]) -> None:
    """Give every meta buffer storage where the model computes, and fill in `computed`."""
    params = list(model.parameters())
    meshes = (rank_device(p.device_mesh.device_type) for p in params if isinstance(p, DTensor))
    device = next(meshes, None) or next((p.device for p in params if not p.is_meta), HOST)
    made: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        buffers = own_tensors(module)[1]
        for name, buffer in buffers.items():
            if buffer is not None and buffer.is_meta:
                if buffer not in made:
                    made[buffer] = torch.empty_like(buffer, device=device)
                buffers[name] = made[buffer]
    for place, value in computed.items():
        _filled.add(place[0])
        buffer = getattr(*place)
        local_or_self(buffer).copy_(region_of(buffer).of(value))
