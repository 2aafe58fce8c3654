"""The thread that notices when a rank makes no progress, and says why or frees it."""

import atexit
import logging
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from types import FrameType
from typing import Protocol

import torch
import torch.distributed as dist

_log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
SLOWEST_POLL_SECONDS = 4.0
ASK_SECONDS = 5.0
"""After this long inside a wait, a rank asks the others what they last did."""
EXPLAIN_SECONDS = 10.0
_MOST_RANKS_NAMED = 8
_PACKAGE, _TORCH = Path(__file__).parents[1], Path(torch.__file__).parent
_WAITING = [
    _PACKAGE / name
    for name in (
        "comm",
        "comm/shared",
        "comm/whole",
        "device",
        "optim/norm.py",
        "sharding/grads",
        "sharding/dispatch",
    )
]


class Watched(Protocol):
    """One rank's side of an order of actions."""

    @property
    def progress(self) -> tuple[int, str]:
        """How many actions it has announced, and the words for the last."""

    def close_if_destroyed(self) -> bool: ...

    def free_if_diverged(self, store: dist.Store, stop: threading.Event) -> bool: ...


def _waits_in_library(frame: FrameType | None) -> bool:
    """Whether the innermost code that is not torch's is one of our waits."""
    while frame is not None and _TORCH in Path(frame.f_code.co_filename).parents:
        frame = frame.f_back
    file = Path("" if frame is None else frame.f_code.co_filename)
    return file in _WAITING or file.parent in _WAITING


def _is_waiting() -> bool:
    ours = {each.ident for each in threading.enumerate() if each.name.startswith("hyper_parallel")}
    frames = sys._current_frames()
    try:
        return any(_waits_in_library(frames[ident]) for ident in frames.keys() - ours)
    finally:
        frames.clear()  # it holds this frame too, and that cycle would keep the rank's tensors


class Watchdog(threading.Thread):
    """Frees a rank whose peers have diverged, and logs where they are if it waits for long.

    It leaves the store alone for as long as its rank makes progress.
    """

    def __init__(self, watched: Watched, store: dist.Store, size: int) -> None:
        """`store` needs a connection of its own, since the rank blocks its own while it waits."""
        super().__init__(name="hyper_parallel-watchdog", daemon=True)
        self._watched, self._size, self._rank = watched, size, dist.get_rank()
        self._store: dist.Store | None = store
        self.stop = threading.Event()
        self._questions_answered = 0

    def run(self) -> None:
        store, self._store = self._store, None
        assert store is not None
        try:
            self._watch(store)
        except dist.DistError:
            return  # the store's host has left, so the job is ending

    def _watch(self, store: dist.Store) -> None:
        position, pause = -1, POLL_SECONDS
        while not self.stop.wait(pause) and not self._watched.close_if_destroyed():
            now, (reached, action) = time.monotonic(), self._watched.progress
            if reached != position:
                position, pause, waiting_since = reached, POLL_SECONDS, now
                stalled_since, asked, explained = now, False, False
                continue
            pause = min(1.25 * pause, SLOWEST_POLL_SECONDS)
            if self._watched.free_if_diverged(store, self.stop):
                return
            if not _is_waiting():
                waiting_since = now
            if not asked and now - waiting_since >= ASK_SECONDS:
                asked, pause = bool(store.add("questions", 1)), POLL_SECONDS
            if now - stalled_since >= ASK_SECONDS / 2:
                self._answer(store, action)
            if asked and not explained and now - waiting_since >= EXPLAIN_SECONDS:
                explained = True
                _log.warning("%s", self._explanation(store, action, now - waiting_since))

    def _answer(self, store: dist.Store, action: str) -> None:
        if (questions := store.add("questions", 0)) != self._questions_answered:
            self._questions_answered = questions
            store.append("answers", f"{self._rank} {action}\n")  # type: ignore[attr-defined]

    def _explanation(self, store: dist.Store, action: str, seconds: float) -> str:
        lines = store.get("answers").decode().splitlines()
        latest = {int(rank): last for rank, _, last in (line.partition(" ") for line in lines)}
        latest.pop(self._rank, None)
        ranks = defaultdict(list)
        for rank, last in sorted(latest.items()):
            ranks[last].append(str(rank))
        others = [
            f"rank {', '.join(named[:_MOST_RANKS_NAMED])}"
            f"{' and more' * (len(named) > _MOST_RANKS_NAMED)} {last}"
            for last, named in ranks.items()
        ]
        if silent := self._size - 1 - len(latest):
            others.append(f"{silent} did not answer")
        return (
            f"Rank {self._rank} has waited {seconds:.0f} s for the other ranks, since it {action}. "
            f"What they did last: {'; '.join(others)}.{join_hint(action)}"
        )


def join_hint(*actions: str) -> str:
    """The advice to add to an error about these actions, if `hp.join` may be the remedy."""
    if any("without gradients" in action for action in actions):
        return (
            " If ranks evaluate unequal numbers of batches, put the loop in `with hp.join(model):`."
        )
    return ""


@atexit.register
def _stop_all() -> None:
    watchdogs = [each for each in threading.enumerate() if isinstance(each, Watchdog)]
    for each in watchdogs:
        each.stop.set()
    for each in watchdogs:
        each.join(1.0)
