"""Moves an optimizer's state to the host between phases of training, and back."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.events import awaiting_copies
from hyper_parallel.device.pinned import allocate_host, flat_tensor
from hyper_parallel.optim.state import layers_of, loaded_dtype, moved, placing_state
from hyper_parallel.swapping.pytorch.optimizer import SwapOptimizer
from hyper_parallel.torch_internals.dtensor import local_or_self

Path = tuple[Hashable, ...]
"""Where a tensor is in the state: its parameter's id, its key, and any positions within that."""

_ALIGNMENT = 64


@torch.inference_mode(False)
def offload_optimizer_states(optimizer: Optimizer) -> None:
    """Move all of the optimizer's state to the host, until `onload_optimizer_states`.

    Meanwhile its state dict can be read and loaded, but it cannot step. Calling it again does
    nothing. It does not communicate, so a rank may call it alone.

    Args:
        optimizer: The optimizer, or a wrapper around it.
    """
    innermost = _innermost(optimizer)
    if innermost not in _records:
        _records[innermost] = _Record()
        innermost.register_step_pre_hook(_before_step)
    _records[innermost].offload(innermost)


@torch.inference_mode(False)  # tensors made in inference mode could never be stepped
def onload_optimizer_states(optimizer: Optimizer) -> None:
    """Undo `offload_optimizer_states`. It does nothing if the state is not offloaded.

    It does not communicate, so a rank may call it alone.

    Args:
        optimizer: The optimizer, or a wrapper around it.
    """
    if optimizer_states_offloaded(optimizer):
        _records[_innermost(optimizer)].onload(layers_of(optimizer))


def optimizer_states_offloaded(optimizer: Optimizer) -> bool:
    record = _records.get(_innermost(optimizer))
    return record is not None and record.offloaded


def _innermost(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"Expected a torch.optim.Optimizer, got {type(optimizer).__name__}.")
    return layers_of(optimizer)[-1]


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    layers = layers_of(optimizer)
    record = _records[layers[-1]]
    if record.offloaded:
        raise RuntimeError(
            "The optimizer's state is offloaded. Call "
            "hyper_parallel.onload_optimizer_states(optimizer) before step()."
        )
    if record.unsettled:
        record.send_back(layers)
        record.unsettled = False


