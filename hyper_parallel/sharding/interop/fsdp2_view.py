"""A unit, under the names of FSDP2's private state, for the libraries that reach into that.

The views hold nothing of their own. Reading or writing a name that they lack raises.
"""

import copy
from typing import Any, NoReturn

import torch
from torch.distributed import fsdp

from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.sharding.runtime.finalization import Finalization
from hyper_parallel.sharding.unit.state import HSDPStateV2, state_of
from hyper_parallel.sharding.unit.tree import root_of
from hyper_parallel.torch_internals.fsdp import fsdp_mesh_info, fsdp_state
from hyper_parallel.torch_internals.tensors import on_own_storage


class _PrivateNames:
    """Shows a unit under the names that a subclass defines, and refuses any other.

    Each subclass is named after the class of FSDP2's that it stands for.
    """

    _state: HSDPStateV2

    def __init__(self, state: HSDPStateV2) -> None:
        vars(self)["_state"] = state

    def _refuse(self, verb: str, name: str) -> NoReturn:
        # Not an AttributeError, which `getattr` with a default would take for "there is none".
        raise NotImplementedError(
            f"This code {verb} {type(self).__name__.removesuffix('View')}.{name}, which is private "
            f"to FSDP2, but {self._state.unit.name} is sharded by hyper_parallel, which has no "
            "such thing. Use the module's public methods, or get_hsdp_state."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse("reads", name)

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(getattr(type(self), name, None), "fset", None) is None:
            self._refuse("sets", name)
        object.__setattr__(self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_PrivateNames":
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class FSDPParamView(_PrivateNames):
    """One of the unit's parameters."""

    _param: HSDPParamV2

    def __init__(self, state: HSDPStateV2, param: HSDPParamV2) -> None:
        vars(self).update(_state=state, _param=param)

    @property
    def sharded_param(self) -> torch.Tensor:
        return self._param.sharded_param

    @property
    def _sharded_param_data(self) -> torch.Tensor:
        """The shard, flat and without padding. Its storage shows none of its neighbours."""
        return on_own_storage(self._param.local.detach().view(-1))


class FSDPParamGroupView(_PrivateNames):
    """All the unit's groups as one."""

    @property
    def fsdp_params(self) -> list[FSDPParamView]:
        return [FSDPParamView(self._state, param) for param in self._state.hsdp_params]

    def post_backward(self) -> None:
        """Reshard, if so set. As in FSDP2, gradients are ready after the root's final callback."""
        if self._state.unit.settings.reshard_after_backward:
            self._state.shard()

    @property
    def mesh_info(self) -> Any:
        return fsdp_mesh_info(self._state.mesh_info.mesh)

    def _set_post_forward_mesh_info(self, mesh_info: Any) -> None:
        own = self._state.mesh_info
        if mesh_info is not None and mesh_info.shard_mesh_size != own.shard_count:
            self._refuse("sets another mesh as", "post_forward_mesh_info")
        self._state.unit.settings.reshard_after_forward = mesh_info is not None

    post_forward_mesh_info = property(fset=_set_post_forward_mesh_info)

    def _set_training_state(self, value: Any) -> None:
        """Accept idle, and do nothing. verl sets it so as to reshard, which we can at any time."""
        if value.name != "IDLE":
            self._refuse(f"sets {value.name} as", "_training_state")

    _training_state = property(fset=_set_training_state)

    @property
    def _all_reduce_hook(self) -> Any:
        return self._state.unit.settings.all_reduce_hook

    @_all_reduce_hook.setter
    def _all_reduce_hook(self, hook: Any) -> None:
        self._state.unit.settings.all_reduce_hook = hook


class FSDPStateContextView(_PrivateNames):
    """What the units of one tree share."""

    @property
    def all_states(self) -> list["FSDPStateView"]:
        return [fsdp_state(unit.modules[0]) for unit in root_of(self._state.unit).subtree()]


class FSDPStateView(_PrivateNames):
    """What `fully_shard.state(module)` and `module._get_fsdp_state()` return."""

    @property
    def _mp_policy(self) -> fsdp.MixedPrecisionPolicy:
        return self._state.unit.settings.mp_policy

    @property
    def _device(self) -> torch.device:
        return self._state.mesh_info.device

    @property
    def _state_ctx(self) -> FSDPStateContextView:
        return FSDPStateContextView(self._state)

    @property
    def _comm_ctx(self) -> object:
        """An object to compare, which is the same for models that `share_comm_ctx` has joined."""
        return self._state.scheduler

    @property
    def _fsdp_param_group(self) -> FSDPParamGroupView | None:
        return FSDPParamGroupView(self._state) if self._state.hsdp_params else None

    @property
    def _fsdp_param_groups(self) -> list[FSDPParamGroupView]:
        return list(filter(None, [self._fsdp_param_group]))

    @property
    def _modules_to_run_forward(self) -> frozenset[Any]:
        """Empty, since each module of a list may be called alone."""
        return frozenset()

    @property
    def _auto_reshard_after_forward(self) -> bool:
        return self._state.unit.settings.reshard_after_forward is None

    @_auto_reshard_after_forward.setter
    def _auto_reshard_after_forward(self, is_auto: bool) -> None:
        unit = self._state.unit
        unit.settings.reshard_after_forward = None if is_auto else unit.reshard_policy()

    def _root_post_backward_final_callback(self) -> None:
        """Finish the backward, as pipeline stages do on a torch without `finalize_backward`."""
        root = state_of(root_of(self._state.unit))
        self._state.unit.settings.manual_finalization = False
        if root.orders:
            Finalization(root.scheduler, root.unit).wait()
