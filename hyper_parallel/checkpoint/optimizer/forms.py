"""Converts an optimizer's state dict between its forms: by index, by name, and flat."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hyper_parallel.checkpoint.optimizer.members import Member
from hyper_parallel.layout.nesting import leaves
from hyper_parallel.text import listing

StateDict = dict[str, Any]


def to_named(indexed: StateDict, members: Sequence[Member]) -> StateDict:
    names = {member.index: member.name for member in members}
    return {
        "state": {
            names.get(key, key): entry for key, entry in indexed["state"].items() if entry != {}
        },
        "param_groups": [
            {**group, "params": [names[index] for index in group["params"]]}
            for group in indexed["param_groups"]
        ],
    }


def flatten(named: StateDict) -> StateDict:
    """Keys `state.NAME.KEY` and `param_groups.NAME.KEY`, which do not depend on the grouping."""
    flat: StateDict = {}

    def add(prefix: str, value: Any) -> None:
        if not isinstance(value, dict):
            flat[prefix] = value
            return
        for key, item in value.items():
            add(f"{prefix}.{key}", item)

    add("state", named["state"])
    for group in named["param_groups"]:
        for name in group["params"]:
            flat |= {f"param_groups.{name}.{key}": x for key, x in _settings(group).items()}
    return flat


def is_flat(saved: Any) -> bool:
    return isinstance(saved, Mapping) and any(str(k).startswith("param_groups.") for k in saved)


def unflatten(flat: Mapping[str, Any]) -> StateDict:
    """The named form, with a group for each parameter."""
    groups: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        if key.startswith("param_groups."):
            name, _, setting = key.removeprefix("param_groups.").rpartition(".")
            groups.setdefault(name, {"params": [name]})[setting] = value
    state: StateDict = {}
    for key, value in flat.items():
        section, *parts = key.split(".")
        if section == "state":
            cut = next((n for n in range(1, len(parts)) if ".".join(parts[:n]) in groups), 1)
            *parents, last = ".".join(parts[:cut]), *parts[cut:]
            holder = state
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[last] = value
    return {"state": state, "param_groups": list(groups.values())}


def check_form(saved: Any) -> None:
    if not (
        isinstance(saved, Mapping)
        and isinstance(saved.get("state"), Mapping)
        and isinstance(saved.get("param_groups"), list | tuple)
        and all(isinstance(group, Mapping) and "params" in group for group in saved["param_groups"])
    ):
        found = (
            f"keys {listing(list(saved))}" if isinstance(saved, Mapping) else type(saved).__name__
        )
        raise ValueError(
            f"An optimizer's state dict has 'state' and 'param_groups', but got {found or 'none'}."
        )


def is_named(saved: StateDict) -> bool:
    return any(isinstance(key, str) for group in saved["param_groups"] for key in group["params"])


def share_of(
    saved: StateDict, optimizer: torch.optim.Optimizer, members: Sequence[Member], *, strict: bool
) -> StateDict:
    """This optimizer's share of a state dict in either nested form, by its own indices."""
    if is_named(saved):
        return from_named(saved, optimizer, members, strict=strict)
    return from_indexed(saved, optimizer, members)


def from_indexed(
    saved: StateDict, optimizer: torch.optim.Optimizer, members: Sequence[Member]
) -> StateDict:
    """`saved` with this optimizer's indices. Parameters correspond by position, as in torch."""
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != saved_sizes:
        raise ValueError(
            f"The saved groups have {saved_sizes} parameters, but the optimizer's have {sizes}. "
            "Build the optimizer with the groups that it was saved with."
        )
    keys = (key for group in saved["param_groups"] for key in group["params"])
    indices = {key: member.index for key, member in zip(keys, members, strict=True)}
    if ungrouped := [key for key in saved["state"] if isinstance(key, int) and key not in indices]:
        raise ValueError(f"The saved state has entries {listing(ungrouped)} that are in no group.")
    state = {indices.get(key, key): entry for key, entry in saved["state"].items()}
    groups = [{**g, "params": [indices[key] for key in g["params"]]} for g in saved["param_groups"]]
    return {**saved, "state": state, "param_groups": groups}


def from_named(
    saved: StateDict, optimizer: torch.optim.Optimizer, members: Sequence[Member], *, strict: bool
) -> StateDict:
    """This optimizer's share of `saved`, by index. Its order and grouping may be others."""
    saved_groups = {name: group for group in saved["param_groups"] for name in group["params"]}
    unused_groups = (group for group in saved["param_groups"] if not group["params"])
    by_group: dict[int, list[Member]] = defaultdict(list)
    for member in members:
        by_group[member.group].append(member)
    # What is not a parameter's is the optimizer's own, such as a count of all steps.
    names = {*saved_groups, *(name for member in members for name in member.names)}
    state = {key: entry for key, entry in saved["state"].items() if key not in names}
    groups, missing = [], []
    for number, current in enumerate(optimizer.param_groups):
        found = {}
        for member in by_group[number]:
            name = next((name for name in member.names if name in saved_groups), member.name)
            if name in saved_groups:
                found[name] = saved_groups[name]
            elif member.param.requires_grad:
                missing.append(name)
            if name in saved["state"]:
                state[member.index] = saved["state"][name]
        settings = _agreed(found) if found else current
        if not current["params"]:
            settings = next(unused_groups, current)
        groups.append({**_settings(settings), "params": [m.index for m in by_group[number]]})
        groups[-1].pop("param_names", None)  # the optimizer keeps its own, which are in its order
    if strict and missing:
        raise RuntimeError(
            f"The optimizer's state dict lacks {listing(missing)}. To load the rest, pass "
            "StateDictOptions(strict=False)."
        )
    return {"state": state, "param_groups": groups}


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _agreed(groups: Mapping[str, Mapping[str, Any]]) -> Mapping[str, Any]:
    """The saved settings of parameters that are now in one group."""
    (first_name, first), *others = groups.items()
    for name, group in others:
        if group is not first:
            for key in first.keys() & group.keys() - {"params", "param_names"}:
                if list(leaves(first[key]).values()) != list(leaves(group[key]).values()):
                    raise ValueError(
                        f"{first_name!r} and {name!r} are in one group, but were saved with "
                        f"{key} {first[key]} and {group[key]}. Build the optimizer with the groups "
                        "that it was saved with."
                    )
    return first
