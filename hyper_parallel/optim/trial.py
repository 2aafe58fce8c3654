"""Learns what an optimizer does by stepping a throwaway one on tiny host parameters.

A `Make` builds the throwaway. `first_step` then tells which state it creates, and
`couples_parameters` whether its update of one parameter depends on the others.
"""

import contextlib
import copy
import inspect
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hyper_parallel.device.discovery import HOST
from hyper_parallel.layout.nesting import map_leaves
from hyper_parallel.optim.state import Settings, cloned, settings_of
from hyper_parallel.torch_internals.optim import step_quietly

Make = Callable[[list[nn.Parameter]], Optimizer]
"""Builds an optimizer of these parameters, which nobody else uses."""

Gradients = Iterable[Sequence[Tensor | None]]
"""For each step, a gradient for each parameter."""

_TINY_SIZE = 4
_LARGER_SIZES = (256, math.inf)
"""For an optimizer that cannot step tiny tensors, as quantized ones cannot."""
_STEPS = 4


class TrialFailed(Exception):
    """The optimizer raised on these stand-ins. It may need its own device or shapes."""


@contextlib.contextmanager
def sandbox() -> Iterator[None]:
    """Run a trial on the host, with no warnings, and with random numbers of its own."""
    with (
        torch.inference_mode(False),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
        HOST,
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def copying(optimizer: Optimizer, group: Mapping[str, Any]) -> Make:
    """Make copies of `optimizer` with no state, which works whatever its constructor needs."""

    def make(params: list[nn.Parameter]) -> Optimizer:
        twin = object.__new__(type(optimizer))
        for name, value in vars(optimizer).items():  # copy what a step might change in place
            if isinstance(value, Tensor) and value.numel() == 1:
                value = value.detach().clone()
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
        twin.param_groups, twin.state = [{**group, "params": params}], defaultdict(dict)
        return twin

    return make


def constructing(optimizer: Optimizer, defaults: Settings, settings: Settings) -> Make:
    """Make new optimizers of `optimizer`'s class, with any state that its constructor creates."""
    accepted = inspect.signature(type(optimizer)).parameters
    arguments = {key: value for key, value in defaults.items() if key in accepted}
    return lambda params: type(optimizer)([{**settings, "params": params}], **arguments)


def stand_in(param: Tensor, values: Tensor) -> nn.Parameter:
    """A plain parameter of `values`, with the attributes by which an optimizer may know `param`."""
    result = nn.Parameter(values, requires_grad=values.is_floating_point() or values.is_complex())
    marks = {k: v for k, v in vars(param).items() if not k.startswith("_") and k != "main_grad"}
    vars(result).update(marks)
    return result


def tiny_stand_in(param: Tensor) -> nn.Parameter:
    """A `stand_in` of a few random elements. Call it in a `sandbox`."""
    shape = [min(size, _TINY_SIZE) for size in param.shape]
    return stand_in(param, torch.randn(shape, dtype=torch.cfloat if param.is_complex() else None))


def tiny_pairs(params: Sequence[Tensor]) -> list[nn.Parameter]:
    """Two tiny stand-ins for each number of dimensions among `params`. Call it in a `sandbox`."""
    one_of_each = {param.ndim: param for param in params}.values()
    return [tiny_stand_in(param) for param in one_of_each for _ in range(2)]


def try_until_it_runs(
    trial: Callable[[Sequence[Tensor]], bool], tiny: Sequence[Tensor], params: Sequence[Tensor]
) -> bool:
    """The verdict of `trial` on `tiny` or, while that fails, on stand-ins more like `params`.

    Those have their device and dtype, and in the end the shapes of the smallest. Call it in a
    `sandbox`. Raises `TrialFailed` if none will do.
    """
    smallest = {p.ndim: p for p in sorted(params, key=lambda param: -param.numel())}.values()
    for most in _LARGER_SIZES:
        with contextlib.suppress(TrialFailed):
            return trial(tiny)
        tiny = [
            stand_in(p, torch.randn([int(min(n, most)) for n in p.shape]).to(p.device, p.dtype))
            for p in [*smallest] * 2
        ]
    return trial(tiny)


def trial_settings(group: Mapping[str, Any]) -> Settings:
    """A group's settings, changed so that a step runs on the host and moves the weights."""
    settings = map_leaves(lambda _, x: x.to(HOST) if torch.is_tensor(x) else x, settings_of(group))
    # A warm-up may have the rate at zero, which would hide any difference.
    rate = torch.tensor(0.1) if isinstance(settings.get("lr"), Tensor) else 0.1
    overrides = {"capturable": False, "lr": rate}
    return settings | {k: v for k, v in overrides.items() if settings.get(k) is not None}


def _started(make: Make, params: list[nn.Parameter], settings: Settings) -> Optimizer:
    """A new throwaway optimizer of `params`, with its own copy of `settings`."""
    twin = make(params)
    for group in twin.param_groups:
        group.update(cloned(settings))
    return twin


class RecordedEntry(dict[str, Any]):
    """A parameter's state. `first` has a copy of the first value stored under each key."""

    def __init__(self) -> None:
        super().__init__()
        self.first: dict[str, Any] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self.first:
            self.first[key] = cloned(value)
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]


