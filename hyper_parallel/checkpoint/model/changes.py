"""Tells whether a model is half changed, so that it is not saved in that state.

A signal handler or another thread may save in the middle of a step or a load: that shows on the
stacks, at no cost to a step. An `except` or `finally` may save after one was cut short: that shows
in the marks which it left.
"""

import contextlib
import gc
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType

from torch import Tensor, nn
from torch.optim import Optimizer

from hyper_parallel.checkpoint.model.access import shards_of
from hyper_parallel.sharding import StepRecord, steps, watch_steps

_REMEDY = "Nothing was saved. Save between steps; hp.Preemption turns a signal into such a save."
_half_loaded: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
"""Each with when its load began."""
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
def being_loaded(modules: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Iterator[None]:
    _half_loaded.update(dict.fromkeys(modules, next(steps.clock)))
    yield
    ChangeWatch(modules, optimizers).note_loaded()


def _params_of(optimizer: Optimizer) -> Iterable[Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


class ChangeWatch:
    """`optimizers` are those whose state is wanted too."""

    def __init__(self, modules: Sequence[nn.Module], optimizers: Sequence[Optimizer] = ()) -> None:
        watch_steps()  # a model that is not sharded can be torn as well
        self._modules = {each for module in modules for each in module.modules()}
        self._params = {param for module in modules for param in shards_of(module)}
        self._optimizers, self._began = optimizers, next(steps.clock)

    def _is_touched_by(self, changer: object) -> bool:
        if isinstance(changer, Optimizer):
            return not self._params.isdisjoint(_params_of(changer))
        return isinstance(changer, nn.Module) and changer in self._modules

    def note_loaded(self) -> None:
        """Whatever an earlier step or load tore of them has been replaced."""
        for module in self._modules:
            _half_loaded.pop(module, None)
        for step in self._latest_steps().values():
            step.tears_weights = False
        for step in filter(None, map(steps.latest.get, self._optimizers)):
            step.tears_state = False

    def _latest_steps(self) -> dict[Optimizer, StepRecord]:
        return {o: step for o, step in list(steps.latest.items()) if self._is_touched_by(o)}

    def check(self) -> None:
        """Raise if the model is half changed, or has been stepped since this was made."""
        in_their_hooks, latest = self._check_stacks(), self._latest_steps()
        for optimizer, step in latest.items():
            name = f"{type(optimizer).__name__}.step()"
            if step.began > self._began:
                self._refuse(f"another thread ran {name} meanwhile")
            is_torn = step.tears_weights or (step.tears_state and optimizer in self._optimizers)
            if is_torn and id(optimizer) not in in_their_hooks:
                params = set(_params_of(optimizer))
                successors = (other for other, its in latest.items() if its.began > step.began)
                if all(params.isdisjoint(_params_of(other)) for other in successors):
                    self._refuse(f"an exception cut {name} short")
        last_step = max((step.began for step in latest.values()), default=-1)
        if any(_half_loaded.get(module, -1) > last_step for module in self._modules):
            self._refuse("an exception cut a load short")

    def _check_stacks(self) -> set[int]:
        """Returns the ids of the optimizers that are running their step's hooks."""
        in_their_hooks = set()
        for stack in _stacks():
            for frame in stack:
                method = frame.f_code.co_name
                if method == "wrapper":  # torch's, which runs the hooks on either side of `step`
                    in_their_hooks.add(id(frame.f_locals.get("self")))
                elif method in ("step", "load_state_dict"):
                    changer = frame.f_locals.get("self")
                    is_user_method = method == "step" and not isinstance(changer, Optimizer)
                    if not is_user_method and self._is_touched_by(changer):
                        self._refuse(f"{type(changer).__name__}.{method}() is running")
            stack.clear()  # it may hold this frame, and that cycle would keep the caller's tensors
        return in_their_hooks

    def _refuse(self, cause: str) -> None:
        raise RuntimeError(f"The model is half changed: {cause}. {_REMEDY}")


def _stacks() -> list[list[FrameType]]:
    """Every thread's frames.

    In Python 3.11, a collection inside `f_back` can let that thread run on and free the frame.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return [
            [frame for frame, _ in traceback.walk_stack(top)]
            for top in sys._current_frames().values()
        ]
    finally:
        if was_collecting:
            gc.enable()
