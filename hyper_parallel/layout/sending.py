"""How a reduce-scatter on a device is cut into launches, and the memory that it holds."""

from typing import NamedTuple

from hyper_parallel.layout.buckets import FlatLayout

OVERLAPPED_SHARE = 0.45
"""How much of a unit's gradients may exist beside the last unit's, held in the reduction's dtype.

At a half, the two together would reach FSDP2's peak. This leaves room for the flags and padding.
"""
LAUNCHES = 4
"""A large unit's inputs are let go of in this many parts, so a wait for one stalls no link."""
NARROW_LAUNCHES = 2
"""The narrow wire holds half the bytes, and is done in half the time, so fewer parts will do."""
MOST_CUTS = 16
"""Of a gradient as large as a model's head, so that only an eighth is widened at a time."""
LEAST_LAUNCH_BYTES = 32 << 20
"""At 150 GB/s this takes four times a collective's latency."""


class Sending(NamedTuple):
    """Sizes are in bytes. The defaults are the CPU's: one launch, which nothing waits for early."""

    held: tuple[int, ...]
    """Each launch's inputs, until the computation has waited for it."""
    launches: tuple[slice, ...] = (slice(0, None),)
    """The buckets of each."""
    narrow: bool = False
    """Gradients are exchanged in the dtype that they were made in, and summed on arrival."""
    wide_copies: int = 0
    """Of how many launches at once a side stream widens the large gradients, if it does."""
    cuts: int = 1
    """Each launch is sent in this many parts, where one gradient is most of the unit's."""
    passing: int = 0
    """The most that the side stream takes for itself."""
    room: float = 0
    """For the next unit's gradients, while all the launches are held."""
    slack: int = 0
    """What the last unit may still hold while this one is packed."""


def _launches(sizes: list[int], count: int) -> tuple[slice, ...]:
    target = max(sum(sizes) / count, LEAST_LAUNCH_BYTES)
    starts, size, rest = [0], 0, sum(sizes)
    for index, coming in enumerate(sizes):
        if size + coming > 1.25 * target and min(size, rest) >= target / 2:
            starts.append(index)
            size = 0
        size, rest = size + coming, rest - coming
    return tuple(map(slice, starts, [*starts[1:], None]))


def plan_sending(
    layout: FlatLayout, made: int, reduced: int, *, narrow: bool, is_last: bool
) -> Sending:
    """`made` and `reduced` are item sizes. No computation follows the reduction that `is_last`."""
    counts = [bucket.size * layout.world for bucket in layout.buckets]
    large = [n * bucket.in_place for n, bucket in zip(counts, layout.buckets, strict=True)]
    launches = _launches([n * reduced for n in counts], NARROW_LAUNCHES if narrow else LAUNCHES)
    total = sum(counts)
    widest = max(sum(large[part]) for part in launches)
    # The side streams' copies last beside all the inputs, so they must be a small part of them.
    cuts = 1
    if widest > total * 0.9 and made < reduced and not is_last:
        cuts = min(max(widest * reduced // LEAST_LAUNCH_BYTES, 1), MOST_CUTS)
    casts_beside = made < reduced and not (narrow or is_last) and 0 < widest <= cuts * total / 2
    copies = 2 if widest <= cuts * total * 0.3 else 1
    cuts = cuts if narrow or casts_beside else 1
    if narrow:
        sizes = [count * made for count in counts]
        passing = max(sum(sizes[part]) for part in launches) // cuts
    elif casts_beside:
        sizes = [n * (made if own else reduced) for n, own in zip(counts, large, strict=True)]
        passing = copies * widest * reduced // cuts
    else:
        sizes, passing = [count * reduced for count in counts], 0
    return Sending(
        tuple(sum(sizes[part]) for part in launches),
        launches,
        narrow,
        copies * casts_beside,
        cuts,
        passing,
        room=total * (reduced + OVERLAPPED_SHARE * made) - sum(sizes) - passing,
        slack=(sum(large) - max(large)) * made * is_last,
    )


def narrow_wire_wins(ranks: int, nodes: int) -> bool:
    """Across nodes of several devices, an all-to-all loads the network more than a ring does."""
    return nodes in (1, ranks)
