"""The state that an optimizer would start a parameter with, found without stepping it.

A new optimizer of the same class takes one step on a tiny stand-in for the parameter. The first
value that it stores under each key is the initial state.

Note [Negative zero]: SGD counts no steps, and with dampening a buffer of zeros is not the same as
no buffer. So initial state without a step count has -0.0 for zero. Any other reader sees zeros
under the usual keys; our loader sees that the parameter has not started.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from hyper_parallel.comm.regions import region_of, sharded_like
from hyper_parallel.device.discovery import HOST
from hyper_parallel.layout.nesting import leaves, map_leaves
from hyper_parallel.optim import trial
from hyper_parallel.optim.mover import mover_of
from hyper_parallel.optim.state import Settings, innermost, settings_of
from hyper_parallel.optim.whole.optimizer import WholeTensorOptimizer
from hyper_parallel.optim.whole.state import empty_spread
from hyper_parallel.swapping.config import MASTER
from hyper_parallel.torch_internals.dtensor import local_or_self, make_spec, wrap

_STAND_IN_VALUE = 0.6875  # exact in every dtype, and unlike any usual initial value
# These need a real device, or would mix the stand-in's value into the state.
_SWITCHED_OFF = ("fused", "foreach", "capturable", "differentiable", "weight_decay", "maximize")


class UnknownInitialState(Exception):
    """The optimizer cannot be tried on a stand-in, or its state does not scale up from one."""


@dataclass(frozen=True)
class _StateRecipe:
    """How to make one tensor of initial state for a parameter of any shape."""

    dims: tuple[int | None, ...]
    """For each dimension, the parameter's dimension of that size, or None for a size of one."""
    dtype: torch.dtype
    is_dtensor: bool
    fill: complex | None
    """None for a copy of the parameter."""
    diagonal: complex | None = None
    """Set for a multiple of the identity, with which preconditioners start."""
    is_spread: bool = False
    """As a `WholeTensorOptimizer`'s state dict has it."""

    def follows(self, param: torch.Tensor) -> bool:
        """Whether the tensor has an element for each of the parameter's."""
        same_shape = self.dims == tuple(range(param.ndim))
        return same_shape and (param.ndim > 0 or self.is_dtensor or self.fill is None)

    def make(self, param: torch.Tensor, device: torch.device) -> torch.Tensor:
        """This rank's tensor for `param`, on `device`."""
        shard = local_or_self(param).detach()
        if self.fill is None:
            local = shard.to(device, self.dtype, copy=True)
        elif self.is_spread and isinstance(param, DTensor):
            whole = tuple(1 if dim is None else param.shape[dim] for dim in self.dims)
            return self._filled(empty_spread(param.device_mesh, whole, self.dtype, device))
        else:
            sizes = shard.shape if self.follows(param) else param.shape
            shape = [1 if dim is None else sizes[dim] for dim in self.dims]
            is_counter = not self.dims and not self.is_dtensor and device.type != "meta"
            device = HOST if is_counter else device
            local = self._filled(torch.empty(shape, dtype=self.dtype, device=device))
        if not self.is_dtensor:
            return local
        return sharded_like(param, local) if self.follows(param) else _replicated(local, param)

    def _filled(self, tensor: torch.Tensor) -> torch.Tensor:
        local: Any = local_or_self(tensor)
        if local.is_meta:  # where every operator runs slowly, in Python
            return tensor
        local.fill_(self.fill)
        if self.diagonal is not None:
            first_row, first_column = region_of(tensor).offsets
            local.diagonal(first_row - first_column).fill_(self.diagonal)
        return tensor

    def describes(self, value: Any, param: torch.Tensor) -> bool:
        """Whether this rank's part of `value` is what `make` gives."""
        if not isinstance(value, torch.Tensor):
            return False
        local = local_or_self(value)
        if self.fill is None:
            shard = local_or_self(param).detach()
            return not shard.is_meta and torch.equal(local, shard.to(local.device, local.dtype))
        if self.diagonal is not None:
            blank = sharded_like(value, torch.empty_like(local))
            return value.ndim == 2 and torch.equal(local, local_or_self(self._filled(blank)))
        if str(self.fill) == "-0.0":
            return is_negative_zero(local)
        return bool(local.eq(torch.tensor(self.fill, dtype=local.dtype, device=HOST)).all())


