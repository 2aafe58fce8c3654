"""Learns what state an optimizer makes, by stepping a copy of it on tiny parameters."""

import contextlib
import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from hyper_parallel.device.discovery import HOST
from hyper_parallel.optim.adamw import AdamW
from hyper_parallel.torch_internals.optim import step_quietly

# These exact classes only: a subclass may look at a parameter's shape, norm or identity.
_ELEMENT_WISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD, AdamW),
)


class Kind(NamedTuple):
    """What, beside its group's settings, decides which state a parameter gets."""

    ndim: int
    dtype: torch.dtype
    grad_dtype: torch.dtype


def is_element_wise(optimizer: Optimizer) -> bool:
    return type(optimizer) in _ELEMENT_WISE


def step_on(
    optimizer: Optimizer,
    groups: list[dict[str, Any]],
    state: defaultdict[Tensor, Any],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Run the optimizer's update, with no hooks, on these groups and this state."""
    own = optimizer.param_groups, optimizer.state
    optimizer.param_groups, optimizer.state = groups, state
    try:
        if type(optimizer) is AdamW:
            optimizer._step(*args, **kwargs, flatten=False)
        else:
            step_quietly(optimizer, *args, **kwargs)
    finally:
        optimizer.param_groups, optimizer.state = own


@contextlib.contextmanager
def sandbox() -> Iterator[None]:
    """For a trial step: on the host, with no warnings, and with random numbers of its own."""
    with (
        torch.inference_mode(False),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
        HOST,
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def trial_step(
    twin: Optimizer,
    settings: Mapping[str, Any],
    grads: Mapping[Tensor, Tensor],
    state: defaultdict[Tensor, Any],
) -> dict[str, Any]:
    """Step stand-ins for parameters, with these gradients, as one group. Call it in a `sandbox`.

    `twin` is an optimizer that nobody else uses. Returns the group, which a step may change.
    """
    for stand_in, grad in grads.items():
        stand_in.grad_dtype = grad.dtype
        stand_in.grad = grad
    group = {**settings, "params": list(grads)}
    step_on(twin, [group], state)
    return group


def full_size_state(
    optimizer: Optimizer, group: dict[str, Any], kind: Kind
) -> dict[str, torch.dtype] | None:
    """The keys and dtypes of state shaped like its parameter. `None` if the trial cannot run."""
    result = _trial(optimizer, group, kind, batches=[[0]], steps=1)
    if result is None:
        return None
    params, state = result
    return {
        key: value.dtype
        for key, value in state[params[0]].items()
        if type(value) is Tensor and value.shape == params[0].shape
    }


def couples_parameters(optimizer: Optimizer, group: dict[str, Any], kind: Kind) -> bool:
    """Whether stepping two parameters in turn was seen to differ from stepping them together."""
    together = _trial(optimizer, group, kind, batches=[[0, 1]], steps=3)
    in_turn = _trial(optimizer, group, kind, batches=[[0], [1]], steps=3)
    return (
        together is not None
        and in_turn is not None
        and not all(
            torch.allclose(one, other, rtol=1e-5, atol=1e-8, equal_nan=True)
            for one, other in zip(together[0], in_turn[0], strict=True)
        )
    )


def _trial(
    optimizer: Optimizer,
    group: dict[str, Any],
    kind: Kind,
    batches: Sequence[Sequence[int]],
    steps: int,
) -> tuple[list[Tensor], dict[Tensor, Any]] | None:
    state: defaultdict[Tensor, Any] = defaultdict(dict)
    shape = (2,) * max(kind.ndim, 1)
    try:
        # Under no_grad where the real step is: swapping does not leave that to the optimizer.
        grad_mode = torch.is_grad_enabled()
        with sandbox(), torch.set_grad_enabled(grad_mode):
            twin = object.__new__(type(optimizer))
            vars(twin).update({name: _copied(value) for name, value in vars(optimizer).items()})
            settings = {
                key: value.to(HOST, copy=True) if isinstance(value, Tensor) else _copied(value)
                for key, value in group.items()
            }
            # A warm-up may have the rate at zero, which would hide any difference.
            overrides = {"capturable": False, "lr": 0.1}
            settings |= {key: value for key, value in overrides.items() if key in settings}
            params = [torch.nn.Parameter(torch.randn(shape).to(kind.dtype)) for _ in range(2)]
            for _ in range(steps):
                grads = [(torch.randn(shape) * size).to(kind.grad_dtype) for size in (1, 100)]
                groups = [
                    trial_step(twin, settings, {params[i]: grads[i] for i in batch}, state)
                    for batch in batches
                ]
                settings = groups[-1]
    except Exception:  # it may need its own device, shapes or parameters; the real step will tell
        return None
    return list(params), state


def _copied(value: Any) -> Any:
    """A copy of what a step might change in place."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, dict | list | set) else value
