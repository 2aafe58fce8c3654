"""Sharded modules as the stages of torch's pipeline schedules."""

import collections
import functools
import inspect

import pytest
import torch
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from benchmarks.memory import peak_bytes
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks
from tests.sharding.interop.pipelines import SCHEDULES, Block, Pipeline, grid, mse, sharding
from tests.support.oracle import DIM
from tests.support.record import logged, no_races, units

SPLIT = "ScheduleInterleavedZeroBubble"
ONE_OF_EACH_KIND = ["Schedule1F1B", SPLIT]
BF16 = hp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def alone(device):
    """All stages on each rank, which is quicker, and still interleaves them."""
    return grid(device, (1, 2))


@on_ranks(4, devices=ALL_DEVICES)
def test_every_schedule_trains_and_evaluates_as_the_plain_model(device):
    assert len(SCHEDULES) >= 7
    mesh = grid(device)
    for name in SCHEDULES if device == "cpu" else ["Schedule1F1B", "ScheduleDualPipeV"]:
        pipeline = Pipeline(name, mesh, sharding(mesh["dp"], reshard_after_forward=False))
        with no_races(device):
            with torch.no_grad():
                pipeline.evaluate()
            assert all(isinstance(param, DTensor) for _, param, _ in pipeline.pairs())
            if torch.__version__ < "2.12":  # its stages cannot train if they began by evaluating
                pipeline.connect()
            pipeline.train(1)
            with logged() as lines:
                pipeline.train(1)
        count = 3 * len(pipeline.parts)
        assert len(units(lines, "gather")) == len(units(lines, "reduce-scatter")) == count, name
        assert all(hp.get_hsdp_state(part).is_shard for part in pipeline.parts)


@on_ranks(2)
def test_units_that_reshard_after_forward_and_an_evaluation_between_steps():
    mesh = alone("cpu")
    for name in "ScheduleGPipe", SPLIT:
        pipeline = Pipeline(name, mesh, sharding(mesh["dp"])).train(1)
        pipeline.evaluate()
        pipeline.train(1)


@on_ranks(2, devices=ALL_DEVICES)
def test_stages_that_the_schedule_reshards_in_the_middle_of_a_step(device):
    mesh = alone(device)
    shard = sharding(mesh["dp"], reshard_after_forward=False)
    pipeline = Pipeline(SPLIT, mesh, shard, per_rank=4, micro_batches=2).train(1)
    with no_races(device), logged() as lines:
        pipeline.backward()
    pipeline.check()
    actions = pipeline.schedule.pipeline_order_with_comms[0]
    counts = collections.Counter(action.computation_type.name for action in actions)
    assert len(units(lines, "gather")) == 3 * counts["UNSHARD"] > 3 * 4
    assert len(units(lines, "reduce-scatter")) == 3 * 4


def wrap_in_checkpoints(part):
    for key, layer in part.layers.items():
        part.layers[key] = checkpoint_wrapper(layer)


def checkpoint_around_units(part):
    def forward(x):
        for layer in part.layers.values():
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    part.forward = forward


def freeze_some(part):
    first, second, _ = part.layers.values()
    second.requires_grad_(False)
    first[0].bias.requires_grad_(False)


@on_ranks(2, devices=ALL_DEVICES)
def test_precision_offload_and_checkpointing(device):
    mesh, offload = alone(device), hp.CPUOffloadPolicy()
    for options in [
        {"mp_policy": BF16, "reshard_after_forward": False, "before": wrap_in_checkpoints},
        {"mp_policy": BF16, "offload_policy": offload, "before": checkpoint_around_units},
        {"offload_policy": offload, "before": wrap_in_checkpoints, "reshard_after_forward": True},
        {"before": checkpoint_around_units},
        {"before": freeze_some},
    ]:
        for name in ONE_OF_EACH_KIND:
            pipeline = Pipeline(name, mesh, sharding(mesh["dp"], **options), micro_batches=2)
            for _, got, want in pipeline.pairs():
                want.requires_grad_(got.requires_grad)
            with no_races(device):
                pipeline.train(tolerance=0.03 if "mp_policy" in options else 1e-5)


