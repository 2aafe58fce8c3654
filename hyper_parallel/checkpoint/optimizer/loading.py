"""Loads state into an optimizer: checks and lays out everything first, and changes it last."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.checkpoint.optimizer.initial_state import InitialState, UnknownInitialState
from hyper_parallel.checkpoint.optimizer.members import Member
from hyper_parallel.checkpoint.optimizer.reading import describe
from hyper_parallel.checkpoint.tensors.placement import state_device
from hyper_parallel.checkpoint.tensors.source import Remote, Saved, StateSource
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.device.discovery import HOST
from hyper_parallel.layout.nesting import Path, leaves, map_leaves
from hyper_parallel.optim.state import LOW_PRECISION, innermost
from hyper_parallel.optim.whole.optimizer import WholeTensorOptimizer
from hyper_parallel.optim.whole.state import empty_spread
from hyper_parallel.swapping.config import MASTER
from hyper_parallel.text import listing
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.optim import casting_loaded_state

_META = torch.device("meta")


class OptimizerLoad:
    """A load that has been checked. Making one changes nothing and talks to no other rank.

    `saved` has the optimizer's own indices. With `adopt`, a shard that is already in the right
    place becomes the optimizer's, as in torch, so that the state is never held twice.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        members: Sequence[Member],
        saved: Mapping[str, Any],
        source: StateSource,
        *,
        adopt: bool = False,
    ) -> None:
        self._optimizer = optimizer
        self._members = {member.index: member for member in members}
        self._source = source
        self._adopt = adopt
        self._dtypes: dict[tuple[int, Path], torch.dtype] = {}
        self._saved = map_leaves(self._whole, {k: v for k, v in saved.items() if k != "state"})
        groups = zip(optimizer.param_groups, self._saved["param_groups"], strict=True)
        self._saved["param_groups"] = [self._merged(*pair) for pair in groups]
        self._initial = InitialState(optimizer, self._saved["param_groups"])
        self._state = {
            key: self._lay_out(self._members[key], entry)
            if key in self._members
            else map_leaves(self._whole, entry)
            for key, entry in saved["state"].items()
        }

    def _whole(self, path: Path, value: Any) -> Any:
        if isinstance(value, Saved):
            return self._source.part(str(path), value, None, getattr(value, "device", HOST))
        return copy.deepcopy(value)

    def _merged(self, current: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        """The saved settings. A switch that they lack, as older ones may, stays as it is."""
        absent = {
            key: current[key]
            for key in self._optimizer.defaults
            if key in current and key not in saved
        }
        if lacking := [k for k, v in absent.items() if v is not None and type(v) is not bool]:
            raise ValueError(
                f"The saved groups lack {listing(lacking)}, which {type(self._optimizer).__name__} "
                "needs. Load them into the kind of optimizer that saved them."
            )
        merged = {**absent, **saved}
        for key, value in saved.items():  # a captured step reads its rate on the device
            if torch.is_tensor(value) and not value.ndim and torch.is_tensor(current.get(key)):
                merged[key] = value.to(current[key].device)
        return merged

    def _lay_out(self, member: Member, entry: Any) -> Any:
        if not isinstance(entry, Mapping):
            raise ValueError(
                f"The saved state of {member} is a {type(entry).__name__}, not a dict."
            )
        try:
            initial = self._initial.make(member.param, member.group, _META)
        except UnknownInitialState:
            initial = {}
        if isinstance(innermost(self._optimizer), WholeTensorOptimizer):
            return map_leaves(partial(self._spread, member, leaves(initial)), dict(entry))
        needed = [key for key in initial if key not in entry and key != MASTER]
        if entry and needed:
            raise ValueError(
                f"The saved state of {member} lacks {listing(needed)}, which "
                f"{type(self._optimizer).__name__} needs. It has {listing(list(entry))}."
            )
        # The optimizer's own tensors show the form in which it keeps each key.
        examples = leaves({**initial, **self._optimizer.state.get(member.param, {})})
        return map_leaves(
            lambda path, value: (
                self._place(member, path, value, examples.get(path))
                if isinstance(value, Saved)
                else copy.deepcopy(value)
            ),
            dict(entry),
        )

    def _spread(self, member: Member, examples: Mapping[Path, Any], path: Path, value: Any) -> Any:
        """For an optimizer that collects it on an owner.

        Its keys and shapes are not checked: those of a tiny stand-in need not hold for real sizes.
        """
        if not isinstance(value, Saved):
            return copy.deepcopy(value)
        param, like = member.param, value if isinstance(value, DTensor) else None
        if like is None and value.shape and isinstance(param, DTensor):
            like = empty_spread(param.device_mesh, tuple(value.shape), value.dtype, _META)
        if isinstance(example := examples.get(path), torch.Tensor):
            self._dtypes[member.index, path] = example.dtype
        device = state_device(self._optimizer, param) if value.shape else HOST
        return self._source.part(describe(member, path), value, like, device)

    def _place(self, member: Member, path: Path, value: Saved, example: Any) -> torch.Tensor:
        param = member.param
        example = example if isinstance(example, torch.Tensor) else None
        like = _layout_for(member, path, value, example)
        device: torch.device | None = state_device(self._optimizer, param)
        if like is None and not value.shape:
            device = HOST  # `load_state_dict` moves the counters that belong on the device
        elif self._adopt and not isinstance(value, Remote):
            same_form = isinstance(value, DTensor) == isinstance(param, DTensor)
            shard = local_or_self(value)
            if same_form and shard.device == device and shard.shape == local_or_self(param).shape:
                device = None
        placed = self._source.part(describe(member, path), value, like, device)
        if example is None:
            return placed
        keeps_fp32 = getattr(self._optimizer, "supports_main_grad", False)
        if not (keeps_fp32 and value.dtype == torch.float32 and example.dtype in LOW_PRECISION):
            self._dtypes[member.index, path] = example.dtype
        return placed if isinstance(example, DTensor) else local_or_self(placed)

    def drop_initial_state(self) -> None:
        """Leave the parameters that have not started without state. All ranks call this.

        It matters for SGD with dampening, and where the initial state depends on the learning rate.
        """
        if isinstance(innermost(self._optimizer), torch.optim.Adagrad):
            return  # it makes its state up front
        rank_set = RankSet.holding(member.param for member in self._members.values())
        sharded = [member for member in self._members.values() if isinstance(member.param, DTensor)]
        with rank_set.raising_together("All ranks must build their optimizers alike.") as facts:
            facts += map(str, sharded)
            started = {
                member: index not in self._state
                or not self._initial.describes(self._state[index], member.param, member.group)
                for index, member in self._members.items()
            }
        if sharded:
            votes = rank_set.max([started[member] for member in sharded])
            started.update(zip(sharded, map(bool, votes), strict=True))
        for member, has_started in started.items():
            if not has_started:
                del self._state[member.index]

    def commit(self) -> None:
        """Change the optimizer. The source must be complete."""
        state = {
            key: map_leaves(self._cast, entry, (key,)) if key in self._members else entry
            for key, entry in self._state.items()
        }
        self._state.clear()

        def undo_casts(optimizer: torch.optim.Optimizer) -> None:
            for index, member in self._members.items():
                loaded = optimizer.state.get(member.param, {})
                for key in loaded.keys() & state.get(index, {}).keys():
                    loaded[key] = _uncast(loaded[key], state[index][key], member.param.dtype)

        inner = innermost(self._optimizer)
        undoing = inner.register_load_state_dict_post_hook(undo_casts, prepend=True)
        with undoing, casting_loaded_state():
            self._optimizer.load_state_dict({**self._saved, "state": state})

    def _cast(self, path: Path, value: Any) -> Any:
        dtype = self._dtypes.get((path[0], path[1:]))
        if dtype is None or dtype == value.dtype:
            return value
        return sharded_like(value, local_or_self(value).to(dtype))


def _layout_for(
    member: Member, path: Path, value: Saved, example: torch.Tensor | None
) -> torch.Tensor | None:
    """A tensor that is laid out as `value` must be, or None if each rank keeps all of it."""
    param, shape = member.param, tuple(value.shape)
    like: torch.Tensor
    if isinstance(example, DTensor):
        like = example
    elif example is not None and example.ndim and example.shape == local_or_self(param).shape:
        like = param
    elif example is not None and (example.shape == value.shape or not isinstance(param, DTensor)):
        return None
    elif shape == param.shape and (shape or path[-1] != "step"):
        like = param
    elif not isinstance(param, DTensor) or value.shape.numel() == 1:
        return None
    elif isinstance(value, DTensor):
        like = value
    elif example is None and shape in combinations(param.shape, len(shape)):
        return None  # a mean over some of the parameter's dimensions
    else:
        like = param
    if shape != like.shape:
        raise ValueError(
            f"The saved value of {describe(member, path)} has shape {shape}, where "
            f"{tuple(like.shape)} is needed. Check that the model, and the order of the "
            "optimizer's parameters, are those that were saved."
        )
    return like


def _uncast(loaded: Any, given: Any, param_dtype: torch.dtype) -> Any:
    """torch's loader casts each tensor to its parameter's dtype, and garbles strings."""
    if isinstance(loaded, torch.Tensor) and isinstance(given, torch.Tensor):
        if loaded.dtype == given.dtype or loaded.dtype != param_dtype:
            return loaded
        return sharded_like(given, local_or_self(given).to(local_or_self(loaded).device))
    if type(loaded) is not type(given):
        return loaded
    if isinstance(given, dict) and loaded.keys() == given.keys():
        return {key: _uncast(loaded[key], item, param_dtype) for key, item in given.items()}
    if type(given) in (list, tuple) and len(loaded) == len(given):
        return type(given)(_uncast(*pair, param_dtype) for pair in zip(loaded, given, strict=True))
    return given if isinstance(given, str) else loaded
