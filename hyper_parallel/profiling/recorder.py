"""Times each action of the library where the computation feels it: on the compute stream."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hyper_parallel.device.clock import Clock
from hyper_parallel.device.discovery import HOST
from hyper_parallel.diagnostics import OUTSIDE_UNITS, Named
from hyper_parallel.profiling.holders import Holders
from hyper_parallel.profiling.report import CAUSES, COPIES, GATHERS, HOST_STEP, REDUCTIONS, Report
from hyper_parallel.sharding import HSDPStateV2, get_hsdp_state

_CAUSE_OF = {
    "gather": GATHERS,
    "reduce-scatter": REDUCTIONS,
    "all-reduce": REDUCTIONS,
    **dict.fromkeys(("cast", "download", "activations"), COPIES),
    **dict.fromkeys(("host step", "clip"), HOST_STEP),
}


class Recorder:
    def __init__(self, model: nn.Module, states: Sequence[HSDPStateV2]) -> None:
        device = states[0].mesh_info.device
        self._clock = Clock(device)
        self._names = {
            id(state.unit.label): name or "(root)"
            for name, module in reversed(list(model.named_modules()))
            if (state := get_hsdp_state(module)) is not None
        }
        self._names = dict(reversed(self._names.items())) | {id(OUTSIDE_UNITS): OUTSIDE_UNITS.name}
        params = [param for state in states for param in state.hsdp_params]
        self._steps_on_host = any(param.storage_device == HOST for param in params)
        self._holders = Holders(states, device)
        self._spans: list[tuple[str, str, Any, Any]] = []
        self._uploads: list[tuple[Any, Any]] = []
        self._open: tuple[object, str, str, Any] | None = None
        """The outermost span's owner, unit, cause and start. Those inside it count towards it."""
        torch.get_device_module(device.type).synchronize(device)
        self._origin = self._clock.now()

    def _seconds(self, moment: Any) -> float:
        return self._clock.seconds_between(self._origin, moment)

    def _begin(self, owner: object, name: str, cause: str) -> None:
        if self._open is None:
            self._holders.sample()
            self._open = owner, name, cause, self._clock.now()

    def _end(self, owner: object) -> None:
        if self._open is not None and self._open[0] is owner:
            span, self._open = self._open[1:], None
            if span[1] != HOST_STEP or self._steps_on_host:
                self._spans.append((*span, self._clock.now()))
            self._holders.sample()

    @contextlib.contextmanager
    def observe(self, action: str, label: Named, context: Any) -> Iterator[None]:
        cause, name = _CAUSE_OF.get(action.removeprefix("wait for ")), self._names.get(id(label))
        owner, start = object(), self._clock.now() if action == "upload" else None
        if cause is not None and name is not None:
            self._begin(owner, name, cause)
        try:
            with context:
                yield
        finally:
            self._end(owner)
            if start is not None:
                self._uploads.append((start, self._clock.now()))

    @torch.compiler.disable
    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._holders.add_optimizer(optimizer)
        if not any(map(callable, (*args[1:], *kwargs.values()))):  # a closure computes
            self._begin(optimizer, OUTSIDE_UNITS.name, HOST_STEP)

    @torch.compiler.disable
    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._holders.count_optimizer_state()
        self._end(optimizer)

    def finish(self, report: Report) -> None:
        self._holders.sample()
        report.seconds, report.peak = self._seconds(self._clock.now()), self._holders.at_peak()
        report.waits = {name: dict.fromkeys(CAUSES, 0.0) for name in self._names.values()}
        uploads = [tuple(map(self._seconds, upload)) for upload in self._uploads]
        for name, cause, *moments in self._spans:
            start, end = map(self._seconds, moments)
            uploading = 0.0
            if cause == GATHERS:  # an offloaded shard goes up before it is sent
                uploading = sum(max(0, min(end, b) - max(start, a)) for a, b in uploads)
            report.waits[name][cause] += max(0, end - start - uploading)
            report.waits[name][COPIES] += uploading
