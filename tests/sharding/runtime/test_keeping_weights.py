"""Unchanged weights are gathered once: where FSDP2 would keep them, or within a memory budget."""

import contextlib
import gc
import logging

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import hyper_parallel as hp
from tests import simdevice
from tests.ranks import ACCELERATORS, ALL_DEVICES, EMULATED_CUDA, on_ranks
from tests.support.memory import Peak
from tests.support.oracle import Net, Twins, mesh_of, sgd, shard, squares, whole
from tests.support.record import logged, no_races, units

BF16 = hp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
BLOCKS = [f"blocks.{index}" for index in range(3)]


def gathers(action):
    with logged() as lines:
        action()
    return units(lines, "gather")


def evaluate(twins, step=0):
    with torch.no_grad():
        twins.close("loss", *twins.both(lambda net: squares(net, step, twins.rank)))


def freeze_weights(net):
    """As adapters do: in each unit a few small parameters train, in the dtype of the rest."""
    for name, param in net.named_parameters():
        param.requires_grad_(name.endswith("bias"))


@on_ranks(2, devices=ALL_DEVICES)
def test_by_default_forwards_reuse_what_fsdp2_would(device):
    for policy, again in (None, BLOCKS), (False, []), (True, ["Net", *BLOCKS]):
        twins = Twins().sharded(mesh_of(device), reshard_after_forward=policy)
        with no_races(device):
            evaluate(twins)
            assert gathers(lambda twins=twins: evaluate(twins, 1)) == again
            assert all(hp.get_hsdp_state(each).is_shard for each in twins.model.blocks)
            twins.backward()
            assert not any(g.holds_memory for g in hp.get_hsdp_state(twins.model).param_groups)
            twins.step()
            assert gathers(lambda twins=twins: evaluate(twins)) == ["Net", *BLOCKS]


@on_ranks(2)
def test_a_second_forward_before_the_backward_reuses_them_too():
    twins = Twins().sharded(mesh_of("cpu"), reshard_after_forward=False)

    def two_forwards(net, step, rank):
        return squares(net, step, rank) + squares(net, step + 1, rank)

    twins.train(two_forwards, steps=1)
    assert gathers(lambda: twins.train(two_forwards, steps=2)) == ["Net", *BLOCKS] * 2


@on_ranks(2, devices=ALL_DEVICES)
def test_a_write_on_one_rank_has_only_that_unit_gathered_again(device):
    twins = Twins().sharded(mesh_of(device), reshard_after_forward=False)
    ours, plain = twins.both(lambda net: net.blocks[1][0].weight)
    for write in (
        lambda: ours.to_local().data.mul_(2),
        lambda: ours._local_tensor.data.mul_(2),
        lambda: ours.data.mul_(2),
        lambda: twins.model.blocks[1].state_dict()["0.weight"].to_local().mul_(2),
    ):
        evaluate(twins)
        with torch.no_grad():
            plain[6:] *= 2
            if dist.get_rank() == 1:
                write()
        assert gathers(lambda: evaluate(twins)) == ["blocks.1"]
    alias = ours.to_local().detach() if dist.get_rank() == 1 else None
    for _ in range(2):
        assert gathers(lambda: evaluate(twins)) == ["blocks.1"]
        plain.data[6:] *= 0.5
        if alias is not None:
            alias.data.mul_(0.5)


@on_ranks(2, devices=ALL_DEVICES)
def test_a_budget_gathers_each_weight_once_a_change_with_the_same_bits(device):
    for offload in hp.OffloadPolicy(), hp.CPUOffloadPolicy():
        results = []
        for memory in None, "1TB":
            torch.manual_seed(0)
            freeze_weights(model := Net())
            shard(model, mesh_of(device), mp_policy=BF16, offload_policy=offload)
            model.set_memory_budget(memory)
            optimizer = sgd(model)

            def step(model=model, optimizer=optimizer):
                for micro in range(3):
                    squares(model, micro, dist.get_rank()).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()

            with no_races(device):
                step()
                found = gathers(step)
            results.append([whole(param) for param in model.parameters()])
        assert sorted(found) == ["Net", *BLOCKS]  # the biases, once for all micro-batches
        assert all(map(torch.equal, *results))
        assert hp.summary(model).count("kept by the budget") == 8


@on_ranks(2)
def test_setting_a_budget_leaves_a_state_dict_live():
    twins = Twins()
    twins.both(freeze_weights)
    state = twins.sharded(mesh_of("cpu")).model.state_dict()
    twins.model.set_memory_budget("auto")
    twins.train()
    for name, want in twins.plain.state_dict().items():
        twins.close(name, state[name], want)


@on_ranks(4, devices=ACCELERATORS)
def test_a_small_budget_keeps_a_nodes_copy(device, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    twins = Twins()
    twins.both(lambda net: net.blocks.requires_grad_(False))
    twins.sharded(mesh_of(device)).model.set_memory_budget("1TB")
    groups = hp.get_hsdp_state(twins.model).scheduler.groups()
    room = sum(group.bytes_on(2) for group in groups) + groups[1].bytes_on(2)
    room += 10**6 * dist.get_rank()
    monkeypatch.setattr(
        "hyper_parallel.sharding.runtime.keeping.reuse.Reuse._room", lambda *_: room
    )
    with no_races(device):
        twins.train(micro_batches=2)
        assert sorted(group.kept_on for group in groups) == [1, 2, 2, 2]
        for _ in range(2):
            evaluate(twins)
            for block in twins.plain.blocks:
                block[0].weight.data[:3] *= 2
            for block in twins.model.blocks if dist.get_rank() == 0 else ():
                block[0].weight.to_local().data.mul_(2)
        twins.train(steps=1)


class Wide(nn.Module):
    """Its weights are 0.6 MiB a block, for which CUDA's allocator reserves 2 MiB at a time."""

    def __init__(self, depth=24):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(384, 384) for _ in range(depth)))

    def forward(self, x):
        return self.blocks(x)


