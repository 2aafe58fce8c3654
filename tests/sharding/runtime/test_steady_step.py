"""What a steady step issues, in what order, and how much of it."""

import gc
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import hyper_parallel as hp
from hyper_parallel.comm import direct, order, pool
from hyper_parallel.torch_internals.tensors import CAN_SWAP_MEMORY
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Net, Twins, mesh_of, mlp, squares, use_transport
from tests.support.record import logged, units

STEADY_STEP = """
gather Net / wait for gather Net / gather blocks.0
wait for gather blocks.0 / gather blocks.1
wait for gather blocks.1 / gather blocks.2
wait for gather blocks.2
gather blocks.1
reduce-scatter blocks.2
wait for gather blocks.1 / gather blocks.0
wait for reduce-scatter blocks.2 / reduce-scatter blocks.1 / all-reduce blocks.2
wait for gather blocks.0
wait for reduce-scatter blocks.1 / reduce-scatter blocks.0 / all-reduce blocks.1
wait for reduce-scatter blocks.0 / reduce-scatter Net
wait for all-reduce blocks.2 / all-reduce blocks.0
wait for reduce-scatter Net / wait for all-reduce blocks.1 / all-reduce Net
wait for all-reduce blocks.0 / wait for all-reduce Net
"""


@on_ranks(4, devices=ALL_DEVICES)
def test_the_order_of_a_steady_step(device):
    twins = Twins().sharded(mesh_of(device, (2, 2))).train(steps=1)
    kind = hp.AllReduceParamGroup
    spying = mock.patch.object(kind, "issue", autospec=True, side_effect=kind.issue)
    with logged() as lines, spying as spy:
        squares(twins.model, 0, 0).backward()
    assert lines == STEADY_STEP.strip().replace("\n", " / ").split(" / ")
    buckets = [call.args[1] for call in spy.call_args_list]
    assert len(buckets) == 4
    assert all(bucket.data_ptr() % 512 == 0 == bucket.nbytes % 512 for bucket in buckets)
    gradient = twins.model.blocks[2][0].weight.grad.to_local()
    assert gradient.untyped_storage().data_ptr() == buckets[0].untyped_storage().data_ptr()


@on_ranks(2)
def test_explicit_prefetch_replaces_the_default():
    twins = Twins().sharded(mesh_of("cpu"))
    first, second, third = twins.model.blocks
    first.set_modules_to_forward_prefetch([second, third])
    third.set_modules_to_backward_prefetch([first, second])
    with logged() as lines:
        twins.train(steps=1)
    assert lines.index("gather blocks.2") < lines.index("wait for gather blocks.1")
    assert units(lines, "gather")[4:] == ["blocks.0", "blocks.1"]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op.__name__.split(".")[0], types, args))
        return op(*args, **(kwargs or {}))

    def named(self, *names):
        return [args for name, _, args in self.calls if name in names]


def steady_step(twins):
    twins.train(steps=2)
    through_the_dispatcher = mock.patch.object(direct, "connections_of", lambda group: group)
    with Operators() as operators, through_the_dispatcher:
        squares(twins.model, 0, 0).backward()
    return operators


@on_ranks(2)
def test_a_steady_step_on_gloo_moves_each_byte_once():
    use_transport("gloo")

    def block():
        return nn.Sequential(nn.Linear(DIM, 20000), nn.Tanh(), nn.Linear(20000, DIM))

    operators = steady_step(Twins(lambda: Net(block), tolerance=1e-3).sharded(mesh_of("cpu")))
    # A block has two large weights and one fused bucket; it is gathered twice and reduced once.
    # The last is gathered only once.
    assert len(operators.named("send")) == len(operators.named("recv_")) == 3 * (3 * 3 - 1) + 2
    assert not [name for name, *_ in operators.calls if "allgather" in name or "reduce_sc" in name]
    fused = [tensor for args in operators.named("_chunk_cat") for tensor in args[0]]
    copied_out = [args[0] for args in operators.named("split_with_sizes_copy")]
    assert len(copied_out) == 6 and max(t.numel() for t in fused + copied_out) < 2 * 20000
    assert not [name for name, types, _ in operators.calls if DTensor in types]
    assert not operators.named("_local_scalar_dense")


