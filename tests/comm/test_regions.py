"""Boxes follow `torch.chunk`, in the order in which the mesh's dimensions cut."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Replicate, Shard

from hyper_parallel.comm.regions import region_at
from hyper_parallel.torch_internals.dtensor import shard_after


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    shape=st.lists(st.integers(0, 9), min_size=1, max_size=3),
    mesh_shape=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    data=st.data(),
)
def test_each_box_is_what_chunking_in_that_order_leaves(shape, mesh_shape, data):
    dims = [data.draw(st.sampled_from([None, *range(len(shape))])) for _ in mesh_shape]
    order = data.draw(st.permutations(range(len(mesh_shape))))
    placements = []
    for mesh_dim, dim in enumerate(dims):
        sooner = [d for d in order[: order.index(mesh_dim)] if d > mesh_dim and dims[d] == dim]
        parts = torch.Size(mesh_shape[d] for d in sooner).numel()
        placements.append(Replicate() if dim is None else shard_after(dim, parts))
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    for coordinate in itertools.product(*map(range, mesh_shape)):
        expected = whole
        for mesh_dim in (d for d in order if dims[d] is not None):
            dim = dims[mesh_dim]
            chunks = [*expected.chunk(mesh_shape[mesh_dim], dim), *[expected.narrow(dim, 0, 0)] * 4]
            expected = chunks[coordinate[mesh_dim]]
        assert torch.equal(region_at(shape, placements, mesh_shape, coordinate).of(whole), expected)


def test_fsdp_cuts_the_tensor_parallel_slice():
    boxes = [region_at([6], [shard_after(0, 2), Shard(0)], (2, 2), c) for c in ((0, 1), (1, 0))]
    assert [(box.offsets, box.sizes) for box in boxes] == [((3,), (2,)), ((2,), (1,))]
