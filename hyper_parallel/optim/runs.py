"""Finds the tensors that lie side by side in a storage, so that one operation covers them all.

Note [Runs]
Shards get rebound and gradients are new at each step, so a plan holds numbers and never tensors.
A `Layout` says all that a run depends on, but not where the storages are, so it is the same from
step to step. A `Pattern` checks that it still is.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from operator import attrgetter, sub
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_parallel.torch_internals.tensors import without_view_tracking

_dtype, _device = attrgetter("dtype"), attrgetter("device")


class Layout(NamedTuple):
    """How a list of tensors lies in memory. Each field has an entry for each tensor."""

    storages: tuple[int, ...]
    """A storage goes by the index of its last tensor."""
    offsets: tuple[int, ...]
    numels: tuple[int, ...]
    contiguous: tuple[bool, ...]
    dtypes: tuple[torch.dtype, ...]
    devices: tuple[torch.device, ...]


class TensorRun(NamedTuple):
    """Indices of tensors, in the order in which they follow each other in memory."""

    members: tuple[int, ...]
    numel: int


def layout_of(tensors: Sequence[Tensor]) -> Layout:
    """Describe how these plain, dense tensors lie in their storages."""
    storages = list(map(Tensor.untyped_storage, tensors))
    last = dict(zip(storages, range(len(storages)), strict=True))
    names = tuple(map(last.__getitem__, storages))
    devices = {index: _device(tensors[index]) for index in last.values()}
    return Layout(
        names,
        tuple(map(Tensor.storage_offset, tensors)),  # type: ignore[arg-type]
        tuple(map(Tensor.numel, tensors)),
        tuple(map(Tensor.is_contiguous, tensors)),
        tuple(map(_dtype, tensors)),
        tuple(map(devices.__getitem__, names)),
    )


class Pattern:
    """Recognises a layout by the distances between addresses, which is cheaper than `layout_of`.

    Neighbours in different storages can fit. `views` raises a `RuntimeError` for those.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.layout = layout_of(tensors)
        firsts: dict[int, int] = {}
        self._anchors = [  # an empty tensor has no address
            firsts.setdefault(storage, index) if self.layout.numels[index] else index
            for index, storage in enumerate(self.layout.storages)
        ]
        self._distinct = list(dict.fromkeys(self._anchors))
        self._marks = self._marks_of(tensors)

    def _marks_of(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Numbers that are equal for two lists of tensors that lie alike."""
        addresses = list(map(Tensor.data_ptr, tensors))
        return [
            *map(sub, addresses, map(addresses.__getitem__, self._anchors)),
            *map(Tensor.numel, tensors),
            *map(Tensor.is_contiguous, tensors),
            *map(_dtype, tensors),
            *map(_device, map(tensors.__getitem__, self._distinct)),
        ]

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        """Whether `tensors` lie as those did from which this was made."""
        try:
            return len(tensors) == len(self._anchors) and self._marks == self._marks_of(tensors)
        except RuntimeError:  # a sparse tensor has no address either
            return False


def find_runs(
    layouts: Sequence[Layout], labels: Sequence[Hashable], grain: int = 1
) -> list[TensorRun]:
    """Runs of indices that share a label and are adjacent in every layout, without empty tensors.

    A run goes on only after a multiple of `grain` bytes of the first layout.
    """
    lead = layouts[0]
    by_storage = defaultdict(list)
    for index, numel in enumerate(lead.numels):
        if numel:
            by_storage[lead.storages[index]].append(index)

    def follows(before: int, after: int) -> bool:
        return (
            labels[before] == labels[after]
            and lead.numels[before] * lead.dtypes[before].itemsize % grain == 0
            and all(
                layout.storages[before] == layout.storages[after]
                and layout.offsets[before] + layout.numels[before] == layout.offsets[after]
                and layout.dtypes[before] == layout.dtypes[after]
                and layout.contiguous[before]
                and layout.contiguous[after]
                for layout in layouts
            )
        )

    runs: list[list[int]] = []
    for indices in by_storage.values():
        indices.sort(key=lead.offsets.__getitem__)
        for position, index in enumerate(indices):
            if position and follows(indices[position - 1], index):
                runs[-1].append(index)
            else:
                runs.append([index])
    return [TensorRun(tuple(run), sum(lead.numels[index] for index in run)) for run in runs]


def views(tensors: Sequence[Tensor], runs: Sequence[TensorRun]) -> list[Tensor]:
    """Each run as one tensor: a flat view, or the tensor itself if it is alone."""
    with without_view_tracking():
        return [
            tensors[run[0]].as_strided((numel,), (1,)) if len(run) > 1 else tensors[run[0]]
            for run, numel in runs
        ]
