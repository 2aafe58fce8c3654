"""Turns a signal to any rank into a moment at which all can save."""

import os
import signal
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from inspect import currentframe
from types import FrameType
from typing import Any

from hyper_parallel.comm.ranks import RankSet, SideWorld
from hyper_parallel.torch_internals.patches import on_loader_workers


def _signals(*names: str) -> tuple[int, ...]:
    """Those that this system has. Windows has few."""
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


_WARNINGS = _signals("SIGTERM", "SIGUSR1")
_noted: set[int] = set()
"""The signals of every `Preemption` in this process."""


def _start_worker(signals: set[int], then: Callable[[int], None] | None, worker: int) -> None:
    """A loader worker's death would end its rank before the save. It exits once its rank has."""
    for number in signals:
        signal.signal(number, lambda *_: None)  # its own children would inherit SIG_IGN
    if then is not None:
        then(worker)


def _shelter_loader_worker() -> None:
    """Leave the process group, all of which torchrun signals. This serves torchdata's too."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(currentframe())
    )
    if any(module.endswith((".dataloader", ".stateful_dataloader")) for module in modules):
        os.setpgid(0, 0)


class Preemption:
    """Notes signals in place of ending the process. Each rank makes one, on its main thread.

    A Python handler that was there before is still called. Forked children get the old handlers,
    and the `DataLoader` workers that start from now on ignore the signals.

    Args:
        signals: Those by which the cluster warns that it will end the job. By default, SIGTERM
            and SIGUSR1.
    """

    def __init__(self, signals: Iterable[int] | int = _WARNINGS) -> None:
        numbers = list(signals) if isinstance(signals, Iterable) else [signals]
        if not set(numbers) <= signal.valid_signals() - set(_signals("SIGKILL", "SIGSTOP")):
            raise ValueError(
                f"signals must be ones that a process can catch, such as [signal.SIGTERM], not "
                f"{signals!r}."
            )
        self._was_signalled = self._is_requested = False
        self._last_vote: Callable[[], list[int]] | None = None
        self._earlier: dict[int, Any] = {}
        for number in set(numbers):
            self._earlier[number] = signal.signal(number, self._note)
        _noted.update(numbers)
        on_loader_workers(lambda own: partial(_start_worker, _noted, own))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restore)
            os.register_at_fork(after_in_child=_shelter_loader_worker)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._was_signalled = True
        earlier = self._earlier.get(number)
        if callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, frame)

    def _restore(self) -> None:
        """Or a pool could not terminate its workers."""
        for number in self._earlier:
            handler = signal.getsignal(number)
            while isinstance(owner := getattr(handler, "__self__", None), Preemption):
                handler = owner._earlier.get(number)
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def requested(self) -> bool:
        """Whether to save and stop. All ranks of the world must call this once a step.

        Returns:
            `True` on all ranks from the same call on: the second after any rank had a signal. Each
            call sends this rank's news and reads the previous call's, which has long arrived.
        """
        if self._is_requested:
            return True
        if (world := RankSet.world()).is_alone or world.is_fake:
            return self._was_signalled
        if self._last_vote is None:
            world.announce("calls Preemption.requested, which all ranks must do")
        else:
            self._is_requested = bool(self._last_vote()[0])
        if self._is_requested:
            SideWorld("signals").stop_announcing_if_store_is_lost()
        else:
            self._last_vote = SideWorld("signals").start_max([self._was_signalled])
        return self._is_requested
