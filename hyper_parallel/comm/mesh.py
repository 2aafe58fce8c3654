"""A device mesh, seen as the groups that data parallelism talks on."""

import weakref
from functools import cached_property

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.comm.direct import transport_for
from hyper_parallel.comm.order import order_of
from hyper_parallel.comm.transport import Transport
from hyper_parallel.device.discovery import current_device

_subgroups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, dist.ProcessGroup]]
_subgroups = weakref.WeakKeyDictionary()


class DataParallel:
    """Shards along `shard_dim` of `mesh`, if there is one, and replicates along the others."""

    def __init__(self, mesh: DeviceMesh, shard_dim: int | None) -> None:
        self.mesh, self.shard_dim = mesh, shard_dim
        self.device = current_device(mesh.device_type)
        self.groups = mesh.get_all_groups()
        self.order = order_of(self.groups, self.device)
        self.size = mesh.size()
        wide = {
            dim: transport_for(group, self.device)
            for dim, group in enumerate(self.groups)
            if group.size() > 1
        }
        self.shards = None if shard_dim is None else wide.pop(shard_dim, None)
        """`None` where each rank's shard is the whole."""
        self.replicas = list(reversed(wide.values()))
        """The fastest link first."""
        self.shard_rank = self.shards.rank if self.shards else 0
        self.shard_count = self.shards.size if self.shards else 1
        self.key = (self.order, shard_dim)

    def connect(self) -> None:
        """Collective."""
        for transport in filter(None, (self.shards, *self.replicas)):
            transport.connect()

    @cached_property
    def unsharded(self) -> "DataParallel":
        return DataParallel(self.mesh, None)

    def neighbours(self, count: int) -> Transport:
        """A group of its own over this rank's run of `count` consecutive shards. Collective."""
        assert self.shards is not None
        group, first = self.shards.group, self.shard_rank // count * count
        made = _subgroups.setdefault(group, {})
        if count not in made:
            ranks = dist.get_process_group_ranks(group)[first : first + count]
            backend = dist.get_backend(group)
            made[count] = dist.new_group(
                ranks,
                backend=None if backend == dist.Backend.UNDEFINED else backend,
                use_local_synchronization=True,
            )
            transport_for(made[count], self.device).connect()
        return transport_for(made[count], self.device)
