"""What has happened to one shard, so that a save can tell whether it needs it, and is whole."""

import weakref

from torch import Tensor

from hyper_parallel.sharding.params.step_log import steps


class History:
    """Times are those of `steps.clock`, and -1 is never.

    What a script does to a shard before training begins, it will do again when it is restarted.
    Training begins with the first backward after the shard was made, or with a resume.
    """

    def __init__(self) -> None:
        self._made_at = next(steps.clock)
        self._aliases: weakref.WeakValueDictionary[int, Tensor] | None = None
        self.written_at = -1
        """The last write through a DTensor, even by one with a version of its own."""
        self.aliased_at = -1
        """The last `to_local()`. Writes through its result do not show."""
        self.has_changed = False
        """Whether it has trained, or was written or aliased in training."""
        self.is_rewritten = False
        """Whether it was written in training, since the last load."""

    def note_written(self, now: int) -> None:
        self.written_at = now
        self.note_set()
        if steps.last_ended is not None:
            steps.last_ended.writes[id(self)] += 1

    def note_set(self) -> None:
        """Note new values, which may have come with no write, as by `assign=True`."""
        if steps.backward_began > self._made_at:
            self.has_changed = self.is_rewritten = True

    def note_aliased(self, alias: Tensor) -> None:
        self.aliased_at = next(steps.clock)
        self.has_changed |= steps.backward_began > self._made_at
        if not self.has_changed:
            self._aliases = self._aliases or weakref.WeakValueDictionary()
            self._aliases[id(alias)] = alias

    def note_loaded(self) -> None:
        self.written_at, self.aliased_at, self.is_rewritten = -1, -1, False

    def note_resumed(self) -> None:
        self._made_at = -2  # before any backward, and before none

    def may_differ(self) -> bool:
        """Whether a restarted script might give it other values than it has."""
        return self.has_changed or bool(self._aliases)
