"""An optimizer whose state lives on the host, and visits the device one batch at a time."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hyper_parallel.device.discovery import HOST
from hyper_parallel.optim import trial
from hyper_parallel.optim.state import (
    loaded_dtype,
    local_gradients,
    moved,
    placing_state,
)
from hyper_parallel.optim.whole.optimizer import WholeTensorOptimizer
from hyper_parallel.swapping.batches import StateSize, plan_batches
from hyper_parallel.swapping.config import MASTER, SwapOptimizerConfig, resolve_config
from hyper_parallel.swapping.marker import SwapOptimizerBase
from hyper_parallel.swapping.pytorch.host_state import HostState
from hyper_parallel.swapping.pytorch.pieces import Job, PieceUpdate
from hyper_parallel.swapping.pytorch.staging import Staging, Transfers
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.optim import mark_stepped, share_hooks

_plan_batches = functools.lru_cache(maxsize=4)(plan_batches)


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
    """What `swap_optimizer` returns. It shares its groups, state and hooks with `optimizer`.

    Each rank builds its own, with the same config.

    Args:
        optimizer: The optimizer to wrap, which can then no longer step by itself.
        config: What is swapped, and in how many batches. `None` is the defaults.
    """

    def __init__(self, optimizer: Optimizer, config: SwapOptimizerConfig | None = None) -> None:
        self.optimizer, self.config = optimizer, resolve_config(config)
        self._host = HostState(self.config)
        self._staging: dict[torch.device, Staging] = {}
        self._foreseen: dict[tuple[int, trial.Kind], dict[str, torch.dtype] | None] = {}
        self._check_optimizer()
        self._keys_checked = self._check_state_keys()
        self._settle()
        share_hooks(self, optimizer)
        optimizer.register_step_pre_hook(_refuse_unwrapped_step)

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
        """Reset this rank's gradients.

        Args:
            set_to_none: Whether to drop them, rather than fill them with zeros.
        """
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's. Its swapped tensors are the live ones, on the host."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state from the host or the device. What is swapped goes straight to the host.

        It does not communicate, so a rank may call it alone.

        Args:
            state_dict: This rank's own, from a swapped optimizer or a plain one.
        """

        def place(param: Tensor, key: str, value: Tensor) -> Tensor:
            dtype = loaded_dtype(self.optimizer, param, value)
            if self._host.has_master(param) and value.is_floating_point():
                dtype = torch.float32
            swapped = self._host.swaps(param, key, value)
            return moved(value, HOST if swapped else local_or_self(param).device, dtype)

        with placing_state(self.optimizer, place):
            self.optimizer.load_state_dict(state_dict)
        self._foreseen.clear()
        for _, param in self._params():
            if not self._host.has_master(param):
                self.state.get(param, {}).pop(MASTER, None)
        self._settle()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, one batch at a time.

        All ranks must call this, since an update may communicate.

        Args:
            closure: If given, it is called first, with gradients enabled.

        Returns:
            The closure's result, or `None`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._settle(stepping=True)
            # Every batch starts from these settings, for optimizers that count in their groups.
            settings = [dict(group) for group in self.param_groups]
            for device, jobs in self._jobs().items():
                self._run(device, jobs, settings)
        mark_stepped(self.optimizer)
        self._keys_checked = self._keys_checked or self._check_state_keys()
        return loss

    def _params(self) -> Iterator[tuple[int, Tensor]]:
        for index, group in enumerate(self.param_groups):
            for param in group["params"]:
                yield index, param

    def _kind(self, param: Tensor) -> trial.Kind:
        if self._host.has_master(param):
            return trial.Kind(param.dim(), torch.float32, torch.float32)
        grad = param.grad
        return trial.Kind(param.dim(), param.dtype, param.dtype if grad is None else grad.dtype)

    def _foresee(self, index: int, param: Tensor) -> dict[str, torch.dtype] | None:
        kind = self._kind(param)
        if (index, kind) not in self._foreseen:
            group = self.param_groups[index]
            self._foreseen[index, kind] = trial.full_size_state(self.optimizer, group, kind)
        return self._foreseen[index, kind]

    def _swapped_keys(self, index: int, param: Tensor) -> dict[str, torch.dtype]:
        """What a step will make for this parameter that is to be swapped."""
        keys = dict(self._foresee(index, param) or {})
        if self._host.has_master(param):
            keys[MASTER] = torch.float32
        return {key: keys[key] for key in keys if param.dim() and self._host.selects(param, key)}

    def _settle(self, stepping: bool = False) -> None:
        expected = {
            param: self._swapped_keys(index, param) if stepping and param.grad is not None else {}
            for index, param in self._params()
        }
        self._host.settle(self.state, expected)

    def _jobs(self) -> dict[torch.device, list[Job]]:
        stepped = {param: index for index, param in self._params() if param.grad is not None}
        grads = [param.grad for param in stepped]
        if trial.is_element_wise(self.optimizer) or self.config.include_master_params:
            grads = list(local_gradients(list(stepped), grads))
        jobs = defaultdict(list)
        for (param, index), grad in zip(stepped.items(), grads, strict=True):
            assert grad is not None
            jobs[local_or_self(param).device].append(Job(param, index, grad, self.state[param]))
        return jobs

    def _size(self, job: Job, plain: bool) -> StateSize:
        dtypes = self._swapped_keys(job.group, job.param) | {
            key: value.dtype
            for key, value in job.entry.items()
            if self._host.swaps(job.param, key, value)
        }
        per_element = sum(dtype.itemsize for dtype in dtypes.values())
        if not plain:
            # Such an update may communicate, so all ranks must make the same batches.
            unknown = self._foresee(job.group, job.param) is None
            return StateSize(job.param.numel(), per_element or int(unknown))
        weight = local_or_self(job.param)
        tensors = [weight, job.grad, *(v for v in job.entry.values() if isinstance(v, Tensor))]
        flat = all(t.layout == torch.strided and t.is_contiguous() for t in tensors)
        return StateSize(weight.numel(), per_element, splittable=flat)

    def _run(
        self, device: torch.device, jobs: Sequence[Job], settings: Sequence[dict[str, Any]]
    ) -> None:
        plain = trial.is_element_wise(self.optimizer)
        plan = _plan_batches(tuple(self._size(job, plain) for job in jobs), self.config.swap_times)
        transfers = [Transfers() for _ in plan]
        batches = [
            [PieceUpdate(jobs[i], start, stop, self._host, its, plain) for i, start, stop in batch]
            for batch, its in zip(plan, transfers, strict=True)
        ]

        def update(index: int, buffer: Tensor) -> None:
            state: defaultdict[Tensor, Any] = defaultdict(dict)
            groups: dict[int, dict[str, Any]] = {}
            stand_ins = []
            for piece in batches[index]:
                stand_in, state[stand_in] = piece.open(buffer)
                stand_ins.append(stand_in)
                number = piece.job.group
                groups.setdefault(number, settings[number] | {"params": []})
                groups[number]["params"].append(stand_in)
            self._narrow_names(groups, batches[index])
            trial.step_on(self.optimizer, list(groups.values()), state)
            for piece, stand_in in zip(batches[index], stand_ins, strict=True):
                piece.close(stand_in, state[stand_in], buffer)
            for number, group in groups.items():
                changed = {k: v for k, v in group.items() if k not in ("params", "param_names")}
                self.param_groups[number].update(changed)

        if device not in self._staging:
            self._staging[device] = Staging(device, packed=self.config.packed_swap is not False)
        self._staging[device].stream(transfers, update)
        for job in jobs:
            if not job.entry:  # as with plain SGD
                del self.state[job.param]

    def _narrow_names(
        self, groups: dict[int, dict[str, Any]], pieces: Sequence[PieceUpdate]
    ) -> None:
        for number, group in groups.items():
            if "param_names" in group:
                whole = self.param_groups[number]
                names = dict(zip(whole["params"], whole["param_names"], strict=True))
                group["param_names"] = [names[p.job.param] for p in pieces if p.job.group == number]

    def _check_optimizer(self) -> None:
        optimizer, name = self.optimizer, type(self.optimizer).__name__
        if not isinstance(optimizer, Optimizer):
            raise ValueError(f"swap_optimizer takes a torch.optim.Optimizer, got {name}.")
        if isinstance(optimizer, SwapOptimizer):
            raise ValueError("This optimizer is swapped already. Wrap it only once.")
        if isinstance(optimizer, WholeTensorOptimizer):
            raise ValueError(
                "A WholeTensorOptimizer cannot be swapped: only a tensor's owner has its state. "
                "Shard with CPUOffloadPolicy, which keeps that state on the host."
            )
        if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
            raise ValueError(
                f"{name} wraps another optimizer, whose state cannot be reached through it. Swap "
                f"the inner optimizer first, and give the result to {name}."
            )
        if any(group.get("differentiable") for group in optimizer.param_groups):
            raise ValueError(
                f"{name} with differentiable=True cannot be swapped: autograd would keep its state "
                "on the device. Pass differentiable=False."
            )
        coupled = isinstance(optimizer, torch.optim.LBFGS)
        if not coupled and not trial.is_element_wise(optimizer):
            kinds = {(index, param.dim()) for index, param in self._params()}
            coupled = any(
                trial.couples_parameters(
                    optimizer, self.param_groups[index], trial.Kind(ndim, *[torch.float32] * 2)
                )
                for index, ndim in kinds
            )
        if coupled:
            raise ValueError(
                f"{name} cannot be swapped: its update of one parameter depends on the others, so "
                "it cannot be done in batches. Use it unwrapped, with CPUOffloadPolicy if its "
                "state must be on the host."
            )

    def _check_state_keys(self) -> bool:
        """Whether they could be checked: if no trial ran, that has to wait for real state."""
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


def _refuse_unwrapped_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not isinstance(optimizer, SwapOptimizer):
        raise RuntimeError(
            f"This {type(optimizer).__name__}'s state is swapped to the host. Call step() on the "
            "optimizer that swap_optimizer returned."
        )
