"""What lets a developer see and trust a step: logs, profiler ranges and checked transitions."""

import logging
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any, TypeVar

import torch

from hyper_parallel.torch_internals.autograd import NO_CONTEXT, profiler_is_on

_State = TypeVar("_State", bound=Enum)
_log = logging.getLogger("hyper_parallel")


def traced(action: str, name: str) -> Any:
    """A context around one `action` on the module called `name`. Almost free while unwatched."""
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("%s %s", action, name)
    if profiler_is_on():
        return torch.profiler.record_function(f"hyper_parallel::{action} ({name})")
    return NO_CONTEXT


def transition(old: _State, new: _State, allowed: Mapping[_State, Collection[_State]]) -> _State:
    """`new`, if a state machine may go there from `old`. Staying is always allowed."""
    if new is not old and new not in allowed[old]:
        raise AssertionError(f"hyper_parallel has a bug: it went from {old} to {new}.")
    return new
