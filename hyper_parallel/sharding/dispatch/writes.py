"""Writing to a shard, or to a copy of one, as if it were the whole.

DTensor alone loses a write to `weight[0]`, which is a copy and no view, refuses plain operands,
and on the host draws the same random numbers for every shard.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.regions import part_like, region_of
from hyper_parallel.sharding.dispatch import reads
from hyper_parallel.sharding.group.host_memory import pin_for_alias
from hyper_parallel.sharding.group.param_group import group_of
from hyper_parallel.sharding.params.origin import (
    change_origin,
    first_base,
    param_behind,
    stamp_of,
    taken_from,
    view_behind,
)
from hyper_parallel.sharding.params.param import HSDPParamV2, param_of
from hyper_parallel.sharding.params.step_log import steps
from hyper_parallel.torch_internals.dtensor import local_or_self, local_tensor, rebind, spec_of
from hyper_parallel.torch_internals.tensors import bump_versions, version_of

Written = list[tuple[HSDPParamV2, int | None]]
"""The parameters whose shards a call changes, each with its version unless that is sure to move."""


def to_shards(written: Written, func: Any, args: Any, kwargs: Any, targets: Sequence[Any]) -> Any:
    """Call `func`, and have what was gathered from the `written` shards follow.

    `targets` are DTensors whose local tensors it changes behind their backs.
    """
    groups, edits = {}, None
    for param, _ in written:
        if param.edits is not edits:  # which the parameters of a group share
            edits, group = param.edits, group_of(param)
            if group is not None and group.copies_shards:
                groups[edits] = group
                group.before_shard_write()
    result, now = func(*args, **kwargs), next(steps.clock)
    bump_versions(targets)
    for edits in groups:
        edits.stop()
    for param, version in written:
        param.history.note_written(now)
        if version is None or version_of(param.sharded_param) != version:  # unlike through `.data`
            param.note_changed()
    for group in groups.values():
        group.after_shard_write()
    return result


def refresh(tensor: DTensor) -> None:
    """Get a tensor ready to be read or aliased.

    A copy that stands for a view is taken again if its base has changed, which is collective.
    """
    if (param := param_of(tensor)) and (group := group_of(param)):
        pin_for_alias(group)
    if (view := view_behind(tensor)) is None or (param := param_behind(tensor)) is None:
        return
    if (stamp := stamp_of(tensor, param)) != view.stamp:
        whole = taken_from(reads.gather(first_base(tensor), param), tensor)
        rebind(tensor, region_of(tensor).of(whole))
        change_origin(tensor, view=view._replace(stamp=stamp))


def _among_zeros(tensor: DTensor) -> torch.Tensor:
    """A stand-in for the whole in which only this rank's part is right."""
    local = local_tensor(tensor).detach()
    whole = local.new_zeros(tensor.shape)
    region_of(tensor).of(whole).copy_(local)
    return whole


def write_as_whole(
    target: DTensor, param: HSDPParamV2, write: Callable[..., Any], *, reads_other_parts: bool
) -> None:
    """Call `write` on a whole stand-in for `target`, and keep this rank's part of the result."""
    root = first_base(target)
    if root.requires_grad and target.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{param.name}, or what was computed from it, is changed in place while it requires "
            "grad. Do it under torch.no_grad(), or call full_tensor() first."
        )
    whole = reads.gather(root, param) if reads_other_parts else _among_zeros(root)
    write(taken_from(whole, target))
    local_tensor(root).detach().copy_(region_of(root).of(whole))
    bump_versions([target, root])


def laid_out_like(whole: torch.Tensor, target: DTensor) -> DTensor:
    """Cut a tensor that each rank has all of as `target` is cut, for an element-wise write."""
    local = local_tensor(target)
    dtype = local.dtype if whole.is_floating_point() and local.is_floating_point() else whole.dtype
    whole = local_or_self(whole).detach().expand(target.shape)
    return part_like(whole, spec_of(target), local.device, dtype)


def draw_as_whole(like: DTensor, draw: Callable[[torch.Tensor], torch.Tensor]) -> DTensor:
    """This rank's part of what `draw` makes of the whole, element by element."""
    whole = draw(_among_zeros(like))
    return part_like(whole, spec_of(like), whole.device, whole.dtype, copy=True)
