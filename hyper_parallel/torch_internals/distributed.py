"""Process groups and meshes."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

# torch 2.13 renamed the flat collectives, and warns at the old names.
all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_EARLIER_METHODS = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}

Pairs = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each an output and its input."""


class FlatCollective:
    """A group's all-gather of flat tensors or, with a `reduce_op`, its reduce-scatter.

    It calls the group itself. torch's functions check their arguments again at each call, and
    after an exception in `_coalescing_manager` the group queues every later collective.
    """

    def __init__(
        self, group: dist.ProcessGroup, reduce_op: Any = None, *, async_op: bool, coalesces: bool
    ) -> None:
        options: Any = AllgatherOptions()
        if reduce_op is not None:
            options = dist.ReduceScatterOptions()
            options.reduceOp = reduce_op
        options.asyncOp = self._async_op = async_op
        name = "all_gather_single" if reduce_op is None else "reduce_scatter_single"
        self._one, self._many = (
            getattr(group, each, None) or getattr(group, _EARLIER_METHODS[each])
            for each in (name, f"{name}_coalesced")
        )
        self._options, self._coalesces = options, coalesces

    def __call__(self, pairs: Pairs) -> list[Any]:
        """Launch it for each pair, together if it can. Returns the requests still to be awaited."""
        if self._coalesces and len(pairs) > 1:
            requests = [self._many(*map(list, zip(*pairs, strict=True)), self._options)]
        else:
            requests = [self._one(output, whole, self._options) for output, whole in pairs]
        if self._async_op:
            return requests
        for request in filter(None, requests):
            request.wait()
        return []


@contextlib.contextmanager
def one_launch(group: dist.ProcessGroup, device: torch.device) -> Iterator[None]:
    """The group's collectives inside share a launch, which the current stream waits for."""
    group._start_coalescing(device)
    try:
        yield
    finally:
        request = group._end_coalescing(device)
    if request is not None:
        request.wait()


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """The backend itself, from inside the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)


def is_debugged(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether it has that wrapper, which in torch 2.11 lacks the coalesced calls and `abort`."""
    try:
        return hasattr(group._get_backend(device), "wrapped_pg")
    except RuntimeError:  # it has no backend for this device, as its first collective will say
        return False


@contextlib.contextmanager
def aborting_together(backend: Any) -> Iterator[None]:
    """What torch puts around the aborts of all its groups. They happen even if this fails."""
    start = end = None
    if hasattr(backend, "_group_start"):
        start, end = backend._group_start, backend._group_end
    elif getattr(backend, "supports_coalescing", False):
        start, end = backend._start_coalescing, backend._end_coalescing
    with contextlib.suppress(RuntimeError), contextlib.ExitStack() as stack:
        if start is not None and end is not None:
            with contextlib.suppress(RuntimeError):
                start()
                stack.callback(end)
        yield


def has_context(device_type: str, index: int) -> bool:
    """Whether this process may have used that device. Only CUDA can say that it has not."""
    return device_type != "cuda" or vars(torch._C)["_cuda_hasPrimaryContext"](index)


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    try:
        return backend_of(group, device).options._timeout
    except (AttributeError, RuntimeError):  # a backend need not expose its options
        return dist.default_pg_timeout


def new_groups_split_the_world(parent: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether `new_group` would be collective over all ranks, as after `device_id=` on NCCL."""
    return (
        distributed_c10d._get_default_group().bound_device_id is not None
        and device.type != "cpu"
        and parent._get_backend(device).supports_splitting
    )


def concatenate_meshes(meshes: Sequence[DeviceMesh]) -> DeviceMesh:
    return DeviceMesh._concatenate(list(meshes))


def flatten_mesh(mesh: DeviceMesh, name: str) -> DeviceMesh:
    return mesh._flatten(name)


def is_destroyed(group: dist.ProcessGroup) -> bool:
    return group not in distributed_c10d._world.pg_map
