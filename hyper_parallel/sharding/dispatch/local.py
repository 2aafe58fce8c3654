"""Operations that go straight to the local tensors, past DTensor's dispatcher.

An element-wise operation on operands that are laid out alike needs no other rank, and with no graph
to record it needs no DTensor either. That covers all that most optimizers do, and the 2-norms with
which clipping begins. The kernels and their operands are those that DTensor would choose, so the
numbers are too. All ranks take this route or none, since it is chosen from the operator's schema
and tags, from global shapes and from placements.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.host.guards import PLAIN_CLASSES, give_class, release
from hyper_parallel.sharding.dispatch.writes import Written, to_shards
from hyper_parallel.sharding.params.origin import Origin, reference_behind, share_memory
from hyper_parallel.sharding.params.param import ORIGIN, param_of
from hyper_parallel.torch_internals import dtensor, operators
from hyper_parallel.torch_internals.dtensor import spec_of
from hyper_parallel.torch_internals.tensors import version_of

Route = Callable[[Any, Any, dict[str, Any]], Any]
"""Runs `func(*args, **kwargs)`. A local one may change nothing, and return `NotImplemented`."""


def local_route(func: Any) -> Route | None:
    """How to run `func` on local tensors, or `None` if its operator never allows that."""
    name = getattr(func, "__name__", "")
    if func not in (getattr(Tensor, name, None), getattr(torch, name, None), Tensor.__pow__):
        return None
    if name == "_foreach_norm":
        return _run_norms
    if written := operators.lists_written_by_fused_optimizer(name):
        return functools.partial(_run_on_lists, written)
    if not operators.is_element_wise(name.removeprefix("_foreach_").removesuffix("_")):
        return None
    if name.startswith("_foreach_"):
        return functools.partial(_run_on_lists, int(name.endswith("_")))
    return functools.partial(_run_on_tensors, name.endswith("_"))


class _Layout(NamedTuple):
    """Equal for two DTensors if each rank holds the same elements of both."""

    mesh: int
    placements: tuple[Any, ...]
    shape: tuple[int, ...]


_shared_layout = functools.cache(_Layout)  # equal ones are one object, and so compare at once
_layouts_by_spec_id: dict[int, _Layout] = {}


def _note_layout(tensor: DTensor) -> _Layout | None:
    """Work out and cache a layout. `None` for partial results, or for unusual strides."""
    spec = spec_of(tensor)
    if dtensor.is_partial(spec) or not tensor.is_contiguous():
        return None
    layout = _shared_layout(hash(spec.mesh), spec.placements, tuple(tensor.shape))
    _layouts_by_spec_id[id(spec)] = layout
    weakref.finalize(spec, _layouts_by_spec_id.pop, id(spec), None).atexit = False
    return layout


def _layout(tensor: Any, written: Written | None = None) -> _Layout | None:
    """A DTensor's layout, or `None` if it needs another route.

    Pass `written` with a tensor that is to be changed. If that changes a shard, it is added there.
    """
    origin = tensor.__dict__.get(ORIGIN)
    if torch.is_grad_enabled() and (tensor.requires_grad or param_of(tensor)):
        return None  # even for a frozen shard, whose gathered form may have been thawed
    if not (origin.is_apart if origin else type(tensor) in PLAIN_CLASSES):
        if origin and (origin.view or origin.successor is not None):
            return None
        param = origin.param if origin else param_of(tensor)
        if param is None or param.edits.is_on:  # what is gathered may be newer, or have to follow
            return None
        if written is not None and (not origin or share_memory(tensor, param.local)):
            written.append((param, version_of(param.sharded_param) if origin else None))
    return _layouts_by_spec_id.get(id(spec_of(tensor))) or _note_layout(tensor)


def _is_number(value: Any) -> bool:
    """Whether an argument is no DTensor, and means the same for every element."""
    if isinstance(value, Tensor):
        needs_graph = value.requires_grad and torch.is_grad_enabled()
        return not (value.ndim or needs_graph or isinstance(value, DTensor))
    return not isinstance(value, (list, tuple, torch.memory_format))


def _run_on_tensors(in_place: bool, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run such as `a.add_(b)` or `torch.sqrt(a)`, if its DTensors are alike or are numbers."""
    target = args[0] if in_place else kwargs.get("out")
    lead = layout = source = None
    values: list[Any] = []
    written: Written = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) is float:
            values.append(value)
        elif isinstance(value, DTensor):
            if (own := _layout(value, written if value is target else None)) is None:
                return NotImplemented
            if layout is None or (own is not layout and own.shape):
                if layout is not None and (layout.shape or lead is target):
                    return NotImplemented  # they differ, and not just as a number does
                lead, layout = value, own
            elif own is not layout and value is target:
                return NotImplemented
            if source is None and type(value) not in PLAIN_CLASSES:
                source = value
            values.append(release(value))
        elif _is_number(value) and not (value is target and value is not None):
            values.append(value)
        else:
            return NotImplemented
    for key in reversed(kwargs):
        kwargs = {**kwargs, key: values.pop()}
    if target is None:
        return _result(func(*values, **kwargs), spec_of(lead), source)
    to_shards(written, func, values, kwargs, [target])
    return target


