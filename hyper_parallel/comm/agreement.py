"""Agreement between ranks: an error on any is an error on all, and so is a difference."""

import hashlib
import pickle
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.groups import gather_objects, max_over
from hyper_parallel.comm.order import announce_call
from hyper_parallel.comm.regions import coordinates_of

Groups = Sequence[dist.ProcessGroup | None]
Gather = Callable[[Any], list[Any]]
"""From this rank's object to every rank's."""

T = TypeVar("T")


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


def run_on_all_ranks(
    action: Callable[[], T], gather: Gather, rank: int, as_error: Callable[["Failure"], Exception]
) -> list[T]:
    """Every rank's result of `action`. If it raises on any, all raise the lowest rank's failure.

    It talks only through `gather`, so a thread may call it even after the default group is gone.
    """
    result = failure = cause = None
    try:
        result = action()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # a kept error must not keep their tensors
        failure, cause = Failure.of(error, rank), error
    outcomes = gather((result, failure))
    _raise_first([failure for _, failure in outcomes], as_error, cause)
    return [result for result, _ in outcomes]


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
    digest = int.from_bytes(hashlib.sha256("\n".join(facts).encode()).digest()[:7], "little")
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
