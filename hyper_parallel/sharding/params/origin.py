"""Where a DTensor that the user holds came from."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.host.guards import PLAIN_CLASSES, GuardableTensor, give_class, peek
from hyper_parallel.sharding.params.param import ORIGIN, HSDPParamV2, param_of
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.tensors import storage_id, version_of


class View(NamedTuple):
    """How a tensor was taken from another. It stands for a view, but DTensor had to make a copy."""

    base: DTensor
    take: Callable[[torch.Tensor], torch.Tensor]
    stamp: tuple[int, ...]
    """`stamp_of(base)` as it was when the copy was made."""


class Recipe(NamedTuple):
    """How a tensor with a graph was computed. See Note [Reading outside a unit]."""

    inputs: list[torch.Tensor]
    compute: Callable[..., torch.Tensor]
    """Does it again, on stand-ins for `inputs`."""
    is_likely_per_rank: bool


@dataclass(slots=True)
class Origin:
    """What is known of a tensor that was computed from a parameter.

    Tensors share these, so one is never changed: see `change_origin`.
    """

    reference: Callable[[], HSDPParamV2 | None]
    """Weak, or a copy of a weight would keep its model alive."""
    is_apart: bool = False
    """Whether it is known to be only itself: no alias of the shard, with no view or successor."""
    view: View | None = None
    recipe: Recipe | None = None
    successor: torch.Tensor | None = None
    """The plain tensor that stands for it, since an in-place change made it differ by rank."""
    is_in_state_dict: bool = False

    @property
    def param(self) -> HSDPParamV2 | None:
        return self.reference()

    def __reduce__(self) -> Any:
        return type(None), ()  # a tensor's attributes are saved and copied with it


NO_PARAMETER = Origin(lambda: None, is_apart=True)
"""That of a tensor which was loaded from a file, or whose model is gone."""


def change_origin(tensor: Any, **changes: Any) -> None:
    """Give `tensor` its origin with other fields, if it has one."""
    if (origin := getattr(tensor, "__dict__", {}).get(ORIGIN)) is not None:
        vars(tensor)[ORIGIN] = replace(origin, **changes)


def param_behind(tensor: torch.Tensor) -> HSDPParamV2 | None:
    """The parameter that `tensor` is, or was computed from."""
    origin = vars(tensor).get(ORIGIN)
    return param_of(tensor) if origin is None else origin.param


def view_behind(tensor: torch.Tensor) -> View | None:
    """How `tensor` was taken from another, if it is a copy that stands for a view."""
    origin = vars(tensor).get(ORIGIN)
    return None if origin is None else origin.view


def first_base(tensor: Any) -> DTensor:
    """The tensor that a chain of false views was taken from."""
    while (view := view_behind(tensor)) is not None:
        tensor = view.base
    return tensor


def taken_from(whole: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The real view of `whole` that `tensor` stands for, where `whole` stands for its root."""
    view = view_behind(tensor)
    return whole if view is None else view.take(taken_from(whole, view.base))


def stamp_of(tensor: torch.Tensor, param: HSDPParamV2) -> tuple[int, ...]:
    """A value that changes with each write to what `tensor` is a view of."""
    root = first_base(tensor)
    version = 0 if root.is_inference() else version_of(root)
    if not share_memory(root, param.local):
        return (version,)
    return version, version_of(param.sharded_param), param.history.written_at


def recipe_of(tensor: torch.Tensor) -> Recipe | None:
    origin = vars(tensor).get(ORIGIN)
    return None if origin is None else origin.recipe


def successor_or_self(tensor: torch.Tensor) -> torch.Tensor:
    origin = vars(tensor).get(ORIGIN)
    return tensor if origin is None or origin.successor is None else origin.successor


def note_in_state_dict(values: Iterable[Any]) -> None:
    for value in values:
        change_origin(value, is_apart=False, is_in_state_dict=True)


def is_from_state_dict(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a value of a sharded module's state dict, or was taken from one."""
    origin = vars(tensor).get(ORIGIN)
    return origin is not None and origin.is_in_state_dict


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the two, or their local tensors, are on one storage."""
    return storage_id(local_or_self(first)) == storage_id(local_or_self(second))


def is_watched(tensor: torch.Tensor) -> bool:
    """Whether it has the class of shards. See Note [Watched tensors]."""
    return type(tensor) not in PLAIN_CLASSES and isinstance(tensor, GuardableTensor)


def reference_behind(tensor: torch.Tensor) -> Callable[[], HSDPParamV2 | None]:
    """As `param_behind`, but a weak reference, for the origin of what is computed from it."""
    param = param_behind(tensor)
    return NO_PARAMETER.reference if param is None else weakref.ref(param)


def derived(result: Any, source: Any, take: Callable[..., Any] | None = None) -> Any:
    """`result`, marked as computed from `source` or, with `take`, as a view of it."""
    is_unknown = getattr(result, "__dict__", {}).get(ORIGIN) is NO_PARAMETER
    is_new = (type(result) in PLAIN_CLASSES or is_unknown) and param_of(result) is None
    if not (is_new and is_watched(source)):
        return result
    origin = NO_PARAMETER
    if (param := param_behind(source)) is not None:
        origin, local = Origin(weakref.ref(param)), peek(result)
        origin.is_in_state_dict = is_from_state_dict(source)
        if take and (view_behind(source) or not share_memory(local, source)):
            origin.view = View(source, take, stamp_of(source, param))
        else:
            origin.is_apart = not share_memory(local, peek(param.sharded_param))  # type: ignore[arg-type]
    vars(result)[ORIGIN] = origin
    give_class(result, type(source))
    return result