def rows(count, device):
    return torch.ones(count, 384, device=device)


def under_autocast(model, device, step):
    with torch.autocast(device):
        return model(rows(8, device)).float().sum()


def with_a_large_loss(model, device, step):
    return (model(rows(8, device)) * rows(8, device).expand(64, 8, 384)).square().mean()


def growing_on_one_rank(model, device, step):
    return model(rows(192 if step >= 3 and dist.get_rank() else 48, device)).sum()


def without_sync(model, device, step):
    model.set_requires_gradient_sync(step % 2 == 1)
    return model(rows(8, device)).sum()


@pytest.mark.parametrize(
    "loss", [under_autocast, with_a_large_loss, growing_on_one_rank, without_sync]
)
@on_ranks(2, devices=EMULATED_CUDA)
def test_a_budget_holds_with_two_models(device, loss, monkeypatch):
    def run(memory):
        gc.collect()
        peak = Peak(device, monkeypatch)
        model, reference = (shard(Wide(depth), mesh_of(device)) for depth in (16, 8))
        for each in model, reference:
            each.set_memory_budget(memory)
        optimizer = torch.optim.SGD(model.parameters(), 1e-9, momentum=0.9)
        for step in range(6):
            value = loss(model, device, step)
            with torch.no_grad():
                reference(rows(8, device))
            value.backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        return peak.reserved(), (hp.summary(model) + hp.summary(reference)).count("kept by")

    need = torch.tensor(run(None)[0], device=device)
    dist.all_reduce(need, dist.ReduceOp.MAX)
    memory = int((need.item() + 6 * 2**20) / 0.9)
    peak, kept = run(memory)
    assert peak <= memory and 0 < kept < 24, (peak, memory, kept)


@on_ranks(2, devices=ACCELERATORS)
def test_everything_is_given_back(device):
    module, model = torch.get_device_module(device), shard(Net(), mesh_of(device))

    @torch.no_grad()
    def held_after(action):
        for _ in range(2):
            squares(model, 0, 0)
        kept = module.memory_allocated()
        with action() or contextlib.nullcontext():
            return kept, module.memory_allocated()

    def reshard():
        for each in model, *model.blocks:
            each.reshard()

    _, nothing = held_after(reshard)
    model.set_memory_budget("auto")
    for action in reshard, lambda: model.to(device) and None, model.reset_iter_state:
        kept, after = held_after(action)
        assert after == nothing < kept
    with hp.profile(model) as report:
        held_after(lambda: None)
    assert report.peak["kept weights"] > 0
    assert held_after(lambda: hp.offloaded(model))[1] < nothing
    assert held_after(lambda: model.set_memory_budget(None))[1] == nothing


@on_ranks(2)
def test_bad_budgets_and_switches_that_change_only_speed():
    model = shard(Wide(2), mesh_of("cpu"))
    with pytest.raises(ValueError, match="memory is 'plenty'"):
        model.set_memory_budget("plenty")
    with pytest.raises(RuntimeError, match="on the root module"):
        model.blocks[0].set_memory_budget("auto")
    model.set_memory_budget("1.5 MB")
    with pytest.raises(ValueError, match="does not fit the memory budget"):
        model.set_requires_gradient_sync(False)
    with logged() as lines:
        logging.getLogger("hyper_parallel").setLevel(logging.WARNING)
        for _ in range(2):
            model.set_symm_mem_for_comm()
            model.set_allocate_memory_from_process_group_for_comm(True)
            model(rows(1, "cpu")).sum().backward()
    assert sum("has no effect" in line for line in lines) == 2
    assert sum("more than its memory budget" in line for line in lines) == 1


@pytest.mark.parametrize("link, is_told", [(1.4e8, True), (1e15, False)])
@on_ranks(1, devices=("sim",))
def test_a_job_that_a_budget_would_speed_up_is_told_once(link, is_told):
    dist.destroy_process_group()
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
    speeds = simdevice.Speeds(link=link, latency=0)
    with simdevice.paced(speeds, host=simdevice.HostCosts()), torch.no_grad():
        model = shard(Wide(2), mesh_of("sim"))
        model.register_forward_pre_hook(lambda *_: torch.sim.occupy(0.002 if is_told else 0.05))
        with logged() as lines:
            for _ in range(40):
                model(rows(1, "sim"))
                torch.sim.synchronize()
    assert sum("--memory auto" in line for line in lines) == is_told


@on_ranks(2)
def test_an_unedited_job_shares_one_budget():
    hp.replace_fsdp2(memory="auto")
    for _ in range(2):
        twins = Twins()
        twins.both(freeze_weights)
        for unit in *twins.model.blocks, twins.model:
            fsdp.fully_shard(unit, mesh=mesh_of("cpu"))
        twins.train(steps=2)
        twins.backward()  # since checking the weights has read them, and so might have changed them
        assert gathers(twins.backward) == []
        twins.step()


@on_ranks(2)
def test_initialising_shards_and_reading_gradients_cost_no_gathers():
    model = shard(Net(), mesh_of("cpu"))
    model.set_memory_budget("1TB")
    for param in model.parameters():
        torch.nn.init.normal_(param, std=0.1)

    def micro_batch():
        squares(model, 0, dist.get_rank()).backward()
        assert model.stem.weight.grad.norm().full_tensor() > 0

    micro_batch(), micro_batch()
    assert gathers(micro_batch) == []
