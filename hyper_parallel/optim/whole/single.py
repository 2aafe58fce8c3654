"""The user's optimizer class, run on one whole tensor that is only there during its step."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hyper_parallel.layout.nesting import leaves, map_leaves
from hyper_parallel.optim import trial
from hyper_parallel.optim.state import Settings, cloned, settings_of
from hyper_parallel.torch_internals.optim import step_quietly


@dataclass(frozen=True)
class OptimizerFactory:
    """Makes optimizers as the user would have, for one of their groups."""

    optimizer_class: Callable[..., Optimizer]
    defaults: Settings
    given: Settings
    """What the user wrote in the group. Some constructors refuse any other key."""

    @property
    def name(self) -> str:
        return getattr(self.optimizer_class, "__name__", "this optimizer")

    def __call__(self, params: list[nn.Parameter]) -> Optimizer:
        groups = [{**self.given, "params": params}] if self.given else params
        optimizer = self.optimizer_class(groups, **self.defaults)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{self.name} must make a torch.optim.Optimizer, and does not.")
        return optimizer


class SingleTensorOptimizer:
    """An optimizer of its own for one tensor. Between steps it holds no values and no state.

    It is made while the tensor is whole, so that its constructor may read it.
    """

    def __init__(
        self, make: OptimizerFactory, param: nn.Parameter, name: str | None = None
    ) -> None:
        self._param, self._name = param, name
        self._optimizer = make([param])
        self._is_new = True

    def suits(self, weight: Tensor) -> bool:
        return (weight.dtype, weight.device) == (self._param.dtype, self._param.device)

    def step(
        self, weight: Tensor, grad: Tensor | None, state: dict[str, Any], settings: Settings
    ) -> tuple[Tensor, Settings]:
        """Updates `state`. Returns the new weight, and the settings that the step has changed."""
        param, optimizer = self._param, self._optimizer
        group = next(group for group in optimizer.param_groups if group["params"])
        group.update(cloned(settings))
        if self._name is not None:
            group["param_names"] = [self._name]
        if self._is_new and state:  # loaded, or left by an optimizer on another device
            counters_too = settings.get("fused") or settings.get("capturable")
            staying = () if counters_too else ("step",)
            state.update(
                {k: _moved(v, weight.device) for k, v in state.items() if k not in staying}
            )
        elif self._is_new:
            state.update(optimizer.state.get(param, {}))  # what the constructor has made
        self._is_new = False
        param.data, optimizer.state[param] = weight, state
        param.grad = grad
        try:
            step_quietly(optimizer)
            weight, after = param.data, dict(optimizer.state[param])
        finally:
            param.grad = None
            param.data = weight.new_zeros(()).expand(weight.shape)
            optimizer.state.pop(param, None)
        state.clear()
        state.update(after)
        now = settings_of(group).items()
        return weight, {k: v for k, v in now if k not in settings or not _same(v, settings[k])}


def _moved(value: Any, device: torch.device) -> Any:
    return map_leaves(lambda _, x: x.to(device) if isinstance(x, Tensor) else x, value)


def _same(first: Any, second: Any) -> bool:
    a, b = leaves(first), leaves(second)
    return a.keys() == b.keys() and all(
        torch.equal(a[path].cpu(), b[path].cpu())
        if isinstance(a[path], Tensor) and isinstance(b[path], Tensor)
        else a[path] is b[path] or a[path] == b[path]
        for path in a
    )


def common_changes(make: OptimizerFactory, changes: Iterable[Settings]) -> Settings:
    """What the tensors of one group have all done to it, such as counting the step."""
    first, *others = changes
    for other in others:
        for key in sorted(first.keys() | other.keys()):
            if key not in first or key not in other or not _same(first[key], other[key]):
                raise ValueError(
                    _refusal(
                        make, f"its parameters leave different values of {key!r} in their group"
                    )
                )
    return first


def _refusal(make: OptimizerFactory, reason: str) -> str:
    return (
        f"WholeTensorOptimizer cannot run {make.name}: {reason}. It gives each tensor an optimizer "
        "of its own, so an update may depend only on that tensor, its gradient, its state and its "
        "group's settings. For a global gradient norm, use hyper_parallel.clip_grad_norm_ instead."
    )


def try_out(make: OptimizerFactory, params: Sequence[Tensor]) -> Optimizer:
    """Refuse a class whose tensors train differently apart. Returns an optimizer of tiny ones."""
    with trial.sandbox():
        tiny = trial.tiny_pairs(params)
        try:
            sample = make(copy.deepcopy(tiny))
        except ValueError as error:
            shapes = ", ".join({param.ndim: str(tuple(param.shape)) for param in params}.values())
            raise ValueError(
                f"{make.name}, tried on small stand-ins for {shapes}: {error}"
            ) from error
        closure = inspect.signature(sample.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise ValueError(_refusal(make, "its step needs a closure"))
        settings = trial.trial_settings(sample.param_groups[0])
        apart = functools.partial(_train_apart, make, settings)
        couples = functools.partial(
            trial.couples_parameters, make, settings, train_apart=apart, skips_one=True
        )
        try:
            if trial.try_until_it_runs(couples, tiny, params):
                reason = "tensors stepped apart and together came to differ"
                raise ValueError(_refusal(make, reason))
        except trial.TrialFailed as error:
            reason = f"it cannot be tried, even on copies of its parameters ({error})"
            raise ValueError(_refusal(make, reason)) from error
    return sample


@torch.no_grad()
def _train_apart(
    make: OptimizerFactory,
    settings: Settings,
    params: list[nn.Parameter],
    gradients: trial.Gradients,
) -> list[Tensor]:
    """Train each of a trial's parameters with an optimizer of its own, and return the weights."""
    weights = [param.data for param in params]
    singles = [SingleTensorOptimizer(make, param) for param in params]
    states: list[dict[str, Any]] = [{} for _ in params]
    for grads in gradients:
        changes = []
        for index, grad in enumerate(grads):
            if grad is not None:
                # In new memory, as in a real step: a view that the constructor kept goes stale.
                weight = weights[index].clone()
                weights[index], changed = singles[index].step(weight, grad, states[index], settings)
                changes.append(changed)
        settings = settings | common_changes(make, changes)
    return weights
