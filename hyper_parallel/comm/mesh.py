"""A device mesh, seen as the groups that data parallelism talks on."""

from functools import cached_property
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.comm.groups import state_of
from hyper_parallel.comm.order import order_of
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.regions import check_can_shard
from hyper_parallel.comm.shared.transport import SharedTransport
from hyper_parallel.comm.transport import Transport
from hyper_parallel.device.discovery import claim_device
from hyper_parallel.torch_internals.distributed import new_groups_split_the_world, timeout_of


def transport_for(group: dist.ProcessGroup, device: torch.device) -> Transport:
    """The fastest way for `group` to gather and sum buffers on `device`."""
    standard = Transport(group, device)
    return SharedTransport(group, device) if standard.capabilities.direct_exchange else standard


class MeshInfo:
    """Shards along `shard_dim` of `mesh`, if there is one, and replicates along the others."""

    def __init__(
        self, mesh: DeviceMesh, shard_dim: int | None, replicas: dist.ProcessGroup | None = None
    ) -> None:
        """`replicas` spans all the other dimensions, so that one all-reduce serves for them."""
        if shard_dim is not None:
            check_can_shard(mesh, shard_dim)
        self.mesh, self.shard_dim = mesh, shard_dim
        self.device = claim_device(mesh.device_type)
        self.ranks = RankSet.of_mesh(mesh)
        self.order = order_of(self.ranks.groups, self.device)
        self.size = mesh.size()
        wide = {
            dim: transport_for(group, self.device)
            for dim, group in enumerate(self.ranks.groups)
            if group.size() > 1
        }
        self.shards = None if shard_dim is None else wide.pop(shard_dim, None)
        """`None` where each rank's shard is the whole."""
        self.replicas = list(reversed(wide.values()))
        """The fastest link first."""
        if replicas is not None and len(self.replicas) > 1:
            self.replicas = [transport_for(replicas, self.device)]
            self.order.add_group(replicas)
        self.shard_rank = self.shards.rank if self.shards else 0
        self.shard_count = self.shards.size if self.shards else 1
        self.key = (self.order, shard_dim)

    def connect(self) -> None:
        """Make the connections that the transports need. Collective."""
        for transport in filter(None, (self.shards, *self.replicas)):
            transport.connect()

    @cached_property
    def unsharded(self) -> "MeshInfo":
        return MeshInfo(self.mesh, None)

    def make_subgroup(self, count: int) -> None:
        """Make groups of `count` shards. Collective, the first time, with no work in flight."""
        assert self.shards is not None
        made = state_of(self.shards.group).subgroups
        if count not in made:
            made[count] = _split(self.shards.group, count, self.device)
            transport_for(made[count], self.device).connect()
        self.order.add_group(made[count])

    def subgroup(self, count: int) -> Transport:
        """The group that `make_subgroup` made over this rank's run of `count` shards."""
        assert self.shards is not None
        return transport_for(state_of(self.shards.group).subgroups[count], self.device)


def _split(parent: dist.ProcessGroup, count: int, device: torch.device) -> dist.ProcessGroup:
    """This rank's run of `count` ranks of `parent`, as a group. No other rank takes part."""
    runs = [list(range(first, first + count)) for first in range(0, parent.size(), count)]
    timeout = timeout_of(parent, device)
    if device.type != "cpu":
        torch.accelerator.synchronize(device)  # NCCL may deadlock if it connects beside other work
    if new_groups_split_the_world(parent, device):
        return cast(dist.ProcessGroup, dist.split_group(parent, runs, timeout))
    members, backend = dist.get_process_group_ranks(parent), dist.get_backend(parent)
    return dist.new_group(
        [members[rank] for rank in runs[parent.rank() // count]],
        timeout,
        backend=None if backend == dist.Backend.UNDEFINED else backend,
        use_local_synchronization=True,
    )
