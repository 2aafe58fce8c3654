"""What a process group can carry, and small exchanges that work on any backend."""

import pickle
import secrets
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.device.discovery import HOST, rank_device
from hyper_parallel.torch_internals.distributed import all_gather_flat, default_store

STAGING_BYTES = 64 << 20
"""The most device memory that host-resident state takes on its way through a collective."""


def _backends(group: dist.ProcessGroup | None) -> dict[str, str]:
    pairs = (entry.partition(":") for entry in dist.get_backend_config(group).split(","))
    return {device_type: backend for device_type, _, backend in pairs}


def backend_name(group: dist.ProcessGroup | None, device_type: str) -> str:
    backends = _backends(group)
    return backends.get(device_type) or next(iter(backends.values()))


def is_fake(group: dist.ProcessGroup | None) -> bool:
    """Whether this is torch's fake group, whose peers do not exist."""
    return backend_name(group, "cpu") == "fake"


def carrier(group: dist.ProcessGroup | None, device: torch.device = HOST) -> torch.device:
    """Where a tensor on `device` has to be for `group` to carry it."""
    backends = _backends(group)
    if device.type in backends:
        return device
    return rank_device("cpu" if "cpu" in backends else next(iter(backends)))


def broadcast_(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Overwrite a contiguous tensor with the group's first rank's, through bounded staging."""
    data = tensor.reshape(-1).view(torch.uint8)
    device = carrier(group, tensor.device)
    for start in range(0, data.numel(), STAGING_BYTES):
        piece = data[start : start + STAGING_BYTES]
        staged = piece.to(device)
        dist.broadcast(staged, group=group, group_src=0)
        if staged is not piece:
            piece.copy_(staged)
        del staged


def max_over(values: Sequence[int], groups: Sequence[dist.ProcessGroup | None]) -> list[int]:
    """Each value's maximum over all ranks of a mesh, given one group for each of its dimensions."""
    tensor = mine = torch.tensor(values, dtype=torch.int64, device=HOST)
    for group in groups:
        if not is_fake(group):
            tensor = tensor.to(carrier(group), non_blocking=tensor is mine)
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()


def private_store(groups: list[dist.ProcessGroup]) -> dist.Store:
    """Collective. The store outlives a restarted job, so this one needs a prefix to itself."""
    (nonce,) = max_over([secrets.randbits(62)], groups)
    return dist.PrefixStore(f"hyper_parallel/{nonce}", default_store())


def gather_objects(mine: Any, groups: Sequence[dist.ProcessGroup | None]) -> list[Any]:
    """Every rank's object, on every rank of a mesh. Unlike torch's, it needs no NumPy."""
    objects = [mine]
    for group in reversed(groups):
        size = dist.get_world_size(group)
        if is_fake(group):
            objects *= size
            continue
        payload = pickle.dumps(objects)
        (longest,) = max_over([len(payload)], [group])
        # Unpickling stops at the end of the object, so the padding needs no length.
        sent = torch.frombuffer(bytearray(payload.ljust(longest)), dtype=torch.uint8)
        received = bytearray(size * longest)
        staged = sent.new_empty(len(received), device=carrier(group))
        all_gather_flat(staged, sent.to(staged.device, non_blocking=True), group=group)
        torch.frombuffer(received, dtype=torch.uint8).copy_(staged)
        pieces = (received[rank * longest : (rank + 1) * longest] for rank in range(size))
        objects = [item for piece in pieces for item in pickle.loads(piece)]
    return objects
