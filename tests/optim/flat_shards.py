"""Parameters laid out as `fully_shard` lays them out, with any placements, for optimizer tests."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from hyper_parallel.torch_internals.dtensor import local_or_self, make_spec, wrap


def piece(whole, mesh, placements):
    """This rank's part of a whole tensor."""
    for dim, placement in enumerate(placements or ()):
        if isinstance(placement, Shard):
            length = whole.shape[placement.dim]
            chunk = -(-length // mesh.size(dim))
            start = min(chunk * mesh.get_local_rank(dim), length)
            whole = whole.narrow(placement.dim, start, min(chunk, length - start))
    return whole


def packed(tensors, device, gap_every=3):
    """Copies of the tensors in one storage a dtype, last first, with NaN in a few gaps."""
    views = [None] * len(tensors)
    for dtype in {tensor.dtype for tensor in tensors}:
        size = sum(tensor.numel() + 16 for tensor in tensors if tensor.dtype == dtype)
        flat, start = torch.full((size,), torch.nan, dtype=dtype, device=device), 0
        for index, tensor in reversed(list(enumerate(tensors))):
            if tensor.dtype == dtype:
                views[index] = flat[start : start + tensor.numel()].view(tensor.shape).copy_(tensor)
                start += tensor.numel() + (16 if index % gap_every == 0 else 0)
    return views


class Shards:
    """A plain reference model's parameters, and their shards. A layout is (mesh, placements)."""

    def __init__(self, shapes, layouts, device, dtypes=None):
        self.random = torch.Generator().manual_seed(0)
        self.layouts, self.device = layouts, device
        dtypes = dtypes or [torch.float32] * len(shapes)
        wholes = [self._draw(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        self.reference = [torch.nn.Parameter(whole) for whole in wholes]
        self.params = [torch.nn.Parameter(shard) for shard in self._sharded(wholes)]

    def _draw(self, shape, dtype):
        return torch.randn(shape, generator=self.random).to(dtype)

    def _sharded(self, wholes):
        pieces = [piece(whole, *layout) for whole, layout in zip(wholes, self.layouts, strict=True)]
        return [
            local if mesh is None else wrap(local, make_spec(mesh, places, t.shape, t.dtype))
            for local, t, (mesh, places) in zip(
                packed(pieces, self.device), wholes, self.layouts, strict=True
            )
        ]

    def give_grads(self, missing=(), dtype=None):
        wholes = [self._draw(p.shape, dtype or p.dtype) for p in self.reference]
        for index, (whole, shard) in enumerate(zip(wholes, self._sharded(wholes), strict=True)):
            for param, grad in ((self.reference[index], whole), (self.params[index], shard)):
                param.grad_dtype = grad.dtype
                param.grad = None if index in missing else grad

    def assert_match(self, mine, wholes, **tolerance):
        for tensor, whole, layout in zip(mine, wholes, self.layouts, strict=True):
            if whole is None:
                assert tensor is None
            else:
                expected = piece(whole.detach(), *layout).cpu()
                torch.testing.assert_close(local_or_self(tensor).cpu(), expected, **tolerance)


def sharded(device, shapes, dtypes=None, local_device=None):
    """Shards on dimension 0 over all ranks. The last parameter is left plain."""
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    layouts = [(mesh, [Shard(0)] if shape else [Replicate()]) for shape in shapes[:-1]]
    return Shards(shapes, [*layouts, (None, None)], local_device or device, dtypes)


def assert_same_bits(mine, theirs):
    """Compares nested dicts and lists of tensors, wherever their local parts are."""
    if isinstance(theirs, dict):
        assert mine.keys() == theirs.keys()
        assert_same_bits([mine[key] for key in theirs], list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(mine, theirs, strict=True):
            assert_same_bits(*pair)
    elif isinstance(theirs, torch.Tensor):
        assert isinstance(mine, DTensor) == isinstance(theirs, DTensor)
        assert getattr(mine, "placements", None) == getattr(theirs, "placements", None)
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        local = (local_or_self(tensor).detach().cpu() for tensor in (mine, theirs))
        torch.testing.assert_close(*local, rtol=0, atol=0)
    else:
        assert mine == theirs


def step_all(*pairs, missing=(), dtype=None):
    """Give each (shards, optimizer) pair its next gradients, and step."""
    for shards, optimizer in pairs:
        shards.give_grads(missing, dtype)
        optimizer.step()
        optimizer.zero_grad()