def _run_on_lists(changed: int, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a `_foreach_` or fused kernel, which changes the first `changed` of its lists."""
    values, lists, wanted = list(args), [], None
    written: Written = []
    for index, value in enumerate(args):
        if isinstance(value, DTensor) and not value.ndim and _layout(value):  # as clipping's factor
            values[index] = release(value)
        elif not isinstance(value, (list, tuple)):
            if not _is_number(value):
                return NotImplemented
        elif value and all(map(isinstance, value, repeat(DTensor))):
            layouts = list(map(_layout, value, repeat(written if index < changed else None)))
            if not all(layouts) or layouts != (wanted := wanted or layouts):
                return NotImplemented
            lists.append(value)
            values[index] = list(map(release, value))
        elif not (index and all(map(_is_number, value))):  # as a fused kernel's counts of steps are
            return NotImplemented
    if not (lists and all(map(_is_number, kwargs.values()))):
        return NotImplemented
    if changed:
        to_shards(written, func, values, kwargs, [*chain(*args[:changed])])
        return args[0] if func.__name__.startswith("_foreach_") else None
    sources = next((each for each in lists if type(each[0]) not in PLAIN_CLASSES), lists[0])
    return tuple(map(_result, func(*values, **kwargs), map(spec_of, lists[0]), sources))


def _run_norms(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run `_foreach_norm`. Each result is this rank's part of a 2-norm, as DTensor's would be."""
    if kwargs or args[1:] not in ((), (2,)) or not all(map(isinstance, args[0], repeat(DTensor))):
        return NotImplemented
    tensors, specs = args[0], list(map(spec_of, args[0]))
    distinct = dict(zip(map(id, specs), specs, strict=True))
    norm_specs = {key: dtensor.spec_of_norm(spec) for key, spec in distinct.items()}
    if None in map(_layout, tensors) or not all(norm_specs.values()):
        return NotImplemented
    norms = func(list(map(release, tensors)), 2)
    return tuple(map(_result, norms, map(norm_specs.get, map(id, specs)), tensors))


def _result(local: Tensor, like: Any, source: Any) -> DTensor:
    """`local` as a DTensor with the spec `like`, and marked as computed from `source`."""
    if local.dtype is not like.tensor_meta.dtype:
        like = dtensor.shared_spec(like.mesh, like.placements, like.tensor_meta.shape, local.dtype)
    result = dtensor.wrap(local, like)
    if source is not None and type(source) not in PLAIN_CLASSES:
        origin = source.__dict__.get(ORIGIN)
        if not (origin and origin.is_apart):
            origin = Origin(reference_behind(source), True)
        result.__dict__[ORIGIN] = origin
        give_class(result, type(source))
    return result
