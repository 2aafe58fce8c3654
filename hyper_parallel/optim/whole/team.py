"""The ranks of one mesh, which share the work on an optimizer's tensors."""

import functools
import itertools
import math
import secrets
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor

from hyper_parallel.comm.agreement import RankSet, check_same, raise_on_all_ranks
from hyper_parallel.comm.groups import max_over
from hyper_parallel.comm.order import explaining_divergence
from hyper_parallel.comm.regions import Region, region_at
from hyper_parallel.layout.owners import choose_owners, cost_of, plan_buckets
from hyper_parallel.optim.whole.route import Cargo, Route
from hyper_parallel.optim.whole.transit import Errand, carry
from hyper_parallel.torch_internals.dtensor import local_or_self


def mesh_of(tensor: Tensor) -> DeviceMesh | None:
    return tensor.device_mesh if isinstance(tensor, DTensor) else None


def cargo_like(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Cargo:
    placements = tuple(tensor.placements) if isinstance(tensor, DTensor) else ()
    return Cargo(tuple(tensor.shape), placements, dtype, device)


class Team:
    """Making one is collective. A plain tensor has no mesh: its team is this rank alone.

    An owner is a position in the flattened mesh. Positions follow the ranks in the mesh's groups,
    as our shards do.
    """

    def __init__(self, params: Sequence[Tensor], user: str) -> None:
        self.mesh = mesh_of(params[0])
        self.groups = [] if self.mesh is None else self.mesh.get_all_groups()
        self._shape = [group.size() for group in self.groups]
        self._me = tuple(group.rank() for group in self.groups)
        self._coordinates = list(itertools.product(*map(range, self._shape)))
        self.position = self._coordinates.index(self._me)
        self._ranks = RankSet.holding(params)
        self._last_plan: tuple[Any, list[Route], int] | None = None
        self._nonce = 0
        if len(self._coordinates) > 1:
            self._ranks.announce(f"first uses {user}")
            self._check(params, user)
            # Tells this optimizer from another with the same shapes, such as another stage's.
            (self._nonce,) = max_over([secrets.randbits(62)], self.groups)

    def _check(self, params: Sequence[Tensor], user: str) -> None:
        facts = [f"a parameter of shape {tuple(p.shape)} ({p.dtype})" for p in params]
        check_same(facts, self.groups, hint=f"All ranks must give {user} the same parameters.")
        with raise_on_all_ranks(self.groups):
            for param, fact in zip(params, facts, strict=True):
                shard = local_or_self(param)
                expected = self.region(cargo_like(param, param.dtype, shard.device)).sizes
                if shard.shape != expected:
                    raise ValueError(
                        f"{user} cannot put together {fact}: its shard has shape "
                        f"{tuple(shard.shape)}, but its placements imply {expected}."
                    )

    def region(self, cargo: Cargo) -> Region:
        """This rank's part of it."""
        return region_at(cargo.shape, cargo.placements, self._shape, self._me)

    def choose_owners(self, cargo: Sequence[Cargo], known: Sequence[int | None]) -> list[int]:
        costs, kinds = [cost_of(each.shape) for each in cargo], [each.kind for each in cargo]
        return choose_owners(costs, kinds, len(self._coordinates), known)

    def announce(self, action: str, detail: object = None) -> None:
        """Ranks must also agree on `detail`, which an error does not show."""
        if len(self._coordinates) > 1:
            self._ranks.announce(f"{action}\0{self._nonce} {detail}")

    def prepare(
        self, action: str, cargo: dict[int, Cargo], owners: Sequence[int] | None = None
    ) -> Callable[[Errand], None]:
        """Collective. Once the ranks agree on what travels, returns the call that sends it.

        Without `owners`, any will do.
        """
        request = list(cargo.items()), owners
        if self._last_plan is None or self._last_plan[0] != request:
            owners = owners or self.choose_owners([*cargo.values()], [None] * len(cargo))
            forms = [(each[:3], each.device.type) for each in cargo.values()]
            digest = zlib.crc32(repr((list(cargo), forms, owners)).encode())
            self._last_plan = request, self._plan(cargo, owners), digest
        _, routes, digest = self._last_plan
        self.announce(action, digest)
        return explaining_divergence()(functools.partial(carry, routes, self.groups))

    def _plan(self, cargo: dict[int, Cargo], owners: Sequence[int]) -> list[Route]:
        owner_of = dict(zip(cargo, owners, strict=True))
        by_kind: dict[Hashable, list[int]] = defaultdict(list)
        for number, each in cargo.items():
            by_kind[each.kind].append(number)
        routes = []
        for numbers in by_kind.values():
            costs = [cost_of(cargo[n].shape) for n in numbers]
            nbytes = [math.prod(cargo[n].shape) * cargo[n].dtype.itemsize for n in numbers]
            for bucket in plan_buckets(costs, nbytes, [owner_of[n] for n in numbers]):
                chosen = {numbers[index]: cargo[numbers[index]] for index in bucket}
                places = {number: self._coordinates[owner_of[number]] for number in chosen}
                routes.append(Route(chosen, places, self._shape, self._me))
        return routes


class Teams:
    """One optimizer's, for each mesh that its parameters are on."""

    def __init__(self, user: str) -> None:
        self._user = user
        self._teams: dict[DeviceMesh | None, Team] = {}

    def of(self, params: Sequence[Tensor]) -> Iterator[tuple[Team, list[int]]]:
        """Collective. Each team, with the positions of its parameters. Repeats are left out."""
        by_mesh: dict[DeviceMesh | None, dict[int, int]] = defaultdict(dict)
        for position, param in enumerate(params):
            by_mesh[mesh_of(param)].setdefault(id(param), position)
        for mesh, positions in by_mesh.items():
            if mesh not in self._teams:
                self._teams[mesh] = Team([params[each] for each in positions.values()], self._user)
            yield self._teams[mesh], list(positions.values())
