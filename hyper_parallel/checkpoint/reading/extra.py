"""Reads `extra`. Its DTensors are sharded anew, as the parameters that they follow now are."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import Placement, Replicate, Shard

from hyper_parallel.checkpoint.format import values
from hyper_parallel.checkpoint.format.pieces import Reads
from hyper_parallel.checkpoint.format.store import Save
from hyper_parallel.checkpoint.model.stages import widest_mesh
from hyper_parallel.checkpoint.tensors.placement import storage_device
from hyper_parallel.checkpoint.warning import refuse_if_strict
from hyper_parallel.comm.regions import own_coordinate, region_at, region_of, sharded_like
from hyper_parallel.device.discovery import HOST, rank_device
from hyper_parallel.text import listing
from hyper_parallel.torch_internals.dtensor import make_spec, wrap


def plan_extra(
    save: Save, encoded: Any, tensors: Mapping[str, torch.Tensor], reads: Reads, strict: bool
) -> Any:
    """`tensors` are this rank's of the model. The result is whole once `reads` has run."""
    problems, strays = _follow_stages(encoded, save.copies(), tensors), []

    def fetch(reference: dict[str, Any]) -> torch.Tensor:
        stored, about = save.tensor(reference), reference.get("sharded")
        if about is None:
            return reads.new(stored)
        if (like := tensors.get(about["like"])) is not None:
            device = HOST if about["on_host"] else storage_device(like, HOST)
            return sharded_like(like, reads.new(stored, region_of(like), device))
        if about["like"] is not None:
            strays.append(about["like"])
        if (mesh := widest_mesh(tensors.values())) is None:
            return reads.new(stored)
        placements = _placements(about, tuple(mesh.shape))
        box = region_at(stored.shape, placements, mesh.shape, own_coordinate(mesh))
        device = HOST if about["on_host"] else rank_device(mesh.device_type)
        spec = make_spec(mesh, placements, stored.shape, stored.dtype)
        return wrap(reads.new(stored, box, device), spec)

    extra = values.decode(encoded, fetch)
    if strays:
        problems.append(f"extra holds copies of {listing(strays)}, which this rank no longer has")
    if problems:
        problem = (
            f"The stages have changed, and {' and '.join(problems)}. Copies follow their layers "
            "only in a dict of DTensors alone, at the same place in every rank's `extra`."
        )
        refuse_if_strict(problem, "each rank keeps what cannot follow", strict)
    return extra


def _follow_stages(
    encoded: Any, copies: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
) -> list[str]:
    """Leave each dict with the copies of this rank's parameters, whichever stage saved them.

    Returns what could not be put right.
    """
    problems, seen = [], set()
    for path, pairs in values.dicts_in(encoded):
        seen.add(path)
        before = {repr(key) for key, _ in pairs}
        pairs[:] = [p for p in pairs if (like := values.copy_of(p[1])) is None or like in tensors]
        keys = {repr(key) for key, _ in pairs}
        for key, item in copies.get(path, ()):
            if values.copy_of(item) in tensors and repr(key) not in keys:
                keys.add(repr(key))
                pairs.append([key, item])
        if keys == before or path not in copies:  # then no other stage saved a part of it
            continue
        if not pairs:
            problems.append(f"extra{path} is now empty")
        elif any(_is_plain_tensor(item) for _, item in pairs):
            problems.append(f"the plain tensors in extra{path} are those that this rank saved")
    for path in copies.keys() - seen:
        if any(values.copy_of(item) in tensors for _, item in copies[path]):
            problems.append(f"this rank saved no extra{path}")
    return problems


def _is_plain_tensor(encoded: Any) -> bool:
    return values.tensor_about(encoded) is not None and values.copy_of(encoded) is None


def _placements(about: Mapping[str, Any], mesh_shape: tuple[int, ...]) -> list[Placement]:
    dims = about["dims"]
    if tuple(about["mesh"]) != mesh_shape:
        dims = [None] * (len(mesh_shape) - 1) + [next((d for d in dims if d is not None), None)]
    return [Replicate() if dim is None else Shard(dim) for dim in dims]
