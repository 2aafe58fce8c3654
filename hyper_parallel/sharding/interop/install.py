"""Puts our hooks and patches into torch. docs/patches.md lists them."""

import functools

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from hyper_parallel.sharding.dispatch.reads import numbers_are_whole
from hyper_parallel.sharding.dispatch.tensor import assign_data, watch
from hyper_parallel.sharding.interop import pipelines
from hyper_parallel.sharding.interop.autograd import hook_entry_nodes, run_with_unsharded_forms
from hyper_parallel.sharding.interop.grad_scaler import unscaling
from hyper_parallel.sharding.interop.optimizers import before_optimizer_zero_grad, watch_steps
from hyper_parallel.sharding.params.origin import NO_PARAMETER
from hyper_parallel.sharding.params.param import (
    ORIGIN,
    assign_unsharded_data,
    param_of,
    plain_if_unsharded,
    unsharded_data,
)
from hyper_parallel.sharding.params.spec import is_on_our_mesh
from hyper_parallel.sharding.unit.state import explain_use_of_shard
from hyper_parallel.torch_internals import patches
from hyper_parallel.torch_internals.pipelining import STAGE_MODULE


def _assign_dtensor_data(tensor: DTensor, value: torch.Tensor) -> None:
    param = param_of(tensor)
    is_shard = param is not None and tensor is param.sharded_param
    (assign_data if is_shard else assign_unsharded_data)(tensor, value)


def _watch_if_saved_by_us(tensor: DTensor) -> None:
    if ORIGIN in vars(tensor):
        vars(tensor)[ORIGIN] = NO_PARAMETER
        watch(tensor)


def _refuse_ddp(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A hook for every new submodule, which raises if DDP is being put around shards."""
    if child is None or not isinstance(parent, nn.parallel.DistributedDataParallel):
        return
    for path, param in child.named_parameters():
        if param_of(param) and path not in parent.parameters_to_ignore:
            raise ValueError(
                f"DistributedDataParallel cannot wrap this {type(child).__name__}: {path} is "
                "sharded, and its gradient is averaged already. Remove the wrapper or, if a "
                "trainer added it, set that to use FSDP2. For replicas, shard on a (replicate, "
                "shard) mesh; for plain modules, wrap only those."
            )


@functools.cache
def install_hooks() -> None:
    """Install them all, once a process. The first `fully_shard` calls it."""
    patches.let_views_be_pickled(is_on_our_mesh)
    patches.on_dtensor_unpickled(_watch_if_saved_by_us)
    patches.on_zero_grad(before_optimizer_zero_grad)
    patches.on_dtensor_data(unsharded_data, _assign_dtensor_data)
    patches.on_new_parameter(plain_if_unsharded)
    prepare = torch.compiler.disable(hook_entry_nodes)
    patches.on_backward(prepare, run_with_unsharded_forms, explain_use_of_shard)
    patches.on_unscale(is_on_our_mesh, unscaling)
    patches.around_adafactor(numbers_are_whole)
    patches.apply_once_imported(STAGE_MODULE, pipelines.install)
    watch_steps()
    nn.modules.module.register_module_module_registration_hook(_refuse_ddp)
