"""What users choose for a unit."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from hyper_parallel.torch_internals.fsdp import FOLLOWS_GRAD_DTYPE, has_own_grad_dtype

OffloadPolicy = fsdp.OffloadPolicy


@dataclass(frozen=True)
class MixedPrecisionPolicy(fsdp.MixedPrecisionPolicy):
    """The dtypes that a unit computes and reduces in. All ranks must give the same.

    It has the newest torch's fields on every torch, and one more.

    Args:
        param_dtype: The dtype that parameters are gathered and computed in.
        reduce_dtype: The dtype that gradients are accumulated and reduced in. `None` means what
            it does in the installed torch: `param_dtype` before 2.15, and since then the
            parameter's `grad_dtype`.
        output_dtype: The dtype that the unit's floating outputs are cast to.
        cast_forward_inputs: Whether to cast the unit's floating inputs to `param_dtype`. By default
            they are cast.
        apply_grad_on_fp32_main_grad: Accumulate reduced gradients in fp32, in `param.main_grad`.
            `param.grad` is that same tensor. On 16-bit shards an optimizer's `step` then raises
            unless it has `supports_main_grad = True`, as our `AdamW` does.
        param_dtype_override_fn: Asked about each parameter when it is sharded. It returns the
            parameter's own dtype to exempt it from `param_dtype`, or else `None`.
    """

    apply_grad_on_fp32_main_grad: bool = False
    param_dtype_override_fn: Callable[[torch.nn.Parameter], torch.dtype | None] | None = field(
        default=None, kw_only=True
    )


@dataclass
class CPUOffloadPolicy(fsdp.CPUOffloadPolicy):
    """Keeps shards and gradients, and so the optimizer step, on the host.

    All ranks must give the same.

    Args:
        pin_memory: Whether to pin them, so that copies overlap the computation. On by default.
        cast_on_device: By default shards are cast to `param_dtype` on the host, which halves the
            bytes uploaded. With this they go up as they are, which suits a slow host.
    """

    cast_on_device: bool = field(default=False, kw_only=True)


def _names(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


@dataclass
class DataParallelMeshDims:
    """Names the dimensions of a larger mesh to shard and to replicate on. Several are flattened.

    All ranks must give the same.

    Args:
        shard: The names of those to shard on.
        replicate: The names of those to replicate on.
    """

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
    """Says that a plain parameter is this rank's slice of a tensor- or expert-parallel one.

    All ranks of `mesh` must give one for their slice.

    Args:
        mesh: The mesh that the whole tensor is spread over.
        placements: One for each of its dimensions. Slices are cut as `torch.chunk` cuts.
    """

    mesh: DeviceMesh
    placements: Sequence[Placement]


KNOWN_FIELDS = {
    "mp_policy": {
        *("param_dtype", "reduce_dtype", "output_dtype", "cast_forward_inputs"),
        *("param_dtype_override_fn", "apply_grad_on_fp32_main_grad"),
    },
    "offload_policy": {"pin_memory", "cast_on_device"},
    "dp_mesh_dims": {"shard", "replicate"},
    "shard_placement_fn's result": {"placement", "mesh_info"},
}
"""The fields that we honour in each of torch's option objects, by the argument that takes it."""


def refuse_unknown_fields(argument: str, options: Any) -> None:
    """Raise if `options` sets a field that we do not know, as a newer torch may add.

    Ignoring it would train wrongly.
    """
    for each in fields(options) if is_dataclass(options) else ():
        if each.name not in KNOWN_FIELDS[argument]:
            default = each.default if each.default_factory is MISSING else each.default_factory()
            if (value := getattr(options, each.name)) != default:
                raise ValueError(
                    f"{argument} sets {type(options).__name__}.{each.name} to {value!r}, which "
                    "this version of hyper_parallel does not know. Leave it at its default."
                )


class Dtypes(NamedTuple):
    """A parameter's dtypes: as a shard, gathered, in a reduction, and of its reduced gradient."""

    shard: torch.dtype
    compute: torch.dtype
    reduce: torch.dtype
    grad: torch.dtype


