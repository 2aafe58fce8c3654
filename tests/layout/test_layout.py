"""Each element is owned once, and round trips are exact, for any shapes and world size."""

from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel.comm.transport import Transport
from hyper_parallel.device.streams import SideStream
from hyper_parallel.layout.buckets import plan_layout
from hyper_parallel.layout.pinning import pack
from hyper_parallel.layout.sending import Sending
from hyper_parallel.layout.splits import Split
from hyper_parallel.sharding.all_gather.gather import FlatGather
from hyper_parallel.sharding.grads.plan import GradientPlan
from hyper_parallel.sharding.params.flat import Flat

QUICK = settings(max_examples=120, derandomize=True, database=None, deadline=None)
CPU = torch.device("cpu")


@st.composite
def models(draw):
    world = draw(st.integers(1, 9))
    shapes = draw(
        st.lists(st.lists(st.integers(0, 11), min_size=1, max_size=3), min_size=1, max_size=5)
    )
    splits = [Split(tuple(s), draw(st.integers(0, len(s) - 1)), world) for s in shapes]
    return splits, world, draw(st.sampled_from([None, 0, 8, 40]))


def numbered(splits):
    wholes = torch.arange(1.0, sum(s.numel for s in splits) + 1).split([s.numel for s in splits])
    return [whole.view(split.shape) for whole, split in zip(wholes, splits, strict=True)]


def shard_of(whole, split, rank):
    return whole.narrow(split.dim, *split.span(rank))


def is_aligned(rows):
    return len(rows) == 1 or all(row.data_ptr() % 16 == row.nbytes % 16 == 0 for row in rows)


def stand_ins(splits, rank, aligned):
    mesh_info = SimpleNamespace(device=CPU, shard_rank=rank, shard_count=splits[0].world)
    mesh_info.shards = SimpleNamespace(wants_alignment=aligned) if splits[0].world > 1 else None
    shared = {"mesh_info": mesh_info, "dtype": torch.float32, "sharded_param": None}
    params = [SimpleNamespace(name="w", split=split, spec=id, **shared) for split in splits]
    for param in params:
        param.dtypes, param.policy = (
            SimpleNamespace(grad=torch.float32, compute=torch.float32),
            SimpleNamespace(main_grad=False),
        )
        param.set_unsharded = lambda full, param=param: setattr(param, "full", full)
    return params


@QUICK
@given(models())
def test_shards_follow_torch_chunk_and_own_each_element_once(model):
    splits, world, _ = model
    for whole, split in zip(numbered(splits), splits, strict=True):
        shards = [shard_of(whole, split, rank) for rank in range(world)]
        assert torch.equal(torch.cat(shards, split.dim), whole)
        assert all(map(torch.equal, shards, whole.chunk(world, split.dim)))
        assert [shard.shape for shard in shards] == [split.local_shape(r) for r in range(world)]
        assert max(shard.numel() for shard in shards) == split.slot


@QUICK
@given(models(), st.booleans())
def test_slots_never_overlap_and_each_lies_in_one_bucket(model, flags):
    splits = model[0]
    layout = plan_layout(*model, flags=flags)
    owners = torch.zeros(layout.numel)
    for bucket in layout.buckets:
        for index in bucket.members:
            start, stop = layout.offsets[index], layout.offsets[index] + splits[index].slot
            assert bucket.start <= start <= stop <= min(bucket.stop, layout.flags_start)
            owners[start:stop] += 1
    assert sorted(layout.order) == list(range(len(splits)))
    assert (owners <= 1).all() and owners.sum() == sum(split.slot for split in splits)
    assert layout.numel - layout.flags_start == flags * len(splits)


