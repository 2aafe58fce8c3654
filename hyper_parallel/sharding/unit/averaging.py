"""Makes sure that whatever trains is averaged once, or was declared as not to be."""

import gc
import re
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.comm.ranks import Difference, RankSet, tensor_digest
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.torch_internals.modules import own_parameters

_PIPELINE_NAMES = re.compile(r"\bpp\b|pp_|_pp|pipe|stage", re.IGNORECASE)
_listings: "weakref.WeakSet[Listing]" = weakref.WeakSet()


def _live_modules() -> list[nn.Module]:
    """Every module in the process. It is slow, but nothing else leads from a tensor to them."""
    return [
        each
        for each in gc.get_objects()
        if issubclass(type(each), nn.Module) and "_modules" in vars(each)
    ]


class Listing:
    """The parameters that one argument of `fully_shard` lists.

    The same list is often given to every unit, so it need only match in one of them.
    """

    def __init__(self, argument: str, listed: Collection[torch.Tensor], matches: bool) -> None:
        self.argument, self._matches = argument, matches
        self._unmatched = [] if matches else list(listed)
        # Ignored ones stay in the model, where a weak reference would stop `Module.to` swapping
        # them. The others are replaced by shards, and must be free to go.
        table = dict if argument == "ignored_params" else weakref.WeakValueDictionary
        self._ids: Mapping[int, torch.Tensor] = table({id(each): each for each in listed})
        alike = [o for o in _listings if o.argument == argument and o._lists_any(self._ids)]
        for other in alike:
            other._settle(matches)
        if any(other._matches for other in alike):
            self._settle(True)
        _listings.add(self)

    def _lists_any(self, ids: Iterable[int]) -> bool:
        return any(each in self._ids for each in ids)

    def _settle(self, matches: bool) -> None:
        """Record that the list has matched in some unit, if it has."""
        if matches:
            self._matches, self._unmatched = True, []

    def declares(self, tensor: torch.Tensor) -> bool:
        """Whether the user has said that we are not to average `tensor`."""
        return self.argument == "ignored_params" and id(tensor) in self._ids

    def problem(self, unit: str, *, after_backward: bool) -> str | None:
        """An error message if the list matches no parameter, or else `None`.

        `ignored_params` may also declare parameters that train beside the sharded model.
        """
        if self._matches:
            return None
        if self.argument == "ignored_params":
            if after_backward:
                is_used = any(t.grad is not None or not t.requires_grad for t in self._unmatched)
            else:
                held = {id(t) for m in _live_modules() for t in own_parameters(m).values()}
                is_used = self._lists_any(held)
            if is_used:
                return None
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in self._unmatched[:4])
        return (
            f"{self.argument} of {unit} matches none of the model's parameters (it lists tensors "
            f"of shape {shapes}). List the model's own, as they are when fully_shard is called."
        )


def unaveraged(tensors: Sequence[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
    """Those of `tensors`, which no unit has, that are neither ignored nor under DDP, with names."""
    undeclared = {id(t) for t in tensors if not any(each.declares(t) for each in _listings)}
    if not undeclared:
        return []
    names: dict[int, str] = {}
    for module in _live_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            undeclared -= set(map(id, module.parameters()))
        else:
            for name, tensor in module.named_parameters():
                if id(tensor) in undeclared and len(name) > len(names.get(id(tensor), "")):
                    names[id(tensor)] = name
    return [
        (names.get(id(tensor), f"A tensor of shape {tuple(tensor.shape)}"), tensor)
        for tensor in tensors
        if id(tensor) in undeclared
    ]


def check_gradients_agree(named: Sequence[tuple[str, torch.Tensor]], ranks: RankSet) -> None:
    """Raise unless all ranks have the same gradient for each of these tensors. Collective."""
    ranks.announce("steps a parameter that is in no unit, and not in ignored_params")
    facts = [
        f"{at} {t.grad is not None and tensor_digest(t.grad)}" for at, (_, t) in enumerate(named)
    ]
    with ranks.explaining_divergence():
        found = ranks.compare(facts)
    if isinstance(found, Difference):
        index = min(int((found.fact or found.other_fact or "").split()[0]), len(named) - 1)
        raise RuntimeError(
            f"{named[index][0]} trains beside a sharded model, but nothing averages its gradient, "
            f"which differs between ranks {found.rank} and {found.other_rank}. Call fully_shard on "
            "its module, or on one around it. If it is meant to differ, list it in ignored_params."
        )


def has_unaveraged_dims(param: HSDPParamV2) -> bool:
    """Whether the parameter lies on a mesh with more dimensions than the data-parallel ones."""
    spec = param.sharding_spec
    return bool(spec.undeclared_dims) or spec.is_model_parallel


def replica_problem(params: Sequence[HSDPParamV2]) -> str | None:
    """An error message if copies that nothing averages differ, or else `None`. Collective.

    They lie along the mesh dimensions that are not data parallel.
    """
    by_dim: dict[tuple[DeviceMesh, int], list[HSDPParamV2]] = {}
    for param in params:
        spec, own = param.sharding_spec, param.mesh_info.mesh.ndim
        if type(param.local) is not torch.Tensor:
            continue
        for dim in range(own, spec.mesh.ndim):
            if spec.placements[dim].is_replicate():
                by_dim.setdefault((spec.mesh, dim), []).append(param)
        for mesh, dim in spec.undeclared_dims:
            if not _PIPELINE_NAMES.search((mesh.mesh_dim_names or ())[dim]):
                by_dim.setdefault((mesh, dim), []).append(param)
    problem = None
    for (mesh, dim), copies in by_dim.items():
        facts = [f"{param.name}\0{tensor_digest(param.local)}" for param in copies]
        found = RankSet([mesh.get_group(dim)]).compare(facts) if mesh.size(dim) > 1 else None
        if isinstance(found, Difference) and problem is None:
            name = (found.fact or found.other_fact or "").partition("\0")[0]
            problem = (
                f"{name} is taken to be the same along the mesh's dimension "
                f"{(mesh.mesh_dim_names or range(mesh.ndim))[dim]!r}, but ranks {found.rank} and "
                f"{found.other_rank} have different values. If each holds a slice, such as its own "
                "experts, say so in source_shard_infos. Otherwise build it from one seed."
            )
    return problem
