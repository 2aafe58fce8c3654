"""What differs in FSDP2's interface between the releases of torch that we support."""

from typing import Any

import torch
from torch.distributed import fsdp
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY, RegistryItem
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, HSDPMeshInfo

FOLLOWS_GRAD_DTYPE = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 15)
"""Whether FSDP2 honours a parameter's `grad_dtype`, and `reduce_dtype=None` follows it."""

ReductionHandle: Any = getattr(fsdp, "GradientReductionHandle", object)

_FULLY_SHARD = fsdp.fully_shard.__wrapped__  # type: ignore[attr-defined]


class OurRegistryItem(RegistryItem):
    """Tells our entry in a module's registry of composable APIs from FSDP2's."""


def set_fsdp_state(module: torch.nn.Module, state: object) -> None:
    """Make it what torch's `fully_shard.state(module)` returns."""
    vars(module).setdefault(STATE_KEY, {})[_FULLY_SHARD] = state
    # Without this, `replicate` around the module would take the shards for whole parameters.
    vars(module).setdefault(REGISTRY_KEY, {})["fully_shard"] = OurRegistryItem()


def fsdp_state(module: torch.nn.Module) -> Any:
    return vars(module)[STATE_KEY][_FULLY_SHARD]


def fsdp_mesh_info(mesh: DeviceMesh) -> FSDPMeshInfo:
    """FSDP2's description of a 1D or a `(replicate, shard)` mesh."""
    if mesh.ndim == 1:
        return FSDPMeshInfo(mesh, shard_mesh_dim=0)
    return HSDPMeshInfo(mesh, shard_mesh_dim=mesh.ndim - 1, replicate_mesh_dim=0)


def has_own_grad_dtype(param: torch.Tensor) -> bool:
    """Whether `grad_dtype` was set, so that it no longer follows the parameter's dtype."""
    return getattr(param, "_has_grad_dtype_override", param.grad_dtype != param.dtype)
