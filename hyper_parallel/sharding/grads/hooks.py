"""The user's hooks on shards, which see reduced gradients.

Note [Hooks on some ranks]
Most operations on a DTensor communicate, so a hook that only some ranks have would hang them. A
rank therefore votes for each new hook before it sends that gradient. Once the sum has arrived, all
votes are in. A hook without a vote from every rank sees this rank's part as if it were the whole.
"""

import contextvars
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hyper_parallel.comm.regions import region_of
from hyper_parallel.device.events import record_event
from hyper_parallel.sharding.params.origin import derived
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.torch_internals import dtensor
from hyper_parallel.torch_internals.tensors import with_torch_function

LOCAL_ONLY = contextvars.ContextVar("LOCAL_ONLY", default=False)
"""Whether the running hook is one that other ranks lack."""


def _hooks(param: HSDPParamV2, *, after: bool) -> dict[str, Callable[..., Any]]:
    """By a name that other ranks give to theirs too."""
    named: dict[str, Callable[..., Any]] = {}
    for hook in param.user_hooks(after=after):
        function = getattr(hook, "func", hook)  # that of a partial
        line = getattr(getattr(function, "__code__", None), "co_firstlineno", 0)
        name = f"{after} {getattr(function, '__qualname__', type(function).__qualname__)} {line}"
        while name in named:
            name += "'"
        named[name] = hook
    return named


def vote_for_hooks(params: Sequence[HSDPParamV2], serial: int) -> None:
    """Call before the gradients are sent."""
    for param in params:
        verdicts = param.hook_verdicts
        for name in (_hooks(param, after=False) | _hooks(param, after=True)).keys() - verdicts:
            verdicts[name] = None
            param.mesh_info.order.vote(f"{serial} {param.name} {name}")


def _all_ranks_have(param: HSDPParamV2, name: str, serial: int) -> bool:
    verdicts, mesh_info = param.hook_verdicts, param.mesh_info
    if verdicts.get(name) is None:
        if mesh_info.device.type != "cpu":
            record_event(mesh_info.device).synchronize()
        verdicts[name] = mesh_info.order.is_unanimous(f"{serial} {param.name} {name}")
        if not verdicts[name]:
            warnings.warn(
                f"Not every rank has this hook on {param.name}, so it sees only this rank's part "
                "of the gradient. To see the whole, register it on all ranks at the same step.",
                stacklevel=1,
            )
    return bool(verdicts[name])


def run_gradient_hooks(param: HSDPParamV2, local: torch.Tensor, serial: int) -> None:
    """Call the hooks of `register_hook`, which may change `local`: this backward's gradient."""
    for name, hook in _hooks(param, after=False).items():
        grad = dtensor.wrap(local, param.spec(local.dtype))
        if is_shared := _all_ranks_have(param, name, serial):
            shown = derived(grad, param.sharded_param)
        else:
            shown = dtensor.as_replica(local, grad.device_mesh)
        with with_torch_function():
            changed = hook(shown)
        if changed is not None:
            changed = dtensor.local_or_self(changed)
            is_whole = is_shared and changed.shape == grad.shape  # as a product with a mask is
            local.copy_(region_of(grad).of(changed) if is_whole else changed)


def run_accumulation_hooks(param: HSDPParamV2, serial: int) -> None:
    """Call the hooks of `register_post_accumulate_grad_hook`, if there is a gradient."""
    for name, hook in () if param.sharded_param.grad is None else _hooks(param, after=True).items():
        token = LOCAL_ONLY.set(not _all_ranks_have(param, name, serial))
        try:
            with with_torch_function():
                hook(param.sharded_param)
        finally:
            LOCAL_ONLY.reset(token)
