"""Decides where each tensor of an optimizer's state lives, and moves it there.

State lives beside its parameter, with two exceptions. Swapped state lives in pinned slots, from
which `swapping/` streams it through the device during a step. And while the optimizer is
offloaded, all the rest is in pinned memory too.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.pinned import allocate_host
from hyper_parallel.device.storages import copies_on, copy_and_wait, tensor_on
from hyper_parallel.optim.state import (
    LOW_PRECISION,
    SCALAR_KEYS,
    innermost,
    is_full_size,
    moved,
)
from hyper_parallel.sharding import derived
from hyper_parallel.swapping import is_swap_optimizer
from hyper_parallel.swapping.config import MASTER, SwapOptimizerConfig
from hyper_parallel.torch_internals.dtensor import local_or_self

Path = tuple[Hashable, ...]
"""Where a tensor is in the state: its parameter's id, its key, and any positions within that."""

_ATTRIBUTE = "_hyper_parallel_mover"


def padded(nbytes: int) -> int:
    """Round up to 16 bytes, the alignment that vectorised device kernels ask for."""
    return -(-nbytes // 16) * 16


class SwapSelection(NamedTuple):
    """Which state a config swaps. Without a config, none is."""

    config: SwapOptimizerConfig | None = None

    def has_master(self, param: Tensor) -> bool:
        """Whether the optimizer steps an fp32 copy of `param`, which is kept in the state."""
        keeps_masters = self.config is not None and self.config.include_master_params
        return keeps_masters and param.dtype in LOW_PRECISION

    def selects(self, param: Tensor, key: str) -> bool:
        """Whether full-size state under `key` would be swapped."""
        if self.config is None or param.numel() < self.config.min_numel:
            return False
        return self.config.state_keys is None or key in (*self.config.state_keys, MASTER)

    def swaps(self, param: Tensor, key: str, value: object) -> bool:
        """Whether `value`, which is `param`'s state under `key`, is swapped."""
        return self.selects(param, key) and is_full_size(param, value)


class PinnedPlace(NamedTuple):
    """Pinned bytes at `offset` in `run`. `storage` covers just them, so it can be saved alone."""

    storage: UntypedStorage
    run: Tensor
    offset: int


class SwapSlot(NamedTuple):
    """The home of one swapped tensor: `value` is what the state holds, and lies in `place`."""

    value: Tensor
    place: PinnedPlace


def mover_of(optimizer: Optimizer) -> "StateMover":
    """The mover of an optimizer, which any wrappers around it share."""
    return vars(innermost(optimizer)).get(_ATTRIBUTE) or StateMover()


class StateMover:
    """Owns the pinned memory of one optimizer's state, and knows what belongs there.

    It holds no device memory, nor the optimizer: its methods take the innermost one.
    """

    def __init__(self) -> None:
        self.swapped = SwapSelection()
        self.slots: defaultdict[Tensor, dict[str, SwapSlot]] = defaultdict(dict)
        self.is_offloaded = False
        self._follows_params = False
        """Whether loaded state goes to its parameters' devices, which may change until a step."""
        self._devices_before: dict[Path, torch.device] = {}
        self._offload_memory: list[UntypedStorage] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the pinned memory out of a copy of the optimizer."""
        return StateMover, ()

    @property
    def uses_host(self) -> bool:
        """Whether new state should be built on the host."""
        return self.is_offloaded or self.swapped.config is not None

    @contextlib.contextmanager
    def loading(self, optimizer: Optimizer) -> Iterator[None]:
        """Inside, `load_state_dict` puts each tensor straight where it lives.

        torch would move it to its parameter's device, and cast it to its dtype. Counters and other
        scalars still go through torch. The user's hooks see the whole state.
        """
        withheld: list[tuple[Tensor, dict[str, Any], set[str]]] = []

        def withhold(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
            names = [name for group in state_dict["param_groups"] for name in group["params"]]
            params = [param for group in optimizer.param_groups for param in group["params"]]
            state = dict(state_dict["state"])
            for name, param in zip(names, params, strict=False):  # torch reports unequal counts
                if isinstance(entry := state.get(name), dict):
                    keys = {key for key in entry if torch.is_tensor(entry[key])} - SCALAR_KEYS
                    withheld.append((param, dict(entry), keys))
                    state[name] = {key: value for key, value in entry.items() if key not in keys}
            return {**state_dict, "state": state}

        def restore(_: Optimizer) -> None:
            for param, entry, keys in withheld:
                state = optimizer.state[param]
                state.update({key: self._loaded(optimizer, param, key, entry[key]) for key in keys})
                optimizer.state[param] = {key: state[key] for key in entry if key in state} | state

        with (
            optimizer.register_load_state_dict_pre_hook(withhold),
            optimizer.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            yield

    def _loaded(self, optimizer: Optimizer, param: Tensor, key: str, value: Tensor) -> Tensor:
        """`value` on the device and in the dtype in which the state holds it."""
        dtype = param.dtype if param.is_floating_point() else value.dtype
        keeps_fp32 = getattr(optimizer, "supports_main_grad", False) and dtype in LOW_PRECISION
        if (keeps_fp32 and value.dtype == torch.float32) or (
            self.swapped.has_master(param) and value.is_floating_point()
        ):
            dtype = torch.float32
        if self.swapped.swaps(param, key, value):
            return moved(value, HOST, dtype)
        if self.is_offloaded:
            # A copy, since it may be a view of far more than should go to the device with it.
            return sharded_like(value, local_or_self(value).to(HOST, dtype, copy=True))
        return moved(value, _device(param), dtype)

    def start_swapping(self, optimizer: Optimizer, swapped: SwapSelection) -> None:
        """From now on, the state that `swapped` selects lives in slots."""
        self._attach(optimizer)
        self.swapped = swapped

    def _attach(self, optimizer: Optimizer) -> None:
        """Stay with the optimizer, and see each of its steps first."""
        if vars(optimizer).get(_ATTRIBUTE) is not self:
            vars(optimizer)[_ATTRIBUTE] = self
            optimizer.register_step_pre_hook(_before_step)

    def fill_slots(
        self, optimizer: Optimizer, expected: Mapping[Tensor, dict[str, torch.dtype]]
    ) -> None:
        """Bring the swapped state into slots, and make slots for what is about to be created.

        `expected` has every parameter, with the keys and dtypes that a step will add.
        """
        self._renew_slots(optimizer, expected)
        pairs, arrived = [], []
        for param, own in self.slots.items():
            entry = optimizer.state.get(param, {})
            for key, (home, _) in own.items():
                if key in entry and entry[key] is not home:
                    pairs.append((local_or_self(home), local_or_self(entry[key]).detach()))
                    arrived.append((entry, key, home))
        copy_and_wait(pairs)
        for entry, key, home in arrived:
            entry[key] = home

    def _renew_slots(
        self, optimizer: Optimizer, expected: Mapping[Tensor, dict[str, torch.dtype]]
    ) -> None:
        """Keep the slots that still fit, and add those missing. Host parameters need none."""
        wanted: list[tuple[Tensor, str, Tensor]] = []
        slots: defaultdict[Tensor, dict[str, SwapSlot]] = defaultdict(dict)
        for param, coming in expected.items():
            weight, entry = local_or_self(param), optimizer.state.get(param, {})
            if weight.device == HOST:
                continue
            present = {k: v.dtype for k, v in entry.items() if self.swapped.swaps(param, k, v)}
            for key, dtype in (present | coming).items():
                if key in entry and key not in present:
                    continue
                slot = self.slots[param].get(key)
                local = None if slot is None else local_or_self(slot.value)
                if local is not None and (local.dtype, local.shape) == (dtype, weight.shape):
                    slots[param][key] = self.slots[param][key]
                else:
                    like = torch.empty_like(weight, dtype=dtype, device="meta")
                    wanted.append((param, key, like))
        self.slots = slots
        # In the order of the parameters, so that any batch of them is one stretch of memory.
        places = _allocate_pinned([like.nbytes for *_, like in wanted])
        for (param, key, like), place in zip(wanted, places, strict=True):
            slots[param][key] = SwapSlot(sharded_like(param, tensor_on(place.storage, like)), place)

    def offload(self, optimizer: Optimizer) -> None:
        """Move what is on a device to pinned memory, and refuse steps until `onload`."""
        if self.is_offloaded:
            return
        found = _tensors(optimizer)
        leaving = {path: tensor for path, tensor in found.items() if _device(tensor) != HOST}
        _move(optimizer, leaving, HOST, self._offload_storages)
        # What was loaded, and is still waiting for its parameters, has no device yet.
        placed = leaving if self._follows_params else found
        self._devices_before = {path: _device(tensor) for path, tensor in placed.items()}
        self._attach(optimizer)
        self.is_offloaded = True
        # Not a hook: this has to run after all of the user's, whenever those were registered.
        vars(optimizer)["load_state_dict"] = functools.partial(self._load_to_host, optimizer)

    def onload(self, optimizer: Optimizer) -> None:
        """Undo `offload`."""
        if self.is_offloaded:
            self._send_back(optimizer)
            self.is_offloaded = False
            del optimizer.load_state_dict

    def before_step(self, optimizer: Optimizer) -> None:
        """Refuse a step that cannot reach the state, and bring loaded state to its parameters.

        This `optimizer` is the one whose `step` was called, which may be a wrapper.
        """
        if self.swapped.config is not None and not is_swap_optimizer(optimizer):
            raise RuntimeError(
                f"This {type(optimizer).__name__}'s state is swapped to the host. Call step() on "
                "the optimizer that swap_optimizer returned."
            )
        if self.is_offloaded:
            raise RuntimeError(
                "The optimizer's state is offloaded. Call "
                "hyper_parallel.onload_optimizer_states(optimizer) before step()."
            )
        if self._follows_params:
            self._send_back(innermost(optimizer))
            self._follows_params = False

    def _load_to_host(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        """Stands in for `load_state_dict` while the optimizer is offloaded."""
        with self.loading(optimizer):
            type(optimizer).load_state_dict(optimizer, state_dict)
        _visit(optimizer.state, lambda _, tensor: moved(tensor, HOST))
        self._devices_before = {}

    def _send_back(self, optimizer: Optimizer) -> None:
        """Move each tensor to where it was or, if it has been loaded since, to its parameter."""
        owners = {id(p): (p, group) for group in optimizer.param_groups for p in group["params"]}
        leaving: dict[torch.device, dict[Path, Tensor]] = defaultdict(dict)
        for path, tensor in _tensors(optimizer).items():
            target = self._devices_before.get(path)
            if path[0] in owners:
                (param, group), key = owners[path[0]], str(path[1])
                if self.swapped.swaps(param, key, tensor):
                    continue
                # torch's rule for loaded state
                follows = key != "step" or group.get("fused") or group.get("capturable")
                if target is None and follows:
                    target, self._follows_params = _device(param), True
            if target is not None and target != _device(tensor):
                leaving[target][path] = tensor
        for device, tensors in leaving.items():
            _move(optimizer, tensors, device)

    def _offload_storages(self, sizes: list[int]) -> list[UntypedStorage]:
        """Pinned storages of these sizes: the last ones again, if they fit."""
        if sizes != [storage.nbytes() for storage in self._offload_memory]:
            self._offload_memory = []  # first, so that the allocator can reuse it
            self._offload_memory = [place.storage for place in _allocate_pinned(sizes)]
        return self._offload_memory


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    mover_of(optimizer).before_step(optimizer)


def _device(tensor: Tensor) -> torch.device:
    return local_or_self(tensor).device


def _allocate_pinned(sizes: list[int]) -> list[PinnedPlace]:
    """Places of these sizes in bytes, side by side in as few runs as the allocator allows."""
    places = []
    for host_run in allocate_host([list(map(padded, sizes))], pin=any(sizes))[0] if sizes else ():
        run, offset = host_run.tensor(torch.uint8), 0
        for size in sizes[host_run.first : host_run.stop]:
            places.append(PinnedPlace(host_run.storage[offset : offset + size], run, offset))
            offset += padded(size)
    return places


def _move(
    optimizer: Optimizer,
    tensors: dict[Path, Tensor],
    device: torch.device,
    allocate: Callable[[list[int]], list[UntypedStorage]] | None = None,
) -> None:
    """Replace these tensors of the state by copies on `device`."""
    if tensors:
        copies = copies_on(device, list(map(local_or_self, tensors.values())), allocate)
        laid_out = map(sharded_like, tensors.values(), copies)
        new = dict(zip(tensors, map(derived, laid_out, tensors.values()), strict=True))
        _visit(optimizer.state, new.get)


def _visit(value: Any, change: Callable[[Path, Tensor], Tensor], path: Path = ()) -> Any:
    """Put `change(path, tensor)` in place of each tensor in `value`.

    Containers change in place, so a state dict that was taken earlier holds no old memory.
    """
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
    """Every tensor in the optimizer's state, however deeply nested."""
    found: dict[Path, Tensor] = {}
    _visit(optimizer.state, found.setdefault)
    return found
