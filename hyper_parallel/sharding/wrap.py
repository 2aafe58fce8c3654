"""The work of `fully_shard`: it checks everything first, and only then changes the model."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.mesh import MeshInfo
from hyper_parallel.device.discovery import default_device_type, select_local_device
from hyper_parallel.sharding.interop.fsdp2_view import FSDPStateView
from hyper_parallel.sharding.interop.install import install_hooks
from hyper_parallel.sharding.interop.streams import watch_streams
from hyper_parallel.sharding.module.hsdp_module import refuse_unknown_methods, sharded_class
from hyper_parallel.sharding.module.overrides import after_load
from hyper_parallel.sharding.params.param import HSDPParamV2, Slot, param_of
from hyper_parallel.sharding.params.spec import ShardingSpec, mesh_info_for, plan_sharding
from hyper_parallel.sharding.policies import (
    Settings,
    SourceShardMetaInfo,
    StoragePolicy,
)
from hyper_parallel.sharding.unit.averaging import Listing
from hyper_parallel.sharding.unit.membership import OWNED, STATE, Scan, owners_of, slot_name
from hyper_parallel.sharding.unit.state import HSDPStateV2
from hyper_parallel.torch_internals.fsdp import set_fsdp_state
from hyper_parallel.torch_internals.modules import running_statistics


def default_mesh() -> DeviceMesh:
    """All ranks in one dimension. Without a launcher, that is a world of one."""
    device_type = default_device_type()
    if not dist.is_initialized():
        select_local_device(device_type)
        backend = dist.get_default_backend_for_device(device_type)
        if "RANK" in os.environ:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    elif f"{device_type}:" not in dist.get_backend_config():
        device_type = "cpu"
    return init_device_mesh(device_type, (dist.get_world_size(),))


def _top_modules(given: Any) -> list[nn.Module]:
    """The modules given to `fully_shard`, checked, without any that is inside another."""
    modules = list(given) if isinstance(given, list | tuple) else [given]
    if not modules:
        raise ValueError("fully_shard got an empty list of modules.")
    for module in modules:
        kind = type(module).__name__
        if not isinstance(module, nn.Module):
            raise TypeError(f"fully_shard takes a module or a list of modules, not a {kind}.")
        if isinstance(module, fsdp.FSDPModule):
            raise ValueError(f"This {kind} is already sharded. Call fully_shard once a module.")
        containers = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
        if isinstance(module, containers) and type(module).forward is nn.Module.forward:
            raise ValueError(
                f"A {kind} has no forward, so nothing would gather it. Shard each of its "
                "modules, or pass list(container) to make them one unit."
            )
        if vars(module).get(OWNED) and any(map(param_of, module.parameters())):
            raise ValueError(
                f"This {kind} is already sharded, as part of a module around it. Call "
                "fully_shard on inner modules first."
            )
    inside = {each for top in modules if len(modules) > 1 for each in list(top.modules())[1:]}
    return [module for module in dict.fromkeys(modules) if module not in inside]


def _reshard_policy(value: Any, mesh_info: MeshInfo) -> bool | int | None:
    """`reshard_after_forward`, checked. 1 becomes `False`, and the number of ranks `True`."""
    if value is None or isinstance(value, bool):
        return value
    count = mesh_info.shard_count
    if not isinstance(value, int) or value < 1 or count % value:
        raise ValueError(
            f"reshard_after_forward must be True, False, None or a divisor of the {count} ranks "
            f"that share the parameters, not {value!r}."
        )
    return False if value == 1 else True if value == count else value


def _parameter_set(argument: str, given: Iterable[Any] | None) -> set[Any]:
    if isinstance(given, torch.Tensor | str):
        raise TypeError(f"{argument} must be a collection of parameters.")
    params = set(() if given is None else given)
    for param in params:
        if not isinstance(param, torch.Tensor):
            raise TypeError(f"{argument} must hold parameters, not {type(param).__name__}.")
    return params


def _source_infos(given: Any) -> Mapping[Any, SourceShardMetaInfo]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"source_shard_infos must be a dict, not a {type(given).__name__}.")
    for key in given or ():
        if not isinstance(key, torch.Tensor):
            raise TypeError(
                f"source_shard_infos must be keyed by parameters, not by {key!r}. To go from a "
                "name to its parameter, use model.get_parameter(name)."
            )
    return given or {}


def _listing(
    argument: str, listed: Collection[Any], own: set[Any], tops: list[nn.Module]
) -> Listing:
    """Record what an argument lists, and whether any of it belongs to this unit."""
    buffers = {buffer for top in tops for buffer in top.buffers()}
    if not any(isinstance(each, nn.Parameter) or each in buffers for each in listed):
        raise ValueError(
            f"{argument} matches nothing: it lists plain tensors. List the parameters themselves, "
            "not their data or a state dict's values."
        )
    inner = filter(None, map(param_of, listed))
    if argument != "source_shard_infos":  # an inner unit that has sharded one did not honour it
        inner = filter(lambda param: param.mesh_info.shard_dim is None, inner)
    return Listing(argument, listed, any(inner) or not (own | buffers).isdisjoint(listed))


def _policy_for(
    name: str, module: nn.Module, param: nn.Parameter, policy: StoragePolicy, mp_policy: Any
) -> StoragePolicy:
    """One parameter's policy. A norm with running statistics keeps its weights in their dtype."""
    statistics = running_statistics(module)
    if (
        policy.param_dtype is not None
        and statistics is not None
        and statistics.dtype == param.dtype
    ):
        return replace(policy, param_dtype=None)
    return policy.for_param(name, param, mp_policy)


