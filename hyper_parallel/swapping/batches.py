"""Plans which parameters' state is on the device together. Arithmetic only."""

from collections.abc import Sequence
from typing import NamedTuple

# Vectorised kernels may round their scalar tail differently from their body. A cut at a multiple
# of this many elements leaves each element on the path that it takes in the whole tensor.
SPLIT_ALIGNMENT = 64


class StateSize(NamedTuple):
    """One parameter's swapped state. `bytes_per_element` sums its kinds; 0 if none is swapped."""

    numel: int
    bytes_per_element: int
    splittable: bool = False

    @property
    def nbytes(self) -> int:
        return self.numel * self.bytes_per_element


class ParamSlice(NamedTuple):
    """Elements `start` up to `stop` of the flattened parameter number `index`."""

    index: int  # type: ignore[assignment]  # hides tuple.index, which nothing needs here
    start: int
    stop: int


def plan_batches(sizes: Sequence[StateSize], swap_times: int) -> list[list[ParamSlice]]:
    """Divides the parameters, in order, into at most `swap_times` batches of about equal bytes.

    The largest batch sets the peak, so it is made as small as it can be. There are fewer batches
    only where more would not shrink it. Only a splittable parameter larger than an equal share is
    cut. Every parameter has a piece, even one with no bytes to swap: it still needs its update.
    """
    if swap_times < 1:
        raise ValueError(f"swap_times must be at least 1, got {swap_times}.")
    for size in sizes:
        if size.numel < 0 or size.bytes_per_element < 0:
            raise ValueError(f"A state's size cannot be negative, got {size}.")

    total = sum(size.nbytes for size in sizes)
    grains = [
        min(SPLIT_ALIGNMENT, size.numel)
        if size.splittable and size.nbytes * swap_times > total
        else size.numel
        for size in sizes
    ]
    largest_grain = max(
        (grain * size.bytes_per_element for grain, size in zip(grains, sizes, strict=True)),
        default=0,
    )
    share = -(-total // swap_times)
    low, high = max(share, largest_grain), share + largest_grain
    while low < high:
        capacity = (low + high) // 2
        if len(_fill(sizes, grains, capacity)) <= swap_times:
            high = capacity
        else:
            low = capacity + 1
    return _fill(sizes, grains, low)


def _fill(
    sizes: Sequence[StateSize], grains: Sequence[int], capacity: int
) -> list[list[ParamSlice]]:
    """Fills batches of `capacity` bytes in turn, cutting a parameter at multiples of its grain."""
    batches: list[list[ParamSlice]] = [[]]
    room = capacity
    for index, (size, grain) in enumerate(zip(sizes, grains, strict=True)):
        start = 0
        while (size.numel - start) * size.bytes_per_element > room:
            stop = start + room // size.bytes_per_element // grain * grain
            if stop > start:
                batches[-1].append(ParamSlice(index, start, stop))
            batches.append([])
            start, room = stop, capacity
        batches[-1].append(ParamSlice(index, start, size.numel))
        room -= (size.numel - start) * size.bytes_per_element
    return batches if sizes else []
