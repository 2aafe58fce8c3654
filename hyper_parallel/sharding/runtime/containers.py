"""Tensors inside the arguments and results of a forward."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def _is_dataclass_instance(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def collect_tensors(value: Any, found: list[torch.Tensor]) -> list[torch.Tensor]:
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
    """A container in which nothing changed is returned itself: its owner may mutate it later."""
    if isinstance(value, torch.Tensor):
        return change(value)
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
    changed = {key: new for key, old in items if (new := map_tensors(change, old)) is not old}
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


def convert_inputs(inputs: Any, device: torch.device, mp_policy: Any, outermost: bool) -> Any:
    """As a unit takes them. Only the outermost one's are moved to the device."""
    if outermost and device.type != "cpu":
        inputs = map_tensors(lambda t: t.to(device) if t.is_cpu else t, inputs)
    if mp_policy.param_dtype is not None and mp_policy.cast_forward_inputs:
        inputs = cast_floats(mp_policy.param_dtype, inputs)
    return inputs
