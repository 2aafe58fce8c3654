"""A set of ranks that make a call together, and the small exchanges by which they agree."""

import contextlib
import hashlib
import io
import os
import pickle
import secrets
import traceback
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.failures import Failure, raise_first
from hyper_parallel.comm.groups import carrier, is_fake, state_of
from hyper_parallel.comm.regions import coordinates_of
from hyper_parallel.device.discovery import HOST, rank_device
from hyper_parallel.torch_internals.distributed import all_gather_flat, default_store, timeout_of

_OBJECTION = 1 << 40
"""What an objection adds to a meeting's counter, whose lower part counts arrivals."""


def this_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


class NeverArrivedError(RuntimeError):
    """The other ranks did not come to a call in time."""


class SharedValue(NamedTuple):
    """A value, and the global ranks that have it, in order."""

    value: Any
    ranks: Sequence[int]


class Problem(NamedTuple):
    """What one rank has found wrong."""

    rank: int
    text: str


class Difference(NamedTuple):
    """Two ranks, and the first fact in which they differ. `None` is the end of a list."""

    rank: int
    fact: str | None
    other_rank: int
    other_fact: str | None


class RankSet:
    """The ranks that `groups` connect: one process group for each dimension of a grid.

    With no group it is this rank alone. Making one sends nothing, but all its ranks must call its
    methods together, unless one says otherwise. They work on any backend, and from any thread.
    """

    def __init__(
        self, groups: Iterable[dist.ProcessGroup] = (), mesh: DeviceMesh | None = None
    ) -> None:
        self.groups, self.mesh = list(groups), mesh
        self.is_world = False
        self.rank = this_rank()

    @staticmethod
    def world() -> "RankSet":
        world = RankSet([dist.group.WORLD] if dist.group.WORLD and world_size() > 1 else [])
        world.is_world, world.ranks = bool(world.groups), range(world_size())
        return world

    @staticmethod
    def of_mesh(mesh: DeviceMesh | None) -> "RankSet":
        """The ranks of `mesh`. Without one, as for a plain tensor, this rank alone."""
        return RankSet() if mesh is None else RankSet(mesh.get_all_groups(), mesh)

    @staticmethod
    def holding(tensors: Iterable[torch.Tensor], if_plain: "RankSet | None" = None) -> "RankSet":
        """The ranks over which `tensors` are spread. If all are plain, by default this one."""
        meshes = dict.fromkeys(t.device_mesh for t in tensors if isinstance(t, DTensor))
        if not meshes:
            return if_plain or RankSet()
        ranks = {rank for mesh in meshes for rank in coordinates_of(mesh)}
        for mesh in meshes:
            if mesh.size() == len(ranks) < world_size() and this_rank() in ranks:
                return RankSet.of_mesh(mesh)
        return RankSet.world()

    # What each rank knows by itself.

    @cached_property
    def ranks(self) -> Sequence[int]:
        """The global ranks, ascending. Several groups do not tell them without their mesh."""
        if self.mesh is not None:
            return sorted(coordinates_of(self.mesh))
        assert len(self.groups) <= 1
        return sorted(dist.get_process_group_ranks(self.groups[0])) if self.groups else [self.rank]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(group.size() for group in self.groups)

    @cached_property
    def coordinate(self) -> tuple[int, ...]:
        """This rank's place in each group."""
        return tuple(group.rank() for group in self.groups)

    @property
    def is_alone(self) -> bool:
        return all(size == 1 for size in self.shape)

    @property
    def is_fake(self) -> bool:
        return any(map(is_fake, self.groups))

    @property
    def device(self) -> torch.device:
        """This rank's device in the mesh. Without a mesh, where small messages travel."""
        return self.carrier(HOST) if self.mesh is None else rank_device(self.mesh.device_type)

    @property
    def timeout(self) -> timedelta:
        return timeout_of(self.groups[0], self.device)

    def carrier(self, device: torch.device) -> torch.device:
        """Where a tensor on `device` has to be for all the groups to carry it."""
        for group in self.groups:
            device = carrier(group, device)
        return device

    # Keeping in step with training. See Note [Agreeing on the order] in order.py.

    def announce(self, action: str, patience: float | None = None) -> "RankSet":
        """Begin a collective call, so that a rank which trains on instead is an error on all.

        With `patience`, it waits that many seconds for the others, and raises `NeverArrivedError`.
        """
        for order in _connected_orders():
            if order.is_within(self):
                if self.is_world:
                    order.add_group(self.groups[0])
                order.announce_call(action, patience)
        return self

    @contextlib.contextmanager
    def explaining_divergence(self) -> Iterator[None]:
        """If a watchdog ends a collective inside, raise its reason, not the backend's error."""
        try:
            yield
        except RuntimeError as error:
            for order in _connected_orders():
                order.raise_if_diverged(error)
            raise

    def roll_call(self, action: str, seconds: float) -> None:
        """Wait for the others outside any collective. Raises `NeverArrivedError` if it is vain."""
        if self.groups and not self.is_fake:
            self.announce(action, seconds)  # tells ranks that train on, after a first forward
            if self.meet("roll_call", seconds) is None:
                raise NeverArrivedError(f"Rank {self.rank} {action} alone.")

    def meet(self, topic: str, seconds: float, objects: bool = False) -> bool | None:
        """Whether any rank `objects`, or `None` unless all come in time. Any may call alone."""
        if not self.groups or self.is_fake:
            return objects
        store, size, mine = default_store(), len(self.ranks), 1 + objects * _OBJECTION
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives a restart
        key = f"hyper_parallel/{topic}/{attempt}/{hash(tuple(self.ranks))}"
        objections, arrivals = divmod(store.add(key, mine), _OBJECTION)
        meeting, arrived = divmod(arrivals - 1, size)
        if arrived == size - 1:
            store.add(key, -objections * _OBJECTION)
            store.set(f"{key}/{meeting}", str(objections))
        try:
            store.wait([f"{key}/{meeting}"], timedelta(seconds=seconds))
        except dist.DistError:
            with contextlib.suppress(dist.DistError):
                store.add(key, -mine)
            return None
        return int(store.get(f"{key}/{meeting}")) > 0

    # Exchanges.

    def new_store(self) -> dist.Store:
        """A part of the job's store that nobody has used, not even before a restart."""
        (nonce,) = self.max([secrets.randbits(62)])
        return dist.PrefixStore(f"hyper_parallel/{nonce}", default_store())

    def max(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over the ranks."""
        tensor = mine = torch.tensor(values, dtype=torch.int64, device=HOST)
        for group in self.groups:
            if not is_fake(group):
                tensor = tensor.to(carrier(group), non_blocking=tensor is mine)
                dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        return tensor.tolist()

    def gather_numbers(self, numbers: Sequence[int]) -> list[int]:
        """Every rank's few numbers, one rank after another. None may be negative."""
        before = self.ranks.index(self.rank) * len(numbers)
        after = (len(self.ranks) - 1) * len(numbers) - before
        return self.max([0] * before + [*numbers] + [0] * after)

    def gather_objects(self, mine: Any) -> list[Any]:
        """Every rank's object, in the order of the grid. Unlike torch's, it needs no NumPy."""
        objects = [mine]
        for group in reversed(self.groups):
            size = group.size()
            if is_fake(group):
                objects *= size
                continue
            payload = pickle.dumps(objects)
            (longest,) = RankSet([group]).max([len(payload)])
            # Unpickling stops at the end of the object, so the padding needs no length.
            sent = torch.frombuffer(bytearray(payload.ljust(longest)), dtype=torch.uint8)
            received = bytearray(size * longest)
            staged = sent.new_empty(len(received), device=carrier(group))
            all_gather_flat(staged, sent.to(staged.device, non_blocking=True), group=group)
            torch.frombuffer(received, dtype=torch.uint8).copy_(staged)
            pieces = (received[rank * longest : (rank + 1) * longest] for rank in range(size))
            objects = [item for piece in pieces for item in pickle.loads(piece)]
        return objects

    def distinct(self, mine: Any) -> list[SharedValue]:
        """The different values that the ranks have, by their first rank.

        Each travels once, so the cost grows with their number and hardly with that of the ranks.
        """
        if len(self.ranks) == 1:
            return [SharedValue(mine, self.ranks)]
        pickler = pickle.Pickler(stream := io.BytesIO())
        pickler.fast = True  # equal values give equal bytes, whichever objects they share
        pickler.dump(mine)
        payload = stream.getvalue()
        digest = _digest(payload)
        if self.max([digest, -digest]) == [digest, -digest]:
            return [SharedValue(mine, self.ranks)]
        words = array("q", payload + bytes(-len(payload) % 8))
        numbers = self.gather_numbers([digest, len(words)])
        holders: dict[tuple[int, int], list[int]] = {}
        for rank, *key in zip(self.ranks, numbers[::2], numbers[1::2], strict=True):
            holders.setdefault((key[0], key[1]), []).append(rank)
        slots: list[int] = []
        for (_, length), ranks in holders.items():
            slots += words if ranks[0] == self.rank else [-1 << 63] * length
        joined = io.BytesIO(array("q", self.max(slots)).tobytes())
        return [
            SharedValue(pickle.loads(joined.read(8 * length)), ranks)
            for (_, length), ranks in holders.items()
        ]

    # An error on any rank is an error on all, and so is a difference.

    def run(
        self, action: Callable[[], Any], as_error: Callable[[Failure], Exception] | None = None
    ) -> list[SharedValue]:
        """The distinct results of `action`. If it raises on any rank, all raise the lowest's."""
        result = failure = cause = None
        try:
            result = action()
        except Exception as error:
            if as_error is None and len(self.ranks) == 1:
                raise
            traceback.clear_frames(error.__traceback__)  # a kept error must not keep their tensors
            failure, cause = Failure.of(error, 0), error  # without its rank, it travels once
        found = self.distinct((result, failure))
        failures = (replace(failed, rank=ranks[0]) for (_, failed), ranks in found if failed)
        raise_first(failures, as_error or Failure.error, cause)
        return [SharedValue(value, ranks) for (value, _), ranks in found]

    @contextlib.contextmanager
    def raising_together(self, hint: str = "") -> Iterator[list[str]]:
        """If the body raises on any rank, all raise the lowest such rank's error, which names it.

        The body must hold no collective that a failing rank would skip. Facts that it adds to the
        list go through `check_same`, with `hint`. If all is well, it is one all-reduce a group.
        """
        facts: list[str] = []
        if self.is_alone:
            yield facts
            return
        mine: Exception | None = None
        try:
            yield facts
        except Exception as error:
            mine = error
        failed, differ = self._any_and_differ(mine is not None, facts)
        if failed:
            failure = None if mine is None else Failure.of(mine, self.rank)
            raise_first(self.gather_objects(failure), Failure.error, mine)
        if differ:
            self.check_same(facts, hint=hint)

    def _any_and_differ(self, flag: bool, facts: Sequence[str]) -> tuple[bool, bool]:
        """Whether any rank's `flag` is set, and whether their `facts` differ."""
        digest = _digest("\n".join(facts).encode(errors="backslashreplace"))
        highest, negated_lowest, is_set = self.max([digest, -digest, flag])
        return bool(is_set), highest != -negated_lowest

    def compare(
        self, facts: Sequence[str], problem: str | None = None
    ) -> Problem | Difference | None:
        """The first rank's `problem` if any has one, or else a difference between their facts.

        All get the same answer. If all is well, it is one all-reduce a group.
        """
        failed, differ = self._any_and_differ(problem is not None, facts)
        if not (failed or differ):
            return None
        reports = self.gather_objects((self.rank, [*facts, None], problem))
        if failed:
            return next(Problem(rank, text) for rank, _, text in reports if text is not None)
        (first_rank, first, _), *others = reports
        rank, other, _ = next(report for report in others if report[1] != first)
        a, b = next(pair for pair in zip(first, other, strict=False) if pair[0] != pair[1])
        return Difference(first_rank, a, rank, b)

    def check_same(self, facts: Sequence[str], *, hint: str) -> None:
        """Raise on all ranks, naming the first difference, unless all list the same facts."""
        if isinstance(found := self.compare(facts), Difference):
            raise ValueError(
                f"Rank {found.rank} has {found.fact or 'nothing more'} where rank "
                f"{found.other_rank} has {found.other_fact or 'nothing more'}. {hint}"
            )


class SideWorld(RankSet):
    """All ranks, on gloo connections that never meet training's and outlive the default group.

    Making the first for a `purpose` is collective. It has `max`, and what is built on that alone:
    `gather_numbers`, `distinct` and `run`.
    """

    def __init__(self, purpose: str) -> None:
        super().__init__()
        self.ranks = range(size := world_size())
        made = state_of(dist.group.WORLD).side_groups
        if size > 1 and purpose not in made:
            world = RankSet.world()
            store = world.new_store()
            with world.raising_together():
                gloo = dist.ProcessGroupGloo(store, self.rank, size, world.timeout)
            made[purpose] = gloo
        self._gloo = made.get(purpose)

    def stop_announcing_if_store_is_lost(self) -> None:
        """Let the ranks make a last save, though a signal has ended torchrun and so the store."""
        is_lost = True
        with contextlib.suppress(dist.DistError):
            default_store().add("hyper_parallel/alive", 0)
            is_lost = False
        if self.max([is_lost])[0]:
            state_of(dist.group.WORLD).connected_orders.clear()

    def start_max(self, values: Sequence[int]) -> Callable[[], list[int]]:
        """Start `max`, and return the call that waits for its result."""
        tensor, options = (
            torch.tensor(values, dtype=torch.int64, device=HOST),
            dist.AllreduceOptions(),
        )
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        work = None if self._gloo is None else self._gloo.allreduce([tensor], options)

        def result() -> list[int]:
            if work is not None:
                work.wait()
            return tensor.tolist()

        return result

    def max(self, values: Sequence[int]) -> list[int]:
        return self.start_max(values)()


def _connected_orders() -> list[Any]:
    references = state_of(dist.group.WORLD).connected_orders
    return [order for reference in references if (order := reference()) is not None]


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:7], "little")


def tensor_digest(tensor: torch.Tensor) -> int:
    """A number that is equal only for the same bits in the same order. It waits for the device."""
    digest, values = hashlib.sha256(), tensor.detach().to_dense().reshape(-1)
    for part in values.split(1 << 22) if values.numel() else ():
        torch.frombuffer(staged := bytearray(part.nbytes), dtype=part.dtype).copy_(part)
        digest.update(staged)
    return _digest(digest.digest())
