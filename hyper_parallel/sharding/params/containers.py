"""Tensors inside the arguments and results of a forward."""

import copy
import dataclasses
import functools
import operator
import sys
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from hyper_parallel.torch_internals.tensors import version_of


def _is_dataclass_instance(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def collect_tensors(value: Any, found: list[torch.Tensor]) -> list[torch.Tensor]:
    """Append the tensors in `value` to `found`, and return that."""
    if isinstance(value, torch.Tensor):
        found.append(value)
    elif isinstance(value, (tuple, list)):
        for item in value:
            collect_tensors(item, found)
    elif isinstance(value, (dict, UserDict)):
        collect_tensors(list(value.values()), found)
    elif _is_dataclass_instance(value):
        collect_tensors(_fields(value), found)
    return found


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`value` with each tensor in it passed through `change`.

    A container in which nothing changed is returned itself, since its owner may mutate it later.
    """
    if isinstance(value, torch.Tensor):
        return change(value)
    return _map_items(functools.partial(map_tensors, change), value)


def _map_items(change: Callable[[Any], Any], value: Any) -> Any:
    items: Any
    if isinstance(value, PackedSequence):  # its batch sizes have to stay on the host
        items = [(index, item) for index, item in enumerate(value) if item is not value.batch_sizes]
    elif isinstance(value, (tuple, list)):
        items = enumerate(value)
    elif isinstance(value, (dict, UserDict)):
        items = value.items()
    elif _is_dataclass_instance(value):
        items = _fields(value).items()
    else:
        return value
    changed = {key: new for key, old in items if (new := change(old)) is not old}
    if not changed:
        return value
    if isinstance(value, tuple):
        entries = [changed.get(index, item) for index, item in enumerate(value)]
        return getattr(value, "_make", type(value))(entries)
    result = copy.copy(value)
    for key, new in changed.items():
        if isinstance(result, (list, dict, UserDict)):
            result[key] = new
        else:
            object.__setattr__(result, key, new)  # a dataclass may be frozen
    return result


def cast_floats(dtype: torch.dtype, value: Any) -> Any:
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)


def _entries(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and values, or `None` unless its holders can change it."""
    if isinstance(value, list):
        return list(enumerate(value))
    if isinstance(value, (dict, UserDict)):
        return list(value.items())
    if _is_dataclass_instance(value) and not value.__dataclass_params__.frozen:
        return list(_fields(value).items())
    return None


def _put(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, (list, dict, UserDict)):
        container[key] = value
    else:
        setattr(container, key, value)


class Conversion:
    """A call's inputs, cast or moved, without losing what is the same object or may be changed.

    A list, dict or dataclass stays itself, and holds the converted tensors while the call runs.
    """

    def __init__(self, device: torch.device | None, dtype: torch.dtype | None) -> None:
        self._device, self._dtype = device, dtype
        self.converted: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Each tensor that it has cast or moved, with the result, by its id."""
        self._containers: dict[int, tuple[Any, list[tuple[Any, Any]]]] = {}
        """Each with its converted entries: what it held, and what it holds instead."""
        self._holders: list[int] = []

    def of_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return list(map(self._convert, args)), {k: self._convert(v) for k, v in kwargs.items()}

    def in_hook(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """As `of_arguments`, after `begin`. Every container then counts as kept by the call."""
        args, kwargs = self.of_arguments(args, kwargs)
        self._holders = [0] * len(self._containers)
        return tuple(args), kwargs

    def _convert(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._convert_tensor(value)
        entries = _entries(value)
        if entries is None:
            return _map_items(self._convert, value)
        if id(value) not in self._containers:
            self._containers[id(value)] = value, (swaps := [])
            for key, old in entries:
                if (new := self._convert(old)) is not old:
                    swaps.append((old, new))
                    _put(value, key, new)
        return value

    def _convert_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self.converted:
            return self.converted[id(tensor)][1]
        new = tensor.to(self._device) if self._device is not None and tensor.is_cpu else tensor
        if self._dtype is not None and new.dtype != self._dtype and new.is_floating_point():
            new = new.to(self._dtype)
        if new is not tensor:
            self.converted[id(tensor)] = tensor, new
        return new

    def swap(self, *, back: bool) -> None:
        """Put the converted tensors into the containers or, with `back`, the caller's.

        Entries that the call has replaced or added stay as they are.
        """
        for container, swaps in self._containers.values():
            others = {id(pair[back]): pair[not back] for pair in swaps}
            for key, entry in (_entries(container) or ()) if others else ():
                if id(entry) in others:
                    _put(container, key, others[id(entry)])

    def _count_holders(self) -> list[int]:
        return [sys.getrefcount(each) for each, swaps in self._containers.values() if swaps]

    def begin(self) -> None:
        """Count the containers' holders, so that `end` can tell whether the call kept one."""
        self._holders = self._count_holders()

    def end(self) -> bool:
        """Give the caller back what it passed, with the call's in-place changes.

        Returns whether something has kept a container, as a checkpoint does to run again.
        """
        is_kept = any(map(operator.gt, self._count_holders(), self._holders))
        self.swap(back=True)
        for old, new in self.converted.values():
            if not (old.requires_grad or new.is_inference()) and version_of(new):
                changed = new.to(old.device)
                old.copy_(torch.where(changed == old.to(new.dtype), old, changed.to(old.dtype)))
        return is_kept
