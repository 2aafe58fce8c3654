"""For type checkers, which cannot follow the lazy table in __init__.py."""

from torch.distributed.device_mesh import init_device_mesh as init_device_mesh

from hyper_parallel import optim as optim
from hyper_parallel.auto import auto_shard as auto_shard
from hyper_parallel.checkpoint.consolidate import (
    consolidate_optimizer_state as consolidate_optimizer_state,
)
from hyper_parallel.checkpoint.consolidate import (
    load_consolidated_optimizer_state as load_consolidated_optimizer_state,
)
from hyper_parallel.checkpoint.export import export_safetensors as export_safetensors
from hyper_parallel.checkpoint.load import load_checkpoint as load_checkpoint
from hyper_parallel.checkpoint.preemption import Preemption as Preemption
from hyper_parallel.checkpoint.pretrained import load_pretrained as load_pretrained
from hyper_parallel.checkpoint.save import save_checkpoint as save_checkpoint
from hyper_parallel.checkpoint.state_dict import StateDictOptions as StateDictOptions
from hyper_parallel.checkpoint.state_dict import get_model_state_dict as get_model_state_dict
from hyper_parallel.checkpoint.state_dict import (
    get_optimizer_state_dict as get_optimizer_state_dict,
)
from hyper_parallel.checkpoint.state_dict import get_state_dict as get_state_dict
from hyper_parallel.checkpoint.state_dict import set_model_state_dict as set_model_state_dict
from hyper_parallel.checkpoint.state_dict import (
    set_optimizer_state_dict as set_optimizer_state_dict,
)
from hyper_parallel.checkpoint.state_dict import set_state_dict as set_state_dict
from hyper_parallel.integrations.fsdp2 import replace_fsdp2 as replace_fsdp2
from hyper_parallel.integrations.whole_parameters import whole_parameters as whole_parameters
from hyper_parallel.optim.clip import clip_grad_norm_ as clip_grad_norm_
from hyper_parallel.optim.offload import offload_optimizer_states as offload_optimizer_states
from hyper_parallel.optim.offload import offloaded as offloaded
from hyper_parallel.optim.offload import onload_optimizer_states as onload_optimizer_states
from hyper_parallel.optim.swapping.optimizer import SwapOptimizer as SwapOptimizer
from hyper_parallel.optim.swapping.optimizer import swap_optimizer as swap_optimizer
from hyper_parallel.planner import plan as plan
from hyper_parallel.profiling import profile as profile
from hyper_parallel.report import summary as summary
from hyper_parallel.sharding import AllReduceParamGroup as AllReduceParamGroup
from hyper_parallel.sharding import CPUOffloadPolicy as CPUOffloadPolicy
from hyper_parallel.sharding import DataParallelMeshDims as DataParallelMeshDims
from hyper_parallel.sharding import FSDPModule as FSDPModule
from hyper_parallel.sharding import GradientReductionHandle as GradientReductionHandle
from hyper_parallel.sharding import HSDPModule as HSDPModule
from hyper_parallel.sharding import HSDPParamGroup as HSDPParamGroup
from hyper_parallel.sharding import HSDPParamV2 as HSDPParamV2
from hyper_parallel.sharding import HSDPStateV2 as HSDPStateV2
from hyper_parallel.sharding import MixedPrecisionPolicy as MixedPrecisionPolicy
from hyper_parallel.sharding import OffloadPolicy as OffloadPolicy
from hyper_parallel.sharding import SourceShardMetaInfo as SourceShardMetaInfo
from hyper_parallel.sharding import UnshardHandle as UnshardHandle
from hyper_parallel.sharding import get_hsdp_state as get_hsdp_state
from hyper_parallel.sharding import join as join
from hyper_parallel.sharding import (
    register_fsdp_forward_method as register_fsdp_forward_method,
)
from hyper_parallel.sharding import share_comm_ctx as share_comm_ctx
from hyper_parallel.swapping import SwapOptimizerConfig as SwapOptimizerConfig
from hyper_parallel.swapping import is_swap_optimizer as is_swap_optimizer
from hyper_parallel.wrap import fully_shard as fully_shard
