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
and the first action after the user's own code, whose collectives could pair with ours. Allowances
of both, renewed by a cycle without surprises, keep the requests independent of the model's size.

On a device each comparison blocks the host. There, ranks expect a stack of blocks to go on as it
began: after blocks 0, 1 and 2 comes block 3. Any guess is safe, as long as all ranks make the same.

An action that sends nothing is only mentioned. It counts once something in the same forward or
backward does send, so ranks may run unequal numbers of passes that need no communication.
"""

import contextlib
import itertools
import json
import logging
import math
import os
import re
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.comm.abort import break_connections
from hyper_parallel.comm.direct import gather_small
from hyper_parallel.comm.groups import carrier, is_fake, state_of
from hyper_parallel.comm.ranks import NeverArrivedError, RankSet
from hyper_parallel.comm.watchdog import POLL_SECONDS, SLOWEST_POLL_SECONDS, Watchdog, join_hint
from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.streams import OnStream, streams_of
from hyper_parallel.torch_internals.distributed import is_destroyed, timeout_of

_log = logging.getLogger(__name__)

_GRACE_SECONDS = 30.0
_MOST_HISTORIES = 1 << 17
_STORE_ALLOWANCE = 3
_WRONG_GUESSES = 5
"""Each stack of blocks ends unexpectedly, once in the first forward and once in its backward."""
_LONGEST_PERIOD = 16
_AGREED = "agreed"
_GIVES_UP = "ran out of memory as it"


def _conflict(first: tuple[object, str], second: tuple[object, str]) -> str:
    """The error's text for two ranks, each with its action."""
    texts = [action.partition("\0")[0] for _, action in (first, second)]
    if texts[0] == texts[1]:
        texts[1] += " (of another model)"
    advice = "If some ranks may skip a unit, shard it with conditional=True."
    if any(text.startswith(_GIVES_UP) for text in texts):
        advice = "One rank cannot skip a batch alone. Use less memory, and restart."
    elif sum(text.startswith("starts the backward") for text in texts) == 1:
        advice = "To skip a backward, agree on it first, so that all ranks skip it."
    return (
        f"Ranks disagree on what comes next: rank {first[0]} {texts[0]}, but rank {second[0]} "
        f"{texts[1]}. All ranks must run the same units in the same order, with the same "
        f"settings. {advice}{join_hint(*texts)}"
    )


