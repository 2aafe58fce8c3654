"""Shares the work on an optimizer's tensors among the ranks of their meshes."""

import functools
import itertools
import math
import secrets
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor

from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.whole.owners import OwnerTask, Route, WholeSpec, plan_routes, run_on_owners
from hyper_parallel.layout.owners import choose_owners, cost_of
from hyper_parallel.torch_internals.dtensor import local_or_self


def mesh_of(tensor: Tensor) -> DeviceMesh | None:
    return tensor.device_mesh if isinstance(tensor, DTensor) else None


class Dispatcher:
    """Sends one optimizer's tensors on one mesh to their owners. Making one is collective.

    An owner is a position in the flattened mesh. Positions follow the ranks in the mesh's groups,
    as our shards do. A plain tensor has no mesh, and this rank is its owner.
    """

    def __init__(self, params: Sequence[Tensor], optimizer_name: str) -> None:
        self.ranks = ranks = RankSet.of_mesh(mesh_of(params[0]))
        self.position = list(itertools.product(*map(range, ranks.shape))).index(ranks.coordinate)
        self._callers = RankSet.holding(params)
        self._last_plan: tuple[Any, list[Route], int] | None = None
        self._nonce = 0
        if not ranks.is_alone:
            self._callers.announce(f"first uses {optimizer_name}")
            self._check(params, optimizer_name)
            # Tells this optimizer from another with the same shapes, such as another stage's.
            (self._nonce,) = ranks.max([secrets.randbits(62)])

    def _check(self, params: Sequence[Tensor], name: str) -> None:
        facts = [f"a parameter of shape {tuple(p.shape)} ({p.dtype})" for p in params]
        self.ranks.check_same(facts, hint=f"All ranks must give {name} the same parameters.")
        with self.ranks.raising_together():
            for param, fact in zip(params, facts, strict=True):
                shard = local_or_self(param)
                expected = WholeSpec.like(param).region(self.ranks).sizes
                if shard.shape != expected:
                    raise ValueError(
                        f"{name} cannot put together {fact}: its shard has shape "
                        f"{tuple(shard.shape)}, but its placements imply {expected}."
                    )

    def choose_owners(self, specs: Sequence[WholeSpec], known: Sequence[int | None]) -> list[int]:
        """An owner for each tensor, which balances the work. Those that are `known` stay."""
        costs, kinds = [cost_of(each.shape) for each in specs], [each.kind for each in specs]
        return choose_owners(costs, kinds, math.prod(self.ranks.shape), known)

    def announce(self, action: str, detail: object = None) -> None:
        """Begin a collective call. Ranks must also agree on `detail`, which no error shows."""
        if not self.ranks.is_alone:
            self._callers.announce(f"{action}\0{self._nonce} {detail}")

    def prepare(
        self, action: str, specs: dict[int, WholeSpec], owners: Sequence[int] | None = None
    ) -> Callable[[OwnerTask], None]:
        """Agree with the other ranks on what travels, and return the call that sends it.

        Without `owners`, any will do.
        """
        request = list(specs.items()), owners
        if self._last_plan is None or self._last_plan[0] != request:
            owners = owners or self.choose_owners([*specs.values()], [None] * len(specs))
            forms = [(each[:3], each.device.type) for each in specs.values()]
            digest = zlib.crc32(repr((list(specs), forms, owners)).encode())
            self._last_plan = request, plan_routes(specs, owners, self.ranks), digest
        _, routes, digest = self._last_plan
        self.announce(action, digest)
        return self.ranks.explaining_divergence()(functools.partial(run_on_owners, routes))


class Dispatchers:
    """One optimizer's dispatcher for each mesh that its parameters are on, made on first use."""

    def __init__(self, optimizer_name: str) -> None:
        self._name = optimizer_name
        self._by_mesh: dict[DeviceMesh | None, Dispatcher] = {}

    def of(self, params: Sequence[Tensor]) -> Iterator[tuple[Dispatcher, list[int]]]:
        """Each dispatcher, with the positions of its parameters, less repeats. Collective."""
        by_mesh: dict[DeviceMesh | None, dict[int, int]] = defaultdict(dict)
        for position, param in enumerate(params):
            by_mesh[mesh_of(param)].setdefault(id(param), position)
        for mesh, positions in by_mesh.items():
            if mesh not in self._by_mesh:
                self._by_mesh[mesh] = Dispatcher(
                    [params[n] for n in positions.values()], self._name
                )
            yield self._by_mesh[mesh], list(positions.values())
