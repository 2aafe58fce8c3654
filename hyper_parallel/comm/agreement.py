"""Agreement between ranks: an error on any is an error on all, and so is a difference."""

import hashlib
import io
import pickle
import traceback
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.groups import gather_objects, max_over
from hyper_parallel.comm.order import announce_call
from hyper_parallel.comm.regions import coordinates_of

Groups = Sequence[dist.ProcessGroup | None]


def this_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@dataclass(frozen=True)
class RankSet:
    """The global ranks that make a call together, and process groups that connect them all."""

    ranks: Sequence[int]
    groups: Groups

    def announce(self, action: str) -> "RankSet":
        """Call first in anything collective. See `announce_call`."""
        announce_call(action, self.groups)
        return self

    @property
    def exchange(self) -> "Exchange":
        return Exchange(this_rank(), self.ranks, lambda numbers: max_over(numbers, self.groups))

    @staticmethod
    def world() -> "RankSet":
        return RankSet(range(world_size()), [None] if world_size() > 1 else [])

    @staticmethod
    def holding(tensors: Iterable[torch.Tensor], if_plain: "RankSet | None" = None) -> "RankSet":
        """The ranks over which `tensors` are spread. If all are plain, by default this one."""
        meshes = dict.fromkeys(t.device_mesh for t in tensors if isinstance(t, DTensor))
        if not meshes:
            return if_plain or RankSet([this_rank()], [])
        ranks = {rank for mesh in meshes for rank in coordinates_of(mesh)}
        for mesh in meshes:
            if mesh.size() == len(ranks) < world_size() and this_rank() in ranks:
                return RankSet(sorted(ranks), mesh.get_all_groups())
        return RankSet.world()


@contextmanager
def raise_on_all_ranks(groups: Groups = (None,)) -> Iterator[None]:
    """If the body raises on any rank, all raise the lowest such rank's error, which names it.

    `groups` has one process group for each dimension of a mesh; the default is the world. The body
    must hold no collective that a failing rank would skip. It costs one small all-reduce a group.
    """
    if not dist.is_initialized() or all(dist.get_world_size(group) == 1 for group in groups):
        yield
        return
    mine: Exception | None = None
    try:
        yield
    except Exception as error:
        mine = error
    if max_over([mine is not None], groups)[0]:
        failure = None if mine is None else Failure.of(mine, this_rank())
        _raise_first(gather_objects(failure, groups), Failure.error, mine)


class Team(NamedTuple):
    """The global ranks that have one value, in order."""

    value: Any
    ranks: Sequence[int]


@dataclass(frozen=True)
class Exchange:
    """Shares values among ranks, at a cost that grows with how many different ones there are.

    It talks only through `highest`, so a thread may use it even after the default group is gone.
    """

    rank: int
    ranks: Sequence[int]
    highest: Callable[[Sequence[int]], list[int]]
    """From each rank's numbers to the maximum of each."""

    def each(self, numbers: Sequence[int]) -> list[int]:
        """Every rank's few numbers, one rank after another. None may be negative."""
        before = self.ranks.index(self.rank) * len(numbers)
        after = (len(self.ranks) - 1) * len(numbers) - before
        return self.highest([0] * before + [*numbers] + [0] * after)

    def distinct(self, mine: Any) -> list[Team]:
        """The different values that the ranks have, by their first rank. Each travels once."""
        if len(self.ranks) == 1:
            return [Team(mine, self.ranks)]
        pickler = pickle.Pickler(stream := io.BytesIO())
        pickler.fast = True  # equal values give equal bytes, whichever objects they share
        pickler.dump(mine)
        payload = stream.getvalue()
        digest = _digest(payload)
        if self.highest([digest, -digest]) == [digest, -digest]:
            return [Team(mine, self.ranks)]
        words = array("q", payload + bytes(-len(payload) % 8))
        numbers = self.each([digest, len(words)])
        teams: dict[tuple[int, int], list[int]] = {}
        for rank, *key in zip(self.ranks, numbers[::2], numbers[1::2], strict=True):
            teams.setdefault((key[0], key[1]), []).append(rank)
        slots: list[int] = []
        for (_, length), ranks in teams.items():
            slots += words if ranks[0] == self.rank else [-1 << 63] * length
        joined = io.BytesIO(array("q", self.highest(slots)).tobytes())
        return [
            Team(pickle.loads(joined.read(8 * length)), ranks)
            for (_, length), ranks in teams.items()
        ]

    def run(
        self,
        action: Callable[[], Any],
        as_error: Callable[["Failure"], Exception] | None = None,
    ) -> list[Team]:
        """The distinct results of `action`. If it raises on any rank, all raise the lowest's."""
        result = failure = cause = None
        try:
            result = action()
        except Exception as error:
            if as_error is None and len(self.ranks) == 1:
                raise
            traceback.clear_frames(error.__traceback__)  # a kept error must not keep their tensors
            failure, cause = Failure.of(error, 0), error  # without its rank, it travels once
        teams = self.distinct((result, failure))
        failures = (replace(t.value[1], rank=t.ranks[0]) for t in teams if t.value[1] is not None)
        _raise_first(failures, as_error or Failure.error, cause)
        return [Team(team.value[0], team.ranks) for team in teams]


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:7], "little")


