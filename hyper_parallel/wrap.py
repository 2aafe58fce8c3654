"""`fully_shard`: sharding itself, and the adapters that other libraries then need."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.integrations import common, fsdp2, generation, notice, patching
from hyper_parallel.optim import torch_functions
from hyper_parallel.sharding import (
    MixedPrecisionPolicy,
    OffloadPolicy,
    SourceShardMetaInfo,
    check_unit,
)

_Sharded = TypeVar("_Sharded", bound=nn.Module | list[nn.Module])


def fully_shard(
    module: _Sharded,
    mesh: DeviceMesh | None = None,
    *,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: fsdp.MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: Collection[nn.Parameter] | None = None,
    replicate_params: Collection[nn.Parameter] | None = None,
    comm_fusion: bool = True,
    comm_fusion_zero_copy: bool | None = None,
    source_shard_infos: Mapping[nn.Parameter, SourceShardMetaInfo] | None = None,
    dp_mesh_dims: Any = None,
    conditional: bool = False,
    offload_activations: bool = False,
) -> _Sharded:
    """Make a module, or a list of modules, one unit, and return it.

    The parameters that no inner unit owns become DTensors under their old names, and are gathered
    and reduced together. Every rank of `mesh` must call it, on inner modules first. Build the
    optimizer afterwards. Tensors that are not on the meta device move to the mesh's. A call that is
    refused leaves the model as it was.

    Args:
        module: A module, or a list of modules that run one after another.
        mesh: 1D to shard, or 2D as `(replicate, shard)`. By default, all ranks, on the
            accelerator if there is one. That starts the process group if none is up.
        reshard_after_forward: Whether to free the unsharded parameters after forward. `None` frees
            all but those that backward needs first. An int keeps them spread over that many
            consecutive ranks.
        shard_placement_fn: From a parameter to `Shard(dim)`, a `ShardPlacementResult` or `None`.
            Any dimension will do, an uneven one too.
        mp_policy: The dtypes to compute and to reduce in.
        offload_policy: `CPUOffloadPolicy` keeps shards and gradients on the host.
        ignored_params: Parameters to leave alone: not sharded, moved or reduced.
        replicate_params: Parameters to keep whole on each rank, as `Replicate` DTensors with
            averaged gradients. Scalars always are.
        comm_fusion: `False` gives each parameter messages of its own.
        comm_fusion_zero_copy: `False` gives each shard a storage of its own, so that an optimizer
            that rebinds `.data` causes no repacking.
        source_shard_infos: Says which plain parameters are tensor- or expert-parallel slices.
            DTensor parameters describe themselves.
        dp_mesh_dims: Names the data-parallel dimensions of a larger mesh.
        conditional: Whether some ranks may skip this unit in a step. It is then gathered for as
            long as the unit around it runs.
        offload_activations: Whether what it saves for backward waits on the host. That includes
            what the units inside it save.
    """
    checked = check_unit(**locals())
    checked.settings.memory = fsdp2.job_memory()
    patching.install()
    torch_functions.install()
    generation.join_overrides(checked.shard().members.modules)
    notice.note_sharding()
    for top in filter(patching.has_patches, checked.tops):
        top.register_state_dict_pre_hook(common.check_before_state_dict)
    return module
