"""Keeps ranks from pairing one unit's collective with another's.

Note [Agreeing on the order]
Before each collective a rank names what it is about to do. Ranks with the same history expect the
same next action, and one that does as expected goes ahead without a word: a steady step costs no
message. One that departs from the expectation says so in the store, and sends nothing until every
rank has said the same. If another rank departed differently, both raise. If another went ahead,
it is by now stuck in a collective: its watchdog thread sees the departure, tells the others, and
breaks the connections so that it raises too. A tag inside the message could not do this, because
NCCL hangs on unequal sizes before anyone reads it.

Where ranks expect nothing, as in the first step, none goes ahead. So they compare their actions in
a tiny collective, and spare the store: it is one server for all ranks. The store serves departures,
and the first action after the user's own code, whose collectives could pair with ours. An allowance
of those, renewed by a cycle without surprises, keeps the requests independent of the model's size.
"""

import atexit
import contextlib
import itertools
import json
import logging
import math
import os
import threading
import time
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.comm.abort import break_connections
from hyper_parallel.comm.direct import gather_small
from hyper_parallel.comm.groups import carrier, gather_objects, is_fake, private_store
from hyper_parallel.device.streams import streams_of
from hyper_parallel.torch_internals.distributed import timeout_of

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_SLOWEST_POLL_SECONDS = 4.0
_GRACE_SECONDS = 30.0
_MOST_HISTORIES = 1 << 17
_STORE_ALLOWANCE = 3
_AGREED = "agreed"


def _conflict(first: tuple[object, str], second: tuple[object, str]) -> str:
    texts = [action.partition("\0")[0] for _, action in (first, second)]
    if texts[0] == texts[1]:
        texts[1] += " (of another model)"
    return (
        f"Ranks disagree on what comes next: rank {first[0]} {texts[0]}, but rank {second[0]} "
        f"{texts[1]}. All ranks must run the same units in the same order, with the same "
        "settings. If some ranks may skip a unit, shard it with conditional=True."
    )


