"""Tells whether a model is half changed, so that it is not saved in that state.

A signal handler or another thread may save in the middle of a step or a load: that shows on the
stacks, at no cost to a step. An `except` or `finally` may save after one was cut short: that shows
in the marks which it left.

Note [Half a step]
Whatever updates the model, it leaves each sharded parameter on each rank either updated since the
last backward, or still waiting with its gradient. Half a step is a mixture of the two. Between the
shards of one parameter, or within an update written by hand, that is never meant. Between
optimizers it may be, as in a GAN, so there it counts only while the loop is being interrupted.
"""

import contextlib
import gc
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hyper_parallel.checkpoint.model.access import shards_of
from hyper_parallel.checkpoint.model.names import parameter_names
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.sharding import HSDPParamV2, StepRecord, group_of, param_of, steps, watch_steps
from hyper_parallel.torch_internals.dtensor import local_or_self

_Named = Sequence[tuple[str, HSDPParamV2]]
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


def _is_interrupting() -> bool:
    """Whether this call is made while an exception or a signal is being handled."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    in_handler = any(frame.f_code in codes for frame, _ in traceback.walk_stack(None))
    return in_handler or sys.exc_info()[1] is not None


def _has_gradient(shard: Tensor) -> bool:
    grads = (shard.grad, vars(shard).get("main_grad"))
    return any(grad is not None and bool(local_or_self(grad).any()) for grad in grads)


class ChangeWatch:
    """`optimizers` are those whose state is wanted too."""

    def __init__(self, modules: Sequence[nn.Module], optimizers: Sequence[Optimizer] = ()) -> None:
        watch_steps()  # a model that is not sharded can be torn as well
        self._modules = {each for module in modules for each in module.modules()}
        self._params = {param for module in modules for param in shards_of(module)}
        self._roots = modules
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
            step.tears_weights, step.backward = False, -1
        for param in filter(None, map(param_of, self._params)):
            param.written_at = -1
        for step in filter(None, map(steps.latest.get, self._optimizers)):
            step.tears_state = False

    def _latest_steps(self) -> dict[Optimizer, StepRecord]:
        return {o: step for o, step in list(steps.latest.items()) if self._is_touched_by(o)}

    def check_on_all(self, rank_set: RankSet) -> None:
        """As `check`, and compare the ranks, which must all call. See Note [Half a step]."""

        def look() -> tuple[Any, ...]:
            self.check()
            shards = [
                (names[0], ours)
                for module in self._roots
                for tensor, names in parameter_names(module).items()
                if (ours := param_of(tensor)) and ours.sharded_param.requires_grad
            ]
            return *self._progress(shards), self._step_counts(shards), _is_interrupting()

        *parts, interrupts = zip(*(each.value for each in rank_set.run(look)), strict=True)
        updated, waiting, by_hand, uncleared, counts = (set().union(*part) for part in parts)
        ahead = {name: count for name, count, is_current in counts if is_current}
        behind = {
            name for name, n, is_current in counts if not is_current and n < ahead.get(name, 0)
        }
        for name in sorted(updated & waiting | behind):
            self._refuse(f"only some ranks have updated {name}")
        done, left = updated & by_hand, waiting & by_hand
        if any(interrupts):
            # What is in no optimizer waits for ever, unless there is an update by hand.
            done, left = updated, waiting if done else waiting - by_hand
        if done and left:
            self._refuse(
                f"{min(done)} has been updated since the last backward, but not {min(left)}. If "
                "that is meant, clear the gradients first"
            )
        if uncleared and any(interrupts):  # it may have had more passes to make
            self._refuse(
                f"nothing shows that the update of {min(uncleared)} by hand has ended. Clear the "
                "gradients at the end of each update"
            )

    def _step_counts(self, shards: _Named) -> list[tuple[str, int, bool]]:
        """For each shard, its optimizer's steps, and whether the last came after the backward."""
        found = {param: (0, False) for each in self._optimizers for param in _params_of(each)}
        for optimizer, step in sorted(self._latest_steps().items(), key=lambda pair: pair[1].began):
            is_current = step.backward == steps.backwards
            found |= dict.fromkeys(_params_of(optimizer), (step.number, is_current))
        return [(name, *count) for name, ours in shards if (count := found.get(ours.sharded_param))]

    def _progress(self, shards: _Named) -> tuple[list[str], ...]:
        """The names of the shards that are updated, that are waiting, and that no optimizer has.

        Last come those that are updated by hand, and still hold their gradients.
        """
        latest = self._latest_steps()
        owned = {param for each in (*latest, *self._optimizers) for param in _params_of(each)}
        current = [each for each, step in latest.items() if step.backward == steps.backwards]
        stepped = {param for each in current for param in _params_of(each)}
        groups = filter(None, {group_of(ours) for _, ours in shards})
        written_locally = {ours for group in groups for ours in group.written_since_gather()}
        updated, waiting, idle, by_hand, uncleared = [], [], [], [], []
        for name, ours in shards:
            shard = ours.sharded_param
            has_gradient = shard not in stepped and _has_gradient(shard)
            is_written = ours.written_at > steps.backward_began
            if shard in stepped or is_written or (has_gradient and ours in written_locally):
                updated.append(name)
                uncleared += [name] * (has_gradient and shard not in owned)
            elif has_gradient:
                waiting.append(name)
            else:
                idle.append(name)
            if shard not in owned:
                by_hand.append(name)
        if updated and steps.backward_is_open:  # its hooks step, and have not reached the rest
            waiting += idle
        return updated, waiting, by_hand, uncleared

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
