"""Buffers that no file holds, such as rotary tables, in a model that was built on meta."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from hyper_parallel.checkpoint.huggingface.transformers_models import (
    initialised,
    is_transformers_model,
)
from hyper_parallel.checkpoint.model.skeleton import skeleton
from hyper_parallel.comm.regions import region_of
from hyper_parallel.device.discovery import HOST, rank_device
from hyper_parallel.sharding import blank_buffers
from hyper_parallel.torch_internals.checkpoint import non_persistent_buffer_names, own_tensors
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.tensors import version_of

Place = tuple[nn.Module, str]


def recompute_buffers(model: nn.Module) -> dict[Place, torch.Tensor]:
    """Values for the non-persistent buffers that need them. The model is not changed.

    They need them if they are on meta, or `to_empty` has left them. Only a sharded model tells
    that, so a transformers model's are also compared with those that it starts with.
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
        if place in empty or (from_transformers and not isinstance(getattr(*place), DTensor))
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
        elif place in empty or _is_uninitialised(held := current.to(HOST), value):
            computed[place] = value
        elif not (_is_rescaled(held, value) or current.is_inference() or version_of(current)):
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


def _is_uninitialised(current: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether it has what no program would put there: only zeros, NaNs, or stray small bits."""
    if not current.any():
        return True
    if not current.is_floating_point():
        return False
    size, usual = current.double().abs(), value.to(current.dtype) == current
    return bool(((size.isnan() | ((size > 0) & (size < 1e-35))) & ~usual).any())


def _is_rescaled(current: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether each element is near its first value, as in a table that was rounded or stretched."""
    if not value.is_floating_point():
        return torch.equal(current, value.to(current.dtype))
    ratio = current.double() / value.double()
    is_same = torch.isclose(current.double(), value.double(), rtol=2**-7, atol=1e-7)
    return bool((is_same | (ratio.log2().abs() <= 12)).all())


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
        buffer = getattr(*place)
        local_or_self(buffer).copy_(region_of(buffer).of(value))
