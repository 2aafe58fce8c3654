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


class _SavedBytes:
    """The bytes of one storage that a batch has saved."""

    def __init__(self, batch: "_Batch", storage: torch.UntypedStorage, start: int) -> None:
        self.batch, self.start, self.stop = batch, start, start
        self.original = weakref.ref(storage)
        self.on_device: tuple[torch.UntypedStorage, int] | None = storage, 0
        """With the original's byte that it begins at."""
        self.on_host: Tensor | None = None


class _Batch:
    """What autograd saved between two units' entries. It moves to the host and back as one."""

    def __init__(self, device: torch.device, label: Label, earlier: "_Batch | None") -> None:
        self._copying: Work | None = None
        self.device, self.label = device, label
        self.stream = current_stream(device)
        self.spans: weakref.WeakValueDictionary[int | None, _SavedBytes] = (
            weakref.WeakValueDictionary()
        )
        self.is_open = True
        self._is_in_use = False
        self.earlier: Callable[[], _Batch | None] = weakref.ref(earlier) if earlier else _nothing
        self.later: Callable[[], _Batch | None] = _nothing
        if earlier is not None:
            earlier.later = weakref.ref(self)

    def _copy(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Start copying each `(target, source)` on the side stream."""

        def issue() -> None:
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

        if pairs:
            self._copying = streams_of(self.device).activations.run(issue, hold=pairs)

    def join(self) -> None:
        """Order the current stream after the batch's copies."""
        if self._copying is not None:
            with traced("wait for activations", self.label):
                self._copying.wait()
            self._copying = None

    def __del__(self) -> None:
        if self._copying is not None:
            self._copying.wait()

    def download(self) -> None:
        """Close the batch, and start copying it to the host."""
        self.is_open, pairs = False, []
        for span in list(self.spans.values()):
            # A gathered weight's memory may have gone meanwhile. It will be back for backward.
            if (storage := span.original()) is not None and storage.nbytes() >= span.stop:
                source = flat_tensor(storage, torch.uint8)[span.start : span.stop]
                span.on_host = torch.empty_like(source, device=HOST, pin_memory=True)
                pairs.append((span.on_host, source))
        self._copy(pairs)
        self._drop_device_copies()

    def _drop_device_copies(self) -> None:
        for span in list(self.spans.values()):
            if span.on_host is not None:
                span.on_device = None

    def upload(self) -> None:
        """Start copying back to the device whatever is no longer there.

        A download that has not been joined still holds every original, so it needs no wait.
        """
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
        """Bring the batch to the device, release the one after it, and prefetch the one before."""
        if self._is_in_use:
            return
        self.is_open = False
        if (later := self.later()) is not None:
            later.release()
        self.upload()
        self.join()
        if autograd.in_backward():
            self._is_in_use = True
            if (earlier := self.earlier()) is not None and earlier.stream == self.stream:
                earlier.upload()
            autograd.call_after_backward(_release_each(filter(None, (self, earlier))))

    def release(self) -> None:
        """Free the device's copy, which a retained graph or a wrong prefetch would keep."""
        self._is_in_use = False
        self.join()
        self._drop_device_copies()


def _nothing() -> None:
    return None


def _release_each(batches: Iterable[_Batch]) -> Callable[[], None]:
    """A function that releases the batches, and does not keep them alive until then."""
    references = list(map(weakref.ref, batches))

    def release() -> None:
        for batch in filter(None, (reference() for reference in references)):
            batch.release()

    return release


class _Saved:
    """What autograd holds in place of one saved tensor.

    It checks for changes in place, which autograd stops doing once it has hooks.
    """

    __slots__ = ("alias", "geometry", "span", "spec", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.alias = tensor if tensor.grad_fn is None else tensor.detach()
        self.version = version_of(tensor)
        self.span: _SavedBytes | None = None
        self.spec: Any = None

    def move_into(self, span: _SavedBytes, local: Tensor) -> None:
        """Leave the values to `span`. The alias keeps the version counter, and no memory."""
        self.span, self.alias = span, self.alias.detach()
        self.geometry = local.storage_offset() * local.itemsize, local.shape, local.stride()
        if isinstance(self.alias, DTensor):
            self.spec = dtensor.spec_of(self.alias)
            dtensor.set_local_slot(self.alias, local.new_empty(0))
        else:
            self.alias.data = local.new_empty(0)

    @torch.compiler.disable
    def unpack(self) -> Tensor:
        """The saved tensor, on the device."""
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
        """Start downloading the open batch, once the one before it has left."""
        if (batch := self.newest()) is not None and batch.is_open:
            if (earlier := batch.earlier()) is not None:
                earlier.join()
            if batch.stream == current_stream(batch.device):
                batch.download()

    @torch.compiler.disable
    def pack(self, tensor: Tensor) -> _Saved:
        """Take a tensor that autograd saves, and add it to the open batch if it can be moved."""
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

    def _span_of(self, local: Tensor, label: Label) -> _SavedBytes | None:
        """The open batch's record of the tensor's storage, or `None` if it is to stay put."""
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
            span = batch.spans[storage_id(local)] = _SavedBytes(batch, storage, start)
        span.start, span.stop = min(span.start, start), max(span.stop, (last + 1) * local.itemsize)
        return span


SAVING = _Saving()


@torch.compiler.disable
def _begin(unit: Unit) -> Any:
    """Start downloading what has been saved so far, and return the context to run `unit` in."""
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
    """Call a unit's `function`, and offload what autograd saves in it.

    For a unit that offloads its activations, or that runs inside one which does.
    """
    outer = SAVING.unit
    try:
        with _begin(unit):
            return function(*args, **kwargs)
    finally:
        SAVING.unit = outer
