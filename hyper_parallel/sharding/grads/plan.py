"""How the gradients of a group's trainable parameters are laid out for a reduce-scatter."""

import functools
from collections.abc import Sequence

import torch

from hyper_parallel.comm.pool import Buffer
from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.pinned import HostLoan
from hyper_parallel.layout.buckets import PIECE_ALIGNMENT, Bucket, plan_layout
from hyper_parallel.layout.sending import Sending, plan_sending
from hyper_parallel.sharding.params.flat import matching_parts
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.torch_internals.autograd import accumulation_hooks, gradient_hooks
from hyper_parallel.torch_internals.tensors import copy_each, interleave_chunks

Gradients = list[torch.Tensor | None]


@functools.lru_cache(maxsize=16)
def _ones_on_host(rows: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.ones(rows, width, dtype=dtype, device=HOST)


class GradientPlan:
    """Packs a group's unsharded gradients into the inputs of a reduce-scatter.

    It depends on which parameters are trainable, never on which got a gradient.

    Note [Used flags]
    A missing gradient is sent as zeros, and the last bucket ends in a flag for each parameter,
    repeated for every destination. A flag that sums to zero says that no rank used the parameter,
    whose `grad` must then stay `None`. Only a rank that lacks a gradient has to read them.
    """

    def __init__(
        self,
        params: Sequence[HSDPParamV2],
        own_bucket: int | None,
        dtype: torch.dtype,
        frozen: Sequence[HSDPParamV2] = (),
    ) -> None:
        self.params, self.dtype = params, dtype
        self.sharded = [param.sharded_param for param in params]
        first = params[0]
        self._device, self._world = first.mesh_info.device, first.mesh_info.shard_count
        self.layout = plan_layout([p.split for p in params], self._world, own_bucket, flags=True)
        transport = first.mesh_info.shards
        self._aligned = transport is not None and transport.wants_alignment
        self.made_dtype = first.dtypes.compute
        if self._aligned:  # for either wire
            self.layout = self.layout.padded(min(dtype.itemsize, self.made_dtype.itemsize))
        rank = first.mesh_info.shard_rank
        self.unsent = {pad: self.layout.unsent(rank, padding_travels=pad) for pad in (False, True)}
        """What a reduce-scatter leaves unwritten, by whether its transport sends padding."""
        self.keeps_main_grad = first.policy.main_grad and first.dtype.is_floating_point
        self.grad_dtype = first.dtypes.grad
        self.specs = [param.spec(self.grad_dtype) for param in params]
        self.left_out = ", ".join(param.name for param in frozen)
        self._staged: dict[torch.dtype, tuple[Buffer, list[torch.Tensor]]] = {}
        self._scratch: Buffer | None = None
        self._sendings: dict[tuple[bool, bool], Sending] = {}

    def sending(self, *, narrow: bool, is_last: bool) -> Sending:
        """How the buckets are divided into launches, on the narrow wire or the plain one."""
        if (found := self._sendings.get((narrow, is_last))) is None:
            found = Sending((self.layout.numel * self._world * self.dtype.itemsize,))
            if self._device != HOST:
                sizes = self.made_dtype.itemsize, self.dtype.itemsize
                found = plan_sending(self.layout, *sizes, narrow=narrow, is_last=is_last)
            self._sendings[narrow, is_last] = found
        return found

    def is_current(self) -> bool:
        """False once a parameter has been replaced, as by `load_state_dict(assign=True)`."""
        return all(p.sharded_param is s for p, s in zip(self.params, self.sharded, strict=True))

    def has_user_hooks(self) -> bool:
        count = sum(map(len, filter(None, map(gradient_hooks, self.sharded))))  # one each is ours
        return count > len(self.sharded) or any(map(accumulation_hooks, self.sharded))

    def host_loan(self) -> HostLoan:
        """Host memory for the reduced gradients to arrive in."""
        pieces = self.layout.piece_bytes(self.grad_dtype.itemsize)
        return HostLoan(pieces, self.params[0].policy.pin_memory)

    def _dense(self, index: int, grads: Gradients, dtype: torch.dtype | None) -> torch.Tensor:
        """Take a gradient out of `grads`, so that it is freed as soon as it has been copied."""
        grad, grads[index] = grads[index], None
        if grad is None:
            shape = self.params[index].split.shape
            return torch.zeros(shape, dtype=dtype or self.made_dtype, device=self._device)
        return grad if dtype is None or grad.dtype == dtype else grad.to(dtype)

    def _flags(self, missing: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A row of flags for each destination: 0 for the gradients in `missing`, or else 1."""
        width = self.layout.numel - self.layout.flags_start  # with the padding, to save a kernel
        if not missing and self._device == HOST:
            return _ones_on_host(self._world, width, dtype)
        flags = torch.ones(self._world, width, dtype=dtype, device=self._device)
        for index in missing:  # an index tensor would have to be uploaded, which blocks the host
            flags[:, index].zero_()
        return flags

    def _as_rows(self, index: int, grad: torch.Tensor) -> torch.Tensor:
        """`grad` with a first dimension that falls into the ranks' slots."""
        split = self.params[index].split
        if self._world == 1:
            return grad.reshape(-1)
        slots = grad.new_zeros(self._world, split.slot)
        whole_parts, slot_parts = matching_parts(grad, slots, split)
        copy_each(slot_parts, whole_parts)
        return slots

    def fuse(
        self, bucket: Bucket, grads: Gradients, missing: Sequence[int], rows: torch.Tensor
    ) -> None:
        """Copy a bucket's gradients into `rows`, one for each destination."""
        dtypes = {grad.dtype for i in bucket.members if (grad := grads[i]) is not None}
        dtype = dtypes.pop() if len(dtypes) == 1 else rows.dtype
        splits, pieces = self.layout.splits, []
        for index in bucket.members:
            split, grad = splits[index], grads[index]
            if grad is None or grad.dtype is not dtype:
                grad = self._dense(index, grads, dtype)
            grads[index] = None
            if split.slot:
                pieces.append(grad if split.dim == 0 < grad.ndim else self._as_rows(index, grad))
        if bucket.stop == self.layout.numel:
            pieces.append(self._flags(missing, dtype))
        elif bucket.padding:
            pieces.append(pieces[0].new_zeros(self._world, bucket.padding))
        interleave_chunks(pieces, rows)

    def _staging(self, dtype: torch.dtype) -> list[torch.Tensor]:
        """Memory for each fused bucket, with a row for each destination, lent until `release`."""
        if dtype not in self._staged:
            sizes = [b.size * self._world for b in self.layout.buckets if not b.in_place]
            buffer = Buffer(sum(sizes), dtype, self._device)
            self._staged[dtype] = (
                buffer,
                [p.view(self._world, -1) for p in buffer.tensor.split(sizes)],
            )
        buffer, rows = self._staged[dtype]
        buffer.acquire()
        return rows

    def inputs(
        self, grads: Gradients, missing: Sequence[int], pad: bool, sending: Sending
    ) -> list[torch.Tensor]:
        """Each bucket's input. A large gradient is its own. Call `release` when they are sent."""
        dtype = self.made_dtype if sending.narrow else self.dtype
        inputs, staging = [], iter(self._staging(dtype))
        for bucket in self.layout.buckets:
            if bucket.in_place:
                whole = self._dense(
                    bucket.members[0], grads, None if sending.wide_copies else dtype
                )
                whole = whole.reshape(-1)
                if pad and (short := bucket.size * self._world - whole.numel()):
                    whole = torch.nn.functional.pad(whole, (0, short))
                elif self._aligned and whole.storage_offset() * whole.itemsize % PIECE_ALIGNMENT:
                    whole = whole.clone()  # a slice of a larger gradient, as `cat` leaves
            else:
                rows = next(staging)
                self.fuse(bucket, grads, missing, rows)
                whole = rows.view(-1)
            inputs.append(whole)
        return inputs

    def scratch(self, size: int) -> torch.Tensor:
        """A buffer of `size` elements, lent until `release`.

        The object lasts, because a deleted one empties the host pool.
        """
        if self._scratch is None:
            self._scratch = Buffer(size, self.dtype, self._device)
        self._scratch.acquire()
        return self._scratch.tensor

    def release(self) -> None:
        for buffer, _ in self._staged.values():
            buffer.release()
        if self._scratch is not None:
            self._scratch.release()
