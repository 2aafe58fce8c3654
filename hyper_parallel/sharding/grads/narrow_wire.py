"""An fp32 reduction of 16-bit gradients, in half the bytes: exchange them, then sum locally."""

import os
import socket

import torch
import torch.distributed as dist

from hyper_parallel.comm.groups import backend_name, state_of
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.layout.sending import narrow_wire_wins

SWITCH = "HYPER_PARALLEL_NARROW_WIRE"


def choose(group: dist.ProcessGroup, device: torch.device) -> None:
    """Decide whether `group` uses the narrow wire, from its nodes and the environment.

    The first time, all its ranks must call it.
    """
    if state_of(group).narrow_wire is not None or backend_name(group, device.type) == "gloo":
        return
    # One machine may stand in for several nodes, which torchrun's count then tells apart.
    mine = socket.gethostname(), int(os.environ.get("LOCAL_WORLD_SIZE") or dist.get_world_size())
    places, switches = zip(
        *RankSet([group]).gather_objects((mine, os.environ.get(SWITCH, ""))), strict=True
    )
    if unknown := set(switches) - {"", "0", "1"}:
        raise ValueError(f"{SWITCH} is {min(unknown)!r}. Set it to 0 or 1, or leave it unset.")
    ranks = dist.get_process_group_ranks(group)
    nodes = {(host, rank // local) for rank, (host, local) in zip(ranks, places, strict=True)}
    wanted = "1" in switches or narrow_wire_wins(len(ranks), len(nodes))
    state_of(group).narrow_wire = wanted and "0" not in switches


def is_chosen(group: dist.ProcessGroup) -> bool:
    return bool(state_of(group).narrow_wire)
