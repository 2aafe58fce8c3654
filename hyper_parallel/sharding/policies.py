"""What users choose for a unit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

OffloadPolicy = fsdp.OffloadPolicy


@dataclass(frozen=True)
class MixedPrecisionPolicy(fsdp.MixedPrecisionPolicy):
    """torch's policy, and one field more.

    With `apply_grad_on_fp32_main_grad`, reduced gradients accumulate in fp32 in `param.main_grad`.
    """

    apply_grad_on_fp32_main_grad: bool = False


@dataclass
class CPUOffloadPolicy(fsdp.CPUOffloadPolicy):
    """Keeps shards and gradients, and so the optimizer step, on the host.

    Shards are cast to `param_dtype` on the host, which halves the bytes uploaded. With
    `cast_on_device` they go up as they are, which is faster where the host is slow.
    """

    cast_on_device: bool = field(default=False, kw_only=True)


def _names(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


@dataclass
class DataParallelMeshDims:
    """Names the dimensions of a larger mesh to shard and to replicate on. Several are flattened."""

    shard: str | tuple[str, ...] | None = None
    replicate: str | tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.shard is None and self.replicate is None:
            raise ValueError("DataParallelMeshDims needs `shard`, `replicate` or both.")

    @property
    def shard_names(self) -> tuple[str, ...]:
        return _names(self.shard)

    @property
    def replicate_names(self) -> tuple[str, ...]:
        return _names(self.replicate)


@dataclass(frozen=True)
class SourceShardMetaInfo:
    """Says that a plain parameter is this rank's slice of a tensor- or expert-parallel one."""

    mesh: DeviceMesh
    placements: Sequence[Placement]


@dataclass(frozen=True)
class Storage:
    """How a unit's parameters are kept and moved. Units that share a weight must agree on it."""

    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    main_grad: bool
    offload: bool
    pin_memory: bool
    cast_on_device: bool


@dataclass
class Settings:
    """A unit's options. Those with defaults can change between steps."""

    storage: Storage
    mp_policy: fsdp.MixedPrecisionPolicy
    fusion: bool
    zero_copy: bool
    conditional: bool
    reshard_after_forward: bool | int | None
    reshard_after_backward: bool = True
    unshard_in_backward: bool = True
    sync_gradients: bool = True
    all_reduce: bool = True
    divisor: float | None = None
    """`None` is the number of ranks."""
    scaling_factor: float = 1.0
    force_sum: bool = False
    reduces_in_flight: int = 1
    separate_reduce_group: bool = False
    custom_all_gather: Any = None
    custom_reduce_scatter: Any = None
    all_reduce_hook: Callable[[torch.Tensor], None] | None = None
