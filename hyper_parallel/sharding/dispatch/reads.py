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

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate

from hyper_parallel.comm.regions import region_of
from hyper_parallel.sharding.group.param_group import group_of
from hyper_parallel.sharding.params.origin import param_behind, recipe_of
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.torch_internals import autograd, dtensor
from hyper_parallel.torch_internals.tensors import no_torch_function

_ROUTED = "hyper_parallel.routed"
_numbers_are_whole = contextvars.ContextVar("numbers_are_whole", default=False)


def is_data_parallel_only(param: HSDPParamV2) -> bool:
    return param.sharding_spec.mesh.ndim == param.mesh_info.mesh.ndim


def is_replicated(tensor: DTensor) -> bool:
    sizes = tensor.device_mesh.shape
    return all(p.is_replicate() or n == 1 for p, n in zip(tensor.placements, sizes, strict=True))


def _announce_read(param: HSDPParamV2, shape: torch.Size) -> None:
    if param.mesh_info.order.is_suspended:
        raise RuntimeError(
            f"Inside hp.join, {param.name} is read outside its unit. Leave its module in the unit "
            "that reads it, or call unshard() on it before the block, with "
            "set_reshard_after_forward(False)."
        )
    param.mesh_info.order.announce(f"reads {param.name} outside its unit\0{shape}")


def gather(
    tensor: DTensor, param: HSDPParamV2, dtype: torch.dtype | None = None, announces: bool = True
) -> torch.Tensor:
    """Collective, unless each rank has it all. The result is on the mesh's device."""
    local, device = dtensor.local_tensor(tensor).detach(), param.mesh_info.device
    if is_replicated(tensor):
        return local.to(device, dtype or local.dtype, copy=True)
    if announces:
        _announce_read(param, tensor.shape)
    is_partial = any(placement.is_partial() for placement in tensor.placements)
    local = local.to(device, local.dtype if is_partial else dtype or local.dtype).contiguous()
    spec = dtensor.make_spec(tensor.device_mesh, tensor.placements, tensor.shape, local.dtype)
    with torch.no_grad():
        whole = dtensor.wrap(local, spec).full_tensor()
    return whole.to(dtype or whole.dtype)


def replica(whole: torch.Tensor, like: DTensor) -> DTensor:
    """`whole` as a DTensor that each rank has all of, with its strides and its graph."""
    if whole.requires_grad:
        return DTensor.from_local(whole, like.device_mesh, shape=whole.shape, stride=whole.stride())
    return dtensor.as_replica(whole, like.device_mesh)


def truth(reduce: Callable[..., Any], tensor: DTensor, param: HSDPParamV2) -> DTensor:
    """Collective. `any` or `all` of the whole, which a program may safely reduce once more."""
    mesh, local = tensor.device_mesh, dtensor.local_tensor(tensor)
    if any(each.is_partial() for each in tensor.placements):
        return dtensor.as_replica(reduce(gather(tensor, param)).to(local.device), mesh)
    own, combined = reduce(local), Partial("max" if reduce.__name__ == "any" else "min")
    placements = [each if each.is_replicate() else combined for each in tensor.placements]
    flags = dtensor.wrap(own.int(), dtensor.make_spec(mesh, placements, (), torch.int32))
    return dtensor.as_replica(gather(flags, param).to(own), mesh)


def _averaged(grad: torch.Tensor, like: dtensor.Spec, param: HSDPParamV2) -> torch.Tensor:
    """This rank's part of what a reduction would make of the ranks' whole gradients."""
    mesh_info, group = param.mesh_info, group_of(param)
    assert group is not None and like.tensor_meta is not None
    mesh_info.order.announce(
        f"averages a gradient of {param.name} from outside its unit\0{grad.shape}"
    )
    wide = torch.promote_types(like.tensor_meta.dtype, torch.float32)
    total = grad.detach().to_dense().to(mesh_info.device, wide) * group.gradient_factor
    total = total.contiguous()
    for process_group in mesh_info.ranks.groups:
        if process_group.size() > 1:
            dist.all_reduce(total, group=process_group)
    return total.to(like.tensor_meta.dtype)


def _laid_out(whole: torch.Tensor, like: dtensor.Spec, device: torch.device) -> DTensor:
    placements = [Replicate() if each.is_partial() else each for each in like.placements]
    spec = dtensor.make_spec(like.mesh, placements, whole.shape, whole.dtype)
    part = region_of(dtensor.wrap(whole, spec)).of(whole)
    return dtensor.wrap(part.to(device, copy=True, memory_format=torch.contiguous_format), spec)


class _Whole(torch.autograd.Function):
    """See Note [Reading outside a unit]."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, param: HSDPParamV2, *options: Any) -> Any:
        ctx.like, ctx.param = dtensor.spec_of(tensor), param
        ctx.device = dtensor.local_tensor(tensor).device
        return gather(tensor, param, *options)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _laid_out(_averaged(grad, ctx.like, ctx.param), ctx.like, ctx.device), *[None] * 3


def whole_of(
    tensor: DTensor, param: HSDPParamV2, beside: list[torch.Tensor], *, announces: bool = True
) -> torch.Tensor:
    """`tensor` as the unit would have it, ready to meet the plain tensors `beside`."""
    compute = param.dtypes.compute
    if (group := group_of(param)) is not None:
        group.gradients.is_read_outside = True
    casts = tensor.dtype == param.dtype and any(each.dtype == compute for each in beside)
    if autograd.in_custom_function():
        route_plain_gradient(param)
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
            wholes[id(tensor)] = recipe.compute([wholes[id(each)] for each in recipe.inputs])
    return wholes[id(result)]


def route_plain_gradient(param: HSDPParamV2) -> None:
    """A custom `Function` that was given the shard returns this rank's whole gradient for it."""
    if param.sharded_param.requires_grad:
        with torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(param.sharded_param).node
        if not node.metadata.get(_ROUTED):  # type: ignore[attr-defined]
            node.metadata[_ROUTED] = True  # type: ignore[index]
            node.register_prehook(functools.partial(_take_plain_gradient, weakref.ref(param)))


def _take_plain_gradient(reference: "weakref.ref[HSDPParamV2]", grads: Any) -> Any:
    (grad,), param = grads, reference()
    if param is None or grad is None or isinstance(grad, DTensor):
        return None
    with no_torch_function():
        like, group = param.spec(param.dtype), group_of(param)
        mean = _laid_out(_averaged(grad, like, param), like, param.local.device)
    assert group is not None
    group.listener.on_outside_gradient(group)
    group.gradients.add_outside(param, dtensor.local_tensor(mean))
    return (None,)  # autograd would refuse a gradient of another kind


def number(convert: Callable[..., Any], tensor: DTensor, param: HSDPParamV2 | None) -> Any:
    """Call such as `item` or `float`. It raises if `tensor` covers only this rank's part.

    Some programs mean the whole, and others go on to reduce the number by hand.
    """
    if is_replicated(tensor):
        return convert(dtensor.local_tensor(tensor))
    if param is not None and _numbers_are_whole.get():
        return convert(gather(tensor, param))
    raise RuntimeError(
        f"This number was computed from the shards of {param.name if param else 'a parameter'}, or "
        "of its gradient or state, so it would cover only this rank's part. For the whole, first "
        "call full_tensor() on every rank. For this rank's part, first call to_local()."
    )


@contextlib.contextmanager
def whole_numbers() -> Iterator[None]:
    """A context for code that all ranks run, and whose numbers are known to mean the whole."""
    token = _numbers_are_whole.set(True)
    try:
        yield
    finally:
        _numbers_are_whole.reset(token)
