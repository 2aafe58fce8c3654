"""Reading a parameter whole, outside the calls of its unit.

Note [Reading outside a unit]
A fused loss takes the head's weight without calling the head, and a penalty sums over all weights.
The DTensor is then gathered for that one operation. In backward, each rank has a gradient for the
whole, from its own batch; their mean goes back through the DTensor to the shard. There its group
takes it, and delivers it together with the unit's own. Both collectives are announced, so ranks
that read different things get an error.

DTensor takes an index or a number to be the same on all ranks, but `weight[:length]` and
`penalty / tokens` are not. So a result with a graph keeps its recipe, and to be whole is
computed again from whole inputs. A plain reduction keeps none: a penalty gathers one number.
"""

import functools
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from hyper_parallel.comm.regions import region_of
from hyper_parallel.sharding.group.param_group import group_of
from hyper_parallel.sharding.params.origin import param_behind, recipe_of
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.torch_internals import autograd, dtensor
from hyper_parallel.torch_internals.tensors import no_torch_function

_ROUTED = "hyper_parallel.routed"


def is_data_parallel_only(param: HSDPParamV2) -> bool:
    return param.sharding_spec.mesh.ndim == param.mesh_info.mesh.ndim


def is_replicated(tensor: DTensor) -> bool:
    sizes = tensor.device_mesh.shape
    return all(p.is_replicate() or n == 1 for p, n in zip(tensor.placements, sizes, strict=True))


def _announce_read(param: HSDPParamV2) -> None:
    if param.mesh_info.order.is_suspended:
        raise RuntimeError(
            f"Inside hp.join, {param.name} is read outside its unit. Leave its module in the unit "
            "that reads it, or call unshard() on it before the block, with "
            "set_reshard_after_forward(False)."
        )
    param.mesh_info.order.announce(f"reads {param.name} outside its unit")


def gather(
    tensor: DTensor, param: HSDPParamV2, dtype: torch.dtype | None = None, announces: bool = True
) -> torch.Tensor:
    """Collective, unless each rank has it all. The result is on the mesh's device."""
    local, device = dtensor.local_tensor(tensor).detach(), param.mesh_info.device
    if is_replicated(tensor):
        return local.to(device, dtype or local.dtype, copy=True)
    if announces:
        _announce_read(param)
    is_partial = any(placement.is_partial() for placement in tensor.placements)
    local = local.to(device, local.dtype if is_partial else dtype or local.dtype).contiguous()
    spec = dtensor.make_spec(tensor.device_mesh, tensor.placements, tensor.shape, local.dtype)
    with torch.no_grad():
        whole = dtensor.wrap(local, spec).full_tensor()
    return whole.to(dtype or whole.dtype)


def replicated(tensor: DTensor, param: HSDPParamV2) -> DTensor:
    """Collective. As `gather`, but the result stays a DTensor."""
    _announce_read(param)
    return tensor.redistribute(placements=[Replicate()] * tensor.device_mesh.ndim)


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


def warn_of_local_number(param: HSDPParamV2, stacklevel: int) -> None:
    """Gathering it would hang the usual `if rank == 0: print(...)`."""
    warnings.warn(
        f"This number was computed from the shards of {param.name} or its gradient, so it covers "
        "only this rank's part. For the whole, call full_tensor() on it first, on every rank. "
        "hyper_parallel.clip_grad_norm_ returns the whole norm.",
        stacklevel=stacklevel + 1,
    )
