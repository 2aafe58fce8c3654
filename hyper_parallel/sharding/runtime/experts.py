"""Gives a zero gradient to the experts of a rank that got no token.

A rank without tokens may never read its slice of a stacked weight. The whole weight has a gradient
all the same, if any rank's slice has one, and an optimizer then moves every expert by its momentum
and decay. The flags of Note [Used flags] travel only on the data-parallel mesh, so they miss this.
"""

from collections.abc import Collection, Iterator

import torch
import torch.distributed as dist

from hyper_parallel.comm.groups import carrier
from hyper_parallel.sharding.grads.accumulator import install_gradient
from hyper_parallel.sharding.group.param_group import group_of
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.sharding.runtime.unit import Unit, groups_of
from hyper_parallel.torch_internals.dtensor import sharded_dim
from hyper_parallel.torch_internals.tensors import no_torch_function


def _params_of(units: Collection[Unit]) -> list[HSDPParamV2]:
    return [param for group in groups_of(units) for param in group.params]


def _sliced_over(param: HSDPParamV2) -> Iterator[dist.ProcessGroup]:
    """The groups, beneath the data-parallel mesh, that divide its first dimension."""
    spec = param.sharding_spec
    for dim in range(param.mesh_info.mesh.ndim, spec.mesh.ndim):
        if sharded_dim(spec.placements[dim]) == 0 and spec.mesh.size(dim) > 1:
            yield spec.mesh.get_group(dim)


def _is_reduced(param: HSDPParamV2) -> bool:
    """Whether this backward reduces the parameter's gradient, rather than accumulating it."""
    group = group_of(param)
    return group is not None and group.settings.sync_gradients and group.settings.all_reduce


def _give_zeros(param: HSDPParamV2) -> None:
    group = group_of(param)
    plan = None if group is None else group.gradient_plan()
    if plan is not None and param in plan.params:
        zeros = torch.zeros(param.local_shape, dtype=plan.grad_dtype, device=param.local.device)
        install_gradient(plan, plan.params.index(param), zeros)


class ExpertSlices:
    """The parameters of one module tree that are spread over one expert group."""

    def __init__(
        self, group: dist.ProcessGroup, params: list[HSDPParamV2], units: Collection[Unit]
    ) -> None:
        self._group, self._params = group, sorted(params, key=lambda param: param.name)
        inside = {unit: set(_params_of(unit.subtree())) for unit in units}
        spread = set(params)
        self.holders = {unit for unit, own in inside.items() if own & spread and own - spread}
        """The units with dense weights too, which every rank of the group is sure to run."""

    def complete_gradients(self) -> None:
        """Give zeros to each slice that lacks a gradient, if another rank's slice has one.

        All ranks of the expert group must call it. Only one that lacks a gradient waits for the
        device.
        """
        params = list(filter(_is_reduced, self._params))
        if not params:
            return
        with no_torch_function():
            missing = [i for i, param in enumerate(params) if param.sharded_param.grad is None]
            device = carrier(self._group, params[0].mesh_info.device)
            flags = torch.ones(len(params), dtype=torch.int32, device=device)
            for index in missing:
                flags[index].zero_()
            dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
            if any(params[index].sharded_param.requires_grad for index in missing):
                is_used = flags.tolist()
                for index in missing:
                    if is_used[index]:
                        _give_zeros(params[index])


def find_experts(units: Collection[Unit]) -> list[ExpertSlices]:
    """The parameters that are slices of experts, by the process group that they are spread over.

    Experts are stacked, or spread over data-parallel ranks. Other slices are tensor parallel: all
    ranks use those alike, so they are spared the collective.
    """
    sliced: dict[dist.ProcessGroup, list[HSDPParamV2]] = {}
    for param in _params_of(units):
        for group in _sliced_over(param):
            sliced.setdefault(group, []).append(param)
    meshes = {unit.mesh_info.mesh for unit in units} if sliced else ()
    peers = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    found = [
        ExpertSlices(group, params, units)
        for group, params in sliced.items()
        if any(len(param.sharding_spec.shape) > 2 for param in params)
        or len(peers.intersection(dist.get_process_group_ranks(group))) > 1
    ]
    return [each for each in found if each.holders]
