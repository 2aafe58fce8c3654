"""From a group's shards to its unsharded parameters, and back for in-place changes."""

import functools
from collections.abc import Sequence

import torch

from hyper_parallel.comm.pool import Buffer
from hyper_parallel.comm.ranks import tensor_digest
from hyper_parallel.comm.transport import Issue, Read, Transport
from hyper_parallel.device.streams import SideStream, Waitable, Work, streams_of
from hyper_parallel.diagnostics import traced
from hyper_parallel.layout import sending
from hyper_parallel.layout.buckets import PIECE_ALIGNMENT, Bucket, FlatLayout, round_up
from hyper_parallel.sharding.params.flat import Flat, Pairs, matching_parts, shards_in_wholes
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.torch_internals.dtensor import contiguous_strides, local_or_self
from hyper_parallel.torch_internals.tensors import copy_each, storage_id


class Gather:
    """Makes a group's unsharded parameters from its shards. This base class moves nothing.

    It serves where a rank's shard is the whole parameter, on the device, in the right dtype.
    """

    storage: int | None = None
    """Identifies the memory that `release` frees."""
    fills_ahead = False
    """Whether shards are copied in on another stream, while the link carries the last gather."""

    def __init__(self, params: Sequence[HSDPParamV2]) -> None:
        self._params = params
        self._source: Flat | None = None

    def is_planned_for(self, source: Flat) -> bool:
        return source is self._source

    def views_of(self, source: Flat | None) -> Sequence[torch.Tensor]:
        """The views of `source` that this object holds on to."""
        return ()

    def start(self, source: Flat, transport: Transport | None, stream: SideStream) -> Work | None:
        """Start gathering from the shards in `source`, and return any work to await.

        All ranks of `transport` must call it.
        """
        if source is not self._source:
            for param in self._params:
                param.set_unsharded(param.local)
            self._source = source
        return None

    def finish(self) -> None:
        """Complete the unsharded parameters, once what `start` returned has been awaited."""

    def keep_share(self, subgroup: Transport) -> None:
        """Keep a part of the gathered values, so that the next gather stays among `subgroup`."""

    def drop_share(self) -> None:
        pass

    def release(self, *, keep_storage: bool) -> None:
        """Free the temporary memory and, unless `keep_storage`, the unsharded parameters'."""

    def forget_source(self) -> None:
        """Hold no view of the shards, so that their memory can go."""
        self._source = None
        for param in self._params:
            if param.unsharded is not None:
                param.set_unsharded(param.local.new_empty(0))


