"""Tells whether a model is half changed, so that it is not saved in that state.

A signal handler or another thread may save in the middle of a step or a load: that shows on the
stacks, at no cost to a step. An `except` or `finally` may save after one was cut short: that shows
in the marks which it left.
"""

import contextlib
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence

from torch import nn
from torch.optim import Optimizer

from hyper_parallel.checkpoint.model.access import shards_of
from hyper_parallel.sharding import latest_step

_REMEDY = "Nothing was saved. Save between steps; hp.Preemption turns a signal into such a save."
_half_loaded: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
"""Each with the number of the step before its load."""
_thread = threading.local()


@contextlib.contextmanager
def not_reentrant() -> Iterator[None]:
    """Around a save or a load. The inner call's collectives would pair with the outer one's."""
    if getattr(_thread, "is_inside", False):
        raise RuntimeError(f"This call interrupts another save or load. {_REMEDY}")
    try:
        _thread.is_inside = True
        yield
    finally:
        _thread.is_inside = False


@contextlib.contextmanager
def being_loaded(modules: Sequence[nn.Module]) -> Iterator[None]:
    _half_loaded.update(dict.fromkeys(modules, latest_step.number))
    yield
    for module in modules:
        _half_loaded.pop(module, None)
    if ChangeWatch(modules).is_touched_by(latest_step.optimizer()):
        latest_step.is_unfinished = False


class ChangeWatch:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = {each for module in modules for each in module.modules()}
        self._params = {param for module in modules for param in shards_of(module)}
        self._step = latest_step.number

    def is_touched_by(self, changer: object) -> bool:
        if isinstance(changer, Optimizer):
            return any(p in self._params for g in changer.param_groups for p in g["params"])
        return isinstance(changer, nn.Module) and changer in self._modules

    def check(self) -> None:
        """Raise if the model is half changed, or has been stepped since this was made."""
        last, in_its_hook = latest_step.optimizer(), False
        for top in sys._current_frames().values():
            for frame, _ in traceback.walk_stack(top):
                method = frame.f_code.co_name
                if method == "wrapper":  # torch's, which runs the hooks on either side of `step`
                    in_its_hook |= last is not None and frame.f_locals.get("self") is last
                elif method in ("step", "load_state_dict"):
                    changer = frame.f_locals.get("self")
                    is_user_method = method == "step" and not isinstance(changer, Optimizer)
                    if not is_user_method and self.is_touched_by(changer):
                        self._refuse(f"{type(changer).__name__}.{method}() is running")
        if latest_step.number != self._step and self.is_touched_by(last):
            self._refuse(f"another thread ran {type(last).__name__}.step() meanwhile")
        if latest_step.is_unfinished and not in_its_hook and self.is_touched_by(last):
            self._refuse(f"an exception cut {type(last).__name__}.step() short")
        if any(_half_loaded.get(module) == self._step for module in self._modules):
            self._refuse("an exception cut load_checkpoint short")

    def _refuse(self, cause: str) -> None:
        raise RuntimeError(f"The model is half changed: {cause}. {_REMEDY}")
