"""What lets a developer see and trust a step: logs, profiler ranges and checked transitions."""

import logging
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar

import torch

from hyper_parallel.torch_internals.autograd import NO_CONTEXT, profiler_is_on

_State = TypeVar("_State", bound=Enum)
_log = logging.getLogger("hyper_parallel")


class Named(Protocol):
    name: str


OUTSIDE_UNITS: Named = SimpleNamespace(name="(outside the units)")
observers: list[Callable[[str, Any, Any], Any]] = []
"""Each is given an action, its unit's label and the context so far, and returns a wider one."""


def traced(action: str, label: Named) -> Any:
    """A context around one `action` of a unit. Almost free while unwatched."""
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("%s %s", action, label.name)
    context: Any = NO_CONTEXT
    if profiler_is_on():
        context = torch.profiler.record_function(f"hyper_parallel::{action} ({label.name})")
    for observe in observers:
        context = observe(action, label, context)
    return context


def transition(old: _State, new: _State, allowed: Mapping[_State, Collection[_State]]) -> _State:
    """`new`, if a state machine may go there from `old`. Staying is always allowed."""
    if new is not old and new not in allowed[old]:
        raise AssertionError(f"hyper_parallel has a bug: it went from {old} to {new}.")
    return new
