"""What one forward and backward hold, apart from sharding. It is the same for every mesh."""

import copy
import functools
import inspect
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.distributed import fsdp

from hyper_parallel.planner.inventory import Inventory, compute_dtype
from hyper_parallel.sharding import cast_floats, collect_tensors, hook_nodes, map_tensors
from hyper_parallel.sizes import check_count
from hyper_parallel.torch_internals.meta_run import MetaRun, accelerator_kernels

Action = Literal["enter", "exit", "open", "close", "gradient"]
"""A unit's forward starts and ends; its backward starts and ends; a parameter has its gradient."""


class Load(NamedTuple):
    activations: int
    whole_gradients: int


class Event(NamedTuple):
    action: Action
    unit: str
    peak: Load
    """The most that was held since the event before."""
    now: Load
    complete: tuple[int, ...] = ()
    """At a close, the groups that go to be reduced."""
    nbytes: int = 0
    """Of a gradient."""
    has_loss: bool = False
    """At an exit, whether the output holds a scalar."""


class _EventLog:
    def __init__(self, inventory: Inventory) -> None:
        self.events: list[Event] = []
        self._units = inventory.units
        self._now = self._peak = Load(0, 0)
        self._calls_to_come: Counter[int] = Counter()

    def change(self, activations: int = 0, whole_gradients: int = 0) -> None:
        self._now = Load(self._now[0] + activations, self._now[1] + whole_gradients)
        if sum(self._now) >= sum(self._peak):
            self._peak = self._now

    def mark(self, action: Action, unit: str) -> tuple[int, ...]:
        groups = self._units[unit] if action in ("enter", "close") else ()
        self._calls_to_come.update(dict.fromkeys(groups, 1 if action == "enter" else -1))
        complete = tuple(group for group in groups if not self._calls_to_come[group])
        self.events.append(Event(action, unit, self._peak, self._now, complete))
        self._peak = Load(0, 0)
        return complete

    def mark_gradient(self, nbytes: int) -> None:
        self.events.append(Event("gradient", "", self._peak, self._now, nbytes=nbytes))
        self._peak = Load(0, 0)

    def mark_backward_of(self, place: int) -> tuple[int, ...]:
        event = self.events[place]
        return self.mark("open" if event.action == "exit" else "close", event.unit)


def _from_structure(
    model: nn.Module, inventory: Inventory, policy: fsdp.MixedPrecisionPolicy
) -> list[Event]:
    """Without a batch: modules run in the order of their registration, and make no activations."""
    recorder = _EventLog(inventory)
    steps: list[int | nn.Parameter] = []  # an event's place, or the use of a parameter
    paths = {module: name for name, module in model.named_modules()}

    def forward(module: nn.Module) -> None:
        is_unit = paths[module] in inventory.units
        if is_unit:
            steps.append(len(recorder.events))
            recorder.mark("enter", paths[module])
        steps.extend(param for param in module.parameters(recurse=False) if param.requires_grad)
        for child in module.children():
            forward(child)
        if is_unit:
            steps.append(len(recorder.events))
            recorder.mark("exit", paths[module])

    forward(model)
    has_loss = "labels" in inspect.signature(model.forward).parameters
    recorder.events[-1] = recorder.events[-1]._replace(has_loss=has_loss)
    params = dict(model.named_parameters())
    held: dict[nn.Parameter, int] = {}
    uses_to_come = Counter(step for step in steps if not isinstance(step, int))
    for step in reversed(steps):
        if isinstance(step, int):
            for group in recorder.mark_backward_of(step):
                gone = sum(held.pop(params[name], 0) for name in inventory.members[group])
                recorder.change(whole_gradients=-gone)
            continue
        nbytes = step.numel() * compute_dtype(step, policy).itemsize
        if step in held:  # a tied weight: another gradient, and the sum of the two
            recorder.change(whole_gradients=2 * nbytes)
            recorder.change(whole_gradients=-2 * nbytes)
        else:
            held[step] = nbytes
            recorder.change(whole_gradients=nbytes)
        uses_to_come[step] -= 1
        if not uses_to_come[step]:
            recorder.mark_gradient(nbytes)
    return recorder.events


