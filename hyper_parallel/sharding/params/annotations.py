"""Reads a plain parameter's layout from its `spmd_types` annotations, which torchtitan sets."""

import sys
from collections.abc import Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from hyper_parallel.sharding.policies import SourceShardMetaInfo


def annotated_layout(
    name: str, param: torch.Tensor, mesh: DeviceMesh, dp_names: Sequence[str]
) -> tuple[SourceShardMetaInfo | None, tuple[tuple[DeviceMesh, int], ...]]:
    """Which slice `param` is, and the dimensions along which its gradient is only a summand.

    Both `R` and `I` mean that ranks hold the same values. Under `R` they go on to compute different
    things with them, as a norm does under sequence parallelism.
    """
    spmd = sys.modules.get("spmd_types")
    if spmd is None or not dp_names or isinstance(param, DTensor) or not spmd.get_local_type(param):
        return None, ()
    types = dict(spmd.get_local_type(param))
    if (partition := spmd.get_partition_spec(param)) is not None:
        types.update(spmd.types.partition_spec_to_shard_types(partition))
    placements: list[Placement] = []
    partial = []
    for dim, dim_name in enumerate(mesh.mesh_dim_names or ()):
        if dim_name in dp_names or mesh.size(dim) == 1:
            placements.append(Replicate())
            continue
        kind = types.pop(spmd.MeshAxis.of(mesh.get_group(dim)), None)
        if kind not in (spmd.R, spmd.I) and not isinstance(kind, spmd.S):
            raise ValueError(
                f"The spmd_types annotation of {name} on the mesh's {dim_name!r} dimension is "
                f"{kind}. Annotate it as R, I or S(dim) there."
            )
        placements.append(spmd.spmd_type_to_dtensor_placement(kind))
        if kind is spmd.R:
            partial.append((mesh, dim))
    if others := {axis: kind for axis, kind in types.items() if kind is not spmd.R}:
        raise ValueError(
            f"{name} is annotated as {others}, which is on a data-parallel dimension or outside "
            "the mesh. Annotate it as R on the former, and pass a mesh that has all its other axes."
        )
    return SourceShardMetaInfo(mesh, placements), tuple(partial)
