"""The user's hooks on shards, which see reduced gradients.

Note [Hooks on some ranks]
Most operations on a DTensor communicate, so a hook that only some ranks have would hang them. A
rank therefore votes for each new hook before it sends that gradient. Once the sum has arrived, all
votes are in. A hook without a vote from every rank sees the whole gradient of this rank's own
batch, as it would under DDP, so that is kept until the hook is known to be on all ranks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hyper_parallel.comm.regions import region_of
from hyper_parallel.device.events import record_event
from hyper_parallel.sharding.params.origin import derived
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.torch_internals import dtensor
from hyper_parallel.torch_internals.tensors import version_of, with_torch_function

OwnGradients = dict[HSDPParamV2, torch.Tensor | None]
"""This rank's whole gradients. `None` stands for one to which a penalty on shards has added."""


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


def _due_hooks(param: HSDPParamV2, *, after: bool) -> list[tuple[str, Callable[..., Any]]]:
    """Without those that were registered after the gradient was sent, and so have had no vote."""
    return [each for each in _hooks(param, after=after).items() if each[0] in param.hook_verdicts]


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
    return bool(verdicts[name])


def needs_own_gradient(param: HSDPParamV2) -> bool:
    """Whether it has a hook of `register_hook` that other ranks may lack."""
    return not all(map(param.hook_verdicts.get, _hooks(param, after=False)))


def own_gradients(
    params: Sequence[HSDPParamV2], grads: Sequence[torch.Tensor | None], outside: OwnGradients
) -> OwnGradients:
    """Copies of the unit's `grads` that such hooks need, added to those from `outside` it."""
    own = dict(outside)
    for param, grad in zip(params, grads, strict=True):
        if grad is not None and needs_own_gradient(param):
            earlier = own.get(param, 0)
            own[param] = None if earlier is None else grad.to(param.dtypes.grad) + earlier
    return own


def _not_on_all_ranks(param: HSDPParamV2, deed: str) -> RuntimeError:
    return RuntimeError(
        f"Not every rank has this hook on {param.name}, so it cannot {deed}. Register it on all "
        "ranks at the same step, and let it ask for the rank where that matters."
    )


def _show_own_gradient(param: HSDPParamV2, hook: Any, own: torch.Tensor | None) -> None:
    if own is None:
        raise _not_on_all_ranks(param, "see the gradient of a penalty, which is sharded")
    version = version_of(own)
    with with_torch_function():
        changed = hook(own)
    if (changed is not None and changed is not own) or version_of(own) != version:
        raise _not_on_all_ranks(param, "change the gradient")


def run_gradient_hooks(
    param: HSDPParamV2, local: torch.Tensor, serial: int, own: OwnGradients
) -> None:
    """Call the hooks of `register_hook`, which may change `local`: this backward's gradient."""
    for name, hook in _due_hooks(param, after=False):
        if not _all_ranks_have(param, name, serial):
            if param in own:
                _show_own_gradient(param, hook, own[param])
            continue
        grad = dtensor.wrap(local, param.spec(local.dtype))
        shown = derived(grad, param.sharded_param)
        with with_torch_function():
            changed = hook(shown)
        if changed is not None:
            changed = dtensor.local_or_self(changed)
            is_whole = changed.shape == grad.shape  # as a product with a mask is
            local.copy_(region_of(grad).of(changed) if is_whole else changed)


def run_accumulation_hooks(param: HSDPParamV2, serial: int) -> None:
    """Call the hooks of `register_post_accumulate_grad_hook`, if there is a gradient."""
    for name, hook in () if param.sharded_param.grad is None else _due_hooks(param, after=True):
        if not _all_ranks_have(param, name, serial):
            raise _not_on_all_ranks(param, "see the accumulated gradient, which is sharded")
        with with_torch_function():
            hook(param.sharded_param)
