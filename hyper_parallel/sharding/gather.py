"""From a group's shards to its whole parameters."""

from collections.abc import Sequence

import torch

from hyper_parallel.comm.pool import Buffer
from hyper_parallel.comm.transport import Issue, Transport
from hyper_parallel.device.lanes import InFlight, Lane, Waitable
from hyper_parallel.layout.buckets import PIECE_ALIGNMENT, Bucket, FlatLayout, round_up
from hyper_parallel.sharding.flat import Flat, Pairs
from hyper_parallel.sharding.param import HSDPParamV2
from hyper_parallel.sharding.slots import matching_parts
from hyper_parallel.torch_internals.dtensor import contiguous_strides
from hyper_parallel.torch_internals.tensors import copy_each, storage_id


class Gather:
    """What a group needs from any way of gathering. This one moves nothing.

    It serves where a rank's shard is the whole parameter, on the device, in the right dtype.
    """

    storage: int | None = None
    """Identifies the memory that `release` frees."""

    def __init__(self, params: Sequence[HSDPParamV2]) -> None:
        self._params = params
        self._source: Flat | None = None

    def is_planned_for(self, source: Flat) -> bool:
        return source is self._source

    def start(self, source: Flat, transport: Transport | None, lane: Lane) -> InFlight | None:
        if source is not self._source:
            self._source = source
            for param in self._params:
                param.set_full(param.local)
        return None

    def finish(self) -> None:
        """Called once what `start` returned has been awaited."""

    def keep_share(self, neighbours: Transport) -> None:
        """Keep a part of the gathered values, so that the next gather stays among `neighbours`."""

    def drop_share(self) -> None:
        pass

    def release(self) -> None:
        pass

    def forget_source(self) -> None:
        """Hold no view of the shards, so that their memory can go."""
        self._source = None
        for param in self._params:
            if param.leaf is not None:
                param.set_full(param.local.new_empty(0))


class FlatGather(Gather):
    """Each rank writes its own piece of every bucket, and one exchange completes them in place.

    Every view is made once, so a gather loops over buckets, not parameters or ranks.
    """

    def __init__(
        self, params: Sequence[HSDPParamV2], layout: FlatLayout, dtype: torch.dtype
    ) -> None:
        super().__init__(params)
        parallel, world = params[0].parallel, layout.world
        multiple = world  # so that any number of neighbours can share it
        if parallel.shards is not None and parallel.shards.wants_alignment:
            layout = layout.padded(dtype.itemsize)
            multiple *= max(PIECE_ALIGNMENT // dtype.itemsize, 1)
        self._layout, self._device = layout, parallel.device
        self._full = Buffer(round_up(layout.full_offsets[-1], multiple), dtype, self._device)
        self.storage = storage_id(self._full.tensor)
        buckets = [bucket for bucket in layout.buckets if bucket.size]
        staged = sum(bucket.size + bucket.padding for bucket in buckets if not bucket.in_place)
        self._staged = Buffer(staged * world, dtype, self._device)
        self._receives_in_place = any(bucket.in_place for bucket in buckets)
        self._wholes = [
            self._full.tensor.as_strided(split.shape, contiguous_strides(split.shape), offset)
            for split, offset in zip(layout.splits, layout.full_offsets, strict=False)
        ]
        for param, whole in zip(params, self._wholes, strict=True):
            param.set_full(whole)

        self._splits: list[tuple[torch.Tensor, list[int], list[torch.Tensor]]] = []
        self._permutes: Pairs = ([], [])
        self._outputs, own, used, spare = [], [], 0, 0
        for bucket in buckets:
            size = bucket.size * world
            if bucket.in_place:
                output = self._full.tensor.narrow(0, layout.full_offsets[bucket.members[0]], size)
            else:
                output, used = self._staged.tensor.narrow(0, used, size), used + size
                spare += bucket.padding * world
                discard = self._staged.tensor[staged * world - spare :][: bucket.padding * world]
                self._plan_copy_out(bucket, output.view(world, -1), discard)
            self._outputs.append(output)
            own.append((bucket.start, output.view(world, -1)[parallel.shard_rank]))
        self._own = Flat(own)
        self._fill: Pairs = ([], [])
        self._transport: Transport | None = None
        self._exchange: Issue = list
        self._share: tuple[Transport, torch.Tensor] | None = None
        self._copy_out_due = False

    def _plan_copy_out(self, bucket: Bucket, rows: torch.Tensor, discard: torch.Tensor) -> None:
        """The padding is copied too, to `discard`: CUDA's one kernel takes only whole rows."""
        layout = self._layout
        run: list[torch.Tensor] = []  # neighbours that one kernel can copy

        def close_run(stop: int) -> None:
            if run:
                sizes = [target.shape[1] for target in run]
                self._splits.append((rows[:, stop - sum(sizes) : stop], sizes, run.copy()))
                run.clear()

        for index in bucket.members:
            split, start = layout.splits[index], layout.offsets[index] - bucket.start
            if split.slot and split.in_rank_order:
                size = split.slot * layout.world
                padded = self._full.tensor.narrow(0, layout.full_offsets[index], size)
                run.append(padded.view(layout.world, -1))
            elif split.slot:
                close_run(start)
                slots = rows[:, start : start + split.slot]
                targets, sources = matching_parts(self._wholes[index], slots, split)
                self._permutes[0].extend(targets)
                self._permutes[1].extend(sources)
        if run and bucket.padding:
            run.append(discard.view(layout.world, -1))
        close_run(bucket.size)

    def start(self, source: Flat, transport: Transport | None, lane: Lane) -> InFlight:
        if self._share is not None:
            return self._start_from_share(*self._share, lane)
        self._staged.acquire()
        if self._receives_in_place:
            self._full.acquire()
        if source is not self._source:
            self._source, self._fill = source, self._own.overlap(source)
        if transport is not self._transport and transport is not None and self._outputs:
            self._transport, self._exchange = transport, transport.plan_gather(self._outputs)
        self._copy_out_due = True
        return lane.run(self._issue, hold=source)

    def _issue(self) -> Sequence[Waitable]:
        targets, sources = self._fill
        if sources and sources[0].device == self._device:
            copy_each(targets, sources)
            return self._exchange()
        for target, source in zip(targets, sources, strict=True):
            if source.dtype == target.dtype:
                target.copy_(source, non_blocking=True)
            else:  # an upload is direct only between equal dtypes
                target.copy_(source.to(self._device, non_blocking=True))
        return self._exchange()

    def finish(self) -> None:
        if not self._copy_out_due:
            return
        self._copy_out_due = False
        self._full.acquire()
        for rows, sizes, targets in self._splits:
            torch.split_with_sizes_copy(rows, sizes, 1, out=targets)
        if self._permutes[0]:
            copy_each(*self._permutes)
        self._staged.release()

    def keep_share(self, neighbours: Transport) -> None:
        share = self._full.tensor.view(neighbours.size, -1)[neighbours.rank]
        self._share = (neighbours, share.clone()) if share.numel() else None

    def drop_share(self) -> None:
        self._share = None

    def _start_from_share(self, neighbours: Transport, share: torch.Tensor, lane: Lane) -> InFlight:
        self._share = None
        self._full.acquire()
        self._full.tensor.view(neighbours.size, -1)[neighbours.rank].copy_(share)
        return lane.run(neighbours.plan_gather([self._full.tensor]))

    def release(self) -> None:
        self._copy_out_due = False
        self._staged.release()
        self._full.release()

    def forget_source(self) -> None:
        self._source, self._fill = None, ([], [])
