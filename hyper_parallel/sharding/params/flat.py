"""The flat buffers that shards live in."""

from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any, cast

import torch

from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.pinned import HostRun
from hyper_parallel.host.guards import guard, is_private, peek
from hyper_parallel.layout.buckets import FlatLayout
from hyper_parallel.layout.splits import Split
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.torch_internals.dtensor import contiguous_strides, local_slot, local_tensor

Pairs = tuple[list[torch.Tensor], list[torch.Tensor]]
_local_shape, _local_strides = attrgetter("local_shape"), attrgetter("local_strides")


class Flat:
    """A flat buffer, as segments that each have the offset at which they start.

    Segments are cut only between parameters. On a device there is one. Pinned memory may need
    several, and `comm_fusion_zero_copy=False` has one a parameter.
    """

    def __init__(self, segments: Sequence[tuple[int, torch.Tensor]]) -> None:
        self.segments = segments

    @classmethod
    def on_host(cls, layout: FlatLayout, runs: Sequence[HostRun], dtype: torch.dtype) -> "Flat":
        return cls([(layout.bounds[run.first], run.tensor(dtype)) for run in runs])

    def views(self, layout: FlatLayout, params: Sequence[HSDPParamV2]) -> list[torch.Tensor]:
        """Each parameter's shard, as a view of this buffer."""
        start, segment = self.segments[0]
        if len(self.segments) == 1 and start == segment.storage_offset():
            # As for each step's gradients, which are spared a loop in Python.
            shapes, strides = map(_local_shape, params), map(_local_strides, params)
            return list(map(segment.as_strided, shapes, strides, layout.offsets))
        found = []
        for param, offset in zip(params, layout.offsets, strict=True):
            start, segment = [each for each in self.segments if each[0] <= offset][-1]
            base = segment.storage_offset() - start
            found.append(segment.as_strided(param.local_shape, param.local_strides, base + offset))
        return found

    def overlap(self, other: "Flat") -> Pairs:
        """The parts of this buffer and of `other` that have the same offsets."""
        mine, theirs = [], []
        for start, segment in self.segments:
            for other_start, other_segment in other.segments:
                low = max(start, other_start)
                high = min(start + segment.numel(), other_start + other_segment.numel())
                if low < high:
                    mine.append(segment[low - start : high - start])
                    theirs.append(other_segment[low - other_start : high - other_start])
        return mine, theirs

    def copy_from(self, other: "Flat", *, non_blocking: bool = False) -> None:
        for target, source in zip(*self.overlap(other), strict=True):
            target.copy_(source, non_blocking=non_blocking)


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


@torch.inference_mode(False)
def shards_in_wholes(
    layout: FlatLayout, unsharded: torch.Tensor, flats: Sequence[torch.Tensor]
) -> Pairs:
    """Each shard's place in the gathered buffer, and the shard in its rank's flat buffer."""
    places, shards = [], []
    starts = zip(layout.splits, layout.offsets, layout.unsharded_offsets, strict=False)
    for split, offset, start in starts:
        whole = unsharded.as_strided(split.shape, contiguous_strides(split.shape), start)
        for rank, flat in enumerate(flats):
            if split.in_rank_order:  # with the padding, for which there is room
                places.append(unsharded.narrow(0, start + rank * split.slot, split.slot))
            else:
                places.append(whole.narrow(split.dim, *split.span(rank)))
            shards.append(flat.narrow(0, offset, places[-1].numel()).view_as(places[-1]))
    return places, shards


