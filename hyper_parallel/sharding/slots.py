"""Copies between a whole tensor and the ranks' slots, for shards on a dimension but the first."""

import torch

from hyper_parallel.layout.splits import Split
from hyper_parallel.sharding.flat import Pairs


def matching_parts(whole: torch.Tensor, slots: torch.Tensor, split: Split) -> Pairs:
    """Views of `whole`, and of `slots` (a row a rank), that hold the same elements.

    There are at most two of each, whatever the world size: the whole shards, and a short one.
    """
    dim, count = split.dim, split.length // split.chunk
    even = whole.narrow(dim, 0, count * split.chunk).unflatten(dim, (count, split.chunk))
    of_whole = [even.movedim(dim, 0)]
    of_slots = [slots[:count].unflatten(1, split.local_shape(0))]
    if split.length % split.chunk:
        of_whole.append(whole.narrow(dim, *split.span(count)))
        of_slots.append(slots[count, : split.local_numel(count)].view(split.local_shape(count)))
    return of_whole, of_slots
