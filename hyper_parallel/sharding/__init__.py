"""Units, their parameters, and the scheduler that gathers and reduces them.

Other packages import from here alone. docs/architecture.md has the map of what is inside.
"""

from hyper_parallel.sharding.grads.all_reduce import AllReduceParamGroup
from hyper_parallel.sharding.group.param_group import HSDPParamGroup, group_of
from hyper_parallel.sharding.interop.optimizers import watch_steps
from hyper_parallel.sharding.module.hsdp_module import (
    FSDPModule,
    GradientReductionHandle,
    HSDPModule,
    UnshardHandle,
    register_fsdp_forward_method,
    share_comm_ctx,
)
from hyper_parallel.sharding.params.containers import cast_floats, collect_tensors, map_tensors
from hyper_parallel.sharding.params.origin import derived
from hyper_parallel.sharding.params.param import HSDPParamV2, param_of
from hyper_parallel.sharding.params.step_log import StepRecord, steps
from hyper_parallel.sharding.policies import (
    CPUOffloadPolicy,
    DataParallelMeshDims,
    Dtypes,
    MixedPrecisionPolicy,
    OffloadPolicy,
    SourceShardMetaInfo,
    StoragePolicy,
)
from hyper_parallel.sharding.runtime.forward import hook_nodes
from hyper_parallel.sharding.runtime.reduction import ALL_REDUCES_IN_FLIGHT
from hyper_parallel.sharding.unit.blank_buffers import blank_buffers, blank_parameters, is_watched
from hyper_parallel.sharding.unit.membership import OWNED
from hyper_parallel.sharding.unit.offload import units_on_host
from hyper_parallel.sharding.unit.state import HSDPStateV2, get_hsdp_state, state_of, states_owning
from hyper_parallel.sharding.unit.tree import (
    join,
    root_of,
    shards_on_all_ranks,
    states_in,
    states_touching,
)
from hyper_parallel.sharding.wrap import check_unit, default_mesh

__all__ = [
    "ALL_REDUCES_IN_FLIGHT",
    "OWNED",
    "AllReduceParamGroup",
    "CPUOffloadPolicy",
    "DataParallelMeshDims",
    "Dtypes",
    "FSDPModule",
    "GradientReductionHandle",
    "HSDPModule",
    "HSDPParamGroup",
    "HSDPParamV2",
    "HSDPStateV2",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "SourceShardMetaInfo",
    "StepRecord",
    "StoragePolicy",
    "UnshardHandle",
    "blank_buffers",
    "blank_parameters",
    "cast_floats",
    "check_unit",
    "collect_tensors",
    "default_mesh",
    "derived",
    "get_hsdp_state",
    "group_of",
    "hook_nodes",
    "is_watched",
    "join",
    "map_tensors",
    "param_of",
    "register_fsdp_forward_method",
    "root_of",
    "shards_on_all_ranks",
    "share_comm_ctx",
    "state_of",
    "states_in",
    "states_owning",
    "states_touching",
    "steps",
    "units_on_host",
    "watch_steps",
]
