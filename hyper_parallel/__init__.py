"""Fully sharded and hybrid sharded training for PyTorch.

Names load on first use, so importing the package loads no framework and touches no device.
"""

import importlib
from typing import Any

from hyper_parallel.integrations import meta_loads as _meta_loads

_meta_loads.watch()

_EXPORTS = {
    "hyper_parallel.wrap": ("fully_shard",),
    "hyper_parallel.sharding": (
        *("FSDPModule", "HSDPModule", "GradientReductionHandle", "UnshardHandle"),
        *("register_fsdp_forward_method", "share_comm_ctx", "get_hsdp_state", "join"),
        *("HSDPStateV2", "HSDPParamV2", "HSDPParamGroup", "AllReduceParamGroup"),
        *("CPUOffloadPolicy", "MixedPrecisionPolicy", "OffloadPolicy"),
        *("DataParallelMeshDims", "SourceShardMetaInfo"),
    ),
    "hyper_parallel.optim.offload": (
        "offload_optimizer_states",
        "onload_optimizer_states",
        "offloaded",
    ),
    "hyper_parallel.optim.clip": ("clip_grad_norm_",),
    "hyper_parallel.optim.swapping.optimizer": ("SwapOptimizer", "swap_optimizer"),
    "hyper_parallel.swapping": ("SwapOptimizerConfig", "is_swap_optimizer"),
    "hyper_parallel.checkpoint.consolidate": (
        "consolidate_optimizer_state",
        "load_consolidated_optimizer_state",
    ),
    "hyper_parallel.checkpoint.state_dict": (
        "StateDictOptions",
        "get_model_state_dict",
        "get_optimizer_state_dict",
        "get_state_dict",
        "set_model_state_dict",
        "set_optimizer_state_dict",
        "set_state_dict",
    ),
    "hyper_parallel.checkpoint.save": ("save_checkpoint",),
    "hyper_parallel.checkpoint.load": ("load_checkpoint",),
    "hyper_parallel.checkpoint.preemption": ("Preemption",),
    "hyper_parallel.checkpoint.export": ("export_safetensors",),
    "hyper_parallel.checkpoint.pretrained": ("load_pretrained",),
    "hyper_parallel.integrations.fsdp2": ("replace_fsdp2",),
    "hyper_parallel.integrations.whole_parameters": ("whole_parameters",),
    "hyper_parallel.auto": ("auto_shard",),
    "hyper_parallel.profiling": ("profile",),
    "hyper_parallel.report": ("summary",),
    "hyper_parallel.planner": ("plan",),
    "torch.distributed.device_mesh": ("init_device_mesh",),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name == "optim":
        return importlib.import_module("hyper_parallel.optim")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULE_OF[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