@QUICK
@given(models(), st.integers(0, 8), st.booleans())
def test_gathering_gives_back_the_whole(model, rank, aligned):
    splits, world, _ = model
    layout, wholes, rank = plan_layout(*model), numbered(splits), rank % world
    flats = torch.full((world, layout.numel), torch.nan)
    for whole, split, offset in zip(wholes, splits, layout.offsets, strict=True):
        for each in range(world):
            shard = shard_of(whole, split, each).flatten()
            flats[each, offset : offset + len(shard)] = shard

    class Peers(Transport):
        def __init__(self):
            pass

        def plan_gather(self, outputs):
            def receive():
                others = [each for each in range(world) if each != rank]
                for output, b in zip(outputs, (b for b in layout.buckets if b.size), strict=True):
                    rows = output.view(world, -1)
                    rows[others, : b.size] = flats[others, b.start : b.stop]
                    assert is_aligned(rows) if aligned else rows.shape[1] == b.size

            return receive

    params = stand_ins(splits, rank, aligned)
    gather = FlatGather(params, layout, torch.float32)
    for _ in range(2):
        gather.start(Flat([(0, flats[rank])]), Peers(), SideStream(CPU)).wait()
        gather.finish()
        assert all(map(torch.equal, (param.full for param in params), wholes))
        gather.release(keep_storage=False)


@QUICK
@given(models(), st.sets(st.integers(0, 4)), st.booleans())
def test_each_destination_gets_its_shard_of_every_gradient_and_all_flags(model, lacking, aligned):
    splits, world, own_bucket = model
    plan = GradientPlan(stand_ins(splits, 0, aligned), own_bucket, torch.float32)
    wholes = numbered(splits)
    missing = sorted(index for index in lacking if index < len(splits))
    grads = [None if index in missing else whole for index, whole in enumerate(wholes)]
    received = torch.full((world, plan.layout.numel), torch.nan)
    if world == 1:
        plan.fuse(plan.layout.buckets[0], grads, missing, received)
    else:
        for bucket, sent in zip(
            plan.layout.buckets, plan.inputs(grads, missing, True, Sending(())), strict=True
        ):
            received[:, bucket.start : bucket.stop] = sent.view(world, -1)
            assert not aligned or (is_aligned(sent.view(world, -1)) and bucket.start % 4 == 0)
    for rank, flat in enumerate(received):
        for index, (whole, split) in enumerate(zip(wholes, splits, strict=True)):
            want = shard_of(whole, split, rank).flatten() * (index not in missing)
            assert torch.equal(flat[plan.layout.offsets[index] :][: len(want)], want)
            assert flat[plan.layout.flags_start + index] == (index not in missing)


def test_a_large_gradient_is_copied_only_if_its_pieces_are_unaligned():
    splits = [Split(shape, 0, 2) for shape in ((4, 6), (4, 5))]
    for aligned, copied in (True, [False, True]), (False, [False, False]):
        plan, grads = (
            GradientPlan(stand_ins(splits, 0, aligned), 1, torch.float32),
            [torch.ones(split.shape) for split in splits],
        )
        sent = plan.inputs(list(grads), [], True, Sending(()))
        assert [a.data_ptr() != b.data_ptr() for a, b in zip(grads, sent, strict=False)] == copied


@QUICK
@given(st.lists(st.lists(st.integers(0, 5000), max_size=6), max_size=6))
def test_pinned_runs_hold_each_piece_once_and_never_overlap(buffers):
    packing = pack(buffers)
    assert all(size & (size - 1) == 0 for size in packing.block_sizes)
    used = [torch.zeros(size) for size in packing.block_sizes]
    for pieces, runs in zip(buffers, packing.runs, strict=True):
        assert [i for run in runs for i in range(run.first, run.stop)] == list(range(len(pieces)))
        for run in runs:
            assert run.nbytes == sum(pieces[run.first : run.stop]) and run.offset % 64 == 0
            used[run.block].narrow(0, run.offset, run.nbytes).add_(1)
    assert all(block.max() <= 1 for block in used)


@QUICK
@given(st.integers(64, 4096), st.integers(6, 40), st.integers(1, 16))
def test_pinning_a_transformer_wastes_under_a_tenth(width, depth, world):
    block = [n * width * 4 // world for n in (3 * width, width, 4 * width, 4 * width, 4, 3, 1, 1)]
    buffers = [block] * (2 * depth)  # shards and gradients
    assert sum(pack(buffers).block_sizes) < 1.1 * sum(map(sum, buffers))
