"""The user's optimizer class, run on one whole tensor that is only there during its step."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hyper_parallel.layout.nesting import Path, leaves, map_leaves
from hyper_parallel.optim.trial import sandbox
from hyper_parallel.torch_internals.optim import step_quietly

Settings = dict[str, Any]
"""A parameter group without its parameters."""

_TRIAL_SIZE = 4
_TRIAL_STEPS = 4


def settings_of(group: Mapping[str, Any]) -> Settings:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


@dataclass(frozen=True)
class Maker:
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


def stand_in(param: Tensor, values: Tensor) -> nn.Parameter:
    """A plain parameter with the attributes by which an optimizer may know `param`."""
    result = nn.Parameter(values, requires_grad=values.is_floating_point() or values.is_complex())
    marks = {k: v for k, v in vars(param).items() if not k.startswith("_") and k != "main_grad"}
    vars(result).update(marks)
    return result


def tiny_stand_in(param: Tensor) -> nn.Parameter:
    """Call it in a `sandbox`."""
    shape = [min(size, _TRIAL_SIZE) for size in param.shape]
    return stand_in(param, torch.randn(shape, dtype=torch.cfloat if param.is_complex() else None))


class Solo:
    """An optimizer of its own for one tensor. Between steps it holds no values and no state.

    It is made while the tensor is whole, so that its constructor may read it.
    """

    def __init__(self, make: Maker, param: nn.Parameter, name: str | None = None) -> None:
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
        group.update(map_leaves(_own_copy, settings))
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


def _own_copy(_: Path, value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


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


def common_changes(make: Maker, changes: Iterable[Settings]) -> Settings:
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


def _refusal(make: Maker, reason: str) -> str:
    return (
        f"WholeTensorOptimizer cannot run {make.name}: {reason}. It gives each tensor an optimizer "
        "of its own, so an update may depend only on that tensor, its gradient, its state and its "
        "group's settings. For a global gradient norm, use hyper_parallel.clip_grad_norm_ instead."
    )


def try_out(make: Maker, params: Sequence[Tensor]) -> Optimizer:
    """Refuse a class whose tensors train differently apart. Returns an optimizer of tiny ones."""
    one_of_each = {param.ndim: param for param in params}.values()
    with sandbox():
        tiny = [tiny_stand_in(param) for param in one_of_each for _ in range(2)]
        try:
            sample = make(copy.deepcopy(tiny))
        except ValueError as error:
            shapes = ", ".join(str(tuple(param.shape)) for param in one_of_each)
            raise ValueError(
                f"{make.name}, tried on small stand-ins for {shapes}: {error}"
            ) from error
        closure = inspect.signature(sample.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise ValueError(_refusal(make, "its step needs a closure"))
        failure = None
        try:
            together = _train_together(make, tiny, _trial_settings(sample))
        except Exception as error:  # it may need its own device or shapes
            failure = error
        else:
            apart = _train_apart(make, tiny, _trial_settings(sample))
            pairs = zip(together, apart, strict=True)
            if not all(torch.allclose(a, b, 1e-5, 1e-8, equal_nan=True) for a, b in pairs):
                raise ValueError(
                    _refusal(make, "tensors stepped apart and together came to differ")
                )
    if failure is not None:
        warnings.warn(
            f"{make.name} could not be tried on small host tensors ({failure!r}), so it is not "
            "known whether its update of one parameter depends on the others. If it does, "
            "WholeTensorOptimizer trains differently.",
            stacklevel=1,
        )
    return sample


def _trial_settings(sample: Optimizer) -> Settings:
    settings = _moved(settings_of(sample.param_groups[0]), torch.device("cpu"))
    # A warm-up may have the rate at zero, which would hide any difference.
    rate = torch.tensor(0.1) if isinstance(settings.get("lr"), Tensor) else 0.1
    overrides = {"capturable": False, "lr": rate}
    return settings | {k: v for k, v in overrides.items() if settings.get(k) is not None}


def _trial_gradients(tiny: Sequence[Tensor], step: int) -> list[Tensor | None]:
    """Of unlike sizes. One is missing once, which shows a count of steps that all share."""
    torch.default_generator.manual_seed(step)
    grads = [torch.randn_like(param) * 100 ** (index % 2) for index, param in enumerate(tiny)]
    return [None if (step, index) == (1, 0) else grad for index, grad in enumerate(grads)]


def _train_together(make: Maker, tiny: Sequence[Tensor], settings: Settings) -> list[Tensor]:
    params = [stand_in(param, param.detach().clone()) for param in tiny]
    optimizer = make(params)
    for group in optimizer.param_groups:
        group.update(map_leaves(_own_copy, settings))
    for step in range(_TRIAL_STEPS):
        for param, grad in zip(params, _trial_gradients(tiny, step), strict=True):
            param.grad = grad
        with torch.no_grad():
            step_quietly(optimizer)
    return list(params)


@torch.no_grad()
def _train_apart(make: Maker, tiny: Sequence[Tensor], settings: Settings) -> list[Tensor]:
    weights = [param.detach().clone() for param in tiny]
    solos = [Solo(make, stand_in(*pair)) for pair in zip(tiny, weights, strict=True)]
    states: list[dict[str, Any]] = [{} for _ in tiny]
    for step in range(_TRIAL_STEPS):
        changes = []
        for index, grad in enumerate(_trial_gradients(tiny, step)):
            if grad is not None:
                # In new memory, as in a real step: a view that the constructor kept goes stale.
                weight = weights[index].clone()
                weights[index], changed = solos[index].step(weight, grad, states[index], settings)
                changes.append(changed)
        settings = settings | common_changes(make, changes)
    return weights