@on_ranks(2)
def test_a_split_backward_after_stages_that_are_wholly_frozen():
    def freeze_the_first_stage(model):
        for layer in list(model.layers.values())[:3]:
            layer.requires_grad_(False)

    for mesh in alone("cpu"), grid("cpu", (2, 1)):
        for name in SPLIT, "ScheduleDualPipeV":
            Pipeline(name, mesh, sharding(mesh["dp"]), prepare=freeze_the_first_stage).train()


@on_ranks(1)
def test_weight_gradients_accumulate_in_the_reduce_dtype():
    mesh, grads = grid("cpu", (1, 1)), []
    for name in "ScheduleLoopedBFS", SPLIT:
        pipeline = Pipeline(name, mesh, sharding(mesh["dp"], mp_policy=BF16), micro_batches=6)
        pipeline.run()
        grads.append([param.grad for _, param, _ in pipeline.pairs()])
    torch.testing.assert_close(*grads, atol=1e-6, rtol=1e-5)


@on_ranks(4, devices=ALL_DEVICES)
def test_hsdp_and_tensor_parallelism(device):
    hsdp = grid(device, (1, 2, 2), ("pp", "replicate", "shard"))
    tp = grid(device, (1, 2, 2), ("pp", "dp", "tp"))
    pipeline_of = functools.partial(Pipeline, micro_batches=2)

    def parallelize(part):
        for layer in part.layers.values():
            parallelize_module(layer, tp["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})

    for name in ONE_OF_EACH_KIND:
        with no_races(device):
            with logged() as lines:
                pipeline = pipeline_of(name, hsdp, sharding(hsdp["replicate", "shard"])).train(1)
            assert len(units(lines, "all-reduce")) == 3 * len(pipeline.parts)
            pipeline_of(name, tp, sharding(tp["dp"], before=parallelize)).train(1)


@on_ranks(2)
def test_a_stage_that_only_holds_sharded_modules():
    mesh = alone("cpu")

    def shard(part):
        for layer in part.layers.values():
            hp.fully_shard(layer, mesh["dp"])

    for name in ONE_OF_EACH_KIND:
        Pipeline(name, mesh, shard).train()


@on_ranks(2)
def test_stages_that_share_their_buffers_in_flight():
    mesh = alone("cpu")
    pipeline = Pipeline(SPLIT, mesh, sharding(mesh["dp"]))
    hp.share_comm_ctx(pipeline.parts)
    pipeline.train()


@on_ranks(2)
def test_a_weight_that_is_also_read_outside_its_unit():
    mesh = alone("cpu")

    class Reading(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(DIM, DIM)

        def forward(self, x):
            return self.inner(x).tanh() @ self.inner.weight

    def shard(part):
        for layer in part.layers.values():
            hp.fully_shard(layer.inner, mesh["dp"])
        hp.fully_shard(part, mesh["dp"])

    for name in ONE_OF_EACH_KIND:
        Pipeline(name, mesh, shard, layer=Reading).train()


@on_ranks(1)
def test_a_checkpoint_that_runs_again_on_a_list_that_was_cast():
    mesh = grid("cpu", (1, 1))

    class Scaled(nn.Linear):
        def forward(self, x, extras):
            return checkpoint(self.run, x, extras, use_reentrant=False)

        def run(self, x, extras):
            return super().forward(x * extras[0]).tanh()

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Scaled(DIM, DIM)

        def forward(self, x):
            return self.inner(x, [torch.full((DIM,), 2.0)])

    def shard(part):
        for layer in part.layers.values():
            hp.fully_shard(layer.inner, mesh["dp"], mp_policy=BF16)
        hp.fully_shard(part, mesh["dp"])

    Pipeline(SPLIT, mesh, shard, layer=Layer).train(1, 0.03)
    Pipeline("ScheduleGPipe", mesh, shard, layer=Layer, micro_batches=20).train(1, 0.03)


@on_ranks(2)
def test_a_loss_that_runs_the_head_and_its_backward_in_chunks():
    """As torchtitan's does. The head shares a unit with a layer that the stage calls."""
    mesh = alone("cpu")

    def shard(part):
        *body, head = part.layers.values()
        hp.fully_shard([body[-1], head], mesh["dp"])
        hp.fully_shard(part, mesh["dp"])

    def chunked(hidden, target):
        head.set_reshard_after_forward(False)
        head.set_reshard_after_backward(False)
        head.unshard()
        leaf, total = hidden.detach().requires_grad_(), 0
        for row in range(2):
            head.set_requires_gradient_sync(row == 1, recurse=False)
            (loss := mse(head(leaf[row]), target[row]) / 2).backward()
            total += loss.detach()
        head.set_reshard_after_forward(True)
        head.set_reshard_after_backward(True)
        head.reshard()
        product = (hidden * leaf.grad).sum()
        return product - product.detach() + total

    for name in ONE_OF_EACH_KIND:
        pipeline = Pipeline(name, mesh, shard, loss_fn=chunked)
        first, second, head = pipeline.parts[-1].layers.values()
        pipeline.parts[-1].forward = nn.Sequential(first, second).forward
        pipeline.train()


@on_ranks(2)
def test_a_weight_tied_between_two_stages_of_a_rank():
    mesh = alone("cpu")

    def tie(plain):
        first, *_, last = plain.layers.values()
        last[0].weight = first[0].weight

    # Each stage would scale that weight's gradient, sharded or not.
    options = {"scale_grads": False, "loss_fn": lambda *pair: mse(*pair) / 4}
    Pipeline("ScheduleZBVZeroBubble", mesh, sharding(mesh["dp"]), prepare=tie, **options).train()


@on_ranks(2)
def test_a_failure_among_the_weight_gradients_costs_only_that_step():
    mesh = alone("cpu")
    pipeline = Pipeline(SPLIT, mesh, sharding(mesh["dp"], reshard_after_forward=False)).train(1)
    last = pipeline.parts[-1]
    last.unshard()
    handle = next(reversed(list(last.parameters()))).register_hook(lambda grad: 1 / 0)
    last.reshard()
    with pytest.raises(ZeroDivisionError):
        pipeline.run()
    handle.remove()
    for optimizer in pipeline.optimizers:
        optimizer.zero_grad()
    pipeline.connect()  # torch's own state does not recover
    pipeline.train()


@on_ranks(2)
def test_reductions_that_the_schedule_awaits_later():
    if "defer_reduce_grad_wait" not in inspect.signature(getattr(pipelining, SPLIT)).parameters:
        pytest.skip("this torch's schedules wait at once")
    mesh = alone("cpu")
    Pipeline(SPLIT, mesh, sharding(mesh["dp"]), defer_reduce_grad_wait=True).train()


@on_ranks(4, devices=ACCELERATORS)
def test_the_peak_is_within_fsdp2s(device):
    mesh, width = grid(device), 128

    def layer():
        return nn.Sequential(nn.Linear(width, 4 * width), nn.Tanh(), nn.Linear(4 * width, width))

    def peak(name, fully_shard, **options):
        def build():
            shard = sharding(mesh["dp"], fully_shard, **options)
            pipeline = Pipeline(name, mesh, shard, layer=layer, width=width)
            pipeline.run()
            pipeline.update()
            return pipeline

        return peak_bytes(build, Pipeline.run, device)

    for name, options in [
        ("ScheduleGPipe", {"reshard_after_forward": True}),
        ("Schedule1F1B", {"reshard_after_forward": False, "mp_policy": BF16}),
        ("ScheduleZBVZeroBubble", {"reshard_after_forward": False, "mp_policy": BF16}),
    ]:
        ours, theirs = (peak(name, lib.fully_shard, **options) for lib in (hp, fsdp))
        assert ours <= theirs, (name, ours, theirs)


@on_ranks(1)
def test_other_peoples_stages_are_left_to_torch():
    hp.fully_shard(Block())(torch.ones(DIM))
    assert hasattr(pipelining.stage.stage_backward_weight, "__wrapped__")
    Pipeline(SPLIT, grid("cpu", (1, 1)), lambda part: None).train(1)