class Shards:
    """Keeps the parameters' local tensors views of one flat buffer, and notices when they leave."""

    def __init__(self, params: Sequence[HSDPParamV2], layout: FlatLayout, zero_copy: bool) -> None:
        self._params, self._layout = params, layout
        # A tensor subclass cannot be a view of a plain buffer.
        self.is_plain = all(type(param.local) is torch.Tensor for param in params)
        self.shared = zero_copy and self.is_plain
        self.flat: Flat | None = None
        """`None` while a parameter is on the meta device or on the wrong one."""
        self.pinned = False
        self.sharded = [param.sharded_param for param in params]
        self._seals: list[object] = []
        self._locals: list[torch.Tensor] = []
        self._is_scattered = self._packed_in_haste = False
        self._addresses: list[int] = []

    def _where(self, tensors: list[torch.Tensor]) -> list[int]:
        return list(map(torch.Tensor.data_ptr, tensors)) if self.is_plain else []

    def untouched(self) -> bool:
        """Whether the shards have the same local tensors as when packed, on the same memory."""
        # Looking past a guard is a call for each shard, so it comes last.
        ways = (map(look, cast(Any, self.sharded)) for look in (local_slot, peek))
        return (
            self.flat is not None
            and not self._packed_in_haste
            and (self.is_sealed() or any(all(map(is_, now, self._locals)) for now in ways))
            and self._where(self._locals) == self._addresses
        )

    def are_private(self, views: Sequence[torch.Tensor]) -> bool:
        """Whether nothing holds their memory but the parameters, this buffer and `views`."""
        if self.flat is None or not self.untouched():
            return False
        return is_private(self.sharded, 1, [*views, *(each for _, each in self.flat.segments)])

    def seal(self, views: Sequence[torch.Tensor] | None) -> None:
        """Make any later access to the shards show in `is_sealed`, or with `None` give that up.

        Every access takes a guard off, unless it goes through an alias that is out already. So the
        seal holds only if there is none but `views`. See Note [Guarded tensors].
        """
        self._seals = []
        if views is not None and self.are_private(views):
            for shard in self.sharded:
                guard(shard)  # type: ignore[arg-type]
            self._seals = list(map(local_slot, self.sharded))

    def is_sealed(self) -> bool:
        """Whether nothing can have written to the shards since `seal`."""
        if self._seals and not all(map(is_, map(local_slot, self.sharded), self._seals)):
            self._seals = []  # they hold the local tensors, as an alias would
        return bool(self._seals)

    def stay_in_place(self, earlier: "Shards") -> None:
        """Leave the shards on the memory of `earlier`, which aliases of the user's point to."""
        self.shared, self.pinned = False, earlier.pinned

    def _remember(self) -> None:
        self.sharded, self._seals = [param.sharded_param for param in self._params], []
        self._locals = list(map(local_tensor, self.sharded))
        self._addresses = self._where(self._locals)

    def in_place(self) -> bool:
        """Whether the local tensors, though perhaps new objects, are still on the flat buffer."""
        now = [param.local for param in self._params]
        if self.flat is None or any(p.local.device != p.storage_device for p in self._params):
            return False
        if not self.is_plain:
            return all(map(is_, now, self._locals))
        return self._where(now) == self._addresses and all(t.is_contiguous() for t in now)

    def pack(self) -> None:
        """Bring the shards together, unless they still are."""
        self._is_scattered = self._packed_in_haste = False
        if any(param.local.device != param.storage_device for param in self._params):
            self.flat, self._locals = None, []
            return
        if self.shared and not self.in_place():
            self.pinned = False
            self.move_into(Flat([(0, self._allocate())]))
        elif not self.in_place():
            self._use_in_place()
        self._remember()

    def _allocate(self) -> torch.Tensor:
        like, transport = self._params[0].local, self._params[0].mesh_info.shards
        if transport is None:
            return like.new_zeros(self._layout.numel)
        return transport.allocate_shards(like, self._layout.numel)

    def note_moved(self) -> None:
        """Note that a shard has left the buffer, so that the next gather packs first."""
        self._is_scattered = True

    def for_gather(self) -> tuple[Flat, list[torch.Tensor]]:
        """The buffer and the shards in it, even if one has moved since this forward began."""
        if self._is_scattered and len({param.local.dtype for param in self._params}) == 1:
            with torch.inference_mode(False), torch.no_grad():
                self.pack()
            self._packed_in_haste = True  # the next forward pins it again
        assert self.flat is not None
        return self.flat, self._locals

    def _use_in_place(self) -> None:
        """Take each shard's own memory for a segment of the buffer."""
        for param in self._params:
            if not param.local.is_contiguous():
                param.move_to(param.local.contiguous())
        offsets, params = self._layout.offsets, self._params
        self.flat = Flat([(offsets[i], params[i].local.view(-1)) for i in self._layout.order])

    def move_into(self, flat: Flat) -> None:
        """Copy the shards into `flat`, and make them views of it."""
        for param, view in zip(self._params, flat.views(self._layout, self._params), strict=True):
            view.copy_(param.local)
        self.rebind_to(flat)

    def rebind_to(self, flat: Flat) -> None:
        """Make the shards views of `flat`, which holds their values already."""
        for param, view in zip(self._params, flat.views(self._layout, self._params), strict=True):
            param.move_to(view.data)  # its own version counter, and no base to follow
        self.flat = flat
        self._remember()

    def offload_to(self, host: Flat | None) -> None:
        """Put the shards on `host`, which holds their values. A tensor subclass moves itself."""
        if host is not None:
            self.rebind_to(host)
            return
        for param in self._params:
            param.move_to(param.local.to(HOST))
        self._use_in_place()

    def onload(self) -> None:
        """Bring the shards back to their device, without waiting for the copies."""
        first, now = self._params[0], [param.local for param in self._params]
        if self.shared and self.flat is not None and self._where(now) == self._addresses:
            whole = torch.empty(self._layout.numel, dtype=first.dtype, device=first.storage_device)
            on_device = Flat([(0, whole)])
            on_device.copy_from(self.flat, non_blocking=True)
            self.rebind_to(on_device)
            return
        for param in self._params:
            param.move_to(param.local.to(param.storage_device, non_blocking=True))
        self.flat = None
        self.pack()

    def pinned_pieces(self) -> list[list[int]]:
        """The buffers to ask `allocate_host` for."""
        pieces = self._layout.piece_bytes(self._params[0].dtype.itemsize)
        if not self.is_plain:
            return []
        return [pieces] if self.shared else [[piece] for piece in pieces]

    def pin(self, buffers: Sequence[Sequence[HostRun]]) -> None:
        """Move the shards into the memory that was granted for `pinned_pieces`."""
        self.pinned = True
        if self.is_plain:
            runs = buffers[0]
            if not self.shared:
                runs = [HostRun(i, i + 1, run.storage) for i, (run,) in enumerate(buffers)]
            self.move_into(Flat.on_host(self._layout, runs, self._params[0].dtype))
