"""`summary`: how a sharded model is laid out."""

from torch import nn

from hyper_parallel.sharding import HSDPParamGroup, HSDPStateV2, get_hsdp_state
from hyper_parallel.text import size_text, table_text

_HEADINGS = [
    *("unit", "mesh", "dtype", "shards on", "after forward"),
    *("tensors", "parameters", "trainable", "buckets"),
]


def _figures(groups: list[HSDPParamGroup]) -> list[str]:
    params = [param for group in groups for param in group.params]
    shard = sum(g.layout.numel * g.dtypes.shard.itemsize for g in groups)
    used = sum(p.split.local_numel(p.mesh_info.shard_rank) * p.dtype.itemsize for p in params)
    counts = (
        len(params),
        sum(param.sharded_param.numel() for param in params),
        sum(p.sharded_param.numel() for p in params if p.sharded_param.requires_grad),
        sum(len(group.layout.buckets) for group in groups),
    )
    gathered = sum(group.bytes_on(1) for group in groups)
    kept = sum(group.bytes_on(group.kept_on) for group in groups)
    return [*(f"{n:,}" for n in counts), *map(size_text, (shard, shard - used, gathered, kept))]


def _kinds(group: HSDPParamGroup) -> list[str]:
    mesh_info = group.mesh_info
    dtypes = dict.fromkeys([group.dtypes.shard, group.dtypes.compute])
    now, meant = group.params[0].local.device.type, group.params[0].storage_device.type
    return [
        f"{mesh_info.size // mesh_info.shard_count} x {mesh_info.shard_count}",
        " -> ".join(str(dtype).removeprefix("torch.") for dtype in dtypes),
        now if now != "meta" else f"meta, for {meant}",
    ]


def _after_forward(state: HSDPStateV2, group: HSDPParamGroup) -> str:
    if group.kept_on:
        return "kept by the budget" + f", on {group.kept_on} ranks" * (group.kept_on > 1)
    policy = state.unit.reshard_policy()
    return "kept" if policy is False else "resharded" if policy is True else f"on {policy} ranks"


def summary(model: nn.Module) -> str:
    """A table of the model's units: parameters, buckets, and this rank's bytes and padding.

    It does not communicate or change anything, so a rank may call it alone.

    Args:
        model: A model with at least one sharded module.

    Returns:
        The table, as text to print.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"summary takes a module, not a {type(model).__name__}.")
    names: dict[HSDPStateV2, list[str]] = {}
    for name, module in model.named_modules():
        if (unit := get_hsdp_state(module)) is not None:
            names.setdefault(unit, []).append(name or "(root)")
    if not names:
        raise ValueError(
            f"This {type(model).__name__} has no sharded module. Call auto_shard or fully_shard "
            "first, or use plan to see what would fit."
        )
    rows, seen = [[*_HEADINGS, "shard", "padding", "gathered", "kept"]], {}
    for unit in names:
        own = [g for g in unit.param_groups if g not in seen]  # a tied weight counts once
        seen.update(dict.fromkeys(own))
        label = ", ".join(names[unit])
        rows += [[label, *_kinds(g), _after_forward(unit, g), *_figures([g])] for g in own]
        if not own:
            rows.append([label, "", "", "", "", *_figures([])])
    rows.append(["total", "", "", "", "", *_figures(list(seen))])
    return table_text(rows, left=5)
