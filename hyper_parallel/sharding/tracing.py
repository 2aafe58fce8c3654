"""Debug logs and profiler ranges, at almost no cost while both are off."""

import contextlib
import logging
from typing import Any

import torch

from hyper_parallel.torch_internals.autograd import profiler_is_on

_log = logging.getLogger("hyper_parallel")
_NOTHING = contextlib.nullcontext()


def traced(action: str, name: str) -> Any:
    """A context around one `action` on the module called `name`."""
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("%s %s", action, name)
    if profiler_is_on():
        return torch.profiler.record_function(f"hyper_parallel::{action} ({name})")
    return _NOTHING
