"""Makes an error on any rank an error on all."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.groups import gather_objects, max_over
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
        reports = gather_objects(None if mine is None else _Report.of(mine), groups)
        raise min(filter(None, reports), key=lambda report: report.rank).error() from mine


@dataclass(frozen=True)
class _Report:
    """An error in a form that always survives pickling."""

    rank: int
    kind: type[Exception]
    message: str
    errno: int | None

    @staticmethod
    def of(error: Exception) -> "_Report":
        kind = next(kind for kind in type(error).__mro__ if _travels(kind))
        text = str(error) if kind is type(error) else f"{type(error).__name__}: {error}"
        errno = error.errno if isinstance(error, OSError) else None
        return _Report(dist.get_rank(), kind, text, errno)

    def error(self) -> Exception:
        # An error that an inner block has shared already names its rank.
        named = self.message.lstrip("'\"").startswith("On rank ")
        error = self.kind(self.message if named else f"On rank {self.rank}: {self.message}")
        if isinstance(error, OSError):
            error.errno = self.errno
        return error


def _travels(kind: type) -> bool:
    """Whether another rank can find this class, and make one from a message alone."""
    try:
        pickle.dumps(kind)
        return issubclass(kind, Exception) and "message" in str(kind("message"))
    except Exception:
        return False


def check_same(facts: Sequence[str], groups: Groups, *, hint: str) -> None:
    """Raise on all ranks, naming the first difference, unless all list the same facts."""
    digest = int.from_bytes(hashlib.sha256("\n".join(facts).encode()).digest()[:7], "little")
    highest, lowest = max_over([digest, -digest], groups)
    if highest == -lowest:
        return
    (first_rank, first), *others = gather_objects((this_rank(), [*facts, "nothing more"]), groups)
    rank, other = next(pair for pair in others if pair[1] != first)
    a, b = next(pair for pair in zip(first, other, strict=False) if pair[0] != pair[1])
    raise ValueError(f"Rank {first_rank} has {a} where rank {rank} has {b}. {hint}")