@dataclass(frozen=True)
class Failure:
    """One rank's error, in a form that always survives pickling."""

    rank: int
    name: str
    """Of the error's own class."""
    kind: type[Exception]
    """That class, or its nearest base that another rank can make."""
    text: str
    errno: int | None

    @staticmethod
    def of(error: Exception, rank: int) -> "Failure":
        kind = next(kind for kind in type(error).__mro__ if _travels(kind))
        errno = error.errno if isinstance(error, OSError) else None
        return Failure(rank, type(error).__name__, kind, str(error), errno)

    def error(self) -> Exception:
        text = self.text if self.kind.__name__ == self.name else f"{self.name}: {self.text}"
        # An error that an inner block has shared already names its rank.
        named = text.lstrip("'\"").startswith("On rank ")
        return self.kind(text if named else f"On rank {self.rank}: {text}")


def _raise_first(
    failures: Iterable[Failure | None],
    as_error: Callable[[Failure], Exception],
    cause: Exception | None,
) -> None:
    first = min(filter(None, failures), key=lambda failure: failure.rank, default=None)
    if first is not None:
        error = as_error(first)
        if isinstance(error, OSError):
            error.errno = first.errno
        raise error from cause


def _travels(kind: type) -> bool:
    """Whether another rank can find this class, and make one from a message alone."""
    try:
        pickle.dumps(kind)
        return issubclass(kind, Exception) and "message" in str(kind("message"))
    except Exception:
        return False


class Problem(NamedTuple):
    rank: int
    text: str


class Difference(NamedTuple):
    """Two ranks, and the first fact in which they differ. `None` is the end of a list."""

    rank: int
    fact: str | None
    other_rank: int
    other_fact: str | None


def compare(
    facts: Sequence[str], groups: Groups, problem: str | None = None
) -> Problem | Difference | None:
    """The first rank's `problem` if any has one, or else a difference between the ranks' facts.

    All ranks call this, and get the same answer. If all is well, it is one all-reduce a group.
    """
    digest = _digest("\n".join(facts).encode(errors="backslashreplace"))
    highest, negated_lowest, failed = max_over([digest, -digest, problem is not None], groups)
    if not failed and highest == -negated_lowest:
        return None
    reports = gather_objects((this_rank(), [*facts, None], problem), groups)
    if failed:
        return next(Problem(rank, text) for rank, _, text in reports if text is not None)
    (first_rank, first, _), *others = reports
    rank, other, _ = next(report for report in others if report[1] != first)
    a, b = next(pair for pair in zip(first, other, strict=False) if pair[0] != pair[1])
    return Difference(first_rank, a, rank, b)


def check_same(facts: Sequence[str], groups: Groups, *, hint: str) -> None:
    """Raise on all ranks, naming the first difference, unless all list the same facts."""
    if isinstance(found := compare(facts, groups), Difference):
        raise ValueError(
            f"Rank {found.rank} has {found.fact or 'nothing more'} where rank {found.other_rank} "
            f"has {found.other_fact or 'nothing more'}. {hint}"
        )
