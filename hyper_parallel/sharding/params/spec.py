"""How a parameter is laid out over the data-parallel mesh and any mesh beneath it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from hyper_parallel.comm.mesh import MeshInfo
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.layout.splits import Split
from hyper_parallel.sharding.params.annotations import annotated_layout
from hyper_parallel.sharding.policies import SourceShardMetaInfo, refuse_unknown_fields
from hyper_parallel.torch_internals import dtensor
from hyper_parallel.torch_internals.distributed import concatenate_meshes, flatten_mesh

_our_meshes: dict[int, torch.device] = {}
"""Their devices. By hash, since torch may give a result an equal mesh in place of its own."""


def is_on_our_mesh(tensor: DTensor) -> bool:
    """Whether it may be one of our parameters, or derived from one. Patches leave others alone."""
    return hash(tensor.device_mesh) in _our_meshes


def mesh_device(tensor: DTensor) -> torch.device:
    """Where a tensor on one of our meshes is computed, even if it is offloaded."""
    return _our_meshes[hash(tensor.device_mesh)]


@dataclass(frozen=True)
class ShardingSpec:
    """Where a parameter's shard lies: its mesh and placements, and the whole that it is from."""

    mesh_info: MeshInfo
    split: Split
    """Of the tensor that this rank computes with: under TP or EP, its slice."""
    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: tuple[int, ...]
    source: tuple[DeviceMesh, tuple[Placement, ...]] | None
    """The mesh and placements of the unsharded parameter, if that is a DTensor."""
    summed_dims: tuple[int, ...] = ()
    """The dimensions of the source mesh over which we do the summing of gradients."""
    undeclared_dims: tuple[tuple[DeviceMesh, int], ...] = ()
    """Those of a larger mesh along which a plain parameter is taken to be the same."""
    partial_dims: tuple[tuple[DeviceMesh, int], ...] = ()
    """Those along which the ranks' gradients of a plain parameter must be added up."""

    def __post_init__(self) -> None:
        _our_meshes[hash(self.mesh)] = self.mesh_info.device

    @property
    def is_model_parallel(self) -> bool:
        """Whether its mesh has dimensions beyond the data-parallel ones, as under TP or EP."""
        return self.mesh.ndim > self.mesh_info.mesh.ndim


