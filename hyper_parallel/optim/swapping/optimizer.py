"""An optimizer whose state lives on the host, and visits the device one batch at a time."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hyper_parallel.optim.mover import SwapSelection, mover_of
from hyper_parallel.optim.state import local_gradients, note_stepped, run_closure, settings_of
from hyper_parallel.optim.swapping.pieces import ParamUpdate, PieceUpdate
from hyper_parallel.optim.swapping.staging import DoubleBuffer, Transfers
from hyper_parallel.optim.swapping.stepping import (
    full_size_state,
    is_element_wise,
    refuse_unless_swappable,
    step_on,
)
from hyper_parallel.swapping.batches import StateSize, plan_batches
from hyper_parallel.swapping.config import MASTER, SwapOptimizerConfig, resolve_config
from hyper_parallel.swapping.marker import SwapOptimizerBase
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.optim import mark_stepped, share_hooks


def swap_optimizer(
    optimizer: Optimizer, config: SwapOptimizerConfig | None = None
) -> "SwapOptimizer":
    """Keep an optimizer's state in pinned host memory, and bring it back in batches for a step.

    It does not communicate. Give all ranks the same config, since an update that does communicate
    needs the same batches on all.

    Args:
        optimizer: The optimizer. No parameter's update may depend on another's gradient or state.
        config: What is swapped, and in how many batches. `None` is the defaults.

    Returns:
        The optimizer to use in its place.

    Raises:
        ValueError: The optimizer cannot be swapped as `config` asks.
    """
    return SwapOptimizer(optimizer, config)


class SwapOptimizer(SwapOptimizerBase, Optimizer):
    """An optimizer whose state lives on the host, as `swap_optimizer` returns it.

    It shares its groups, state and hooks with `optimizer`. Each rank builds its own, with the
    same config.

    Args:
        optimizer: The optimizer to wrap, which can then no longer step by itself.
        config: What is swapped, and in how many batches. `None` is the defaults.
    """

    def __init__(self, optimizer: Optimizer, config: SwapOptimizerConfig | None = None) -> None:
        self.optimizer, self.config = optimizer, resolve_config(config)
        refuse_unless_swappable(optimizer)
        self._mover, self._swapped = mover_of(optimizer), SwapSelection(self.config)
        self._buffers: dict[torch.device, DoubleBuffer] = {}
        self._foreseen: dict[tuple[Any, ...], dict[str, torch.dtype] | None] = {}
        self._plan_batches = functools.lru_cache(maxsize=4)(plan_batches)
        self._keys_checked = self._check_state_keys()
        self._mover.start_swapping(optimizer, self._swapped)
        self._fill_slots()
        share_hooks(self, optimizer)

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "config": self.config}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SwapOptimizer.__init__(self, **state)

    # Properties, because loading a state dict replaces the optimizer's state and groups.
    state = property(
        lambda self: self.optimizer.state,
        lambda self, value: setattr(self.optimizer, "state", value),
    )
    param_groups = property(
        lambda self: self.optimizer.param_groups,
        lambda self, value: setattr(self.optimizer, "param_groups", value),
    )
    defaults = property(lambda self: self.optimizer.defaults)

    @property
    def supports_main_grad(self) -> bool:
        """Whether `step` takes fp32 gradients on 16-bit parameters."""
        wrapped = getattr(self.optimizer, "supports_main_grad", False)
        return self.config.include_master_params or wrapped

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the wrapped optimizer. All ranks must add the same.

        Args:
            param_group: The parameters and their settings, as in torch.
        """
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset this rank's gradients. A rank may call it alone.

        Args:
            set_to_none: Whether to drop them, rather than fill them with zeros.
        """
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state dict. A rank may call it alone.

        Its swapped tensors are the live ones, on the host.
        """
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state from the host or the device. What is swapped goes straight to the host.

        It does not communicate, so a rank may call it alone.

        Args:
            state_dict: This rank's own, from a swapped optimizer or a plain one.
        """
        with self._mover.loading(self.optimizer):
            self.optimizer.load_state_dict(state_dict)
        self._foreseen.clear()
        for _, param in self._params():
            if not self._swapped.has_master(param):
                self.state.get(param, {}).pop(MASTER, None)
        self._fill_slots()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, one batch at a time.

        All ranks must call this, since an update may communicate.

        Args:
            closure: If given, it is called first, with gradients enabled.

        Returns:
            The closure's result, or `None`.
        """
        loss = run_closure(closure)
        with torch.no_grad():
            self._fill_slots(stepping=True)
            # Every batch starts from these settings, for optimizers that count in their groups.
            settings = [dict(group) for group in self.param_groups]
            for device, updates in self._updates().items():
                self._step_in_batches(device, updates, settings)
        mark_stepped(self.optimizer)
        note_stepped(self)
        self._keys_checked = self._keys_checked or self._check_state_keys()
        return loss

    def _params(self) -> Iterator[tuple[int, Tensor]]:
        """Each parameter, after the index of its group."""
        for index, group in enumerate(self.param_groups):
            for param in group["params"]:
                yield index, param

    def _foresee(self, index: int, param: Tensor) -> dict[str, torch.dtype] | None:
        """The full-size state that a step will make for `param` of group `index`, if known."""
        dtypes = param.dtype, param.dtype if param.grad is None else param.grad.dtype
        if self._swapped.has_master(param):
            dtypes = torch.float32, torch.float32
        if (kind := (index, param.dim(), dtypes)) not in self._foreseen:
            group = self.param_groups[index]
            self._foreseen[kind] = full_size_state(self.optimizer, group, param.dim(), *dtypes)
        return self._foreseen[kind]

    def _swapped_keys(self, index: int, param: Tensor) -> dict[str, torch.dtype]:
        """What a step will make for this parameter that is to be swapped."""
        keys = dict(self._foresee(index, param) or {})
        if self._swapped.has_master(param):
            keys[MASTER] = torch.float32
        return {key: keys[key] for key in keys if param.dim() and self._swapped.selects(param, key)}

    def _fill_slots(self, stepping: bool = False) -> None:
        """Bring swapped state into its slots. If `stepping`, make those that the step will fill."""
        expected = {
            param: self._swapped_keys(index, param) if stepping and param.grad is not None else {}
            for index, param in self._params()
        }
        self._mover.fill_slots(self.optimizer, expected)

    def _updates(self) -> dict[torch.device, list[ParamUpdate]]:
        """The parameters that have a gradient, by their device."""
        stepped = {param: index for index, param in self._params() if param.grad is not None}
        grads = [param.grad for param in stepped]
        if is_element_wise(self.optimizer) or self.config.include_master_params:
            grads = list(local_gradients(list(stepped), grads))
        updates = defaultdict(list)
        for (param, index), grad in zip(stepped.items(), grads, strict=True):
            assert grad is not None
            update = ParamUpdate(param, index, grad, self.state[param])
            updates[local_or_self(param).device].append(update)
        return updates

    def _size(self, update: ParamUpdate, element_wise: bool) -> StateSize:
        """How much of its state is swapped, and whether it may be cut."""
        dtypes = self._swapped_keys(update.group, update.param) | {
            key: value.dtype
            for key, value in update.entry.items()
            if self._swapped.swaps(update.param, key, value)
        }
        per_element = sum(dtype.itemsize for dtype in dtypes.values())
        if not element_wise:
            # Such an update may communicate, so all ranks must make the same batches.
            unknown = self._foresee(update.group, update.param) is None
            return StateSize(update.param.numel(), per_element or int(unknown))
        weight = local_or_self(update.param)
        state = filter(torch.is_tensor, update.entry.values())
        tensors = [weight, update.grad, *state]
        flat = all(t.layout == torch.strided and t.is_contiguous() for t in tensors)
        return StateSize(weight.numel(), per_element, splittable=flat)

    def _step_in_batches(
        self,
        device: torch.device,
        updates: Sequence[ParamUpdate],
        settings: Sequence[dict[str, Any]],
    ) -> None:
        """Step the parameters of one device, starting each batch from the groups' `settings`."""
        element_wise = is_element_wise(self.optimizer)
        sizes = tuple(self._size(update, element_wise) for update in updates)
        plan = self._plan_batches(sizes, self.config.swap_times)
        transfers = [Transfers() for _ in plan]
        batches = [
            [
                PieceUpdate(updates[i], start, stop, self._mover, its, element_wise)
                for i, start, stop in batch
            ]
            for batch, its in zip(plan, transfers, strict=True)
        ]

        def step_batch(index: int, buffer: Tensor) -> None:
            state: defaultdict[Tensor, Any] = defaultdict(dict)
            groups: dict[int, dict[str, Any]] = {}
            stand_ins = []
            for piece in batches[index]:
                stand_in, state[stand_in] = piece.open(buffer)
                stand_ins.append(stand_in)
                number = piece.update.group
                groups.setdefault(number, settings[number] | {"params": []})
                groups[number]["params"].append(stand_in)
            self._narrow_names(groups, batches[index])
            step_on(self.optimizer, list(groups.values()), state)
            for piece, stand_in in zip(batches[index], stand_ins, strict=True):
                piece.close(stand_in, state[stand_in], buffer)
            for number, group in groups.items():
                self.param_groups[number].update(settings_of(group))

        if device not in self._buffers:
            packed = self.config.packed_swap is not False
            self._buffers[device] = DoubleBuffer(device, packed)
        self._buffers[device].stream(transfers, step_batch)
        for update in updates:
            if not update.entry:  # as with plain SGD
                del self.state[update.param]

    def _narrow_names(
        self, groups: dict[int, dict[str, Any]], pieces: Sequence[PieceUpdate]
    ) -> None:
        """Leave each of a batch's groups with the names of its own parameters."""
        for number, group in groups.items():
            if "param_names" in group:
                whole = self.param_groups[number]
                names = dict(zip(whole["params"], whole["param_names"], strict=True))
                own = [piece.update for piece in pieces if piece.update.group == number]
                group["param_names"] = [names[update.param] for update in own]

    def _check_state_keys(self) -> bool:
        """Refuse `state_keys` that the optimizer lacks, and return whether they all exist.

        Where no trial can run, the verdict has to wait for real state.
        """
        if self.config.state_keys is None:
            return True
        known, certain = {MASTER} if self.config.include_master_params else set(), True
        for index, param in self._params():
            foreseen, entry = self._foresee(index, param), self.state.get(param, {})
            certain = certain and (foreseen is not None or bool(entry) or not param.requires_grad)
            known.update(foreseen or ())
            known.update(k for k, v in entry.items() if getattr(v, "shape", None) == param.shape)
        unknown = [key for key in self.config.state_keys if key not in known]
        if unknown and certain:
            raise ValueError(
                f"state_keys names {unknown}, but this {type(self.optimizer).__name__} keeps "
                f"{sorted(known)} for each element. Name some of those, or pass None."
            )
        return not unknown
