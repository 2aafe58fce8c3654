"""Optimizers and their multi-tensor kernels."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim._muon import _adjust_lr, _zeropower_via_newtonschulz
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from hyper_parallel.torch_internals.tensors import get_grad

foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_
fused_adamw_ = torch._fused_adamw_
newton_schulz = _zeropower_via_newtonschulz
adjusted_muon_lr = _adjust_lr

_HOOK_TABLES = [
    f"_optimizer_{call}_{moment}_hooks"
    for call in ("step", "state_dict", "load_state_dict")
    for moment in ("pre", "post")
]


def casting_loaded_state() -> Any:
    """A context in which `load_state_dict` casts to the parameter's dtype, with no warning."""
    choose = getattr(torch.optim, "preserve_state_dtype_on_load", None)
    return contextlib.nullcontext() if choose is None else choose(False)


def gradients(params: Sequence[Any]) -> list[Any]:
    """Each `.grad`, without asking a tensor subclass whether it wants to step in."""
    with torch._C.DisableTorchFunctionSubclass():
        return list(map(get_grad, params))


def local_tensors(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """`local_or_self` of each tensor, without a Python call for each."""
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def specs_or(tensors: Sequence[Any], plain: object) -> list[Any]:
    """Each DTensor's spec, and `plain` for anything else."""
    return list(map(getattr, tensors, repeat("_spec"), repeat(plain)))


def without_hooks(step: Any) -> Callable[..., Any]:
    """An optimizer class's `step` as written, without torch's hooks or our patch."""
    step = step.__wrapped__ if getattr(step, "hooked", False) else step
    return getattr(step, "torchs_own", step)


def step_quietly(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    """Step without running any hook, even if the class calls its base class's `step`."""
    steps = [vars(cls)["step"] for cls in type(optimizer).__mro__[:-2] if "step" in vars(cls)]
    written = without_hooks(type(optimizer).step)
    nested = any(without_hooks(step) not in (step, written) for step in steps)
    with _step_hooks_removed(optimizer) if nested else contextlib.nullcontext():
        written(optimizer, *args, **kwargs)


@contextlib.contextmanager
def _step_hooks_removed(optimizer: Optimizer) -> Iterator[None]:
    tables: list[Any] = [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    tables += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    saved = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


def share_hooks(wrapper: Optimizer, optimizer: Optimizer) -> None:
    """Set up a wrapper that skips `Optimizer.__init__`. A hook on either is a hook on both."""
    for name in _HOOK_TABLES:
        setattr(wrapper, name, getattr(optimizer, name))
    wrapper._patch_step_function()


def mark_stepped(optimizer: Any) -> None:
    """Tell an LR scheduler of this optimizer that it was stepped, or the scheduler warns."""
    optimizer._opt_called = True
