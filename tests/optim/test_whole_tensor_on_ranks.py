"""Muon and WholeTensorOptimizer on real ranks, against torch's optimizers on the plain model."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as torch_helpers
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hyper_parallel as hp
from hyper_parallel.layout import owners
from hyper_parallel.optim.whole import muon as our_muon
from tests import simdevice
from tests.optim.whole_tensors import (
    MAKERS,
    Shampoo,
    assert_same_state,
    check_state,
    check_weights,
    give_gradients,
    matrices,
    muon,
    pair,
    small_net,
    train,
    whole_tensor,
)
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks
from tests.support.oracle import Net, Twins, mesh_of, mlp, squares, whole
from tests.support.sampling import thinned


def use_small_buckets(monkeypatch, nbytes=200):
    monkeypatch.setattr(owners, "BUCKET_BYTES", nbytes)


def some_missing(step):
    return [("blocks.0.0.weight", "head.bias"), ("stem.weight",), ()][step % 3]


def with_tensor_parallelism(make, mesh, data_parallel, **options):
    twins = Twins(small_net)
    for block in twins.model.blocks:
        parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    twins.sharded(mesh[data_parallel], **options)
    twins.optimizers = twins.both(make)
    return twins


@on_ranks(4, devices=ALL_DEVICES)
def test_every_layout_trains_as_the_plain_model_does(device, monkeypatch):
    use_small_buckets(monkeypatch)
    flat, grid = mesh_of(device), mesh_of(device, (2, 2))
    with_tp = hp.init_device_mesh(device, (2, 1, 2), mesh_dim_names=("a", "b", "tp"))
    offload = {"offload_policy": hp.CPUOffloadPolicy()}

    def mixed(make):
        twins = Twins(small_net)
        stem, head = twins.model.stem, twins.model.head
        twins.sharded(grid, replicate_params={stem.weight}, ignored_params={head.weight})
        twins.optimizers = twins.both(make)
        return twins

    def by_columns(make):
        return pair(make, grid, shard_placement_fn=lambda param: Shard(param.ndim - 1), **offload)

    layouts = (
        lambda make: pair(make, flat),
        by_columns,
        mixed,
        lambda make: with_tensor_parallelism(make, with_tp, "a"),
        lambda make: with_tensor_parallelism(make, with_tp, ("a", "b"), **offload),
    )
    for turn, make in enumerate(MAKERS.values()):
        for layout in thinned(layouts, turn):
            train(twins := layout(make), range(3), some_missing)
            check_state(twins)


@on_ranks(4, devices=("sim",))
def test_steps_race_nothing_and_muon_never_blocks_the_host(device, monkeypatch):
    use_small_buckets(monkeypatch)
    mesh = mesh_of(device, (2, 2))
    for turn, (name, make) in enumerate(MAKERS.items()):
        for options in thinned(({}, {"offload_policy": hp.CPUOffloadPolicy()}), turn):
            model = (twins := pair(make, mesh, **options)).model
            for step in range(3):
                x = torch.randn(4, 7).to(device)
                with simdevice.hccl_limits(), simdevice.watch() as report:
                    model(x).square().mean().backward()
                    hp.clip_grad_norm_(model.parameters(), 0.1)
                    twins.optimizers[0].step()
                    model.zero_grad()
                    if step == 0:
                        twins.optimizers[0].load_state_dict(twins.optimizers[0].state_dict())
                assert (report.races, report.device_syncs) == ([], 0)
                assert not report.pair_communicators
            assert report.collectives.count("broadcast") > 2  # several buckets were under way
            assert name != "muon" or options or not report.host_waits


@on_ranks(4)
def test_replicas_share_the_work_and_the_momentum_stays_sharded(monkeypatch):
    seen, iterate = [], our_muon.newton_schulz
    monkeypatch.setattr(our_muon, "newton_schulz", lambda x, *a: seen.append(x) or iterate(x, *a))
    mesh = mesh_of("cpu", (2, 2))

    def four_blocks():
        return Net(lambda: mlp(10), 4)

    twins = pair(muon, mesh, four_blocks)
    train(twins, range(1), lambda _: ("stem.weight", "head.weight"))
    assert [(type(x), x.numel()) for x in seen] == [(torch.Tensor, 70)] * 2
    for param, state in twins.optimizers[0].state.items():
        assert state["momentum_buffer"].placements == param.placements

    twins = pair(MAKERS["adafactor"], mesh, four_blocks)
    train(twins, range(2))
    held = [param.numel() for param, state in twins.optimizers[0].state.items() if state]
    assert held.count(70) == 2
    dist.all_reduce(total := torch.tensor(len(held)))
    assert total == len(list(twins.plain.parameters()))


@on_ranks(2, devices=ALL_DEVICES)
def test_a_real_loop_with_a_scheduler_and_a_scaler(device):
    mesh = mesh_of(device)
    for name, make in MAKERS.items():
        twins = pair(make, mesh)
        start = copy.deepcopy(twins.plain)
        scalers = [torch.amp.GradScaler(each, init_scale=4.0) for each in (device, "cpu")]
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in twins.optimizers]
        for step in range(4):
            scalers[0].scale(squares(twins.model, step, twins.rank)).backward()
            scalers[1].scale(sum(squares(twins.plain, step, r) for r in range(2)) / 2).backward()
            if step == 1:  # only the first rank's shard overflows
                twins.model.head.weight.grad.to_local().fill_(torch.inf)
                twins.plain.head.weight.grad.fill_(torch.inf)
            for scaler, optimizer, scheduler in zip(
                scalers, twins.optimizers, schedulers, strict=True
            ):
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
            twins.both(torch.nn.Module.zero_grad)
        assert [scaler.get_scale() for scaler in scalers] == [2.0, 2.0]
        for got, want, before in zip(
            *map(matrices, (twins.model, twins.plain, start)), strict=True
        ):
            tolerance = 0.05 if name == "muon" else 1e-3
            assert (whole(got) - want).norm() < tolerance * (want - before).norm()


@on_ranks(2)
def test_settings_and_other_classes(monkeypatch):
    use_small_buckets(monkeypatch, 1 << 20)
    mesh = mesh_of("cpu")
    for make, net in [
        (lambda net: muon(net, nesterov=False, ns_steps=3, adjust_lr_fn="match_rms_adamw"), None),
        (lambda net: muon(net, momentum=0.5), lambda: small_net().double()),
        (whole_tensor(torch.optim.Adagrad, initial_accumulator_value=0.5), None),
        (whole_tensor(torch.optim.AdamW, lr=torch.tensor(0.1), fused=True), None),
        (whole_tensor(torch.optim.SGD, momentum=0.9), lambda: small_net().bfloat16()),
    ]:
        twins = pair(make, mesh, net or small_net)
        train(twins, range(3), some_missing)
        check_state(twins)

    twins = pair(lambda net: whole_tensor(Shampoo)(net.blocks[0]), mesh)
    train(twins, range(1))
    for optimizer, net in zip(twins.optimizers, (twins.model, twins.plain), strict=True):
        optimizer.add_param_group({"params": net.blocks[1].parameters(), "lr": 0.2})
    train(twins, range(1, 3))


@on_ranks(2, devices=ACCELERATORS)
def test_state_leaves_the_device_and_comes_back(device):
    mesh = mesh_of(device)
    for make in MAKERS.values():
        twins = pair(make, mesh)
        train(twins, range(2))
        optimizer = twins.optimizers[0]
        with hp.offloaded(twins.model, optimizer):
            optimizer.load_state_dict(optimizer.state_dict())
        train(twins, range(2, 4))

    twins = pair(muon, mesh)
    config = hp.SwapOptimizerConfig(min_numel=1, swap_times=3)
    twins.optimizers[0] = hp.swap_optimizer(twins.optimizers[0], config)
    train(twins, range(3), some_missing)
    with pytest.raises(ValueError, match="cannot be swapped"):
        hp.swap_optimizer(MAKERS["shampoo"](twins.model))


def through_a_checkpoint(old, new, folder):
    hp.save_checkpoint(folder, old.model, old.optimizers[0])
    hp.load_checkpoint(folder, new.model, new.optimizers[0])


def through_one_rank(old, new, folder):
    state = hp.consolidate_optimizer_state(old.model, old.optimizers[0])
    hp.load_consolidated_optimizer_state(new.model, new.optimizers[0], state)


def through_dcp(old, new, folder, helpers=hp):
    dcp.save(helpers.get_optimizer_state_dict(old.model, old.optimizers[0]), checkpoint_id=folder)
    template = helpers.get_optimizer_state_dict(new.model, new.optimizers[0])
    for group in template["param_groups"]:
        group.update({"count": 0} if "count" in old.optimizers[0].param_groups[0] else {})
    dcp.load(template, checkpoint_id=folder)
    helpers.set_optimizer_state_dict(new.model, new.optimizers[0], template)


def through_torchs_helpers(old, new, folder):
    through_dcp(old, new, folder, torch_helpers)


def through_a_plain_state_dict(old, new, folder):
    new.optimizers[0].load_state_dict(copy.deepcopy(old.optimizers[1].state_dict()))


def resume(old, new, way, folder):
    way(old, new, folder)
    hp.set_model_state_dict(new.model, old.plain.state_dict())
    new.plain, new.optimizers[1] = copy.deepcopy((old.plain, old.optimizers[1]))
    # A copy loses this flag, without which torch's Adafactor cannot step beside a GPU.
    new.optimizers[1]._warned_capturable_if_run_uncaptured = True
    train(new, range(2, 4))
    check_state(new)


@on_ranks(4, devices=ALL_DEVICES)
def test_state_resumes_on_any_mesh(device, tmp_path):
    flat, grid = mesh_of(device), mesh_of(device, (2, 2))
    with_tp = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    for name, make in thinned(MAKERS.items()):
        old = pair(make, grid)
        train(old, range(2), lambda _: ("blocks.1.2.weight",))
        ways = {
            through_a_checkpoint: with_tensor_parallelism(make, with_tp, "dp"),
            through_one_rank: pair(make, flat, offload_policy=hp.CPUOffloadPolicy()),
        }
        if device == "cpu":
            ways[through_dcp] = pair(make, flat)
        if name != "muon":
            ways[through_a_plain_state_dict] = pair(make, flat)
        for way, new in ways.items():
            resume(old, new, way, tmp_path / name / way.__name__)

        plain = make(net := small_net())
        hp.load_checkpoint(tmp_path / name / through_a_checkpoint.__name__, net, plain)
        assert_same_state(plain.state_dict(), old.optimizers[1].state_dict())


@on_ranks(2)
def test_torchs_own_ways_of_saving(tmp_path):
    def through_torch_save(old, new, folder):
        torch.save(old.optimizers[0].state_dict(), file := io.BytesIO())
        new.optimizers[0].load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    mesh = mesh_of("cpu")
    for name in "muon", "adafactor":
        old = pair(MAKERS[name], mesh)
        train(old, range(2))
        for way in through_torchs_helpers, through_torch_save:
            resume(old, pair(MAKERS[name], mesh), way, tmp_path / name)


class Fragile(torch.optim.SGD):
    def step(self, closure=None):
        if any(param.shape == (1, 7) for param in self.param_groups[0]["params"]):
            raise ArithmeticError("The eigenvalues did not converge.")
        super().step()


@on_ranks(2)
def test_what_one_rank_finds_wrong_all_raise():
    mesh, rank = mesh_of("cpu"), dist.get_rank()
    twins = pair(muon, mesh)
    give_gradients(twins, 0)
    with pytest.raises(ArithmeticError, match=r"On rank \d: The eigenvalues"):
        hp.optim.WholeTensorOptimizer(twins.model.parameters(), Fragile, lr=0.0).step()
    with pytest.raises(ValueError, match=r"Rank 0 has a parameter of shape \(7, 7\).*same param"):
        hp.optim.Muon(matrices(twins.model)[rank:]).step()
    twins.optimizers[0].param_groups[0]["ns_steps"] = 100
    with pytest.raises(ValueError, match="at most 99 ns_steps"):
        twins.optimizers[0].step()
    twins.optimizers[0].param_groups[0]["ns_steps"] = 5
    check_weights(twins)
    train(twins, range(1))


@pytest.mark.parametrize("settled", [False, True])
@on_ranks(2, isolated=True)
def test_ranks_that_step_differently_are_told_so(settled):
    twins = pair(MAKERS["adafactor"], mesh_of("cpu"))
    optimizer = twins.optimizers[0]
    for step in range(4 if settled else 1):
        twins.model.zero_grad()
        squares(twins.model, step, twins.rank).backward()
        optimizer.step()
    twins.model.zero_grad()
    squares(twins.model, 0, twins.rank).backward()
    if settled and twins.rank:
        twins.model.head.weight.grad = None
    expected = "with 1[12] gradients.*with 1[12] gradients" if settled else "state_dict"
    with pytest.raises(RuntimeError, match=f"Ranks disagree.*{expected}"):
        optimizer.step() if settled or twins.rank else optimizer.state_dict()


@on_ranks(2)
def test_a_flattened_state_dict_loads():
    twins = Twins(small_net).sharded(mesh_of("cpu"))
    ours = hp.optim.WholeTensorOptimizer(twins.model.parameters(), torch.optim.Adafactor)
    twins.optimizers = [ours, torch.optim.Adafactor(twins.plain.parameters())]
    twins.train(steps=2)
    flat = {"options": torch_helpers.StateDictOptions(flatten_optimizer_state_dict=True)}
    saved = torch_helpers.get_optimizer_state_dict(twins.model, ours, **flat)
    ours = hp.optim.WholeTensorOptimizer(twins.model.parameters(), torch.optim.Adafactor)
    twins.optimizers[0] = ours
    torch_helpers.get_optimizer_state_dict(twins.model, ours, **flat)  # as before a dcp.load
    torch_helpers.set_optimizer_state_dict(twins.model, ours, saved, **flat)
    twins.train(steps=2)
