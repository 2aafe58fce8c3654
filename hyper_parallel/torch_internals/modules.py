"""The insides of `nn.Module`, and what the compiler is told about it."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback, set_code_exec_strategy
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.distributed._composable.contract import RegistryItem, _get_registry

_Function = TypeVar("_Function", bound=Callable[..., Any])

own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_modules: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")

CALL_ATTRIBUTE = "_call_impl"
"""`module(...)` looks this up on the instance, so an instance attribute takes the call over."""


def call_with_hooks(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """What `module(...)` does when no instance attribute has taken it over."""
    return type(module)._call_impl(module, *args, **kwargs)


def set_own_parameters(module: nn.Module, table: Any) -> None:
    vars(module)["_parameters"] = table


def mark_managed(module: nn.Module) -> None:
    """Make the compiler treat parameters as inputs, since they change between calls."""
    vars(module).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)


def frame_not_compiled(function: _Function) -> _Function:
    """The compiler leaves this function alone, but not those that it calls. Free at run time."""
    skip_code(function.__code__)
    return function


def never_compiled(function: _Function) -> _Function:
    """The compiler leaves this function alone, and those that it calls. Free at run time."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def without_wrappers(name: str) -> str:
    """A module's or parameter's name without what compiling and checkpointing put into it."""
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers)


def is_parallelised_elsewhere(module: nn.Module) -> bool:
    """Whether DDP, torch's `replicate` or FSDP2 looks after the module's parameters."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return True
    registry = _get_registry(module) or {}
    return any(type(registry.get(api)) is RegistryItem for api in ("replicate", "fully_shard"))


def running_statistics(module: nn.Module) -> torch.Tensor | None:
    """A batch or instance norm's, whose kernels want the weights in the same dtype."""
    return module.running_mean if isinstance(module, nn.modules.batchnorm._NormBase) else None


@frame_not_compiled
def compiler_is_on() -> bool:
    """Whether this code is being traced, or the next Python frame would be."""
    return torch.compiler.is_dynamo_compiling() or bool(get_eval_frame_callback())
