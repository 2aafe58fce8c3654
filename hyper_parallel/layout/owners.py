"""Which rank works on each whole tensor, and which tensors travel together."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

BUCKET_BYTES = 32 << 20
"""Of whole tensors on one owner. By this size a collective's latency no longer counts."""
_SMALLEST_BUCKET_BYTES = 1 << 20
_FEWEST_BUCKETS = 8  # a small model too needs several, to overlap them and to stage only a part


def cost_of(shape: Sequence[int]) -> int:
    """The work of a matrix times its own transpose, on which Muon and Shampoo spend their time."""
    return math.prod(shape) * (sorted(shape)[-2] if len(shape) > 1 else 1)


def choose_owners(
    costs: Sequence[int], kinds: Sequence[Hashable], ranks: int, known: Sequence[int | None]
) -> list[int]:
    """Give each tensor a rank: the costliest left goes to the one with the least work.

    It keeps the `known` owners. Tensors of different kinds share no bucket, so each kind is
    balanced by itself.
    """
    owners = list(known)
    totals = [0] * ranks
    loads: dict[Hashable, list[int]] = defaultdict(lambda: [0] * ranks)
    unowned: dict[Hashable, list[int]] = defaultdict(list)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        if (owner := known[index]) is None:
            unowned[kinds[index]].append(index)
        else:
            loads[kinds[index]][owner] += costs[index]
            totals[owner] += costs[index]
    for kind, indices in unowned.items():
        idlest = sorted(zip(loads[kind], totals, range(ranks), strict=True))
        for index in indices:
            load, _, rank = idlest[0]
            owners[index] = rank
            totals[rank] += costs[index]
            heapq.heapreplace(idlest, (load + costs[index], totals[rank], rank))
    return [owner for owner in owners if owner is not None]


def plan_buckets(
    costs: Sequence[int], nbytes: Sequence[int], owners: Sequence[int]
) -> list[list[int]]:
    """Each bucket's tensors. Owners wait for each other, so they take like tensors at like times.

    No owner has more in a bucket than `BUCKET_BYTES`, or than the bucket's largest tensor.
    """
    queues: dict[int, deque[int]] = defaultdict(deque)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        queues[owners[index]].append(index)
    share = sum(nbytes) // max(len(queues), 1)
    usual = min(max(share // _FEWEST_BUCKETS, _SMALLEST_BUCKET_BYTES), BUCKET_BYTES)
    buckets = []
    while waiting := [queue for queue in queues.values() if queue]:
        limit = max(usual, *(nbytes[queue[0]] for queue in waiting))
        bucket = []
        for queue in waiting:
            room = limit
            while queue and nbytes[queue[0]] <= room:
                room -= nbytes[queue[0]]
                bucket.append(queue.popleft())
        buckets.append(bucket)
    return buckets