@dataclass(frozen=True)
class StoragePolicy:
    """How a unit's parameters are kept and moved. Units that share a weight must agree on it."""

    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    main_grad: bool
    offload: bool
    pin_memory: bool
    cast_on_device: bool

    @staticmethod
    def of(mp_policy: Any, offload_policy: Any) -> "StoragePolicy":
        """Check the user's policies, which may be ours or torch's, and combine them."""
        if not isinstance(mp_policy, fsdp.MixedPrecisionPolicy):
            raise TypeError(f"mp_policy must be a MixedPrecisionPolicy, not {mp_policy!r}.")
        if offload_policy is None:  # FSDP2 lets it pass, and verl relies on that
            offload_policy = OffloadPolicy()
        if not isinstance(offload_policy, OffloadPolicy):
            raise TypeError(f"offload_policy must be an OffloadPolicy, not {offload_policy!r}.")
        refuse_unknown_fields("mp_policy", mp_policy)
        refuse_unknown_fields("offload_policy", offload_policy)
        for name in ("param_dtype", "reduce_dtype", "output_dtype"):
            dtype = getattr(mp_policy, name)
            if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
                raise ValueError(f"mp_policy.{name} must be a floating torch.dtype, not {dtype!r}.")
        return StoragePolicy(
            mp_policy.param_dtype,
            mp_policy.reduce_dtype,
            getattr(mp_policy, "apply_grad_on_fp32_main_grad", False),
            isinstance(offload_policy, fsdp.CPUOffloadPolicy),
            getattr(offload_policy, "pin_memory", False),
            getattr(offload_policy, "cast_on_device", False),
        )

    def for_param(self, name: str, param: torch.Tensor, mp_policy: Any) -> "StoragePolicy":
        """This policy, with what `param_dtype_override_fn` says of one parameter."""
        override = getattr(mp_policy, "param_dtype_override_fn", None)
        dtype = None if override is None else override(param)
        if dtype is None:
            return self
        if not isinstance(dtype, torch.dtype) or dtype not in (self.param_dtype, param.dtype):
            raise ValueError(
                f"param_dtype_override_fn returned {dtype!r} for {name}. It must return None, "
                f"param_dtype ({self.param_dtype}) or the parameter's own dtype ({param.dtype})."
            )
        return replace(self, param_dtype=dtype) if dtype.is_floating_point else self

    def dtypes(self, param: torch.Tensor) -> Dtypes:
        shard = param.dtype
        if not shard.is_floating_point:
            return Dtypes(shard, shard, shard, shard)
        compute = self.param_dtype or shard
        grad = shard
        if self.follows_grad_dtype(param):
            grad = param.grad_dtype or self.reduce_dtype or compute  # `None` takes what comes
        reduce = self.reduce_dtype or (grad if FOLLOWS_GRAD_DTYPE else compute)
        if self.main_grad:
            grad = torch.promote_types(shard, torch.float32)
        return Dtypes(shard, compute, reduce, grad)

    def follows_grad_dtype(self, param: torch.Tensor) -> bool:
        """Whether `param` has a `grad_dtype` to honour. With `main_grad`, it is we who set it."""
        return FOLLOWS_GRAD_DTYPE and not self.main_grad and has_own_grad_dtype(param)


@dataclass
class Settings:
    """A unit's options. Those with defaults can change between steps."""

    policy: StoragePolicy
    mp_policy: fsdp.MixedPrecisionPolicy
    fusion: bool
    zero_copy: bool
    conditional: bool
    reshard_after_forward: bool | int | None
    offload_activations: bool = False
    memory: int | str | None = None
    """The job's memory budget: bytes, or "auto"."""
    replaces_fsdp2: bool = False
    """Whether the caller asked for torch's `fully_shard`, and so handles the unit as FSDP2's."""
    reshard_after_backward: bool = True
    may_stay_gathered: bool = False
    """Whether that was ever set. Ranks may then run unequal numbers of micro-batches."""
    unshard_in_backward: bool = True
    sync_gradients: bool = True
    all_reduce: bool = True
    divisor: float | None = None
    """`None` is the number of ranks."""
    scaling_factor: float = 1.0
    force_sum: bool = False
    zeros_for_unused: bool = False
    reduces_in_flight: int = 1
    separate_reduce_group: bool = False
    custom_all_gather: Any = None
    custom_reduce_scatter: Any = None
    custom_all_reduce: Any = None
    keep_unsharded_storage: bool = False
    manual_finalization: bool = False
    gradients_allowed: bool = True
    all_reduce_hook: Callable[[torch.Tensor], None] | None = None
