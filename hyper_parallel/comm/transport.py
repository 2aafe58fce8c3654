"""Gathering and summing flat buffers, in the way that suits each backend."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.comm.groups import backend_name
from hyper_parallel.device.capabilities import capabilities_of
from hyper_parallel.device.streams import Waitable
from hyper_parallel.torch_internals import distributed
from hyper_parallel.torch_internals.autograd import NO_CONTEXT

Tensors = Sequence[torch.Tensor]
Issue = Callable[[], Sequence[Waitable]]
PairUp = Callable[[Tensors], tuple[list[torch.Tensor], list[torch.Tensor]]]
"""From each rank's flat shards to the targets and sources of a gather's copies."""
Read = Callable[[torch.Tensor], bool]

_UNIVERSAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


def _on_wire(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in a dtype that every backend can move."""
    return tensor if tensor.dtype in _UNIVERSAL_DTYPES else tensor.view(torch.uint8)


class Transport:
    """The standard flat collectives. Calls return the requests that are still to be awaited."""

    needs_padding = True
    """Whether a reduce-scatter's input must be exactly `size` times as long as its output."""
    wants_alignment = True
    """Whether pieces should be padded. See `FlatLayout.padded`."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.capabilities = capabilities_of(backend_name(group, device.type), device.type)
        self._coalesces = self.capabilities.coalesces and not distributed.is_debugged(group, device)
        # On a device the stream is the asynchrony, and a call is complete in stream order.
        self._asynchronous = device.type == "cpu"
        self._collectives: dict[Any, distributed.FlatCollective] = {}

    def connect(self) -> None:
        """Make whatever connections it needs beyond the group's. Collective."""

    @property
    def blocks(self) -> bool:
        """Whether each call waits for the other ranks, and is complete when it returns."""
        return False

    def allocate_shards(self, like: torch.Tensor, numel: int) -> torch.Tensor:
        """A flat buffer of zeros, from which `plan_read` can read."""
        return like.new_zeros(numel)

    def plan_read(self, numel: int, pair_up: PairUp) -> Read:
        """A call that takes this rank's flat shards, and copies from every rank's.

        Where that cannot be done it returns `False` on all ranks, which then use `plan_gather`.
        """
        return lambda shards: False

    def _collective(self, op: Any = None) -> distributed.FlatCollective:
        """The all-gather, or the reduce-scatter with `op`."""
        if (found := self._collectives.get(op)) is None:
            found = self._collectives[op] = distributed.FlatCollective(
                self.group, op, async_op=self._asynchronous, coalesces=self._coalesces
            )
        return found

    def plan_gather(self, outputs: Tensors) -> Issue:
        """A call that completes `outputs`, once this rank has written its own piece of each."""
        pairs = [(whole, whole.view(self.size, -1)[self.rank]) for whole in map(_on_wire, outputs)]
        return functools.partial(self._collective(), pairs)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Tensors, op: Any, scratch: torch.Tensor | None
    ) -> list[Waitable]:
        pairs = [(as_real(out), as_real(whole)) for out, whole in zip(outputs, inputs, strict=True)]
        if pairs[0][0].dtype in self.capabilities.unreducible:
            self.exchange_and_sum(*zip(*pairs, strict=True))
            return []
        return self._collective(op)(pairs)

    def exchange_and_sum(self, outputs: Tensors, inputs: Tensors) -> None:
        """A reduce-scatter that sends the inputs as they are, and sums in the outputs' dtype.

        An input may be a strided matrix, with a row for each rank. The call is complete in the
        order of the current stream.
        """
        sizes = [whole.numel() for whole in inputs]
        arrived = inputs[0].new_empty(sum(sizes)).split(sizes)
        shares_launch = self._coalesces and len(inputs) > 1
        with distributed.one_launch(self.group, inputs[0].device) if shares_launch else NO_CONTEXT:
            for pieces, whole in zip(arrived, inputs, strict=True):
                if whole.is_contiguous():
                    flat = _on_wire(whole.view(-1))
                    dist.all_to_all_single(_on_wire(pieces), flat, group=self.group)
                else:
                    dist.all_to_all(list(pieces.view_as(whole)), list(whole), group=self.group)
        for output, pieces in zip(outputs, arrived, strict=True):
            torch.sum(pieces.view(self.size, -1), 0, dtype=output.dtype, out=output)

    def averages(self, dtype: torch.dtype) -> bool:
        """Whether `reduce_scatter` takes AVG, and divides before it sums."""
        return self.capabilities.averages

    def scratch_size(self, output_size: int) -> int:
        """The elements of scratch that `reduce_scatter` needs for outputs of this total size."""
        return 0

    def all_reduce(self, tensor: torch.Tensor) -> list[Waitable]:
        """Sums in place."""
        tensor = as_real(tensor)
        if tensor.dtype in self.capabilities.unreducible:
            pieces = tensor.new_empty(self.size * tensor.numel())
            distributed.all_gather_flat(
                pieces.view(torch.uint8), tensor.view(torch.uint8), self.group
            )
            torch.sum(pieces.view(self.size, -1), 0, out=tensor)
            return []
        request = dist.all_reduce(tensor, group=self.group, async_op=self._asynchronous)
        return [] if request is None else [request]


class CustomTransport(Transport):
    """A user's `AllGather` or `ReduceScatter`, on buffers from its own `allocate`."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, comm: Any) -> None:
        super().__init__(group, device)
        self._comm = comm

    def _like(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._comm.allocate(tensor.shape, dtype=tensor.dtype, device=tensor.device)

    def _call(
        self, out: torch.Tensor, staged: torch.Tensor, source: torch.Tensor, **op: Any
    ) -> None:
        self._comm(
            output_tensor=staged, input_tensor=source, group=self.group, async_op=False, **op
        )
        out.copy_(staged)

    def plan_gather(self, outputs: Tensors) -> Issue:
        def issue() -> list[Waitable]:
            for output in outputs:
                staged = self._like(output)
                own = staged.view(self.size, -1)[self.rank]
                self._call(output, staged, own.copy_(output.view(self.size, -1)[self.rank]))
            return []

        return issue

    def reduce_scatter(
        self, outputs: Tensors, inputs: Tensors, op: Any, scratch: torch.Tensor | None
    ) -> list[Waitable]:
        for out, whole in zip(outputs, inputs, strict=True):
            self._call(out, self._like(out), self._like(whole).copy_(whole), op=op)
        return []
