"""Tells torch about the device, its autocast rules and its backend."""

import contextlib
import functools
from datetime import timedelta

import torch
import torch.distributed as dist

from . import device_module
from .native import library

_AUTOCAST_OPS = ("addmm", "bmm", "linear", "matmul", "mm")

# A Library withdraws its kernels when it is collected.
_libraries = []


@functools.cache
def register():
    native = library()
    torch.utils.rename_privateuse1_backend("sim")
    native.sim_register()
    torch._register_device_module("sim", device_module)
    torch.utils.generate_methods_for_privateuse1_backend()
    _register_autocast()
    _register_backends()
    _add_coalescing()
    dist.ProcessGroupGloo.abort = _abort


def _register_autocast():
    every_op, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every_op.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _AUTOCAST_OPS:
        kernel = functools.partial(_run_in_low_precision, getattr(torch.ops.aten, name).default)
        aten.impl(name, kernel, "AutocastPrivateUse1")
    _libraries.extend([every_op, aten])


def _run_in_low_precision(op, *args, **kwargs):
    dtype = torch.get_autocast_dtype("sim")
    with torch.autocast("sim", enabled=False):
        return op(*(arg.to(dtype) if torch.is_tensor(arg) else arg for arg in args), **kwargs)


def _register_backends():
    # gloo only carries the bytes: csrc/collectives.h steps in before it sees a device tensor.
    dist.Backend.register_backend("simccl", _create_transport, devices=["sim"])

    # Importing it registers the fake backend, for a fixed list of devices.
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    dist.Backend.backend_capability["fake"].append("sim")


def _create_transport(store, rank, world_size, timeout):
    return dist.ProcessGroupGloo(store, rank, world_size, timeout)


def _abort(transport):
    """End every wait, as NCCL's does. gloo's does nothing, but a timeout closes its sockets."""
    for peer in set(range(transport.size())) - {transport.rank()}:
        with contextlib.suppress(RuntimeError):
            transport.recv([torch.empty(1)], peer, 0xAB0).wait(timedelta(milliseconds=1))


def _add_coalescing():
    """Supply `_coalescing_manager(device=...)` and batches of sends, which gloo lacks."""
    start, end = dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing

    def start_coalescing(group, device):
        if torch.device(device).type != "sim":
            return start(group, device)
        return torch.ops.simccl.start_coalescing()

    def end_coalescing(group, device):
        if torch.device(device).type != "sim":
            return end(group, device)
        return dist.Work.unbox(torch.ops.simccl.end_coalescing())

    def batch_isend_irecv(operations):
        if operations[0].tensor.device.type != "sim":
            return one_by_one(operations)
        torch.ops.simccl.start_coalescing()
        try:
            one_by_one(operations)
        finally:
            batch = dist.Work.unbox(torch.ops.simccl.end_coalescing())
        return [batch]

    one_by_one, dist.batch_isend_irecv = dist.batch_isend_irecv, batch_isend_irecv
    dist.ProcessGroup._start_coalescing = start_coalescing
    dist.ProcessGroup._end_coalescing = end_coalescing
