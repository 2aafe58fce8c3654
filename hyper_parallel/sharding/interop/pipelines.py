"""What a sharded module must learn from the pipeline stage that runs it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from hyper_parallel.sharding.group.param_group import HSDPParamGroup, group_of
from hyper_parallel.sharding.params.containers import Conversion
from hyper_parallel.sharding.params.param import param_of
from hyper_parallel.sharding.runtime.scheduler import Scheduler
from hyper_parallel.sharding.runtime.tape import Graph
from hyper_parallel.sharding.runtime.weight_backward import WeightBackward
from hyper_parallel.sharding.unit.membership import STATE
from hyper_parallel.torch_internals import pipelining


class _Deferred(NamedTuple):
    """What one scheduler needs for one micro-batch's weight gradients."""

    scheduler: Scheduler
    groups: list[HSDPParamGroup]
    conversions: list[Conversion]


def _widen(group: HSDPParamGroup | None) -> None:
    """Add a weight's gradient to its wider sum now, or a whole stage's would stand beside them."""
    if group is None or group.dtypes.compute == group.dtypes.reduce:
        return
    if not group.settings.sync_gradients and (plan := group.gradient_plan()) is not None:
        group.gradients.keep_local(plan)


def _must_stay_whole(roots: list[Any], inputs: list[Any], tensors: list[torch.Tensor]) -> bool:
    """Whether an output depends on no trained input, so that torch's split would lose its gradient.

    All outputs are such when the earlier stages are frozen.
    """
    if not any(map(param_of, tensors)):
        return False
    sources = {id(each) for each in inputs if getattr(each, "requires_grad", False)}
    trained = (root for root in roots if getattr(root, "requires_grad", False))
    return any(sources.isdisjoint(Graph([root]).leaves()) for root in trained)


def _before_inputs(
    roots: list[Any], tensors: list[torch.Tensor]
) -> tuple[Sequence[Any], list[_Deferred]]:
    """Find the weights' leaves in the graph, and what their gradients will need later.

    The module holds one form of each parameter, but the graph may have the other, or both.
    """
    params = [param_of(tensor) for tensor in tensors]
    groups = list(dict.fromkeys(filter(None, map(group_of, filter(None, params)))))
    if not groups:
        return tensors, []
    graph = Graph(roots)
    leaves = graph.leaves()
    weights: list[Any] = []
    for tensor, param in zip(tensors, params, strict=True):
        if param is None:
            weights.append(tensor)
        else:
            forms = id(param.unsharded), id(param.sharded_param)
            widen = functools.partial(_widen, group_of(param))
            weights += [pipelining.Leaf(leaves[form], widen) for form in forms if form in leaves]
    deferred = []
    for scheduler in dict.fromkeys(cast(Scheduler, group.listener) for group in groups):
        tapes = graph.tapes_reached(scheduler.tapes.in_reach())
        calls = dict.fromkeys(call for tape in tapes for call in tape.events)
        conversions = [call.conversion for call in calls if call.conversion is not None]
        own = [group for group in groups if group.listener is scheduler]
        deferred.append(_Deferred(scheduler, own, conversions))
    return weights, deferred


@contextlib.contextmanager
def _around_weights(deferred: list[_Deferred]) -> Iterator[None]:
    """Run the weights' half of a split backward inside each scheduler's `WeightBackward`."""
    with contextlib.ExitStack() as stack:
        for scheduler, groups, conversions in deferred:
            stack.enter_context(WeightBackward(scheduler, groups, conversions).running())
        yield


def _before_micro_batch(module: nn.Module) -> None:
    """Leave it to the stage to end the step, which a micro-batch's backward must not."""
    if (state := vars(module).get(STATE)) is not None:
        state.unit.settings.manual_finalization = True


def _holds_a_unit(module: nn.Module) -> bool:
    return any(STATE in vars(each) for each in module.modules())


def install() -> None:
    """Patch torch's pipeline stages."""
    pipelining.on_training_forward(_before_micro_batch)
    pipelining.on_split_backward(_must_stay_whole, _before_inputs, _around_weights)
    pipelining.let_neighbours_evaluate(_holds_a_unit)