class _Trace:
    """Follows a real forward and backward on meta, with the same cursor as training."""

    def __init__(self, model: nn.Module, inventory: Inventory, policy: Any) -> None:
        self.recorder = _EventLog(inventory)
        self.meta_run = MetaRun(self.recorder.change)
        self._inventory, self._policy = inventory, policy
        self._cursor: int | None = None
        self._with_gradient: set[nn.Parameter] = set()
        memo: dict[int, Any] = {id(b): self.meta_run.adopt(b) for b in model.buffers()}
        for param in model.parameters():
            whole = torch.empty_like(param, device="meta", dtype=compute_dtype(param, policy))
            memo[id(param)] = twin = nn.Parameter(whole, param.requires_grad)
            if twin.requires_grad:
                twin.register_post_accumulate_grad_hook(self._got_gradient)
        self.model = copy.deepcopy(model, memo).train()
        self._params = dict(self.model.named_parameters())
        for name in inventory.units:
            module = self.model.get_submodule(name)
            module.register_forward_pre_hook(functools.partial(self._enter, name), with_kwargs=True)
            module.register_forward_hook(functools.partial(self._exit, name))

    def _enter(self, unit: str, _: nn.Module, *inputs: Any) -> Any:
        if self._cursor is None:  # or else a checkpoint is running it again
            self._mark_place("enter", unit, inputs)
        if self._policy.param_dtype is not None and self._policy.cast_forward_inputs:
            return cast_floats(self._policy.param_dtype, inputs)
        return None

    def _exit(self, unit: str, _: nn.Module, args: Any, output: Any) -> None:
        if self._cursor is None:
            self._mark_place("exit", unit, output)
            has_loss = any(t.requires_grad and not t.ndim for t in collect_tensors(output, []))
            self.recorder.events[-1] = self.recorder.events[-1]._replace(has_loss=has_loss)

    def _mark_place(self, action: Action, unit: str, tensors: Any) -> None:
        place = len(self.recorder.events)
        self.recorder.mark(action, unit)
        hook_nodes(tensors, lambda _: self._walk_to(place))

    def _got_gradient(self, param: Any) -> None:
        if param not in self._with_gradient:
            self._with_gradient.add(param)
            self.recorder.change(-param.nbytes, param.nbytes)
        self.recorder.mark_gradient(param.nbytes)

    def _walk_to(self, place: int) -> None:
        while self._cursor is not None and self._cursor > place:
            self._cursor -= 1
            for group in self.recorder.mark_backward_of(self._cursor):
                for param in map(self._params.__getitem__, self._inventory.members[group]):
                    if param in self._with_gradient:
                        self._with_gradient.remove(param)
                        param.grad = None
                        self.recorder.change(param.nbytes, -param.nbytes)

    def _losses(self, batch: Any) -> list[torch.Tensor]:
        if isinstance(batch, Mapping):
            output = self.model(**batch)
        else:
            output = self.model(*batch) if isinstance(batch, tuple) else self.model(batch)
        loss = output.get("loss") if isinstance(output, Mapping) else None
        outputs = collect_tensors(output if loss is None else loss, [])
        return [tensor for tensor in outputs if tensor.requires_grad]

    def run(self, batch: Any) -> None:
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        self.recorder.change(sum(t.nbytes for t in set(collect_tensors(batch, []))))
        batch = map_tensors(self.meta_run.adopt, batch)
        with accelerator_kernels(), self.meta_run:
            losses = self._losses(batch)
            self._cursor = len(self.recorder.events)
            if losses:
                torch.autograd.backward(losses, [torch.ones_like(loss) for loss in losses])
            self._walk_to(0)


def _from_batch(
    model: nn.Module,
    inventory: Inventory,
    policy: fsdp.MixedPrecisionPolicy,
    batch: Any,
    checkpointing: str | None,
) -> list[Event]:
    """Runs a copy of the model on the meta device. `checkpointing` names a method to call first."""
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            trace = _Trace(model, inventory, policy)
            if checkpointing:
                getattr(trace.model, checkpointing)()
            trace.run(batch)
    except Exception as error:  # whatever the model's own code raises
        raise ValueError(
            f"A copy of this {type(model).__name__} could not run the batch on the meta device "
            f"({type(error).__name__}: {error}). Check the batch. If the model branches on "
            "computed values, leave the batch out to plan all but the activations."
        ) from error
    return trace.recorder.events


def _inputs(model: nn.Module, batch: Any) -> Any:
    if collect_tensors(dict(batch) if hasattr(batch, "keys") else batch, []):
        return batch
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    if not is_pair or getattr(model, "main_input_name", None) != "input_ids":
        raise ValueError(
            f"batch must be example inputs for this {type(model).__name__}, given from Python: a "
            "tensor, or a tuple or dict of them. (sequences, tokens) is for text models of "
            "transformers."
        )
    for name, count in zip(("The number of sequences", "The sequence length"), batch, strict=True):
        check_count(name, count)
    tokens = torch.ones(1, dtype=torch.long, device="cpu").expand(*batch)
    inputs: dict[str, Any] = {"input_ids": tokens}
    accepted, kind = inspect.signature(model.forward).parameters, type(model).__name__
    if "labels" in accepted and not kind.endswith(("SequenceClassification", "MultipleChoice")):
        inputs["labels"] = tokens
    elif "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens
    return inputs | ({"use_cache": False} if "use_cache" in accepted else {})


def of_model(
    model: nn.Module,
    inventory: Inventory,
    policy: fsdp.MixedPrecisionPolicy,
    batch: Any,
    checkpointing: str | None = None,
) -> list[Event]:
    if batch is None:
        return _from_structure(model, inventory, policy)
    return _from_batch(model, inventory, policy, _inputs(model, batch), checkpointing)


def with_offloaded_activations(events: Sequence[Event]) -> list[Event]:
    """Of what was saved before a unit's entry, only the last unit's part is on the device."""
    entries = [event.now.activations for event in events if event.action == "enter"]
    away = [0, *(max(0, level - entries[0]) for level in entries)]
    result, passed, parked = [], 0, 0
    for event in events:
        before = parked
        if event.action == "enter":
            parked, passed = away[passed], passed + 1
        elif event.action == "close":
            passed -= 1
            parked = away[max(passed - 1, 0)]
        loads = (
            load._replace(activations=max(0, load.activations - gone))
            for load, gone in ((event.peak, before), (event.now, max(before, parked)))
        )
        result.append(event._replace(peak=next(loads), now=next(loads)))
    return result
