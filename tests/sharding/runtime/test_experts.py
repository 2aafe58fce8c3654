"""Experts on an expert mesh and a smaller data-parallel one, beside dense weights on all ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.runtime.experts import Mixture, meshes, shard_model, spread
from tests.support.oracle import Net, Twins, squares
from tests.support.record import logged, no_races
from tests.support.safetensors_files import load_file


def twins_of_experts():
    return Twins(lambda: Net(Mixture, 2))


def with_adam(twins):
    twins.optimizers = twins.both(
        lambda net: torch.optim.AdamW(net.parameters(), lr=0.01, eps=1e-3, foreach=False)
    )
    return twins


def clip_and_step(twins, step):
    twins.backward(step=step)
    norm = hp.clip_grad_norm_(twins.model.parameters(), 0.1)
    twins.close("norm", norm, nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.1))
    twins.step()


def route(twins, experts):
    for net in twins.model, twins.plain:
        for mixture in net.blocks:
            mixture.open = experts


@on_ranks(4, devices=ALL_DEVICES)
def test_training_clipping_consolidation_export_and_a_resume_on_other_degrees(device, tmp_path):
    twins = twins_of_experts()
    plain, optimizer = twins.plain, with_adam(twins).optimizers[1]
    for step, degree in enumerate([2, 4, 1]):
        twins = twins_of_experts()
        shard_model(twins.model, *meshes(device, degree))
        own = with_adam(twins).optimizers[0]
        twins.plain, twins.optimizers = plain, [own, optimizer]
        if step:
            hp.load_checkpoint(tmp_path / "run", twins.model, own)
        with no_races(device):
            clip_and_step(twins, step)
        hp.save_checkpoint(tmp_path / "run", twins.model, own)
        state = hp.consolidate_optimizer_state(twins.model, own, recipient_rank=None)
        torch.testing.assert_close(state["state"], optimizer.state_dict()["state"])
    hp.export_safetensors(twins.model, tmp_path / "final")
    exported = load_file(tmp_path / "final/model.safetensors")
    torch.testing.assert_close(exported, dict(plain.state_dict()))


@on_ranks(4, devices=ALL_DEVICES)
def test_experts_and_whole_ranks_that_get_no_token(device):
    for degree, policy in (2, hp.OffloadPolicy()), (4, hp.CPUOffloadPolicy()):
        twins = twins_of_experts()
        shard_model(twins.model, *meshes(device, degree), offload_policy=policy)
        for step, experts in enumerate([[0, 1, 3], [1]]):
            route(twins, experts)
            with no_races(device):
                clip_and_step(twins, step)


@on_ranks(2)
def test_experts_that_no_rank_uses_have_no_gradient():
    twins = twins_of_experts()
    shard_model(twins.model, *meshes("cpu", 2))
    for net in twins.model, twins.plain:
        net.blocks[0].experts.forward = lambda rows, choices: rows
    twins.backward()
    assert twins.model.blocks[0].experts.up.grad is None
    twins.step()


def lopsided(net, step, rank):
    """Of the two ranks that share some experts, one gets all the tokens and the other none."""
    for mixture in net.blocks:
        mixture.open = [0, 1] if rank // 2 == step % 2 else [2, 3]
    return squares(net, step, rank)


@on_ranks(4)
def test_prefetch_keeps_one_order_though_ranks_have_different_graphs():
    for explicit, bypasses in (False, False), (False, True), (True, True):
        twins = twins_of_experts()
        model = shard_model(twins.model, *meshes("cpu", 2))
        first, second = model.blocks
        if explicit:
            model.set_modules_to_forward_prefetch([first, first.experts])
            first.set_modules_to_forward_prefetch([second, second.experts])
            second.set_modules_to_backward_prefetch([first, first.experts])
        for mixture in model.blocks if bypasses else ():
            mixture.experts.register_forward_hook(lambda _, args, out: out if args[1] else args[0])
        with logged() as lines:
            twins.train(lopsided, steps=2)
        everyones = [None] * 4
        dist.all_gather_object(everyones, lines)
        steps = [[line for line in each if "shared memory" not in line] for each in everyones]
        assert steps == [steps[0]] * 4


@on_ranks(4)
def test_experts_that_a_rank_without_tokens_does_not_call():
    twins = twins_of_experts()
    shard_model(twins.model, *meshes("cpu", 2), conditional=True)
    for mixture in twins.model.blocks:
        mixture.compute = lambda rows, choices, run=mixture.experts: (
            run(rows, choices) if choices else rows
        )
    twins.train(lopsided, steps=2)


@on_ranks(4)
def test_checkpointing_and_accumulation():
    twins = twins_of_experts()
    model = shard_model(twins.model, *meshes("cpu", 2))
    for net in model, twins.plain:
        net.blocks = nn.ModuleList(map(checkpoint_wrapper, net.blocks))
    twins.train(steps=2, micro_batches=2, before_micro_batch=model.set_requires_gradient_sync)


@on_ranks(4, devices=ALL_DEVICES)
def test_dense_weights_and_experts_in_one_unit(device):
    if not hasattr(_fsdp_common, "ShardPlacementResult"):
        pytest.skip("this torch has no ShardPlacementResult")
    twins, (dense, sparse) = twins_of_experts(), meshes(device, 2)
    info = _fsdp_common.FSDPMeshInfo(sparse["efsdp"], shard_mesh_dim=0)

    def place(param):
        return _fsdp_common.ShardPlacementResult(Shard(1), info) if param.ndim == 3 else None

    for mixture in twins.model.blocks:
        spread(mixture, sparse["ep"])
        hp.fully_shard(mixture, dense, shard_placement_fn=place).set_gradient_divide_factor(4)
    hp.fully_shard(twins.model, dense)
    for step, experts in enumerate([[0, 1, 2, 3], [1]]):
        route(twins, experts)
        with no_races(device):
            clip_and_step(twins, step)


class CheckpointedMixture(Mixture):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


class CheckpointingNet(Net):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=True)
        return self.head(x)


@on_ranks(4)
def test_reentrant_checkpoints_inside_and_around_a_mixture():
    dense, sparse = meshes("cpu", 2)
    for make in lambda: Net(CheckpointedMixture, 2), lambda: CheckpointingNet(Mixture, 2):
        twins = Twins(make)
        shard_model(twins.model, dense, sparse)
        twins.train(steps=2)
        route(twins, [1])
        twins.train(steps=1)
