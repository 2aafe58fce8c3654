"""`offload_activations`: what autograd saves waits on the host.

All that is saved between two units' entries is a batch. It is downloaded while the next unit
computes, and freed as the one after that begins, so the end of a forward never leaves the device.
Backward needs the batches newest first, and the first use of one prefetches the one before it.
Autograd alone owns them: they go when their graph does. Nothing here communicates.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.pinned import flat_tensor
from hyper_parallel.device.streams import Work, current_stream, streams_of
from hyper_parallel.diagnostics import traced
from hyper_parallel.sharding.group.param_group import Label
from hyper_parallel.sharding.runtime.unit import Unit
from hyper_parallel.torch_internals import autograd, dtensor
from hyper_parallel.torch_internals.modules import frame_not_compiled
from hyper_parallel.torch_internals.tensors import storage_id, version_of

_ALIGNMENT = 512
"""Kernels choose their loads, and with them the order of their sums, by a tensor's address."""
_BATCHES_AN_ACTIVATION_IS_IN = 2
"""As one unit's output and the next one's input. What is in more, like a mask, outlives them."""


class _Span:
    """The bytes of one storage that a batch has saved."""

    def __init__(self, batch: "_Batch", storage: torch.UntypedStorage, start: int) -> None:
        self.batch, self.start, self.stop = batch, start, start
        self.original = weakref.ref(storage)
        self.on_device: tuple[torch.UntypedStorage, int] | None = storage, 0
        """With the original's byte that it begins at."""
        self.on_host: Tensor | None = None


