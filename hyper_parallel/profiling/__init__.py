"""`profile`: what the computation waits for, and what holds the memory."""

import contextlib
from collections.abc import Iterator

from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hyper_parallel.diagnostics import observers
from hyper_parallel.profiling.recorder import Recorder
from hyper_parallel.profiling.report import Report
from hyper_parallel.sharding import states_in


@contextlib.contextmanager
def profile(model: nn.Module) -> Iterator[Report]:
    """Measure the steps that run inside the block. Print the report after it.

    It does not communicate, so a rank may call it alone. It waits for the device at both ends, and
    resets the device's peak memory statistics.

    Args:
        model: A model with at least one sharded module.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"profile takes a module, not a {type(model).__name__}.")
    if not (states := states_in(model)):
        raise ValueError(
            f"This {type(model).__name__} has no sharded module. Call auto_shard or fully_shard "
            "first."
        )
    report, recorder = Report(), Recorder(model, states)
    with contextlib.ExitStack() as undo:
        undo.callback(recorder.finish, report)
        undo.enter_context(register_optimizer_step_pre_hook(recorder.before_step))
        undo.enter_context(register_optimizer_step_post_hook(recorder.after_step))
        observers.append(recorder.observe)
        undo.callback(observers.remove, recorder.observe)
        yield report