def _extrapolate(actions: Sequence[str]) -> str | None:
    """The next action, if the last ones have repeated with their numbers rising or falling."""
    parts = [re.split("([0-9]+)", action) for action in actions]
    for period in range(1, len(parts) // 3 + 1):
        first, second, third = parts[-3 * period :: period]
        if not first[::2] == second[::2] == third[::2] or second == third:
            continue
        numbers = [[int(text) for text in each[1::2]] for each in (first, second, third)]
        if all(b - a == c - b and 2 * c >= b for a, b, c in zip(*numbers, strict=True)):
            third[1::2] = [str(2 * c - b) for _, b, c in zip(*numbers, strict=True)]
            return "".join(third)
    return None


class Order:
    """Checks that the ranks of a mesh take the same actions. See Note [Agreeing on the order]."""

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
        self._mentioned: list[str] | None = []
        """What this pass would have announced. `None` once it has begun to send."""
        self._comparing: str | None = None
        self._departing: str | None = None
        self.is_suspended = False
        """Inside `hp.join`, where ranks take turns instead."""
        self.serials = itertools.count()
        """Numbers the units on this mesh, which tells apart two models with the same names."""
        self._forget()

    def _forget(self) -> None:
        self._position = self._history = 0
        self._last = ""
        self._recent: deque[str] = deque(maxlen=3 * _LONGEST_PERIOD)
        self._allowance, self._wrong_guesses_left = _STORE_ALLOWANCE, _WRONG_GUESSES
        self._cycle_start = 0
        self._surprised = False
        self._after_history: dict[int, str] = {}
        self._after_action: dict[str, str] = {}

    def _live_groups(self) -> list[dist.ProcessGroup]:
        return [group for reference in self._groups if (group := reference()) is not None]

    def _wide_groups(self) -> list[dist.ProcessGroup]:
        return [group for group in self._live_groups() if group.size() > 1]

    def is_within(self, ranks: RankSet) -> bool:
        """Whether a collective call of `ranks` takes in all the ranks of this order."""
        if self._store is None or self.close_if_destroyed():
            return False
        return ranks.is_world or all(group in ranks.groups for group in self._wide_groups())

    def add_group(self, group: dist.ProcessGroup) -> None:
        """Note another group in which a rank may be stuck, for the watchdog to break."""
        self._subgroups.add(group)

    def connect(self) -> None:
        """Get a store and start the watchdog. Until then nothing is checked. Collective, once."""
        if not self._checks or self._store is not None:
            return
        groups = self._live_groups()
        self._store = RankSet(groups).new_store()
        self._rank, self._timeout = dist.get_rank(), timeout_of(groups[0], self._device)
        state_of(dist.group.WORLD).connected_orders.append(weakref.ref(self))
        watchdog = Watchdog(self, self._store.clone(), self._size)  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):  # Python may be too near its exit for a thread
            watchdog.start()

    def close_if_destroyed(self) -> bool:
        """If the user has destroyed a group, close what we had on it and return `True`."""
        groups = self._live_groups()
        if len(groups) == len(self._groups) and not any(map(is_destroyed, groups)):
            return False
        self._store = None
        for group in filter(is_destroyed, groups):
            state = state_of(group)
            state.gloo = state.link = None
        return True

    @property
    def progress(self) -> tuple[int, str]:
        action = self._comparing or self._departing or self._last or "starts"
        return self._position, action.partition("\0")[0]

    def suspend(self, is_suspended: bool) -> None:
        self.is_suspended, self._mentioned = is_suspended, []

    def mention(self, action: str) -> None:
        """Note an action that sends nothing itself. Text after a NUL is compared but not shown."""
        if self._mentioned is None or self._failure is not None:
            self._announce(action)
        elif self._store is not None and not self.is_suspended:
            self._mentioned.append(action)

    def announce(self, action: str | None = None) -> None:
        """Returns once it is safe to do `action`, or else to send for what was mentioned last."""
        if self._mentioned is not None:
            if self.is_suspended:
                shown = (action or "runs another model").partition("\0")[0]
                raise RuntimeError(
                    f"Inside hp.join, only the joined model's forwards may communicate, but this "
                    f"rank {shown}. Move that out of the block, or join that model too."
                )
            mentioned, self._mentioned = self._mentioned, None
            for each in mentioned:
                self._announce(each)
        if action is not None:
            self._announce(action)

    def end_pass(self, *, ends_cycle: bool = False) -> None:
        """End a forward or a backward, and drop what it has only mentioned.

        After a whole cycle, such as a step, the last action alone says what to expect next.
        """
        if self._mentioned is None and ends_cycle:
            if not self._surprised:
                self._allowance = _STORE_ALLOWANCE
                self._wrong_guesses_left = max(self._wrong_guesses_left, 1)
            self._history, self._cycle_start = hash(self._last), self._position
            self._surprised = False
        self._mentioned = []

    def announce_call(self, action: str, patience: float | None) -> None:
        """Announce a collective call from the user's own code. See `RankSet.announce`."""
        self.end_pass()
        self.announce(action if self.is_suspended else None)
        if patience is not None and self._store is not None:
            expected = self._expected()
            self._depart(self._store, action, expected or "", timedelta(seconds=patience))
        else:
            self._announce(action, follows_user=True)
        self.end_pass(ends_cycle=True)

    def give_up(self) -> None:
        """Say that this rank lacks the memory to send what it has announced. Raises unless all do.

        The others would wait in that collective, and see no departure from what they have done.
        """
        if self._store is not None and self._failure is None and not self.is_suspended:
            self._position -= 1
            self._depart(self._store, f"{_GIVES_UP} {self._last}", self._last, self._timeout)
            self._position += 1

    def _announce(self, action: str, follows_user: bool = False) -> None:
        if self._store is None:
            return
        if self._failure is not None:
            self.raise_if_diverged()
        if action != self._after_history.get(self._history):
            if action != (expected := self._expected()):
                self._agree(self._store, action, expected, follows_user)
            if len(self._after_history) >= _MOST_HISTORIES:
                self._after_history.clear()
            self._after_history[self._history] = self._after_action[self._last] = action
            self._recent.append(action)
        self._history, self._last = hash((self._history, action)), action
        self._position += 1

    def _expected(self) -> str | None:
        """The action that a rank may take without a word. All with this history get the same."""
        if self._history in self._after_history or self._wrong_guesses_left <= 0:
            return self._after_history.get(self._history)
        if self._last in self._after_action:
            return self._after_action[self._last]
        compares_on_host = all(carrier(group) == HOST for group in self._wide_groups())
        return None if compares_on_host else _extrapolate(self._recent)

    def _agree(
        self, store: dist.Store, action: str, expected: str | None, follows_user: bool
    ) -> None:
        """Check an unexpected action with the other ranks, by a collective or through the store."""
        self._surprised = True
        follows_user |= self._position == self._cycle_start
        if expected is None and not (follows_user and self._allowance > 0):
            self._compare(action)
            return
        if expected is not None:
            self._wrong_guesses_left -= 1
            self._recent.clear()
        if expected is None or follows_user:
            self._allowance -= 1
        self._depart(store, action, expected or "", self._timeout)

    def exchange(self, number: int) -> list[int]:
        """Collective. Every rank's number."""
        return self._gather([number], lambda rows: rows[:, 0])

    def least(self, numbers: list[int]) -> list[int]:
        """Collective. Each number's minimum over the ranks."""
        return self._gather(numbers, lambda rows: rows.amin(0))[: len(numbers)]

    def _gather(self, mine: list[int], pick: Callable[[torch.Tensor], torch.Tensor]) -> list[int]:
        """What `pick` makes of a matrix with each rank's numbers in a row."""
        groups = self._wide_groups()
        device = carrier(groups[0]) if groups else HOST
        # On a stream of its own, so that the host does not wait for the computation.
        with (
            contextlib.nullcontext()
            if device == HOST
            else OnStream(streams_of(device).agreement.stream)
        ):
            row = mine + [0] * (len(mine) % 2)  # a multiple of 16 bytes, as every piece is
            numbers = torch.tensor(row, device=HOST, pin_memory=device != HOST)
            numbers = numbers.to(device, non_blocking=True)
            for group in groups:
                numbers = gather_small(numbers.to(carrier(group)), group).view(-1)
            return pick(numbers.view(-1, len(row))).tolist()

    def _compare(self, action: str) -> None:
        """Raise unless all ranks take this action. All call this, since none expects anything."""
        self._comparing = action
        try:
            if len(set(self.exchange(zlib.crc32(action.encode())))) == 1:
                return
        except RuntimeError as error:
            self.raise_if_diverged(error)
            raise self._left_alone(action) from error
        finally:
            self._comparing = None
        first, *others = RankSet(self._wide_groups()).gather_objects((self._rank, action))
        self._forget()
        raise RuntimeError(_conflict(first, next(each for each in others if each[1] != first[1])))

    def _left_alone(self, action: str) -> RuntimeError:
        shown = action.partition("\0")[0]
        return NeverArrivedError(
            f"Rank {self._rank} {shown}, but the other ranks never got there. "
            f"All ranks must run the sharded model together.{join_hint(shown)}"
        )

    def vote(self, topic: str) -> None:
        """Count this rank in favour of `topic`, without waiting for the others."""
        if self._store is not None:
            self._store.add(f"votes/{topic}", 1)

    def is_unanimous(self, topic: str) -> bool:
        """Whether every rank has voted for `topic`. The first rank to ask decides for all."""
        if self._store is None:
            return True
        verdict = str(self._store.add(f"votes/{topic}", 0) >= self._size)
        return self._store.compare_set(f"verdicts/{topic}", "", verdict) == b"True"

    def _depart(self, store: dist.Store, action: str, expected: str, timeout: timedelta) -> None:
        """Tell the store of an unexpected action, and raise unless every rank tells it the same."""
        key = str(self._departures)
        mine: list[Any] = [self._position, action, expected, self._rank]
        first = json.loads(store.compare_set(key, "", json.dumps(mine)))
        if first[:2] != mine[:2]:
            early, late = sorted([first, mine])
            if early[0] != late[0]:  # the later one has sent what the earlier one never will
                store.add(f"{key}/broken", 1)
            other = late[1] if early[0] == late[0] else early[2]
            verdict = _conflict((early[3], early[1]), (late[3], other))
            store.compare_set(f"{key}/verdict", "", verdict)
        if store.add(f"{key}/arrived", 1) == self._size:
            verdict = store.compare_set(f"{key}/verdict", "", _AGREED).decode()
            for suffix in ("", "/arrived", "/verdict"):  # every rank has left the last one behind
                store.delete_key(f"{self._departures - 1}{suffix}")
        else:
            verdict = self._await_verdict(store, key, action, timeout)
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

    def _await_verdict(self, store: dist.Store, key: str, action: str, timeout: timedelta) -> str:
        try:
            self._departing = action
            store.wait([f"{key}/verdict"], timeout)
        except dist.DistError as error:
            with contextlib.suppress(dist.DistError):  # withdraw, so that the job can go on
                if not store.add(f"{key}/arrived", -1):
                    store.delete_key(key)
            raise self._left_alone(action) from error
        finally:
            self._departing = None
        return store.get(f"{key}/verdict").decode()

    def _all_stopped_in_time(self, store: dist.Store, key: str) -> bool:
        """Whether every rank stopped before sending, so that the connections are still good."""
        deadline = time.monotonic() + SLOWEST_POLL_SECONDS
        with contextlib.suppress(dist.DistError):  # the store's host may have raised and left
            while time.monotonic() < deadline:
                arrived = store.add(f"{key}/arrived", 0)
                if store.add(f"{key}/broken", 0):
                    time.sleep(2 * POLL_SECONDS)  # the other watchdogs still need the store
                    break
                if arrived == self._size:
                    return True
                time.sleep(0.01)
        return False

    def _find_missed_departure(self, store: dist.Store) -> str | None:
        """The error's text, if another rank has departed at an action that this one has passed."""
        departures = self._departures
        key = str(departures)
        if not store.add(f"{key}/arrived", 0):  # Ascend's store refuses `check`
            return None
        position, action, expected, rank = json.loads(store.get(key))
        comparing = self._comparing  # in a collective that the departed rank will not join
        if self._position + bool(comparing) <= position or self._departures != departures:
            return None
        store.add(f"{key}/broken", 1)
        verdict = _conflict((rank, action), (self._rank, expected or comparing or self._last))
        return store.compare_set(f"{key}/verdict", "", verdict).decode()

    def raise_if_diverged(self, cause: BaseException | None = None) -> None:
        """If the ranks have diverged, raise why, in place of a collective's own error `cause`."""
        if self._failure is None and self._store is not None:
            with contextlib.suppress(dist.DistError):
                self._failure = self._find_missed_departure(self._store)
        if self._failure is not None and str(cause) != self._failure:
            self._failure_raised.set()
            raise RuntimeError(self._failure) from cause

    def free_if_diverged(self, store: dist.Store, stop: threading.Event) -> bool:
        """If the ranks have diverged, break this one's connections and return `True`."""
        if (failure := self._failure or self._find_missed_departure(store)) is not None:
            self._abort(failure, stop)
        return failure is not None

    def _abort(self, failure: str, stop: threading.Event) -> None:
        self._failure = failure
        if self._failure_raised.is_set():
            return
        _log.critical("%s", failure)
        break_connections([*self._live_groups(), *self._subgroups], self._device)
        if not stop.wait(_GRACE_SECONDS) and not self._failure_raised.is_set():
            _log.critical("This rank is still stuck, so it exits. %s", failure)
            os._exit(1)


def order_of(groups: Sequence[dist.ProcessGroup], device: torch.device) -> Order:
    """The order of these groups. All models on them share it, as they share the connections."""
    on_group = state_of(groups[0]).orders
    names = tuple(group.group_name for group in groups)
    if names not in on_group:
        on_group[names] = Order(groups, device)
    return on_group[names]