@on_ranks(2)
def test_gloo_sums_and_averages_in_one_pass():
    use_transport("gloo")
    operators = steady_step(Twins().sharded(mesh_of("cpu")))
    assert len(operators.named("addr_")) == 4  # a bucket for each unit
    assert not operators.named("add_", "mul_", "div_")


@on_ranks(2)
def test_our_operators_do_not_grow_with_the_parameters_of_a_unit():
    use_transport("gloo")
    ours = ("send", "recv_", "_chunk_cat", "split_with_sizes_copy", "_foreach_copy_", "empty")
    counts = [
        len(steady_step(Twins(make).sharded(mesh_of("cpu"))).named(*ours))
        for make in (Net, lambda: Net(lambda: nn.Sequential(*(mlp() for _ in range(5)))))
    ]
    assert counts[0] == counts[1] > 0


@on_ranks(2)
def test_like_parameters_share_a_spec_unless_their_groups_differ():
    def specs(mesh):
        model = Twins().sharded(mesh).model
        squares(model, 0, 0).backward()
        weights = [block[0].weight for block in model.blocks]
        return [tensor._spec for weight in weights for tensor in (weight, weight.grad)]

    meshes = [DeviceMesh.from_group(dist.new_group(), "cpu") for _ in range(2)]
    found = list(map(specs, meshes))
    for mesh, alike in zip(meshes, found, strict=True):
        assert all(spec is alike[0] and spec.mesh is mesh for spec in alike)


@on_ranks(2)
def test_a_steady_step_leaves_the_store_alone():
    twins = Twins().sharded(mesh_of("cpu"))
    sync = twins.model.set_requires_gradient_sync
    twins.train(steps=3, micro_batches=3, before_micro_batch=sync)
    with mock.patch.object(order.Order, "_depart") as depart:
        twins.train(steps=2, micro_batches=3, before_micro_batch=sync)
    assert depart.call_count == 0


@on_ranks(3)  # from three ranks, a reduction needs scratch too
def test_the_host_pool_is_bounded_and_spares_allocations():
    seen, allocate = [], torch._C.StorageBase.resize_
    for depth in 4, 12:
        twins = Twins(lambda depth=depth: Net(depth=depth)).sharded(mesh_of("cpu"))
        gc.collect()  # the last model's buffers, which empty the pool as they go
        twins.train()
        with mock.patch.object(torch.UntypedStorage, "resize_", create=True) as resize:
            torch.UntypedStorage.resize_ = lambda *args: resize(allocate(*args))
            twins.train(steps=1)
        seen.append((pool.HOST_POOL.idle_bytes, resize.call_count if CAN_SWAP_MEMORY else 0))
    assert seen[0] == seen[1]


@on_ranks(3)
def test_the_host_pool_holds_nothing_idle_when_the_activations_peak():
    twins, idle = Twins().sharded(mesh_of("cpu")).train(), []
    twins.model.head.register_forward_pre_hook(lambda *_: idle.append(pool.HOST_POOL.idle_bytes))
    assert pool.HOST_POOL.idle_bytes > 0 or not CAN_SWAP_MEMORY
    twins.train(steps=1)
    assert idle == [0]


@on_ranks(2)
def test_fusion_decides_the_messages():
    use_transport("gloo")
    for fusion, buckets in (True, 1), (False, 4):
        with mock.patch.object(direct.DirectTransport, "plan_gather", autospec=True) as plan_gather:
            plan_gather.return_value = list
            hp.fully_shard(mlp(), mesh_of("cpu"), comm_fusion=fusion).unshard()
        assert len(plan_gather.call_args.args[1]) == buckets


@on_ranks(2)
def test_profiler_ranges_name_the_module():
    twins = Twins().sharded(mesh_of("cpu"))
    with torch.profiler.profile() as profile:
        squares(twins.model, 0, 0).backward()
    names = {event.name for event in profile.events()}
    assert {"hyper_parallel::gather (blocks.1)", "hyper_parallel::reduce-scatter (Net)"} <= names
