"""Writing to a shard, or to a copy of one, as if it were the whole.

DTensor alone loses a write to `weight[0]`, which is a copy and no view, refuses plain operands,
and on the host draws the same random numbers for every shard.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.regions import region_of
from hyper_parallel.sharding.dispatch import reads
from hyper_parallel.sharding.group.param_group import group_of
from hyper_parallel.sharding.params.origin import (
    change_origin,
    count_write,
    param_behind,
    path_to_root,
    share_memory,
    stamp_of,
    view_behind,
)
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.sharding.params.step_log import steps
from hyper_parallel.torch_internals import dtensor
from hyper_parallel.torch_internals.tensors import version_of


def refresh(tensor: DTensor) -> None:
    """Take a copy that stands for a view again, if its base has changed. That is collective."""
    if (view := view_behind(tensor)) is None or (param := param_behind(tensor)) is None:
        return
    if (stamp := stamp_of(tensor, param)) != view.stamp:
        root, views = path_to_root(tensor)
        assert isinstance(root, DTensor)
        whole = reads.gather(root, param).to(dtensor.local_tensor(root).device)
        for each in views:
            whole = each.take(whole)
        dtensor.rebind(tensor, region_of(tensor).of(whole))
        change_origin(tensor, view=view._replace(stamp=stamp))


@contextlib.contextmanager
def reaching_the_gathered(target: torch.Tensor, param: HSDPParamV2) -> Iterator[None]:
    """A context for a write to `target`. If that changes the shard, what was gathered follows."""
    group = group_of(param)
    if group is None or not share_memory(path_to_root(target)[0], param.local):
        yield
        return
    group.before_shard_write()
    version = version_of(param.sharded_param)
    yield
    count_write(param)
    param.written_after = steps.backwards
    # As in a plain model, a write through `.data` goes unseen by a pending backward.
    group.after_shard_write(param, breaks_graph=version_of(param.sharded_param) != version)


def write_as_whole(
    target: torch.Tensor,
    param: HSDPParamV2,
    write: Callable[[torch.Tensor], object],
    *,
    reads_other_parts: bool,
) -> None:
    """Call `write` on a whole stand-in for `target`, and keep this rank's part of the result."""
    root, views = path_to_root(target)
    assert isinstance(root, DTensor)
    if root.requires_grad and target.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{param.name}, or what was computed from it, is changed in place while it requires "
            "grad. Do it under torch.no_grad(), or call full_tensor() first."
        )
    local, region = dtensor.local_tensor(root).detach(), region_of(root)
    if reads_other_parts:
        whole = reads.gather(root, param).to(local.device)
    else:
        whole = local.new_zeros(root.shape)
        region.of(whole).copy_(local)
    stand_in = whole
    for view in views:
        stand_in = view.take(stand_in)
    write(stand_in)
    local.copy_(region.of(whole))
    torch.autograd.graph.increment_version([target, root])


def laid_out_like(whole: torch.Tensor, target: DTensor) -> DTensor:
    """Cut a tensor that each rank has all of as `target` is cut, for an element-wise write."""
    local, mesh = dtensor.local_tensor(target), target.device_mesh
    dtype = local.dtype if whole.is_floating_point() and local.is_floating_point() else whole.dtype
    whole = whole.detach().expand(target.shape)
    if any(placement.is_partial() for placement in target.placements):
        return dtensor.as_replica(whole.to(local.device, dtype).contiguous(), mesh)
    part = region_of(target).of(whole).to(local.device, dtype).contiguous()
    return dtensor.wrap(part, dtensor.make_spec(mesh, target.placements, target.shape, dtype))


def draw_as_whole(like: DTensor, draw: Callable[[torch.Tensor], torch.Tensor]) -> DTensor:
    """This rank's part of what `draw` makes of the whole, element by element."""
    local, region = dtensor.local_tensor(like).detach(), region_of(like)
    whole = local.new_zeros(like.shape)
    region.of(whole).copy_(local)
    part = region.of(draw(whole)).clone(memory_format=torch.contiguous_format)
    return dtensor.wrap(
        part, dtensor.make_spec(like.device_mesh, like.placements, like.shape, part.dtype)
    )
