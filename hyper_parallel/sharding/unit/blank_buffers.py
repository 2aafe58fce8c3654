"""Remembers which buffers and shards `to_empty` left uninitialised, so that loading can tell."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from hyper_parallel.sharding.params.param import HSDPParamV2, param_of
from hyper_parallel.torch_internals.modules import own_buffers
from hyper_parallel.torch_internals.tensors import storage_key, version_of

_Mark = tuple[object, int]
"""A buffer's storage and version."""
_marks: weakref.WeakKeyDictionary[nn.Module, dict[str, _Mark]] = weakref.WeakKeyDictionary()


def is_watched(module: nn.Module, name: str) -> bool:
    """Whether we saw this buffer leave the meta device, and so know if it has values."""
    return name in _marks.get(module, {})


def _is_blank(module: nn.Module, name: str) -> bool:
    buffer, mark = own_buffers(module).get(name), _marks.get(module, {}).get(name)
    if (
        buffer is None
        or mark is None
        or buffer.is_inference()
        or mark != (storage_key(buffer), version_of(buffer))
    ):
        return False
    # A write through `.data` leaves the version alone, but not the NaNs.
    return not buffer.is_floating_point() or bool(buffer.isnan().any())


@contextlib.contextmanager
def converting_buffers(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Keep track of blank buffers through a block that replaces buffers.

    Floating ones that leave the meta device are filled with NaN.
    """
    blank = [
        (module, name, buffer.is_meta)
        for module in modules
        for name, buffer in own_buffers(module).items()
        if buffer is not None and (buffer.is_meta or _is_blank(module, name))
    ]
    yield
    for module, name, was_meta in blank:
        buffer = own_buffers(module)[name]
        if not (buffer.is_meta or buffer.is_inference()):
            if was_meta and buffer.is_floating_point():
                buffer.detach().fill_(torch.nan)
            _marks.setdefault(module, {})[name] = (storage_key(buffer), version_of(buffer))


def _first_element(param: HSDPParamV2) -> torch.Tensor | None:
    """A view of it, if this rank's shard has one that can be NaN."""
    local = param.local
    if type(local) is not torch.Tensor or local.is_meta or not local.numel():
        return None
    return local.detach()[(0,) * local.ndim] if local.is_floating_point() else None


def mark_blank(params: Sequence[HSDPParamV2]) -> None:
    """Begin each of these uninitialised shards with a NaN, which any way of filling it removes."""
    for first in map(_first_element, params):
        if first is not None:
            first.fill_(torch.nan)


def blank_parameters(model: nn.Module) -> list[str]:
    """The parameters whose shard on this rank still has the mark of `mark_blank`."""
    params = ((name, param_of(p)) for name, p in model.named_parameters(remove_duplicate=False))
    firsts = ((name, _first_element(param)) for name, param in params if param is not None)
    return [name for name, first in firsts if first is not None and first.isnan()]


def blank_buffers(model: nn.Module) -> list[str]:
    """The buffers that came from the meta device, and that nobody has written or replaced since."""
    return [
        f"{path}.{name}" if path else name
        for path, module in model.named_modules()
        for name in own_buffers(module)
        if _is_blank(module, name)
    ]
