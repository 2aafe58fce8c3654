"""`fully_shard`: checks everything first, and only then changes the model."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.mesh import DataParallel
from hyper_parallel.device.discovery import default_device_type, select_local_device
from hyper_parallel.sharding import registry, torch_hooks
from hyper_parallel.sharding.module import after_load, refuse_unknown_methods, sharded_class
from hyper_parallel.sharding.param import HSDPParamV2, Slot
from hyper_parallel.sharding.placement import Distribution, data_parallel_for, distribute
from hyper_parallel.sharding.policies import (
    MixedPrecisionPolicy,
    OffloadPolicy,
    Settings,
    SourceShardMetaInfo,
    Storage,
)
from hyper_parallel.sharding.scan import OWNED, STATE, Scan, slot_name
from hyper_parallel.sharding.state import HSDPStateV2

_Sharded = TypeVar("_Sharded", bound=nn.Module | list[nn.Module])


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
        if vars(module).get(OWNED) and any(map(registry.param_of, module.parameters())):
            raise ValueError(
                f"This {kind} is already sharded, as part of a module around it. Call "
                "fully_shard on inner modules first."
            )
    inside = {each for top in modules if len(modules) > 1 for each in list(top.modules())[1:]}
    return [module for module in dict.fromkeys(modules) if module not in inside]


def _reshard_policy(value: Any, parallel: DataParallel) -> bool | int | None:
    if value is None or isinstance(value, bool):
        return value
    count = parallel.shard_count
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


def _color(name: str, param: torch.Tensor) -> str | None:
    color = getattr(param, "color", None)
    color = color.get("color") if isinstance(color, Mapping) else color
    if color is not None and not isinstance(color, str):
        raise ValueError(f"{name}.color must be a string or {{'color': string}}, not {color!r}.")
    return color


def _check_tie(name: str, owner: HSDPParamV2, parallel: DataParallel, storage: Storage) -> None:
    unit = owner.units[0]
    if unit.parallel.key != parallel.key or unit.settings.storage != storage:
        raise ValueError(
            f"{name} is tied to {owner.name} of {unit.name}, which is sharded on another mesh or "
            "with another policy. Give both units the same, or put both modules in one unit."
        )


def _check_tied_dtype(name: str, owner: HSDPParamV2, storage: Storage) -> None:
    if storage != owner.storage:
        raise ValueError(
            f"{name} is tied to {owner.name}, but param_dtype_override_fn has it computed in "
            f"{storage.param_dtype} here and in {owner.storage.param_dtype} there. Give both "
            "units the same function."
        )


@dataclass
class CheckedUnit:
    """A call of `fully_shard` that has passed every check, and has changed nothing yet."""

    tops: list[nn.Module]
    parallel: DataParallel
    settings: Settings
    ignored: set[Slot] = field(default_factory=set)
    fresh: dict[nn.Parameter, tuple[str, Distribution, Storage, str | None]] = field(
        default_factory=dict
    )
    """Each parameter that no other unit has, with its name, layout, storage policy and colour."""

    @torch.inference_mode(False)
    def shard(self) -> None:
        classes = [sharded_class(top.__class__) for top in self.tops]  # type: ignore[arg-type]
        made = [
            HSDPParamV2(name, original, distribution, storage, color)
            for original, (name, distribution, storage, color) in self.fresh.items()
        ]
        torch_hooks.install()
        refuse_unknown_methods()
        for original, param in zip(self.fresh, made, strict=True):
            registry.register(original, param)
        self.fresh.clear()
        serial = next(self.parallel.order.serials)
        unit = HSDPStateV2(self.tops, self.parallel, self.settings, self.ignored, serial)
        unit.resync()
        unit.move_buffers()
        for top, sharded in zip(self.tops, classes, strict=True):
            vars(top)[STATE] = unit
            top.__class__ = sharded
            top.register_load_state_dict_post_hook(after_load)


def check_unit(module: Any, mesh: DeviceMesh | None = None, **options: Any) -> CheckedUnit:
    """`options` are `fully_shard`'s."""
    bound = inspect.signature(fully_shard).bind(module, mesh, **options)
    bound.apply_defaults()
    return _check(SimpleNamespace(**bound.arguments))


def _check(given: SimpleNamespace) -> CheckedUnit:
    tops = _top_modules(given.module)
    storage = Storage.of(given.mp_policy, given.offload_policy)
    ignored = _parameter_set("ignored_params", given.ignored_params)
    replicated = _parameter_set("replicate_params", given.replicate_params)
    infos, dims, place = (
        given.source_shard_infos or {},
        given.dp_mesh_dims,
        given.shard_placement_fn,
    )
    parallel = data_parallel_for(default_mesh() if given.mesh is None else given.mesh, dims)
    settings = Settings(
        storage,
        given.mp_policy,
        fusion=given.comm_fusion,
        zero_copy=given.comm_fusion_zero_copy is None or given.comm_fusion_zero_copy,
        conditional=given.conditional,
        reshard_after_forward=_reshard_policy(given.reshard_after_forward, parallel),
    )
    scan, unit = Scan(tops), CheckedUnit(tops, parallel, settings)
    for slot, param in scan.parameters():
        name, owner = slot_name(scan.names, slot), registry.param_of(param)
        if param in ignored and param in replicated:
            raise ValueError(f"{name} is in both ignored_params and replicate_params. Choose one.")
        if owner is not None and owner.units:
            if param in ignored and param is not owner.sharded_param:
                raise ValueError(f"{name} cannot be ignored: it is tied to {owner.name}.")
            _check_tie(name, owner, parallel, storage)
            if param is not owner.sharded_param:  # the user's function knows only the original
                _check_tied_dtype(name, owner, storage.for_param(name, param, given.mp_policy))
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
            distribution = distribute(
                name,
                param,
                parallel,
                None if place is None else place(param),
                replicate=param in replicated,
                info=infos.get(param),
                dp_names=(*dims.replicate_names, *dims.shard_names) if dims else (),
            )
            its_storage = storage.for_param(name, param, given.mp_policy)
            unit.fresh[param] = (name, distribution, its_storage, _color(name, param))
    return unit


def fully_shard(
    module: _Sharded,
    mesh: DeviceMesh | None = None,
    *,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: fsdp.MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: Collection[nn.Parameter] | None = None,
    replicate_params: Collection[nn.Parameter] | None = None,
    comm_fusion: bool = True,
    comm_fusion_zero_copy: bool | None = None,
    source_shard_infos: Mapping[nn.Parameter, SourceShardMetaInfo] | None = None,
    dp_mesh_dims: Any = None,
    conditional: bool = False,
) -> _Sharded:
    """Make a module, or a list of modules, one unit, and return it.

    The parameters that no inner unit owns become DTensors under their old names, and are gathered
    and reduced together. Call it on inner modules first, on every rank of `mesh`, and build the
    optimizer afterwards. docs/api.md describes the arguments.
    """
    _check(SimpleNamespace(**locals())).shard()
    return module
