"""Walks the dicts, lists and tuples in which state is kept."""

import copy
from collections.abc import Callable
from typing import Any

Path = tuple[Any, ...]


def map_leaves(change: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    """`value` in new containers, with `change(path, leaf)` in place of each leaf."""
    if isinstance(value, dict):
        changed = copy.copy(value)
        changed.update({key: map_leaves(change, item, (*path, key)) for key, item in value.items()})
        return changed
    if type(value) in (list, tuple):
        return type(value)(map_leaves(change, item, (*path, i)) for i, item in enumerate(value))
    return change(path, value)


def leaves(value: Any) -> dict[Path, Any]:
    """All that `value` holds in its containers, by path."""
    found: dict[Path, Any] = {}
    map_leaves(found.setdefault, value)
    return found


def dotted(path: Path) -> str:
    return ".".join(map(str, path))