class _Record:
    """What is known of one optimizer's offloading. It holds no device memory."""

    def __init__(self) -> None:
        self.offloaded = False
        self.unsettled = False
        """Some state follows its parameters, which may come back to the device after it."""
        self._storage_devices: dict[Path, torch.device] = {}
        self._pinned: list[UntypedStorage] = []

    def offload(self, optimizer: Optimizer) -> None:
        if self.offloaded:
            return
        found = _tensors(optimizer)
        away = {path: tensor for path, tensor in found.items() if _device(tensor) != HOST}
        _replace(optimizer, _relocated(away, self._pinned_like))
        # What was loaded, and is still waiting for its parameters, has no device yet.
        placed = away if self.unsettled else found
        self._storage_devices = {path: _device(tensor) for path, tensor in placed.items()}
        self.offloaded = True
        # Not a hook: this has to run after all of the user's, whenever those were registered.
        optimizer.load_state_dict = functools.partial(self._load, optimizer)  # type: ignore[method-assign]

    def onload(self, layers: Sequence[Optimizer]) -> None:
        self.send_back(layers)
        self.offloaded = False
        del layers[-1].load_state_dict

    def _load(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        def place(param: Tensor, key: str, value: Tensor) -> Tensor:
            local = local_or_self(value)
            # A copy, since it may be a view of far more than should go to the device with it.
            local = local.to(HOST, loaded_dtype(optimizer, param, value), copy=True)
            return sharded_like(value, local)

        with placing_state(optimizer, place):
            type(optimizer).load_state_dict(optimizer, state_dict)
        _replace(optimizer, {path: moved(t, HOST) for path, t in _tensors(optimizer).items()})
        self._storage_devices = {}

    def send_back(self, layers: Sequence[Optimizer]) -> None:
        optimizer = layers[-1]
        swapped = next((layer for layer in layers if isinstance(layer, SwapOptimizer)), None)
        owners = {id(p): (p, group) for group in optimizer.param_groups for p in group["params"]}
        leaving: dict[torch.device, dict[Path, Tensor]] = {}
        for path, tensor in _tensors(optimizer).items():
            target = self._storage_devices.get(path)
            if path[0] in owners:
                (param, group), key = owners[path[0]], str(path[1])
                if swapped is not None and swapped._host.swaps(param, key, tensor):
                    continue
                # torch's rule for loaded state
                follows = key != "step" or group.get("fused") or group.get("capturable")
                if target is None and follows:
                    target, self.unsettled = _device(param), True
            if target is not None and target != _device(tensor):
                leaving.setdefault(target, {})[path] = tensor
        for device, tensors in leaving.items():
            _replace(optimizer, _relocated(tensors, functools.partial(_allocate, device)))

    def _pinned_like(self, sizes: list[int]) -> list[UntypedStorage]:
        if sizes != [storage.nbytes() for storage in self._pinned]:
            self._pinned = []  # first, so that the allocator can reuse it
            spaces = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
            for run in allocate_host([spaces], pin=True)[0]:
                offset = 0
                for index in range(run.first, run.stop):
                    self._pinned.append(run.storage[offset : offset + sizes[index]])
                    offset += spaces[index]
        return self._pinned


_records: weakref.WeakKeyDictionary[Optimizer, _Record] = weakref.WeakKeyDictionary()


def _device(tensor: Tensor) -> torch.device:
    return local_or_self(tensor).device


def _allocate(device: torch.device, sizes: list[int]) -> list[UntypedStorage]:
    return [torch.empty(size, dtype=torch.uint8, device=device).untyped_storage() for size in sizes]


def _relocated(
    tensors: dict[Path, Tensor], allocate: Callable[[list[int]], list[UntypedStorage]]
) -> dict[Path, Tensor]:
    """Copies in new storages. Each storage is one copy, and tensors that shared one still do."""
    if not tensors:
        return {}
    parts = {path: local_or_self(tensor) for path, tensor in tensors.items()}
    dense = {p: t for p, t in parts.items() if type(t) is Tensor and t.layout == torch.strided}
    sources = list(dict.fromkeys(tensor.untyped_storage() for tensor in dense.values()))
    # An empty one more, which tells the device even if no tensor is dense.
    *targets, spare = allocate([*(source.nbytes() for source in sources), 0])
    with awaiting_copies({storage.device for storage in (*sources, spare)} - {HOST}):
        for source, target in zip(sources, targets, strict=True):
            values = flat_tensor(source, torch.uint8)
            flat_tensor(target, torch.uint8).copy_(values, non_blocking=True)

    target_of = dict(zip(sources, targets, strict=True))
    result = {}
    for path, local in parts.items():
        if path in dense:
            storage = target_of[local.untyped_storage()]
            copy = torch.empty(0, dtype=local.dtype, device=spare.device)
            copy.set_(storage, local.storage_offset(), local.shape, local.stride())
        else:
            copy = local.to(spare.device)
        result[path] = sharded_like(tensors[path], copy)
    return result


def _visit(value: Any, change: Callable[[Path, Tensor], Tensor], path: Path = ()) -> Any:
    """Containers change in place, so a state dict that was taken earlier pins nothing."""
    if isinstance(value, Tensor):
        return change(path, value)
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _visit(item, change, (*path, id(key) if isinstance(key, Tensor) else key))
    elif isinstance(value, list):
        value[:] = [_visit(item, change, (*path, index)) for index, item in enumerate(value)]
    elif type(value) is tuple:
        return tuple(_visit(list(value), change, path))
    return value


def _tensors(optimizer: Optimizer) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}
    _visit(optimizer.state, found.setdefault)
    return found


def _replace(optimizer: Optimizer, tensors: dict[Path, Tensor]) -> None:
    _visit(optimizer.state, tensors.get)