class FlatGather(Gather):
    """Gathers plain tensors from a flat buffer of shards.

    Each rank writes its own piece of every bucket, and one exchange completes them in place.
    Every view is made once, so a gather loops over buckets, not parameters or ranks.
    """

    def __init__(
        self, params: Sequence[HSDPParamV2], layout: FlatLayout, dtype: torch.dtype
    ) -> None:
        super().__init__(params)
        mesh_info, world = params[0].mesh_info, layout.world
        multiple = world  # so that a subgroup of any size can share it
        if mesh_info.shards is not None and mesh_info.shards.wants_alignment:
            layout = layout.padded(dtype.itemsize)
            multiple *= max(PIECE_ALIGNMENT // dtype.itemsize, 1)
        self._layout, self._device = layout, mesh_info.device
        if_freed = (
            f"This tensor's memory has been freed: it is a view of {params[0].name} or a parameter "
            "beside it, whose unit has resharded. Clone what you keep of a parameter, and use "
            "set_unshard_in_backward(False) only where backward does not need the parameters."
        )
        numel = round_up(layout.unsharded_offsets[-1], multiple)
        self._unsharded = Buffer(numel, dtype, self._device, if_freed)
        self.storage = storage_id(self._unsharded.tensor)
        buckets = [bucket for bucket in layout.buckets if bucket.size]
        staged = sum(bucket.size + bucket.padding for bucket in buckets if not bucket.in_place)
        self._staged = Buffer(staged * world, dtype, self._device)
        self._receives_in_place = any(bucket.in_place for bucket in buckets)
        self._wholes = [
            self._unsharded.tensor.as_strided(split.shape, contiguous_strides(split.shape), offset)
            for split, offset in zip(layout.splits, layout.unsharded_offsets, strict=False)
        ]
        for param, whole in zip(params, self._wholes, strict=True):
            param.set_unsharded(whole)

        self._splits: list[tuple[torch.Tensor, list[int], list[torch.Tensor]]] = []
        self._permutes: Pairs = ([], [])
        self._outputs, own, used, spare = [], [], 0, 0
        for bucket in buckets:
            size = bucket.size * world
            if bucket.in_place:
                output = self._unsharded.tensor.narrow(
                    0, layout.unsharded_offsets[bucket.members[0]], size
                )
            else:
                output, used = self._staged.tensor.narrow(0, used, size), used + size
                spare += bucket.padding * world
                discard = self._staged.tensor[staged * world - spare :][: bucket.padding * world]
                self._plan_copy_out(bucket, output.view(world, -1), discard)
            self._outputs.append(output)
            own.append((bucket.start, output.view(world, -1)[mesh_info.shard_rank]))
        self._own = Flat(own)
        self._read: Read | None = None
        self._fill: Pairs = ([], [])
        self._transport: Transport | None = None
        self._exchange: Issue = list
        self._share: tuple[Transport, torch.Tensor] | None = None
        self._copy_out_due = False
        in_place = sum(bucket.size for bucket in buckets if bucket.in_place)
        is_large = in_place * world * dtype.itemsize >= sending.LEAST_LAUNCH_BYTES
        self.fills_ahead = is_large and world > 1 and self._device.type != "cpu"

    def _plan_copy_out(self, bucket: Bucket, rows: torch.Tensor, discard: torch.Tensor) -> None:
        """Make the views by which `finish` copies a fused bucket into its parameters.

        The padding is copied too, to `discard`: CUDA's one kernel takes only whole rows.
        """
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
                padded = self._unsharded.tensor.narrow(0, layout.unsharded_offsets[index], size)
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

    def views_of(self, source: Flat | None) -> Sequence[torch.Tensor]:
        return self._fill[1] if source is self._source else ()

    def start(self, source: Flat, transport: Transport | None, stream: SideStream) -> Work | None:
        if self._share is not None:
            return self._start_from_share(*self._share, stream)
        if source is not self._source:
            self._acquire_outputs()
            self._source, self._fill = source, self._own.overlap(source)
        if transport is not None and transport.blocks and self._read_peers(source, transport):
            self.release(keep_storage=True)
            return None
        self._acquire_outputs()
        if transport is not self._transport and transport is not None and self._outputs:
            self._transport, self._exchange = transport, transport.plan_gather(self._outputs)
        self._copy_out_due = True
        if not self.fills_ahead:
            return stream.run(self._fill_and_exchange, hold=source)
        filling = streams_of(self._device).fill.run(self._fill_own_pieces)
        stream.stream.wait_event(filling.event)
        return stream.run(self._exchange, hold=source)

    def _read_peers(self, source: Flat, transport: Transport) -> bool:
        """Copy, and cast, each rank's shards straight to their places. That needs no bucket."""
        if self._read is None:
            pair_up = functools.partial(shards_in_wholes, self._layout, self._unsharded.tensor)
            self._read = transport.plan_read(self._layout.numel, pair_up)
        self._unsharded.acquire()
        return bool(self._outputs) and self._read(source.segments[0][1])

    def _acquire_outputs(self) -> None:
        self._staged.acquire()
        if self._receives_in_place:
            self._unsharded.acquire()

    def _fill_and_exchange(self) -> Sequence[Waitable]:
        self._fill_own_pieces()
        return self._exchange()

    def _fill_own_pieces(self) -> None:
        """Copy this rank's shards into its piece of each bucket."""
        targets, sources = self._fill
        if sources and sources[0].device == self._device:
            return copy_each(targets, sources)
        with traced("upload", self._params[0]):
            for target, source in zip(targets, sources, strict=True):
                if source.dtype == target.dtype:
                    target.copy_(source, non_blocking=True)
                else:  # an upload is direct only between equal dtypes
                    target.copy_(source.to(self._device, non_blocking=True))

    def finish(self) -> None:
        if not self._copy_out_due:
            return
        self._unsharded.acquire()
        for rows, sizes, targets in self._splits:
            torch.split_with_sizes_copy(rows, sizes, 1, out=targets)
        if self._permutes[0]:
            copy_each(*self._permutes)
        self._copy_out_due = False
        self._staged.release()

    def keep_share(self, subgroup: Transport) -> None:
        share = self._unsharded.tensor.view(subgroup.size, -1)[subgroup.rank]
        self._share = (subgroup, share.clone()) if share.numel() else None

    def drop_share(self) -> None:
        self._share = None

    def _start_from_share(
        self, subgroup: Transport, share: torch.Tensor, stream: SideStream
    ) -> Work:
        """Start gathering from the parts that `keep_share` left on the ranks of `subgroup`."""
        self._share = None
        self._unsharded.acquire()
        self._unsharded.tensor.view(subgroup.size, -1)[subgroup.rank].copy_(share)
        return stream.run(subgroup.plan_gather([self._unsharded.tensor]))

    def release(self, *, keep_storage: bool) -> None:
        self._copy_out_due = False
        self._staged.release()
        if not keep_storage:
            self._unsharded.release()

    def forget_source(self) -> None:
        self._source, self._fill = None, ([], [])


def write_back(edited: Sequence[HSDPParamV2], *, check: bool) -> None:
    """Carry changes to unsharded parameters over to the shards, or resharding would lose them.

    With `check` it is collective, and raises unless all ranks made the same changes.
    """
    for param in edited:
        assert param.unsharded is not None
        whole = local_or_self(param.unsharded).detach()
        if whole.dtype != param.dtype and whole.itemsize <= param.dtype.itemsize:
            raise RuntimeError(
                f"{param.name} was changed in place while it was gathered in {whole.dtype}, which "
                f"would round its {param.dtype} shard. Change the shard, before the forward or "
                "after the backward, or put its module in a unit with no param_dtype."
            )
        if check:
            _check_all_agree(param, whole)
        part, local = param.own_part(whole).to(param.local.device), param.local
        # Elements that were left alone keep the precision that the unsharded form lacks.
        local.copy_(torch.where(part == local.to(part.dtype), local, part.to(local.dtype)))
        param.history.has_changed = True


def _check_all_agree(param: HSDPParamV2, whole: torch.Tensor) -> None:
    param.mesh_info.order.announce(f"changes {param.name} in place")
    if param.mesh_info.ranks.compare([str(tensor_digest(whole))]) is not None:
        raise RuntimeError(
            f"{param.name} was changed in place while it was gathered, and differently on "
            "different ranks, as nn.Embedding's max_norm does. Make the change on the sharded "
            "parameter between steps, or keep the tensor as a buffer."
        )
