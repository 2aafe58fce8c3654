"""Tells a job without a memory budget, once, if one would make it much faster."""

import contextlib
import logging
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hyper_parallel import diagnostics
from hyper_parallel.device import memory
from hyper_parallel.device.clock import Clock
from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sizes import RESERVE
from hyper_parallel.torch_internals.tensors import no_torch_function, version_of

FIRST_FORWARD, LAST_FORWARD = 16, 24
"""The forwards that are timed: past the job's warm-up, and few enough to cost nothing."""
_WORTH_TELLING = 1.2
_TIMED = ("gather", "wait for gather")


class Advice:
    """Times how long the computation waits for weights that have been gathered before."""

    def __init__(self, groups: Sequence[HSDPParamGroup], device: torch.device) -> None:
        self._device, self._clock = device, Clock(device)
        self._bytes = sum(group.whole_bytes for group in groups)
        self._shards: dict[int, list[tuple[torch.Tensor, int]]] = {}
        """By the id of their unit's label, each with its size."""
        for group in groups:
            sized = ((param.sharded_param, param.split.numel) for param in group.params)
            self._shards.setdefault(id(group.label), []).extend(sized)
        self._versions: dict[int, int] = {}
        self._unchanged: dict[int, float] = {}
        """The share of each unit's weights that its last gather had gathered before."""
        self._waits: list[tuple[float, Any, Any]] = []
        self._start, self._end = self._clock.now(), None
        observe = weakref.WeakMethod(self._observe)  # the model may go before the timing ends

        def observer(action: str, label: object, context: Any) -> Any:
            method = observe() if action in _TIMED else None
            return context if method is None else method(action, label, context)

        diagnostics.observers.append(observer)
        self._stop = weakref.finalize(self, diagnostics.observers.remove, observer)

    @contextlib.contextmanager
    def _observe(self, action: str, label: object, context: Any) -> Iterator[None]:
        shards = self._shards.get(id(label))
        if shards and action == "gather":
            with no_torch_function():
                versions = {id(shard): version_of(shard) for shard, _ in shards}
            same = sum(n for t, n in shards if self._versions.get(id(t)) == versions[id(t)])
            self._unchanged[id(label)] = same / max(1, sum(size for _, size in shards))
            self._versions |= versions
        start = shards and self._clock.now()
        with context:
            yield
        if shards:
            self._waits.append((self._unchanged.get(id(label), 0), start, self._clock.now()))

    def conclude(self) -> bool:
        """Stop timing, and log the advice. Returns `False` while the device has not got there."""
        if self._end is None:
            self._stop()
            self._end = self._clock.now()
        if not self._clock.has_passed(self._end):
            return False
        between = self._clock.seconds_between
        waited = sum(share * between(start, end) for share, start, end in self._waits)
        idle = memory.available(self._device) * (1 - RESERVE)
        idle -= memory.usage(self._device).peak_reserved
        saved, total = waited * min(1, idle / self._bytes), between(self._start, self._end)
        if total > saved > total - total / _WORTH_TELLING:
            logging.getLogger("hyper_parallel").warning(
                f"This job gathers the same weights again and again, while memory is idle. It "
                f"would run about {total / (total - saved):.1f} times as fast with `hyper-parallel "
                'run --memory auto`, or model.set_memory_budget("auto").'
            )
        return True