_STRICT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm)
"""Their kernels refuse an input that is wider than the weight."""


def _narrow_input(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A forward pre-hook that casts a layer's input down to its weight's dtype."""
    weight = layer.weight
    if not (args and isinstance(weight, torch.Tensor) and args[0].is_floating_point()):
        return None
    is_wider = args[0].dtype.itemsize > weight.dtype.itemsize and weight.is_floating_point()
    if is_wider and not torch.is_autocast_enabled(weight.device.type):
        return (args[0].to(weight.dtype), *args[1:])
    return None


def _allow_wide_buffers(modules: list[nn.Module], dtype: torch.dtype | None) -> None:
    """Have strict layers cast their inputs, if the unit has buffers that are not in `dtype`.

    Buffers keep their dtype, so what is computed with one is too wide for the next layer.
    """
    others = [module for module in modules if running_statistics(module) is None]
    buffers = (buffer for module in others for buffer in module.buffers(recurse=False))
    if dtype is not None and any(b.is_floating_point() and b.dtype != dtype for b in buffers):
        for module in modules:
            if type(module) in _STRICT_LAYERS:
                module.register_forward_pre_hook(_narrow_input)


def _color(name: str, param: torch.Tensor) -> str | None:
    """The parameter's `color`, by which the user puts it in a group of its own."""
    color = getattr(param, "color", None)
    color = color.get("color") if isinstance(color, Mapping) else color
    if color is not None and not isinstance(color, str):
        raise ValueError(f"{name}.color must be a string or {{'color': string}}, not {color!r}.")
    return color


def _check_tie(name: str, owner: HSDPParamV2, mesh_info: MeshInfo, policy: StoragePolicy) -> None:
    unit = owners_of(owner)[0].unit
    if unit.mesh_info.key != mesh_info.key or unit.settings.policy != policy:
        raise ValueError(
            f"{name} is tied to {owner.name} of {unit.name}, which is sharded on another mesh or "
            "with another policy. Give both units the same, or put both modules in one unit."
        )


def _check_tied_dtype(name: str, owner: HSDPParamV2, policy: StoragePolicy) -> None:
    if policy != owner.policy:
        raise ValueError(
            f"{name} is tied to {owner.name}, but param_dtype_override_fn has it computed in "
            f"{policy.param_dtype} here and in {owner.policy.param_dtype} there. Give both "
            "units the same function."
        )


@dataclass
class CheckedUnit:
    """A call of `fully_shard` that has passed every check, and has changed nothing yet."""

    tops: list[nn.Module]
    mesh_info: MeshInfo
    settings: Settings
    ignored: set[Slot] = field(default_factory=set)
    listings: list[Listing] = field(default_factory=list)
    fresh: dict[nn.Parameter, tuple[str, ShardingSpec, StoragePolicy, str | None]] = field(
        default_factory=dict
    )
    """Each parameter that no other unit has, with its name, layout, storage policy and colour."""

    @torch.inference_mode(False)
    def shard(self) -> HSDPStateV2:
        """Replace the parameters by their shards, and make each top module an `HSDPModule`."""
        classes = [sharded_class(top.__class__) for top in self.tops]  # type: ignore[arg-type]
        made = [
            HSDPParamV2(name, original, sharding_spec, policy, color)
            for original, (name, sharding_spec, policy, color) in self.fresh.items()
        ]
        install_hooks()
        watch_streams(self.mesh_info.device)
        refuse_unknown_methods()
        for original, param in zip(self.fresh, made, strict=True):
            param.replace(original)
        self.fresh.clear()
        state = HSDPStateV2(self.tops, self.mesh_info, self.settings, self.ignored)
        for top in self.tops:
            vars(top)[STATE] = state
        state.resync()
        state.members.move_buffers()
        state.members.listings = self.listings
        _allow_wide_buffers(state.members.modules, self.settings.policy.param_dtype)
        view = FSDPStateView(state)
        for top, sharded in zip(self.tops, classes, strict=True):
            set_fsdp_state(top, view)
            top.__class__ = sharded
            top.register_load_state_dict_post_hook(after_load)
        return state


def check_unit(
    module: Any,
    mesh: DeviceMesh | None,
    *,
    reshard_after_forward: Any,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None,
    mp_policy: Any,
    offload_policy: Any,
    ignored_params: Any,
    replicate_params: Any,
    comm_fusion: bool,
    comm_fusion_zero_copy: bool | None,
    source_shard_infos: Any,
    dp_mesh_dims: Any,
    conditional: bool,
    offload_activations: bool,
) -> CheckedUnit:
    """Check a call of `fully_shard`, whose arguments these are, and plan its shards.

    It leaves the model as it is.
    """
    tops = _top_modules(module)
    if not isinstance(offload_activations, bool):
        raise TypeError(f"offload_activations must be True or False, not {offload_activations!r}.")
    policy = StoragePolicy.of(mp_policy, offload_policy)
    ignored = _parameter_set("ignored_params", ignored_params)
    replicated = _parameter_set("replicate_params", replicate_params)
    infos, dims, place = _source_infos(source_shard_infos), dp_mesh_dims, shard_placement_fn
    mesh = default_mesh() if mesh is None else mesh
    mesh_info = mesh_info_for(mesh, dims)
    settings = Settings(
        policy,
        mp_policy,
        fusion=comm_fusion,
        zero_copy=comm_fusion_zero_copy is None or comm_fusion_zero_copy,
        conditional=conditional,
        reshard_after_forward=_reshard_policy(reshard_after_forward, mesh_info),
        offload_activations=offload_activations,
    )
    scan, unit = Scan(tops), CheckedUnit(tops, mesh_info, settings)
    for slot, param in scan.parameters():
        name, owner = slot_name(scan.names, slot), param_of(param)
        if param in ignored and param in replicated:
            raise ValueError(f"{name} is in both ignored_params and replicate_params. Choose one.")
        if owner is not None and owners_of(owner):
            if param in ignored and param is not owner.sharded_param:
                raise ValueError(f"{name} cannot be ignored: it is tied to {owner.name}.")
            _check_tie(name, owner, mesh_info, policy)
            if param is not owner.sharded_param:  # the user's function knows only the original
                _check_tied_dtype(name, owner, _policy_for(name, slot[0], param, policy, mp_policy))
        elif param in ignored:
            unit.ignored.add(slot)
        elif nn.parameter.is_lazy(param):
            raise ValueError(f"{name} has no shape yet. Run the lazy module once, then shard it.")
        elif infos and isinstance(param, DTensor):
            raise ValueError(
                f"source_shard_infos is for plain tensors, but {name} is a DTensor, which "
                "describes itself. Use one or the other."
            )
        elif param not in unit.fresh:
            sharding_spec = plan_sharding(
                name,
                param,
                mesh_info,
                None if place is None else place(param),
                replicate=param in replicated,
                info=infos.get(param),
                dp_names=(*dims.replicate_names, *dims.shard_names) if dims else (),
                given_mesh=mesh,
            )
            its_policy = _policy_for(name, slot[0], param, policy, mp_policy)
            unit.fresh[param] = (name, sharding_spec, its_policy, _color(name, param))
    own = {param for _, param in scan.parameters()}
    for argument, listed in (
        ("ignored_params", ignored),
        ("replicate_params", replicated),
        ("source_shard_infos", infos),
    ):
        if listed:
            unit.listings.append(_listing(argument, listed, own, tops))
    return unit