class Order:
    """The actions of the ranks of one mesh. See Note [Agreeing on the order]."""

    def __init__(self, groups: Sequence[dist.ProcessGroup], device: torch.device) -> None:
        self._groups = [weakref.ref(group) for group in groups]
        self._subgroups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
        self._device = device
        self._size = math.prod(group.size() for group in groups)
        self._checks = self._size > 1 and not any(map(is_fake, groups))
        self._store: dist.Store | None = None
        self._failure: str | None = None
        self._failure_raised = threading.Event()
        self._departures = 0
        self.serials = itertools.count()
        """Numbers the units on this mesh, which tells apart two models with the same names."""
        self._forget()

    def _forget(self) -> None:
        self._position = self._history = 0
        self._last = ""
        self._allowance = _STORE_ALLOWANCE
        self._cycle_start = 0
        self._surprised = False
        self._after_history: dict[int, str] = {}
        self._after_action: dict[str, str] = {}

    def _live_groups(self) -> list[dist.ProcessGroup]:
        return [group for reference in self._groups if (group := reference()) is not None]

    def add_group(self, group: dist.ProcessGroup) -> None:
        """Another group in which a rank may be stuck."""
        self._subgroups.add(group)

    def connect(self) -> None:
        """Collective, once."""
        if not self._checks or self._store is not None:
            return
        groups = self._live_groups()
        self._store = private_store(groups)
        self._rank, self._timeout = dist.get_rank(), timeout_of(groups[0], self._device)
        stop = threading.Event()
        # Its own connection, because the main thread blocks the shared one while it waits.
        arguments = (self._store.clone(), weakref.ref(dist.group.WORLD), stop)  # type: ignore[attr-defined]
        watchdog = threading.Thread(
            target=self._watch, args=arguments, name="hyper_parallel-watchdog", daemon=True
        )
        watchdog.start()
        atexit.register(watchdog.join, 1.0)
        atexit.register(stop.set)

    def announce(self, action: str) -> None:
        """Returns once it is safe to do `action`. Text after a NUL is compared but not shown."""
        if self._store is None:
            return
        if self._failure is not None:
            self.raise_if_diverged()
        expected = self._after_history.get(self._history)
        if action != expected:
            if expected is None and self._allowance > 0:  # a wrong guess goes through the store
                expected = self._after_action.get(self._last)
            if action != expected:
                self._agree(self._store, action, expected)
            if len(self._after_history) >= _MOST_HISTORIES:
                self._after_history.clear()
            self._after_history[self._history] = self._after_action[self._last] = action
        self._history, self._last = hash((self._history, action)), action
        self._position += 1

    def end_cycle(self) -> None:
        """What follows is expected to depend on the last action alone, not on all before it."""
        if not self._surprised and self._position > self._cycle_start:
            self._allowance = _STORE_ALLOWANCE
        self._history, self._cycle_start, self._surprised = hash(self._last), self._position, False

    def _agree(self, store: dist.Store, action: str, expected: str | None) -> None:
        self._surprised = True
        if expected is None and (self._position > self._cycle_start or self._allowance <= 0):
            self._compare(action)
        else:
            self._allowance -= 1
            self._depart(store, action, expected or "")

    def _compare(self, action: str) -> None:
        """Every rank is about to call this too, since none has an expectation to go by."""
        groups = [group for group in self._live_groups() if group.size() > 1]
        digest = zlib.crc32(action.encode())
        try:
            # On a stream of its own, so that the host does not wait for the computation.
            with torch.get_device_module(self._device.type).stream(
                streams_of(self._device).agreement.stream
            ):
                bounds = torch.tensor([digest, -digest], device="cpu")
                for group in groups:
                    bounds = gather_small(bounds.to(carrier(group)), group).amax(0)
                if bounds.tolist() == [digest, -digest]:
                    return
        except RuntimeError as error:
            raise self._left_alone(action) from error
        first, *others = gather_objects((self._rank, action), groups)
        self._forget()
        raise RuntimeError(_conflict(first, next(each for each in others if each[1] != first[1])))

    def _left_alone(self, action: str) -> RuntimeError:
        shown = action.partition("\0")[0]
        return RuntimeError(
            f"Rank {self._rank} {shown}, but the other ranks never got there. "
            "All ranks must run the sharded model together."
        )

    def _depart(self, store: dist.Store, action: str, expected: str) -> None:
        key = str(self._departures)
        mine: list[Any] = [self._position, action, expected, self._rank]
        first = json.loads(store.compare_set(key, "", json.dumps(mine)))
        if first[:2] != mine[:2]:
            early, late = sorted([first, mine])
            if early[0] != late[0]:  # the later one has sent what the earlier one never will
                store.set(f"{key}/broken", "")
            other = late[1] if early[0] == late[0] else early[2]
            verdict = _conflict((early[3], early[1]), (late[3], other))
            store.compare_set(f"{key}/verdict", "", verdict)
        if store.add(f"{key}/arrived", 1) == self._size:
            store.compare_set(f"{key}/verdict", "", _AGREED)
            for suffix in ("", "/arrived", "/verdict"):  # every rank has left the last one behind
                store.delete_key(f"{self._departures - 1}{suffix}")
        try:
            store.wait([f"{key}/verdict"], self._timeout)
        except dist.DistError as error:
            raise self._left_alone(action) from error
        verdict = store.get(f"{key}/verdict").decode()
        if verdict == _AGREED:
            self._departures += 1
            return
        if self._all_stopped_in_time(store, key):
            self._departures += 1
            self._forget()
        else:
            self._failure = verdict
            self._failure_raised.set()
        raise RuntimeError(verdict)

    def _all_stopped_in_time(self, store: dist.Store, key: str) -> bool:
        """Whether every rank stopped before sending, so that the connections are still good."""
        deadline = time.monotonic() + _SLOWEST_POLL_SECONDS
        with contextlib.suppress(dist.DistError):  # the store's host may have raised and left
            while time.monotonic() < deadline:
                arrived = store.add(f"{key}/arrived", 0)
                if store.check([f"{key}/broken"]):
                    time.sleep(2 * _POLL_SECONDS)  # the other watchdogs still need the store
                    break
                if arrived == self._size:
                    return True
                time.sleep(0.01)
        return False

    def _find_missed_departure(self, store: dist.Store) -> str | None:
        departures = self._departures
        key = str(departures)
        if not store.check([key]):
            return None
        position, action, expected, rank = json.loads(store.get(key))
        if self._position <= position or self._departures != departures:
            return None
        store.set(f"{key}/broken", "")
        verdict = _conflict((rank, action), (self._rank, expected))
        return store.compare_set(f"{key}/verdict", "", verdict).decode()

    def raise_if_diverged(self, cause: BaseException | None = None) -> None:
        """Call with the error of a collective, to replace it with the reason behind it."""
        if self._failure is None and self._store is not None:
            with contextlib.suppress(dist.DistError):
                self._failure = self._find_missed_departure(self._store)
        if self._failure is not None and str(cause) != self._failure:
            self._failure_raised.set()
            raise RuntimeError(self._failure) from cause

    def _watch(self, store: dist.Store, world: weakref.ref, stop: threading.Event) -> None:
        seen, pause = -1, _POLL_SECONDS
        while not stop.wait(pause) and dist.is_initialized() and world() is dist.group.WORLD:
            if self._position != seen:  # a rank that makes progress leaves the store alone
                seen, pause = self._position, _POLL_SECONDS
                continue
            pause = min(1.25 * pause, _SLOWEST_POLL_SECONDS)
            try:
                failure = self._failure or self._find_missed_departure(store)
            except dist.DistError:
                return
            if failure is not None:
                self._abort(failure, stop)
                return

    def _abort(self, failure: str, stop: threading.Event) -> None:
        self._failure = failure
        if self._failure_raised.is_set():
            return
        _log.critical("%s", failure)
        break_connections([*self._live_groups(), *self._subgroups], self._device)
        if not stop.wait(_GRACE_SECONDS) and not self._failure_raised.is_set():
            _log.critical("This rank is still stuck, so it exits. %s", failure)
            os._exit(1)


_orders: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[str, ...], Order]]
_orders = weakref.WeakKeyDictionary()


def order_of(groups: Sequence[dist.ProcessGroup], device: torch.device) -> Order:
    """All models on the same groups share one order, as they share the connections."""
    on_group = _orders.setdefault(groups[0], {})
    names = tuple(group.group_name for group in groups)
    if names not in on_group:
        on_group[names] = Order(groups, device)
    return on_group[names]
