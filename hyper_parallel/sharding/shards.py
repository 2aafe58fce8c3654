"""The memory that a group's shards live in."""

from collections.abc import Sequence
from operator import is_

import torch

from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.pinned import HostRun
from hyper_parallel.layout.buckets import FlatLayout
from hyper_parallel.sharding.flat import Flat
from hyper_parallel.sharding.param import HSDPParamV2
from hyper_parallel.torch_internals.dtensor import local_tensor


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
        self._sharded = [param.sharded_param for param in params]
        self._locals: list[torch.Tensor] = []
        self._addresses: list[int] = []

    def _where(self, tensors: list[torch.Tensor]) -> list[int]:
        return list(map(torch.Tensor.data_ptr, tensors)) if self.is_plain else []

    def untouched(self) -> bool:
        """The check of every step: the same local tensors, on the same memory."""
        now = list(map(local_tensor, self._sharded))
        return (
            self.flat is not None
            and all(map(is_, now, self._locals))
            and self._where(now) == self._addresses
        )

    def _remember(self) -> None:
        self._sharded = [param.sharded_param for param in self._params]
        self._locals = list(map(local_tensor, self._sharded))
        self._addresses = self._where(self._locals)

    def in_place(self) -> bool:
        """Whether the local tensors, though perhaps new objects, are still on the flat buffer."""
        now = [param.local for param in self._params]
        if self.flat is None or any(p.local.device != p.home for p in self._params):
            return False
        if not self.is_plain:
            return all(map(is_, now, self._locals))
        return self._where(now) == self._addresses and all(t.is_contiguous() for t in now)

    def pack(self) -> None:
        """Bring the shards together, unless they still are."""
        if any(param.local.device != param.home for param in self._params):
            self.flat, self._locals = None, []
            return
        if self.shared and not self.in_place():
            self.pinned = False
            self.move_into(Flat([(0, self._params[0].local.new_zeros(self._layout.numel))]))
        elif not self.in_place():
            self._use_in_place()
        self._remember()

    def _use_in_place(self) -> None:
        for param in self._params:
            if not param.local.is_contiguous():
                param.move_to(param.local.contiguous())
        offsets, params = self._layout.offsets, self._params
        self.flat = Flat([(offsets[i], params[i].local.view(-1)) for i in self._layout.order])

    def move_into(self, flat: Flat) -> None:
        for param, view in zip(self._params, flat.views(self._layout, self._params), strict=True):
            view.copy_(param.local)
        self.rebind_to(flat)

    def rebind_to(self, flat: Flat) -> None:
        """`flat` already holds the values."""
        for param, view in zip(self._params, flat.views(self._layout, self._params), strict=True):
            param.move_to(view.data)  # its own version counter, and no base to follow
        self.flat = flat
        self._remember()

    def leave_for(self, host: Flat | None) -> None:
        """`host` holds the values already. A tensor subclass has none, and moves itself."""
        if host is not None:
            self.rebind_to(host)
            return
        for param in self._params:
            param.move_to(param.local.to(HOST))
        self._use_in_place()

    def come_home(self) -> None:
        first, now = self._params[0], [param.local for param in self._params]
        if self.shared and self.flat is not None and self._where(now) == self._addresses:
            whole = torch.empty(self._layout.numel, dtype=first.dtype, device=first.home)
            home = Flat([(0, whole)])
            home.copy_from(self.flat, non_blocking=True)
            self.rebind_to(home)
            return
        for param in self._params:
            param.move_to(param.local.to(param.home, non_blocking=True))
        self.flat = None
        self.pack()

    def pinned_pieces(self) -> list[list[int]]:
        """The buffers to ask `allocate_host` for."""
        pieces = self._layout.piece_bytes(self._params[0].dtype.itemsize)
        if not self.is_plain:
            return []
        return [pieces] if self.shared else [[piece] for piece in pieces]

    def pin(self, buffers: Sequence[Sequence[HostRun]]) -> None:
        self.pinned = True
        if self.is_plain:
            runs = buffers[0]
            if not self.shared:
                runs = [HostRun(i, i + 1, run.storage) for i, (run,) in enumerate(buffers)]
            self.move_into(Flat.on_host(self._layout, runs, self._params[0].dtype))
