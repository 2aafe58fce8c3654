"""The user's hooks on shards, which see reduced gradients.

Note [Hooks on some ranks]
Most operations on a DTensor communicate, so a hook that only some ranks have would hang them. A
rank therefore votes for each new hook before it sends that gradient. Once the sum has arrived, all
votes are in. A hook without a vote from every rank sees this rank's part as if it were the whole.
"""

import contextvars
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hyper_parallel.comm.regions import region_of
from hyper_parallel.device.events import record_event
from hyper_parallel.sharding.params.origin import derived
from hyper_parallel.sharding.params.param import HSDPParamV2, OwnHook
from hyper_parallel.torch_internals import dtensor
from hyper_parallel.torch_internals.autograd import accumulation_hooks, gradient_hooks
from hyper_parallel.torch_internals.tensors import with_torch_function

LOCAL_ONLY = contextvars.ContextVar("LOCAL_ONLY", default=False)
"""Whether the running hook is one that other ranks lack."""


def _hooks(param: HSDPParamV2, *, after: bool) -> dict[str, Callable[..., Any]]:
    """By a name that other ranks give to theirs too."""
    hooks = (
        (accumulation_hooks(param.sharded_param) or {}).values() if after else param.user_hooks()
    )
    named: dict[str, Callable[..., Any]] = {}
    for each in hooks:
        hook = each.hook if isinstance(each, _Guarded) else each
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


def _run_before(
    param: HSDPParamV2, name: str, serial: int, hook: Callable[..., Any], grad: Any
) -> torch.Tensor | None:
    if grad is None:
        return None
    if is_shared := _all_ranks_have(param, name, serial):
        shown = derived(grad, param.sharded_param)
    else:
        shown = dtensor.as_replica(dtensor.local_tensor(grad), grad.device_mesh)
    with with_torch_function():
        changed = hook(shown)
    if changed is None:
        return None
    local = dtensor.local_or_self(changed)
    if is_shared and local.shape == grad.shape:  # as a product with a plain mask is
        local = region_of(grad).of(local).contiguous()
    return dtensor.wrap(local, dtensor.spec_of(grad))


def _run_after(
    param: HSDPParamV2, name: str, serial: int, hook: Callable[..., Any], sharded: torch.Tensor
) -> None:
    token = LOCAL_ONLY.set(not _all_ranks_have(param, name, serial))
    try:
        with with_torch_function():
            hook(sharded)
    finally:
        LOCAL_ONLY.reset(token)


def run_gradient_hooks(param: HSDPParamV2, local: torch.Tensor, serial: int) -> None:
    """They may change `local`, the reduced gradient of this backward."""
    for name, hook in _hooks(param, after=False).items():
        grad = dtensor.wrap(local, param.spec(local.dtype))
        if (changed := _run_before(param, name, serial, hook, grad)) is not None:
            local.copy_(dtensor.local_tensor(changed))


def run_accumulation_hooks(param: HSDPParamV2, serial: int) -> None:
    if param.sharded_param.grad is not None:
        for name, hook in _hooks(param, after=True).items():
            _run_after(param, name, serial, hook, param.sharded_param)


class _Guarded:
    """A user's hook, for when autograd calls it. The parameter is held weakly, as by our own."""

    __torch_unserializable__ = True

    def __init__(
        self, hook: Any, run: Callable[..., Any], param: HSDPParamV2, name: str, serial: int
    ) -> None:
        self.hook, self._run, self._param = hook, run, weakref.ref(param)
        self._vote = name, serial

    def __call__(self, tensor: torch.Tensor) -> Any:
        param = self._param()
        return None if param is None else self._run(param, *self._vote, self.hook, tensor)


def guard_hooks(param: HSDPParamV2, serial: int) -> None:
    """Call before sending a gradient that autograd itself will hand to the shard's hooks."""
    sharded = param.sharded_param
    vote_for_hooks([param], serial)
    for after, hooks_of in (False, gradient_hooks), (True, accumulation_hooks):
        table = hooks_of(sharded) or {}
        keys = [key for key, hook in table.items() if not isinstance(hook, OwnHook)]
        for key, (name, hook) in zip(keys, _hooks(param, after=after).items(), strict=True):
            table[key] = _Guarded(hook, _run_after if after else _run_before, param, name, serial)
