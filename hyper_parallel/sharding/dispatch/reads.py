"""Reading a parameter whole, outside the calls of its unit.

Note [Reading outside a unit]
A fused loss takes the head's weight without calling the head, and a penalty sums over all weights.
The DTensor is then gathered for that one operation. In backward, each rank has a gradient for the
whole, from its own batch; their mean goes back through the DTensor to the shard. There its group
takes it, and delivers it together with the unit's own. Both collectives are announced, so ranks
that read different things get an error.

DTensor takes an index or a number to be the same on all ranks, but `weight[:length]` and
`penalty / tokens` are not. So a result with a graph keeps its recipe, and to be whole is
computed again from whole inputs. A reduction that no such number has entered keeps none: a penalty
gathers one number.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from hyper_parallel.comm.regions import part_like, redistributed
from hyper_parallel.sharding.grads.outside import averaged
from hyper_parallel.sharding.group.param_group import group_of
from hyper_parallel.sharding.params.origin import param_behind, recipe_of
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.torch_internals import dtensor
from hyper_parallel.torch_internals.dtensor import is_partial, is_replicated, local_tensor

numbers_are_whole = contextvars.ContextVar("numbers_are_whole", default=False)
"""Set around code that all ranks run, and whose numbers are known to mean the whole."""


def gather(tensor: DTensor, param: HSDPParamV2) -> torch.Tensor:
    """The whole, with no graph, where the local tensor is. Collective, unless each rank has it."""
    local = local_tensor(tensor).detach()
    return local if is_replicated(tensor) else _gather(tensor, param, None, True).to(local.device)


def _gather(
    tensor: DTensor, param: HSDPParamV2, dtype: torch.dtype | None, announces: bool
) -> torch.Tensor:
    local, device = local_tensor(tensor).detach(), param.mesh_info.device
    if is_replicated(tensor):
        return local.to(device, dtype or local.dtype, copy=True)
    if announces:
        if param.mesh_info.order.is_suspended:
            raise RuntimeError(
                f"Inside hp.join, {param.name} is read outside its unit. Leave its module in the "
                "unit that reads it, or call unshard() on it before the block, with "
                "set_reshard_after_forward(False)."
            )
        param.mesh_info.order.announce(f"reads {param.name} outside its unit\0{tensor.shape}")
    local = local.to(device, None if is_partial(tensor) else dtype).contiguous()
    spec = dtensor.make_spec(tensor.device_mesh, tensor.placements, tensor.shape, local.dtype)
    whole = redistributed(dtensor.wrap(local, spec), [Replicate()] * spec.mesh.ndim)
    return whole.to_local().to(dtype or local.dtype)


def truth(reduce: Callable[..., Any], tensor: DTensor, param: HSDPParamV2) -> DTensor:
    """Collective. `any` or `all` of a shard's whole, which a program may safely reduce again."""
    mesh, own = tensor.device_mesh, reduce(local_tensor(tensor))
    combined = Partial("max" if reduce.__name__ == "any" else "min")
    placements = [each if each.is_replicate() else combined for each in tensor.placements]
    flags = dtensor.wrap(own.int(), dtensor.make_spec(mesh, placements, (), torch.int32))
    return dtensor.as_replica(gather(flags, param).to(own), mesh)


class _Whole(torch.autograd.Function):
    """See Note [Reading outside a unit]."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, param: HSDPParamV2, *options: Any) -> Any:
        ctx.like, ctx.param = dtensor.spec_of(tensor), param
        ctx.device, ctx.is_shard = local_tensor(tensor).device, tensor is param.sharded_param
        return _gather(tensor, param, *options)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        group, dtype = group_of(ctx.param), ctx.like.tensor_meta.dtype
        assert group is not None
        mean = averaged(grad, ctx.param, group.gradient_factor)
        part = part_like(mean, ctx.like, ctx.device, dtype, copy=True)
        if ctx.is_shard:
            group.gradients.own_reads.note_sent(ctx.param, grad, local_tensor(part))
        return part, None, None, None


def whole_of(
    tensor: DTensor, param: HSDPParamV2, beside: list[torch.Tensor], *, announces: bool = True
) -> torch.Tensor:
    """`tensor` as the unit would have it, ready to meet the plain tensors `beside`."""
    compute = param.dtypes.compute
    if (group := group_of(param)) is not None:
        group.gradients.is_read_outside = True
    casts = tensor.dtype == param.dtype and any(each.dtype == compute for each in beside)
    if recipe_of(tensor) is None:
        whole = _Whole.apply(tensor, param, compute if casts else None, announces)
    else:
        whole = _by_recipe(tensor, param, announces).to(compute if casts else tensor.dtype)
    return whole.to(next((each.device for each in beside if each.ndim), whole.device))


def _by_recipe(result: DTensor, param: HSDPParamV2, announces: bool) -> torch.Tensor:
    """Without recursion, since a sum over all parameters is a chain as long as the model."""
    wholes: dict[int, torch.Tensor] = {}
    waiting: list[torch.Tensor] = [result]
    while waiting:
        tensor = waiting[-1]
        if id(tensor) in wholes:
            waiting.pop()
        elif (recipe := recipe_of(tensor)) is None:
            owner = param_behind(tensor) or param
            wholes[id(tensor)] = _Whole.apply(tensor, owner, None, announces)
        elif missing := [each for each in recipe.inputs if id(each) not in wholes]:
            waiting += missing
        else:
            wholes[id(tensor)] = recipe.compute(*(wholes[id(each)] for each in recipe.inputs))
    return wholes[id(result)]


def number(convert: Callable[..., Any], tensor: DTensor, param: HSDPParamV2 | None) -> Any:
    """Call such as `item` or `float`. It raises if `tensor` covers only this rank's part.

    Some programs mean the whole, and others go on to reduce the number by hand.
    """
    if is_replicated(tensor):
        return convert(local_tensor(tensor))
    if param is not None and numbers_are_whole.get():
        return convert(gather(tensor, param))
    raise RuntimeError(
        f"This number was computed from the shards of {param.name if param else 'a parameter'}, or "
        "of its gradient or state, so it would cover only this rank's part. For the whole, first "
        "call full_tensor() on every rank. For this rank's part, first call to_local()."
    )