class _Batch:
    def __init__(self, device: torch.device, label: Label, earlier: "_Batch | None") -> None:
        self._copying: Work | None = None
        self.device, self.label = device, label
        self.stream = current_stream(device)
        self.spans: weakref.WeakValueDictionary[int | None, _Span] = weakref.WeakValueDictionary()
        self.is_open = True
        self._is_in_use = False
        self.earlier: Callable[[], _Batch | None] = weakref.ref(earlier) if earlier else _nothing
        self.later: Callable[[], _Batch | None] = _nothing
        if earlier is not None:
            earlier.later = weakref.ref(self)

    def _copy(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        def issue() -> None:
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

        if pairs:
            self._copying = streams_of(self.device).activations.run(issue, hold=pairs)

    def join(self) -> None:
        if self._copying is not None:
            with traced("wait for activations", self.label):
                self._copying.wait()
            self._copying = None

    def __del__(self) -> None:
        if self._copying is not None:
            self._copying.wait()

    def download(self) -> None:
        self.is_open, pairs = False, []
        for span in list(self.spans.values()):
            # A gathered weight's memory may have gone meanwhile. It will be back for backward.
            if (storage := span.original()) is not None and storage.nbytes() >= span.stop:
                source = flat_tensor(storage, torch.uint8)[span.start : span.stop]
                span.on_host = torch.empty_like(source, device=HOST, pin_memory=True)
                pairs.append((span.on_host, source))
        self._copy(pairs)
        self._let_go()

    def _let_go(self) -> None:
        for span in list(self.spans.values()):
            if span.on_host is not None:
                span.on_device = None

    def upload(self) -> None:
        """A download that has not been joined still holds every original, so it needs no wait."""
        pairs = []
        for span in [span for span in list(self.spans.values()) if span.on_device is None]:
            if (storage := span.original()) is not None:  # someone has kept it, perhaps our copy
                span.on_device = storage, 0
            elif span.on_host is not None:
                target = torch.empty_like(span.on_host, device=self.device)
                span.on_device = target.untyped_storage(), span.start
                pairs.append((target, span.on_host))
        self._copy(pairs)

    def use(self) -> None:
        if self._is_in_use:
            return
        self.is_open = False
        if (later := self.later()) is not None:
            later.rest()
        self.upload()
        self.join()
        if autograd.in_backward():
            self._is_in_use = True
            if (earlier := self.earlier()) is not None and earlier.stream == self.stream:
                earlier.upload()
            autograd.call_after_backward(_rest_each(filter(None, (self, earlier))))

    def rest(self) -> None:
        """A graph that is retained, or a wrong prefetch, must not keep device memory."""
        self._is_in_use = False
        self.join()
        self._let_go()


def _nothing() -> None:
    return None


def _rest_each(batches: Iterable[_Batch]) -> Callable[[], None]:
    references = list(map(weakref.ref, batches))

    def rest() -> None:
        for batch in filter(None, (reference() for reference in references)):
            batch.rest()

    return rest


class _Saved:
    """Autograd does not check for changes in place once it has hooks, so this does."""

    __slots__ = ("alias", "geometry", "span", "spec", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.alias = tensor if tensor.grad_fn is None else tensor.detach()
        self.version = version_of(tensor)
        self.span: _Span | None = None
        self.spec: Any = None

    def move_into(self, span: _Span, local: Tensor) -> None:
        """The alias keeps the tensor's version counter, and none of its memory."""
        self.span, self.alias = span, self.alias.detach()
        self.geometry = local.storage_offset() * local.itemsize, local.shape, local.stride()
        if isinstance(self.alias, DTensor):
            self.spec = dtensor.spec_of(self.alias)
            dtensor.set_local_slot(self.alias, local.new_empty(0))
        else:
            self.alias.data = local.new_empty(0)

    @torch.compiler.disable
    def unpack(self) -> Tensor:
        if version_of(self.alias) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {version_of(self.alias)}; expected version "
                f"{self.version} instead. Turn offload_activations off for torch to say which."
            )
        if (span := self.span) is None:
            return self.alias
        span.batch.use()
        assert span.on_device is not None
        (storage, first), (offset, shape, strides) = span.on_device, self.geometry
        local = dtensor.local_or_self(self.alias).new_empty(0)
        local.set_(storage, (offset - first) // local.itemsize, shape, strides)
        return local if self.spec is None else dtensor.wrap(local, self.spec)


class _Saving(threading.local):
    """What one thread's forwards are saving."""

    def __init__(self) -> None:
        self.newest: Callable[[], _Batch | None] = _nothing
        self.unit: Unit | None = None
        """The innermost one that is running, while our hooks are on."""
        self.weights: set[int | None] = set()
        """The storages of gathered parameters, which are never moved."""
        self._times_saved: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._times_saved = weakref.WeakKeyDictionary()

    def download(self) -> None:
        if (batch := self.newest()) is not None and batch.is_open:
            if (earlier := batch.earlier()) is not None:
                earlier.join()
            if batch.stream == current_stream(batch.device):
                batch.download()

    @torch.compiler.disable
    def pack(self, tensor: Tensor) -> _Saved:
        saved, local = (
            _Saved(tensor),
            dtensor.local_tensor(tensor) if type(tensor) is DTensor else tensor,
        )
        if self.unit is not None and self._is_movable(local, self.unit.mesh_info.device):
            span = self._span_of(local, self.unit.label)
            if span is not None:
                saved.move_into(span, local)
        return saved

    def _is_movable(self, local: Tensor, device: torch.device) -> bool:
        return (
            type(local) is Tensor
            and (local.device, local.layout) == (device, torch.strided)
            and not (local.is_nested or local.is_quantized or local.is_conj() or local.is_neg())
            and local.numel() > 0
            and storage_id(local) not in self.weights
        )

    def _span_of(self, local: Tensor, label: Label) -> _Span | None:
        batch, storage = self.newest(), local.untyped_storage()
        stream = current_stream(local.device)
        if batch is None or not batch.is_open or batch.stream != stream:
            batch = _Batch(local.device, label, batch)
            self.newest = weakref.ref(batch)
        first = int(local.storage_offset())
        last = first + sum(
            (n - 1) * step for n, step in zip(local.shape, local.stride(), strict=True)
        )
        start = first * local.itemsize // _ALIGNMENT * _ALIGNMENT
        if (span := batch.spans.get(storage_id(local))) is None:
            self._times_saved[storage] = times = self._times_saved.get(storage, 0) + 1
            if times > _BATCHES_AN_ACTIVATION_IS_IN:
                return None
            span = batch.spans[storage_id(local)] = _Span(batch, storage, start)
        span.start, span.stop = min(span.start, start), max(span.stop, (last + 1) * local.itemsize)
        return span


SAVING = _Saving()


@torch.compiler.disable
def _begin(unit: Unit) -> Any:
    """Returns the context to run the unit in."""
    if unit.mesh_info.device == HOST or autograd.in_backward():
        return autograd.NO_CONTEXT
    with autograd.outside_transforms():
        SAVING.download()
    context = autograd.NO_CONTEXT
    if SAVING.unit is None:
        if not (torch.is_grad_enabled() and autograd.saves_plainly()):
            return context
        context = torch.autograd.graph.saved_tensors_hooks(SAVING.pack, _Saved.unpack)
        SAVING.weights = set()
    SAVING.unit = unit
    SAVING.weights.update(group.storage for group in unit.groups_to_gather())
    return context


@frame_not_compiled
def run_offloading(unit: Unit, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """For a unit that offloads its activations, or that runs inside one which does."""
    outer = SAVING.unit
    try:
        with _begin(unit):
            return function(*args, **kwargs)
    finally:
        SAVING.unit = outer
