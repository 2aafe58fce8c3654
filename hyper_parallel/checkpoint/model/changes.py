"""Tells whether a model is half changed, so that it is not saved in that state.

A signal handler or another thread may save in the middle of a step or a load: that shows on the
stacks, at no cost to a step. An `except` or `finally` may save after one was cut short: that shows
in the marks which it left.

Note [Half a step]
Whatever updates the model, it leaves each sharded parameter on each rank either updated since the
last backward, or still waiting with its gradient. Half a step is a mixture of the two. Between the
shards of one parameter, or within an update written by hand, that is never meant. Between
optimizers it may be, as in a GAN, so there it counts only while the loop is being interrupted.

A loop may also write between steps, to clamp weights, or to perturb or swap them for a while. An
interrupted one is taken for whole if it has made none of those writes, or as many to each parameter
as after an earlier step.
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
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from hyper_parallel.checkpoint.model.stages import Stages
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.sharding import StepRecord, group_of, param_of, steps, watch_steps
from hyper_parallel.torch_internals.dtensor import local_or_self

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
    ChangeWatch(Stages.of(list(modules)), optimizers).note_loaded()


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


class _Progress(NamedTuple):
    """How far one rank has come with one parameter since the last backward."""

    name: str
    steps: int | None
    """How many its optimizer has begun, or `None` if it trains in none."""
    is_stepped: bool
    is_updated: bool
    """By a step, or by hand."""
    is_waiting: bool
    is_idle: bool
    """It trains, but has neither a gradient nor an update."""
    is_uncleared: bool
    """It may have been updated by hand, and still holds its gradient."""
    has_unusual_writes: bool


class ChangeWatch:
    """`optimizers` are those whose state is wanted too."""

    def __init__(self, stages: Stages, optimizers: Sequence[Optimizer] = ()) -> None:
        watch_steps()  # a model that is not sharded can be torn as well
        self._modules = {each for module in stages.modules for each in module.modules()}
        self._names = stages.parameter_names()
        self._ids = set(map(id, self._names))
        self._optimizers, self._began = optimizers, next(steps.clock)

    def _is_touched_by(self, changer: object) -> bool:
        if isinstance(changer, Optimizer):
            return not self._ids.isdisjoint(map(id, _params_of(changer)))
        return isinstance(changer, nn.Module) and changer in self._modules

    def note_loaded(self) -> None:
        """Whatever an earlier step or load tore of them has been replaced."""
        for module in self._modules:
            _half_loaded.pop(module, None)
        for step in self._latest_steps().values():
            step.tears_weights, step.backward = False, -1
            step.writes.clear()
        for param in filter(None, map(param_of, self._names)):
            param.history.note_loaded()
        for step in filter(None, map(steps.latest.get, self._optimizers)):
            step.tears_state = False

    def _latest_steps(self) -> dict[Optimizer, StepRecord]:
        return {o: step for o, step in list(steps.latest.items()) if self._is_touched_by(o)}

    def check_on_all(self, rank_set: RankSet) -> None:
        """As `check`, and compare the ranks, which must all call. See Note [Half a step]."""
        views = [each.value for each in rank_set.run(self._look)]
        shards = [shard for _, own in views for shard in own]
        is_interrupting = any(interrupts for interrupts, _ in views)
        updated = {shard.name for shard in shards if shard.is_updated}
        waiting = {shard.name for shard in shards if shard.is_waiting}
        by_hand = {shard.name for shard in shards if shard.steps is None}
        ahead = {shard.name: shard.steps or 0 for shard in shards if shard.is_stepped}
        behind = {
            shard.name
            for shard in shards
            if not shard.is_stepped and shard.steps in range(ahead.get(shard.name, 0))
        }
        for name in sorted(updated & waiting | behind):
            self._refuse(f"only some ranks have updated {name}")
        done, left = updated & by_hand, waiting & by_hand
        if is_interrupting:
            # What is in no optimizer waits for ever, unless there is an update by hand.
            done, left = updated, waiting if done else waiting - by_hand
        if done and left:
            self._refuse(
                f"{min(done)} has been updated since the last backward, but not {min(left)}. If "
                "that is meant, clear the gradients first"
            )
        for shard in shards if is_interrupting else ():
            if shard.is_uncleared:  # it may have had more passes to make
                self._refuse(
                    f"nothing shows that the update of {shard.name} by hand has ended. Clear the "
                    "gradients at the end of each update"
                )
            if shard.has_unusual_writes:
                self._refuse(
                    f"the writes by hand since the last step or load, as to {shard.name}, are like "
                    "none after an earlier step. If they are complete, save outside the handler"
                )

    def _look(self) -> tuple[bool, list[_Progress]]:
        """Whether this rank is being interrupted, and how far it is with each sharded parameter."""
        self.check()
        latest = self._latest_steps()
        counts = dict.fromkeys((id(p) for o in self._optimizers for p in _params_of(o)), 0)
        stepped: set[int] = set()
        for optimizer, step in sorted(latest.items(), key=lambda pair: pair[1].began):
            ids = list(map(id, _params_of(optimizer)))
            counts |= dict.fromkeys(ids, step.number)
            stepped.update(ids if step.backward == steps.backwards else ())
        named = [(own[0], ours) for p, own in self._names.items() if (ours := param_of(p))]
        groups = filter(None, {group_of(ours) for _, ours in named})
        written_locally = {ours for group in groups for ours in group.written_since_gather()}
        last = next((step for step in latest.values() if step is steps.last_ended), None)
        unusual = last.writes if last and last.has_unusual_writes() else ()
        is_unstepped = all(step.backward < 0 for step in latest.values())  # since any load
        found = []
        for name, ours in named:
            shard, history, began = ours.sharded_param, ours.history, steps.backward_began
            is_stepped, count = id(shard) in stepped, counts.get(id(shard))
            trains = shard.requires_grad
            has_gradient = trains and not is_stepped and _has_gradient(shard)
            is_written = history.written_at > began or (has_gradient and ours in written_locally)
            is_updated = trains and (is_stepped or is_written)
            is_touched = is_updated or history.aliased_at > began
            is_ahead_of_step = is_unstepped and count is not None and history.is_rewritten
            progress = _Progress(
                name,
                steps=count if trains else 0,
                is_stepped=trains and is_stepped,
                is_updated=is_updated,
                is_waiting=has_gradient and not is_updated,
                is_idle=trains and not (has_gradient or is_updated),
                is_uncleared=has_gradient and is_touched and count is None,
                has_unusual_writes=id(history) in unusual or is_ahead_of_step,
            )
            found.append(progress)
        if steps.backward_is_open and any(each.is_updated for each in found):
            # Its hooks step, and have not reached the rest.
            found = [each._replace(is_waiting=each.is_waiting or each.is_idle) for each in found]
        return _is_interrupting(), found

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
