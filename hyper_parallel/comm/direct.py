"""Sends and receives straight into place, since gloo's own collectives copy internally.

They travel on gloo connections of our own, whose socket thread does not interrupt the computation.

Note [A patient socket thread]
gloo's socket thread spins while another thread holds a connection's lock. Where every core is
busy it is woken by the answer to a message, takes the core from the thread that is still posting
that message under the lock, and spins for a whole time slice. A thread under Linux's SCHED_BATCH
gets the same share of time but never takes a core by waking up; with a core to spare, it starts at
once. The user's groups keep their own threads and policy.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hyper_parallel.comm.groups import group_states, is_fake, state_of
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.transport import Issue, Tensors, Transport, as_real
from hyper_parallel.device.streams import Waitable
from hyper_parallel.torch_internals.distributed import all_gather_flat

Messages = Sequence[tuple[torch.Tensor, int]]
"""Each with the peer that it goes to or comes from."""

_GATHER_TAG, _REDUCE_TAG, _SMALL_TAG = 0x4850_0001, 0x4850_0002, 0x4850_0003


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Threads that are started inside run under SCHED_BATCH, which they inherit from this one."""
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(AttributeError, OSError):  # not Linux, or a sandbox says no
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def connect(group: dist.ProcessGroup) -> None:
    """Make our own connections between the group's ranks. Collective, the first time."""
    if (state := state_of(group)).gloo is None:
        ranks = RankSet([group])
        store = ranks.new_store()
        with _starting_batch_threads():
            state.gloo = dist.ProcessGroupGloo(store, group.rank(), group.size(), ranks.timeout)


def connections_of(group: dist.ProcessGroup) -> Any:
    """What to send on: ours if `connect` has made them, or else the group's."""
    return state_of(group).gloo or group


class _Exchange:
    """Messages on their way.

    gloo sends only once the receiver has said that it is ready, and that word travels in line with
    the data. So receives are posted first: behind a send, they would make the link half duplex.
    """

    def __init__(
        self, group: dist.ProcessGroup, tag: int, sends: Messages, receives: Messages
    ) -> None:
        link, self._posted = connections_of(group), state_of(group).posted
        self._requests: list[Any] = []
        self._unawaited = iter(self._requests)  # gloo would hang in a second wait for one
        self._posted[self] = None
        for post, messages in (link.recv, receives), (link.send, sends):
            for tensor, peer in messages:
                self._requests.append(post([tensor], peer, tag))

    def wait(self) -> None:
        try:
            for request in self._unawaited:
                request.wait()
        except RuntimeError:  # the connection is broken, so nothing more will arrive
            self._posted.pop(self, None)
            raise
        self._posted.pop(self, None)


def wait_for_posted() -> None:
    """Wait for every exchange in flight. After a failure, call it before any buffer is freed."""
    for exchange in [each for state in list(group_states.values()) for each in state.posted]:
        with contextlib.suppress(RuntimeError):  # its owner, or the next action, will tell
            exchange.wait()


class _Sums(NamedTuple):
    """Once an exchange is in, each total becomes `scale` times the sum of itself and its terms."""

    terms: Sequence[tuple[torch.Tensor, Tensors]]
    scale: float

    def wait(self) -> None:
        scale = self.scale
        for total, (first, *others) in self.terms:
            if scale == 1:
                total.add_(first)
            else:  # the one kernel that scales both its operands, which saves a pass over memory
                total[None].addr_(total.new_ones(1), first, beta=scale, alpha=scale)
            for term in others:
                total.add_(term, alpha=scale)


class DirectTransport(Transport):
    """For gloo on the CPU: each rank sends to every other, and receives straight into place."""

    needs_padding = wants_alignment = False

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        # Each rank starts with a different peer, so that none is everyone's first.
        self._peers = [(self.rank + step) % self.size for step in range(1, self.size)]

    def connect(self) -> None:
        connect(self.group)

    def plan_gather(self, outputs: Tensors) -> Issue:
        rows = [output.view(self.size, -1).unbind() for output in outputs]
        sends = [(row[self.rank], peer) for row in rows for peer in self._peers]
        receives = [(row[peer], peer) for row in rows for peer in self._peers]
        return lambda: [_Exchange(self.group, _GATHER_TAG, sends, receives)]

    def averages(self, dtype: torch.dtype) -> bool:
        return dtype in (torch.float32, torch.float64)  # in 16 bits, the scale would be rounded

    def scratch_size(self, output_size: int) -> int:
        return (self.size - 2) * output_size

    def reduce_scatter(
        self, outputs: Tensors, inputs: Tensors, op: Any, scratch: torch.Tensor | None
    ) -> list[Waitable]:
        sends, receives, sums, used = [], [], [], 0
        for out, whole in zip(outputs, inputs, strict=True):
            chunks = whole.split(out.numel())
            sends += [(chunks[peer], peer) for peer in self._peers if peer < len(chunks)]
            if self.rank >= len(chunks):
                continue
            own = chunks[self.rank]
            count = own.numel()
            total = out if count == out.numel() else out[:count]
            receives.append((total, self._peers[0]))
            terms = [own]
            for peer in self._peers[1:]:
                assert scratch is not None
                term, used = scratch[used : used + count], used + count
                receives.append((term, peer))
                terms.append(term)
            sums.append((total, terms))
        scale = 1 / self.size if op == dist.ReduceOp.AVG else 1
        return [_Exchange(self.group, _REDUCE_TAG, sends, receives), _Sums(sums, scale)]

    def all_reduce(self, tensor: torch.Tensor) -> list[Waitable]:
        return [connections_of(self.group).allreduce([as_real(tensor)])]


def gather_small(mine: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Every rank's tensor, stacked, with the least delay."""
    rank, size = group.rank(), group.size()
    everyone = mine.new_empty((size, *mine.shape))
    if is_fake(group):
        everyone.copy_(mine)
    elif mine.is_cpu and connections_of(group) is not group:
        # gloo's own collective would wake a worker thread, and wait to be woken by it.
        rows = everyone.copy_(mine).view(size, -1).unbind()
        peers = [peer for peer in range(size) if peer != rank]
        sends = [(rows[rank], peer) for peer in peers]
        _Exchange(group, _SMALL_TAG, sends, [(rows[peer], peer) for peer in peers]).wait()
    else:
        all_gather_flat(everyone.view(-1).view(torch.uint8), mine.view(-1).view(torch.uint8), group)
    return everyone
