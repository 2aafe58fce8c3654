"""Runs an optimizer's update on some of its parameters, and says whether that is sound."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from hyper_parallel.optim import trial
from hyper_parallel.optim.adamw import AdamW
from hyper_parallel.optim.state import cloned
from hyper_parallel.optim.whole.optimizer import WholeTensorOptimizer
from hyper_parallel.swapping import is_swap_optimizer
from hyper_parallel.torch_internals.optim import step_quietly

# These exact classes only: a subclass may look at a parameter's shape, norm or identity.
_ELEMENT_WISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD, AdamW),
)


def is_element_wise(optimizer: Optimizer) -> bool:
    """Whether it is known to update each element alone, so that a parameter may be cut."""
    return type(optimizer) in _ELEMENT_WISE


def step_on(
    optimizer: Optimizer, groups: list[dict[str, Any]], state: defaultdict[Tensor, Any]
) -> None:
    """Run the optimizer's update, with no hooks, on these groups and this state."""
    own = optimizer.param_groups, optimizer.state
    optimizer.param_groups, optimizer.state = groups, state
    try:
        if type(optimizer) is AdamW:
            optimizer._step(flatten=False)
        else:
            step_quietly(optimizer)
    finally:
        optimizer.param_groups, optimizer.state = own


def full_size_state(
    optimizer: Optimizer,
    group: dict[str, Any],
    ndim: int,
    dtype: torch.dtype,
    grad_dtype: torch.dtype,
) -> dict[str, torch.dtype] | None:
    """The keys and dtypes of such a parameter's full-size state. `None` if no trial can run."""
    make, shape = trial.copying(optimizer, group), trial.telling_shape(max(ndim, 1))
    try:
        with trial.sandbox():
            param, grad = nn.Parameter(torch.randn(shape).to(dtype)), torch.randn(shape)
            entry = trial.first_step(make, trial.trial_settings(group), param, grad.to(grad_dtype))
    except Exception:  # it may need its own device, shapes or parameters; the real step will tell
        return None
    return {key: v.dtype for key, v in entry.items() if type(v) is Tensor and v.shape == shape}


def _differs_in_batches(optimizer: Optimizer, group: dict[str, Any], ndim: int) -> bool:
    """Whether stepping two such parameters of the group in turn changes the result."""
    make = trial.copying(optimizer, group)

    @torch.no_grad()
    def train_in_turn(params: list[nn.Parameter], gradients: trial.Gradients) -> Sequence[Tensor]:
        twin, latest = make(params), {**group, **cloned(settings)}
        for grads in gradients:
            batches = [{**latest, "params": [each]} for each in params]
            for batch, grad in zip(batches, grads, strict=True):
                batch["params"][0].grad = grad
                step_on(twin, [batch], twin.state)
            latest = batches[-1]
        return params

    def couples(stand_ins: Sequence[Tensor]) -> bool:
        return trial.couples_parameters(make, settings, stand_ins, train_in_turn, skips_one=False)

    try:
        with trial.sandbox():
            settings = trial.trial_settings(group)
            tiny = [torch.randn(trial.telling_shape(max(ndim, 1))) for _ in range(2)]
            params = [param for param in group["params"] if param.ndim == ndim]
            return trial.try_until_it_runs(couples, tiny, params)
    except trial.TrialFailed as error:
        raise ValueError(
            f"{type(optimizer).__name__} cannot be swapped: it cannot be tried, even on copies of "
            f"its parameters ({error}), so its update of one may depend on the others. Use it "
            "unwrapped, with CPUOffloadPolicy if its state must be on the host."
        ) from error


def refuse_unless_swappable(optimizer: Optimizer) -> None:
    """Raise a `ValueError` if stepping `optimizer` in batches would change its results."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"swap_optimizer takes a torch.optim.Optimizer, got {name}.")
    if is_swap_optimizer(optimizer):
        raise ValueError("This optimizer is swapped already. Wrap it only once.")
    if isinstance(optimizer, WholeTensorOptimizer):
        raise ValueError(
            "A WholeTensorOptimizer cannot be swapped: only a tensor's owner has its state. "
            "Shard with CPUOffloadPolicy, which keeps that state on the host."
        )
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        raise ValueError(
            f"{name} wraps another optimizer, whose state cannot be reached through it. Swap "
            f"the inner optimizer first, and give the result to {name}."
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError(
            f"{name} with differentiable=True cannot be swapped: autograd would keep its state "
            "on the device. Pass differentiable=False."
        )
    if is_element_wise(optimizer):
        return
    if isinstance(optimizer, optim.LBFGS) or any(
        _differs_in_batches(optimizer, group, ndim)
        for group in optimizer.param_groups
        for ndim in {param.ndim for param in group["params"]}
    ):
        raise ValueError(
            f"{name} cannot be swapped: its update of one parameter depends on the others, so "
            "it cannot be done in batches. Use it unwrapped, with CPUOffloadPolicy if its "
            "state must be on the host."
        )
