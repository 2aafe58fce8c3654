"""Patches of torch's pipeline stages, for what they do not tell their module.

`STAGE_MODULE` must have been imported. We never import it, since most jobs have no pipeline.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch

from hyper_parallel.torch_internals.patches import _patch

STAGE_MODULE = "torch.distributed.pipelining.stage"


class Leaf:
    """Stands for a weight. torch would find its node through a view, which would gather a shard."""

    requires_grad = True

    def __init__(self, node: Any, on_gradient: Callable[[], None]) -> None:
        self.grad_fn, self._on_gradient = node, on_gradient

    @property
    def grad(self) -> torch.Tensor | None:
        return self.grad_fn.variable.grad

    @grad.setter
    def grad(self, grad: torch.Tensor) -> None:
        self.grad_fn.variable.grad = grad
        self._on_gradient()


class _ParamGroups(list[Any]):
    """What the first half leaves for the second, with our part of it."""

    weights: Sequence[Any]
    note: Any


def on_split_backward(
    must_stay_whole: Callable[[list[Any], list[Any], list[torch.Tensor]], bool],
    before_inputs: Callable[[list[Any], list[torch.Tensor]], tuple[Sequence[Any], Any]],
    around_weights: Callable[[Any], AbstractContextManager[object]],
) -> None:
    """Step into both halves of a backward that computes input and weight gradients apart.

    torch finds the weights in the graph by what `parameters()` yields, and assigns their `grad`.
    `before_inputs` gets the roots and the stage's parameters. It returns the weights to look for
    in the graph, and a note, from which `around_weights` makes the second half's context.
    If `must_stay_whole` says so of the roots, inputs and parameters, the first half does it all.
    """

    def make_inputs(original: Any) -> Any:
        @wraps(original)
        def run(roots: Any, grads: Any, inputs: Any, params: Any) -> Any:
            if must_stay_whole(list(roots), list(inputs), params := list(params)):
                nothing = _ParamGroups()
                nothing.weights, nothing.note = (), ()
                grads = [None] * len(roots) if grads is None else grads  # those of a loss
                return sys.modules[STAGE_MODULE].stage_backward(roots, grads, inputs), nothing
            weights, note = before_inputs(list(roots), params)
            input_grads, param_groups = original(roots, grads, inputs, iter(weights))
            if note:
                param_groups = _ParamGroups(param_groups)
                param_groups.weights, param_groups.note = weights, note
            return input_grads, param_groups

        return run

    def make_weights(original: Any) -> Any:
        @wraps(original)
        def run(params: Any, param_groups: Any, *rest: Any, **more: Any) -> Any:
            if not isinstance(param_groups, _ParamGroups):
                return original(params, param_groups, *rest, **more)
            with around_weights(param_groups.note):
                return original(iter(param_groups.weights), param_groups, *rest, **more)

        return run

    for name, make in (
        ("stage_backward_input", make_inputs),
        ("stage_backward_weight", make_weights),
    ):
        _patch(f"pipelining.{name}", sys.modules[STAGE_MODULE], name, make)


def _patch_method(name: str, make: Callable[[Any], Any]) -> None:
    base = getattr(sys.modules[STAGE_MODULE], "_PipelineStageBase", None)
    _patch(f"PipelineStage.{name}", base, name, make)


def on_training_forward(callback: Callable[[torch.nn.Module], None]) -> None:
    """Call `callback` with a stage's module before each micro-batch that will have a backward."""

    def make(original: Any) -> Any:
        @wraps(original)
        def run(stage: Any, *args: Any, **kwargs: Any) -> Any:
            if stage.has_backward:
                callback(stage.submod)
            return original(stage, *args, **kwargs)

        return run

    _patch_method("forward_one_chunk", make)


def let_neighbours_evaluate(is_ours: Callable[[torch.nn.Module], bool]) -> None:
    """Two neighbouring stages on one rank hand gradients over even in `eval`, and then raise."""

    def make(original: Any) -> Any:
        @wraps(original)
        def run(stage: Any, *args: Any, **kwargs: Any) -> Any:
            is_idle = not stage.has_backward and is_ours(stage.submod)
            return () if is_idle else original(stage, *args, **kwargs)

        return run

    _patch_method("get_local_bwd_output", make)
    _patch_method("set_local_bwd_input", make)
