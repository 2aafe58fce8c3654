"""One process group: what its backend can carry, and what we keep for as long as it lasts."""

import atexit
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.device.discovery import HOST, rank_device


@dataclass
class GroupState:
    """All that we have set up on a group. Each field is written by the one file that it names."""

    gloo: Any = None
    """direct.py: gloo connections for training alone."""
    posted: dict[Any, None] = field(default_factory=dict)
    """direct.py: the exchanges in flight. An exception may lose one, but gloo goes on writing."""
    link: Any = None
    """shared/connect.py: the `Link` by which the ranks share memory."""
    shares_no_memory: bool = False
    """shared/connect.py: whether they have agreed to do without."""
    subgroups: dict[int, dist.ProcessGroup] = field(default_factory=dict)
    """mesh.py: this rank's run of so many ranks."""
    orders: dict[tuple[str, ...], Any] = field(default_factory=dict)
    """order.py: the `Order` of each mesh whose first group this is, by its groups' names."""
    connected_orders: list["weakref.ref[Any]"] = field(default_factory=list)
    """order.py, on the default group: all orders that are in use, oldest first."""
    side_groups: dict[str, Any] = field(default_factory=dict)
    """ranks.py, on the default group: gloo groups for other threads, by their purpose."""
    narrow_wire: bool | None = None
    """sharding/grads/narrow_wire.py: whether gradients take that wire, once the ranks agree."""


group_states: weakref.WeakKeyDictionary[Any, GroupState] = weakref.WeakKeyDictionary()


def state_of(group: dist.ProcessGroup | None) -> GroupState:
    """The group's state. `None`, which `dist.group.WORLD` is until it starts, keeps none."""
    if group is None:
        return GroupState()
    return group_states.get(group) or group_states.setdefault(group, GroupState())


@atexit.register
def _close_side_groups() -> None:
    """gloo's threads must end before the interpreter does."""
    for state in list(group_states.values()):
        state.side_groups.clear()


def _backends(group: dist.ProcessGroup | None) -> dict[str, str]:
    pairs = (entry.partition(":") for entry in dist.get_backend_config(group).split(","))
    return {device_type: backend for device_type, _, backend in pairs}


def backend_name(group: dist.ProcessGroup | None, device_type: str) -> str:
    """The group's backend for that type of device, or else its first. `None` is the world."""
    backends = _backends(group)
    return backends.get(device_type) or next(iter(backends.values()))


def is_fake(group: dist.ProcessGroup | None) -> bool:
    """Whether this is torch's fake group, whose peers do not exist."""
    return backend_name(group, "cpu") == "fake"


def carrier(group: dist.ProcessGroup | None, device: torch.device = HOST) -> torch.device:
    """Where a tensor on `device` has to be for `group` to carry it."""
    backends = _backends(group)
    if device.type in backends:
        return device
    return rank_device("cpu" if "cpu" in backends else next(iter(backends)))
