"""`auto_shard`: chooses a model's units and their options, then makes them."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.blocks import find_units
from hyper_parallel.planner.budget import offload_within
from hyper_parallel.sharding import check_unit, default_mesh
from hyper_parallel.wrap import fully_shard

_Model = TypeVar("_Model", bound=nn.Module)


def auto_shard(
    model: _Model,
    mesh: DeviceMesh | None = None,
    *,
    conditional: Iterable[nn.Module] = (),
    memory: int | str | None = None,
    batch: Any = None,
    **options: Any,
) -> _Model:
    """Shard the repeated blocks of `model`, the modules in `conditional` and the root.

    All ranks of `mesh` must call this. Modules that are sharded already stay as they are.

    Args:
        model: The model. If the call raises, it is as it was.
        mesh: As for `fully_shard`. By default, all ranks.
        conditional: The submodules that some ranks may skip in a step. Each becomes one unit.
        memory: One device's memory, as `plan` takes it. As few units as it allows are then
            offloaded, and it becomes the model's budget, as by `set_memory_budget`.
        batch: With `memory`, this rank's largest inputs, as `plan` takes them.
        **options: Passed to each `fully_shard`, but `mp_policy.output_dtype` is for the root alone.

    Returns:
        `model`.
    """
    *inner, root = find_units(model, conditional)
    mesh = default_mesh() if mesh is None else mesh
    for name in ("ignored_params", "replicate_params"):
        if isinstance(options.get(name), Iterator):  # the first unit would use it up
            options[name] = list(options[name])
    arguments = inspect.signature(fully_shard).bind(model, mesh, **options)
    arguments.apply_defaults()
    # The root sees every parameter, so no later call refuses.
    checked = check_unit(**arguments.arguments)
    chosen: dict[str, dict[str, Any]] = {}
    if memory is not None:
        given = arguments.arguments
        chosen = offload_within(memory, batch, [*inner, root], checked.mesh_info, given)
    elif batch is not None:
        raise ValueError("batch is for choosing within a budget. Give memory too, such as '80GB'.")
    inner_options = dict(options)
    if getattr(options.get("mp_policy"), "output_dtype", None) is not None:
        inner_options["mp_policy"] = replace(options["mp_policy"], output_dtype=None)
    for unit in inner:
        fully_shard(
            unit.module,
            mesh,
            conditional=unit.conditional,
            **inner_options | chosen.get(unit.name, {}),
        )
    sharded: Any = fully_shard(model, mesh, **options | chosen.get(root.name, {}))
    if memory is not None:
        sharded.set_memory_budget(memory)
    return model