def is_negative_zero(local: torch.Tensor) -> bool:
    """Whether every element is -0.0. See Note [Negative zero]."""
    return local.is_floating_point() and not local.any() and bool(local.signbit().all())


def _replicated(local: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
    """`local`, replicated over `param`'s mesh if that is a DTensor."""
    if not isinstance(param, DTensor):
        return local
    mesh = param.device_mesh
    return wrap(local, make_spec(mesh, [Replicate()] * mesh.ndim, local.shape, local.dtype))


class InitialState:
    """An optimizer's initial state, given the hyperparameters of each of its groups.

    With `at_full_size`, one that refuses a tiny stand-in gets one of each real shape, on the host.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        groups: Sequence[Mapping[str, Any]],
        *,
        at_full_size: bool = False,
    ) -> None:
        self._at_full_size = at_full_size
        self._optimizer, self._swapped = innermost(optimizer), mover_of(optimizer).swapped
        self._groups = groups
        self._known: dict[Any, dict[str, Any] | UnknownInitialState] = {}

    def make(self, param: torch.Tensor, group: int, device: torch.device) -> dict[str, Any]:
        """The state of `param`, on `device`. Raises `UnknownInitialState`."""
        return map_leaves(
            lambda _, x: x.make(param, device) if isinstance(x, _StateRecipe) else copy.deepcopy(x),
            self._recipes(param, group),
        )

    def describes(self, entry: Mapping[str, Any], param: torch.Tensor, group: int) -> bool:
        """Whether this rank's part of `entry` is just what `make` gives."""
        try:
            recipes, values = leaves(self._recipes(param, group)), leaves(entry)
        except UnknownInitialState:
            return False
        if recipes.keys() - {(MASTER,)}:  # the rest tells, whether or not the weights are in yet
            recipes.pop((MASTER,), None)
            values.pop((MASTER,), None)
        cheapest_first = sorted(recipes, key=lambda path: len(getattr(recipes[path], "dims", ())))
        return recipes.keys() == values.keys() and all(
            recipes[path].describes(values[path], param)
            if isinstance(recipes[path], _StateRecipe)
            else not isinstance(values[path], torch.Tensor) and recipes[path] == values[path]
            for path in cheapest_first
        )

    def _recipes(self, param: torch.Tensor, group: int) -> dict[str, Any]:
        """The initial state of such a parameter, with a `_StateRecipe` in place of each tensor."""
        grad_dtype = param.dtype
        if hasattr(param, "main_grad") and getattr(self._optimizer, "supports_main_grad", False):
            grad_dtype = torch.float32
        kind = (group, param.ndim, param.dtype, grad_dtype, isinstance(param, DTensor))
        shapes = [trial.telling_shape(param.ndim), *[tuple(param.shape)] * self._at_full_size]
        for shape in shapes:
            if (key := (kind, shape)) not in self._known:
                try:
                    self._known[key] = self._try_on_stand_in(param, shape, group, grad_dtype)
                except Exception as error:  # the optimizer is the user's, and may raise anything
                    self._known[key] = UnknownInitialState(f"{type(error).__name__}: {error}")
            if not isinstance(known := self._known[key], UnknownInitialState):
                return known
        raise UnknownInitialState(known)

    def _try_on_stand_in(
        self, param: torch.Tensor, shape: tuple[int, ...], group: int, grad_dtype: torch.dtype
    ) -> dict[str, Any]:
        has_master = self._swapped.has_master(param)
        dtypes = (torch.float32, torch.float32) if has_master else (param.dtype, grad_dtype)
        entry = _first_state(self._optimizer, group, self._groups[group], param, shape, *dtypes)
        zero = 0.0 if "step" in entry else -0.0  # see Note [Negative zero]
        recipes = map_leaves(
            lambda _, x: _recipe(x, shape, zero) if isinstance(x, torch.Tensor) else x, entry
        )
        if isinstance(self._optimizer, WholeTensorOptimizer) and isinstance(param, DTensor):
            recipes = map_leaves(_for_owners, recipes)
        if has_master:
            dims = tuple(range(param.ndim))
            recipes[MASTER] = _StateRecipe(dims, torch.float32, isinstance(param, DTensor), None)
        return recipes


def _for_owners(_: Any, recipe: Any) -> Any:
    """The recipe as a `WholeTensorOptimizer`'s state dict has it: cut across all ranks."""
    if isinstance(recipe, _StateRecipe) and recipe.dims:
        return replace(recipe, is_dtensor=True, is_spread=True)
    return recipe


def _recipe(tensor: torch.Tensor, shape: tuple[int, ...], zero: float) -> _StateRecipe:
    """The rule that a stand-in's state `tensor` follows. Raises if there is none."""
    local = local_or_self(tensor)
    if type(local) is not torch.Tensor:
        raise ValueError(f"it keeps its state in a {type(local).__name__}")
    dims = tuple(
        None if n == 1 else shape.index(n) if shape.count(n) == 1 else -1 for n in local.shape
    )
    if local.shape == shape:
        dims = tuple(range(len(shape)))
    flat, diagonal = local.flatten(), None
    values = set((flat[:1] if flat.eq(flat[:1]).all() else flat).tolist())
    is_square = len(dims) == len(values) == 2 and dims[0] == dims[1]
    if is_square and torch.equal(local, local[0, 0].expand(len(local)).diag()):
        values, diagonal = {0}, local[0, 0].item()
    if len(values) != 1 or -1 in dims:
        raise ValueError(f"it makes a {tuple(local.shape)} tensor that follows no simple rule")
    fill = values.pop()
    if fill == 0 and local.is_floating_point():
        fill = zero
    is_copy = fill == _STAND_IN_VALUE and dims == tuple(range(len(shape)))
    is_dtensor = isinstance(tensor, DTensor)
    return _StateRecipe(dims, tensor.dtype, is_dtensor, None if is_copy else fill, diagonal)


def _first_state(
    optimizer: torch.optim.Optimizer,
    index: int,
    group: Mapping[str, Any],
    param: torch.Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    grad_dtype: torch.dtype,
) -> dict[str, Any]:
    """The first value that a new optimizer stores under each key, for a stand-in for `param`."""
    settings = _simplified(group)
    has_owners = isinstance(optimizer, WholeTensorOptimizer)
    make: trial.Make
    if isinstance(optimizer, WholeTensorOptimizer):  # an owner steps a plain tensor
        make, param = optimizer.factory_of(index), local_or_self(param)
    else:  # not a copy, because the state to be found is that before any step
        make = trial.constructing(optimizer, _simplified(optimizer.defaults), settings)
    with trial.sandbox():
        local = torch.full(shape, _STAND_IN_VALUE, dtype=dtype)
        stand_in: Any = torch.nn.Parameter(_replicated(local, param))
        grad = _replicated(torch.zeros_like(local, dtype=grad_dtype), param)
        if grad_dtype != dtype:
            stand_in.main_grad = grad
        last = trial.first_step(make, settings if has_owners else {}, stand_in, grad)
    if has_owners and leaves(last.first).keys() != leaves(dict(last)).keys():
        raise ValueError("its state gains entries during the first step")
    # A counter may begin as a number and be made a tensor within the step.
    return {
        key: torch.full_like(last[key], value)
        if isinstance(value, int | float) and torch.is_tensor(last[key])
        else value
        for key, value in last.first.items()
        if key in last and not (value is None and last[key] is not None)
    }


def _simplified(group: Mapping[str, Any]) -> Settings:
    """A group's settings as numbers, without those in `_SWITCHED_OFF`."""
    plain = map_leaves(lambda _, x: x.item() if torch.is_tensor(x) else x, settings_of(group))
    return plain | {key: type(plain[key])(0) for key in _SWITCHED_OFF if plain.get(key)}