def mesh_info_for(mesh: DeviceMesh, dims: Any = None) -> MeshInfo:
    """The data-parallel part of `mesh`, as `dims` names it: a `DataParallelMeshDims` or `None`."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}.")
    if mesh.get_coordinate() is None:
        raise ValueError(f"This rank is not in {mesh}. Shard only on the ranks of the mesh.")
    if dims is None:
        if mesh.ndim > 2:
            raise ValueError(
                f"fully_shard takes a 1D or 2D mesh, not one of {mesh.ndim} dimensions. Pass "
                "its data-parallel part, as in mesh['replicate', 'shard'], or set dp_mesh_dims."
            )
        return MeshInfo(mesh, mesh.ndim - 1)
    refuse_unknown_fields("dp_mesh_dims", dims)
    names = (*dims.replicate_names, *dims.shard_names)
    if len(set(names)) < len(names) or not set(names) <= set(mesh.mesh_dim_names or ()):
        raise ValueError(
            f"dp_mesh_dims names {names}, but must name distinct dimensions of the mesh, "
            f"whose mesh_dim_names are {mesh.mesh_dim_names}."
        )

    def as_one(part: tuple[str, ...]) -> DeviceMesh:
        return mesh[part[0]] if len(part) == 1 else flatten_mesh(mesh[part], "_".join(part))

    parts = [mesh[name] for name in dims.replicate_names]
    replicas = as_one(dims.replicate_names).get_group() if len(parts) > 1 else None
    parts += [as_one(dims.shard_names)] if dims.shard_names else []
    joined = parts[0] if len(parts) == 1 else concatenate_meshes(parts)
    return MeshInfo(joined, joined.ndim - 1 if dims.shard_names else None, replicas)


def _chosen(name: str, ndim: int, choice: Any, default: MeshInfo) -> tuple[MeshInfo, int]:
    """What `shard_placement_fn` answered, as a mesh and a tensor dimension."""
    if hasattr(choice, "mesh_info"):  # torch's ShardPlacementResult
        refuse_unknown_fields("shard_placement_fn's result", choice)
        default = MeshInfo(choice.mesh_info.mesh, choice.mesh_info.shard_mesh_dim)
        choice = choice.placement
    if choice is not None and type(choice) is not Shard:
        raise ValueError(
            f"shard_placement_fn returned {choice!r} for {name}; return Shard(dim), a "
            "ShardPlacementResult or None. To keep it whole, list it in replicate_params."
        )
    if ndim == 0:
        return default.unsharded, 0
    dim = 0 if choice is None else choice.dim
    if not -ndim <= dim < ndim:
        raise ValueError(
            f"shard_placement_fn returned Shard({dim}) for {name}, which has {ndim} dimensions."
        )
    return default, dim % ndim


def _global_shape(name: str, local: torch.Tensor, info: SourceShardMetaInfo) -> tuple[int, ...]:
    """The shape of the tensor that `local` is a slice of. Collective, as slices may be uneven."""
    shape = list(local.shape)
    for mesh_dim, placement in reversed(list(enumerate(info.placements))):
        if isinstance(placement, Shard):
            group, dim = info.mesh.get_group(mesh_dim), placement.dim
            shapes = RankSet([group]).gather_objects(tuple(shape))
            shape[dim] = sum(each[dim] for each in shapes)
            split = Split(tuple(shape), dim, group.size())
            if shapes != [split.local_shape(rank) for rank in range(group.size())]:
                raise ValueError(
                    f"The ranks' slices of {name} have shapes {shapes}, which is not how "
                    f"torch.chunk cuts a tensor along dimension {dim}. Slice it with torch.chunk."
                )
    return tuple(shape)


def _checked(name: str, ndim: int, mesh: DeviceMesh, given: Sequence[Placement]) -> list[Placement]:
    if len(given) != mesh.ndim:
        raise ValueError(
            f"{name} needs one placement for each of its mesh's {mesh.ndim} dimensions."
        )
    for placement in given:
        dim = dtensor.sharded_dim(placement)
        if not (placement.is_replicate() if dim is None else -ndim <= dim < ndim):
            raise ValueError(
                f"{name} has the placement {placement!r}; use Replicate or Shard(dim)."
            )
    return [Shard(each.dim % ndim) if type(each) is Shard else each for each in given]


def _own_placements(mesh_info: MeshInfo, dim: int, earlier_splits: int) -> list[Placement]:
    return [
        dtensor.shard_after(dim, earlier_splits) if mesh_dim == mesh_info.shard_dim else Replicate()
        for mesh_dim in range(mesh_info.mesh.ndim)
    ]


def _joined(name: str, outer: DeviceMesh, inner: DeviceMesh) -> DeviceMesh:
    try:
        return concatenate_meshes([outer, inner])
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(
            f"{name} is already distributed over {inner}, which does not combine with {outer}. "
            "Both must be different named dimensions of one mesh, as in mesh['dp'] and mesh['tp']."
        ) from error


def plan_sharding(
    name: str,
    param: torch.Tensor,
    default: MeshInfo,
    choice: Any,
    *,
    replicate: bool,
    info: SourceShardMetaInfo | None,
    dp_names: Sequence[str],
    given_mesh: DeviceMesh,
) -> ShardingSpec:
    """Decide a parameter's layout, and change nothing."""
    mesh_info, dim = _chosen(name, param.ndim, choice, default)
    if replicate:
        mesh_info = mesh_info.unsharded
    if getattr(getattr(choice, "mesh_info", None), "dp_mesh_dims", None) is not None:
        given_mesh, dims = choice.mesh_info.spmd_mesh, choice.mesh_info.dp_mesh_dims
        dp_names = (*dims.replicate_names, *dims.shard_names)
    partial: tuple[tuple[DeviceMesh, int], ...] = ()
    if info is None:
        info, partial = annotated_layout(name, param, given_mesh, dp_names)
    local = dtensor.local_or_self(param)
    split = Split(tuple(local.shape), dim, mesh_info.shard_count)
    source = (param.device_mesh, param.placements) if isinstance(param, DTensor) else None
    described = source if info is None else (info.mesh, info.placements)
    if described is None:
        own = tuple(_own_placements(mesh_info, dim, 1))
        named = enumerate(given_mesh.mesh_dim_names or ()) if dp_names else ()
        others = tuple((given_mesh, dim) for dim, each in named if each not in dp_names)
        shape = tuple(param.shape)
        return ShardingSpec(mesh_info, split, mesh_info.mesh, own, shape, None, (), others)

    mesh, inner = described[0], _checked(name, param.ndim, *described)
    shape = tuple(param.shape)
    if info is not None:
        shape = _global_shape(name, local, SourceShardMetaInfo(mesh, inner))
    names = mesh.mesh_dim_names or ()
    summed = tuple(index for index, each in enumerate(names) if each in dp_names)
    if not all(inner[index].is_replicate() for index in summed):
        raise ValueError(f"{name} must be Replicate() on the dimensions that dp_mesh_dims names.")
    rest = [index for index in range(mesh.ndim) if index not in summed]
    splits = math.prod(mesh.size(i) for i in rest if dtensor.sharded_dim(inner[i]) == dim)
    placements = (*_own_placements(mesh_info, dim, splits), *(inner[index] for index in rest))
    if not rest:
        mesh = mesh_info.mesh
    else:
        beneath = mesh[tuple(names[index] for index in rest)] if summed else mesh
        mesh = _joined(name, mesh_info.mesh, beneath)
    return ShardingSpec(mesh_info, split, mesh, placements, shape, source, summed, (), partial)