class _RecordedState(defaultdict[Any, Any]):
    """An optimizer's state, each entry of which is a `RecordedEntry` however it is made."""

    def __setitem__(self, key: Any, entry: Any) -> None:
        if isinstance(entry, dict) and not isinstance(entry, RecordedEntry):
            given, entry = entry, RecordedEntry()
            entry.update(given)
        super().__setitem__(key, entry)


def telling_shape(ndim: int) -> tuple[int, ...]:
    """A shape whose dimension `n` has size `n + 2`, so that a size tells where it came from."""
    return tuple(range(2, 2 + ndim))


def first_step(make: Make, settings: Settings, param: nn.Parameter, grad: Tensor) -> RecordedEntry:
    """The state that one step leaves for `param`, a stand-in. Call it in a `sandbox`."""
    twin, state = _started(make, [param], settings), _RecordedState(RecordedEntry)
    for key, entry in twin.state.items():  # Adagrad makes its state up front
        state[key] = entry
    twin.state, param.grad_dtype = state, grad.dtype
    param.grad = grad
    with torch.no_grad():
        step_quietly(twin)
    return state[param]


def couples_parameters(
    make: Make,
    settings: Settings,
    tiny: Sequence[Tensor],
    train_apart: Callable[[list[nn.Parameter], Gradients], Sequence[Tensor]],
    *,
    skips_one: bool,
    sparse: bool = False,
) -> bool:
    """Whether training `tiny` in one optimizer ends elsewhere than `train_apart` does.

    That gets copies of `tiny` and the gradients, and returns the weights. With `skips_one`, one
    gradient is missing once, which shows a count of steps that all parameters share. Call it in a
    `sandbox`. Raises `TrialFailed` if the one optimizer can run on neither dense nor `sparse`
    gradients.
    """

    def gradients() -> Gradients:
        for step in range(_STEPS):
            torch.default_generator.manual_seed(step)
            drawn = (torch.randn_like(param, device=HOST).to(param.device) for param in tiny)
            grads = [grad * 100 ** (n % 2) for n, grad in enumerate(drawn)]
            grads = [grad.to_sparse() for grad in grads] if sparse else grads
            yield [None, *grads[1:]] if skips_one and step == 1 else grads

    together, apart = ([stand_in(p, p.detach().clone()) for p in tiny] for _ in range(2))
    try:
        twin = _started(make, list(together), settings)
        for grads in gradients():
            for param, grad in zip(together, grads, strict=True):
                param.grad = grad
            with torch.no_grad():
                step_quietly(twin)
    except Exception as error:
        if not sparse:
            with contextlib.suppress(TrialFailed):
                return couples_parameters(
                    make, settings, tiny, train_apart, skips_one=skips_one, sparse=True
                )
        raise TrialFailed(repr(error)) from error
    pairs = zip(together, train_apart(apart, gradients()), strict=True)
    return not all(torch.allclose(a, b, 1e-5, 1e-8, equal_nan=True) for a, b in pairs)
