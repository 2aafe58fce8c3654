"""Where a DTensor that the user holds came from."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.host.guards import own_class, set_class
from hyper_parallel.sharding.params.param import ORIGIN, HSDPParamV2, param_of
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.tensors import storage_id


class View(NamedTuple):
    """How a tensor was taken from another. It stands for a view, but DTensor had to make a copy."""

    base: torch.Tensor
    take: Callable[[torch.Tensor], torch.Tensor]


class Recipe(NamedTuple):
    """How a tensor with a graph was computed. See Note [Reading outside a unit]."""

    inputs: list[torch.Tensor]
    compute: Callable[[list[torch.Tensor]], torch.Tensor]
    """Does it again, on stand-ins for `inputs`."""
    is_likely_per_rank: bool


class Origin:
    """The parameter is held weakly, or a copy of a weight would keep its model alive."""

    __slots__ = ("_param", "is_in_state_dict", "recipe", "view")

    def __init__(self, param: HSDPParamV2, view: View | None = None) -> None:
        self._param, self.view = weakref.ref(param), view
        self.recipe: Recipe | None = None
        self.is_in_state_dict = False

    @property
    def param(self) -> HSDPParamV2 | None:
        return self._param()

    def __reduce__(self) -> Any:
        return type(None), ()  # a tensor's attributes are saved and copied with it


def param_behind(tensor: torch.Tensor) -> HSDPParamV2 | None:
    """The parameter that `tensor` is, or was computed from."""
    origin = vars(tensor).get(ORIGIN)
    return param_of(tensor) if origin is None else origin.param


def view_behind(tensor: torch.Tensor) -> View | None:
    origin = vars(tensor).get(ORIGIN)
    return None if origin is None else origin.view


def recipe_of(tensor: torch.Tensor) -> Recipe | None:
    origin = vars(tensor).get(ORIGIN)
    return None if origin is None else origin.recipe


def set_recipe(tensor: torch.Tensor, recipe: Recipe | None) -> None:
    if (origin := vars(tensor).get(ORIGIN)) is not None:
        origin.recipe = recipe


def note_in_state_dict(values: Iterable[Any]) -> None:
    for value in values:
        if (origin := getattr(value, "__dict__", {}).get(ORIGIN)) is not None:
            origin.is_in_state_dict = True


def is_from_state_dict(tensor: torch.Tensor) -> bool:
    origin = vars(tensor).get(ORIGIN)
    return origin is not None and origin.is_in_state_dict


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return storage_id(local_or_self(first)) == storage_id(local_or_self(second))


def is_watched(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) and own_class(tensor) is not DTensor


def derived(result: Any, source: torch.Tensor, take: Callable[..., Any] | None = None) -> Any:
    """`result`, marked as computed from `source` or, with `take`, as a view of it."""
    is_new = own_class(result) is DTensor and is_watched(source) and param_of(result) is None
    if is_new and (param := param_behind(source)) is not None:
        is_false = take and (view_behind(source) or not share_memory(result, source))
        vars(result)[ORIGIN] = Origin(param, View(source, take) if take and is_false else None)
        vars(result)[ORIGIN].is_in_state_dict = is_from_state_dict(source)
        set_class(result, own_class(source))
    return result
