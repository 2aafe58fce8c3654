"""Saving on one mesh and resuming on another, against the plain model that never stopped."""

import itertools
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hyper_parallel as hp
from hyper_parallel.checkpoint.format.tensor_files import read_header
from hyper_parallel.checkpoint.storage.local import LocalPath
from tests.checkpoint.state_twins import (
    OPTIMIZERS,
    assert_same,
    assert_same_weights,
    local_copy,
    mesh_of,
    plain_net,
    train,
    trained,
    twins,
    two_groups,
)
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks
from tests.support.record import no_races


def stored_names(save):
    return [name for file in save.glob("*.safetensors") for name in read_header(LocalPath(file))]


def go_on(model, optimizer, mesh=None):
    model.uses_late = True  # its first step ever comes after the resume
    train(model, optimizer, steps=(2, 3), mesh=mesh)


@on_ranks(4)
def test_resumes_on_any_mesh(device, tmp_path):
    meshes = [mesh_of(device, *shape) for shape in ((2, 2), (4,), (4, 1))]
    for name in ("adam", "momentum"):  # in one launch, which is most of the cost
        check_resumes(tmp_path / name, name, *meshes)


def check_resumes(tmp_path, name, square, row, column):
    model, optimizer, plain, reference = trained(square, name)
    for each in (optimizer, reference):
        each.param_groups[1]["lr"] = 0.003
    before = local_copy([model.state_dict(), optimizer.state_dict()])
    save = hp.save_checkpoint(tmp_path, model, optimizer, extra={"rank": dist.get_rank()})
    assert_same(local_copy([model.state_dict(), optimizer.state_dict()]), before, 0)
    # Two replicas and a tie, yet each half of the weight is there once.
    assert stored_names(save).count("model.first.weight") == 2
    assert "model.tied.weight" not in stored_names(save)
    go_on(plain, reference)

    by_column = {"shard_placement_fn": lambda param: Shard(param.ndim - 1)}
    for mesh, options in ((row, {}), (column, by_column), (None, {})):
        model = plain_net(seed=1) if mesh is None else twins(mesh, seed=1, **options)[0]
        optimizer = OPTIMIZERS[name](two_groups(model))
        assert hp.load_checkpoint(tmp_path, model, optimizer) == {"rank": dist.get_rank()}
        assert model.late.weight not in optimizer.state
        go_on(model, optimizer, mesh)
        assert_same_weights(model, plain)


@on_ranks(4, devices=ALL_DEVICES)
def test_a_run_saved_in_each_format_resumes_on_another_mesh(device, tmp_path):
    for version, shape in itertools.product((1, 2, "2_released"), [(4,), (2, 2)]):
        check_fixture(version, mesh_of(device, *shape))
    if device == "cpu":
        check_saves_from_unsorted_meshes(tmp_path)
        check_unsorted_meshes(tmp_path)


def check_fixture(version, mesh):
    """The fixtures are `trained` on two ranks. Never write them again.

    80e50be wrote `1`, c42a7e7 `2_released`, and an earlier commit `2`.
    """
    plain = plain_net()
    reference = OPTIMIZERS["adamw"](two_groups(plain))
    train(plain, reference)
    model, _ = twins(mesh, seed=1)
    optimizer = OPTIMIZERS["adamw"](two_groups(model))
    saves = Path(__file__).parents[1] / f"fixtures/format_{version}_trained"
    assert hp.load_checkpoint(saves, model, optimizer) == {"next_step": 2, "rank": 0}
    go_on(model, optimizer, mesh)
    go_on(plain, reference)
    assert_same_weights(model, plain)
    state = hp.consolidate_optimizer_state(model, optimizer, recipient_rank=None)
    assert_same(state, reference.state_dict())


def check_saves_from_unsorted_meshes(tmp_path):
    """80e50be and c42a7e7 wrote the fixtures, after the same step as `plain` takes."""

    def build(seed, mesh=None):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4))
        if mesh is not None:
            hp.fully_shard(model, mesh=mesh)
        return model, torch.optim.Adam(model.parameters(), lr=0.1)

    plain, reference = build(0)
    plain(torch.ones(2, 4)).square().mean().backward()
    reference.step()
    for version, name, ranks in [(1, "1302", [1, 3, 0, 2]), (2, "32_10", [[3, 2], [1, 0]])]:
        saves = Path(__file__).parents[1] / f"fixtures/format_{version}_mesh_{name}"
        with pytest.raises(ValueError, match="Load it on that mesh and save again"):
            hp.load_checkpoint(saves, *build(1, mesh_of("cpu")))
        names = ("replicate", "shard")[-version:]
        hp.load_checkpoint(
            saves, *(own := build(1, DeviceMesh("cpu", ranks, mesh_dim_names=names)))
        )
        hp.save_checkpoint(tmp_path / name, *own)
        model, optimizer = build(2)
        hp.load_checkpoint(tmp_path / name, model, optimizer)
        assert_same(model.state_dict(), plain.state_dict())
        assert_same(optimizer.state_dict()["state"], reference.state_dict()["state"])


def check_unsorted_meshes(tmp_path):
    names = ("replicate", "shard")
    with pytest.raises(ValueError, match="ascending order"):
        twins(DeviceMesh("cpu", [[0, 3], [2, 1]], mesh_dim_names=names))
    unsorted = DeviceMesh("cpu", [[3, 2], [1, 0]], mesh_dim_names=names)
    for mesh, other in (
        (DeviceMesh("cpu", [1, 3, 0, 2]), mesh_of("cpu")),
        (mesh_of("cpu"), unsorted),
    ):
        model, optimizer, plain, reference = trained(mesh)
        assert_same_weights(model, plain)
        hp.save_checkpoint(tmp_path / "run", model, optimizer)
        hp.export_safetensors(model, tmp_path / "export")
        model, _ = twins(other, seed=1)
        hp.load_pretrained(model, tmp_path / "export")
        with torch.no_grad():
            assert_same(model.first.weight.full_tensor(), plain.first.weight)
        optimizer = OPTIMIZERS["adamw"](two_groups(model))
        hp.load_checkpoint(tmp_path / "run", model, optimizer)
        go_on(model, optimizer, other)
        go_on(plain, reference)
        assert_same_weights(model, plain)
    uneven, whole = (nn.Linear(2, 5) for _ in range(2))
    uneven.load_state_dict(whole.state_dict())
    hp.fully_shard(uneven, mesh=DeviceMesh("cpu", [1, 3, 0, 2]))
    for layer in uneven, whole:
        penalty = layer.weight.square().sum() + layer.bias.view(5).norm()
        (layer(torch.ones(2)).sum() + penalty).backward()
    assert_same(uneven.weight.grad.full_tensor(), whole.weight.grad)
    assert_same(uneven.bias.grad.full_tensor(), whole.bias.grad)
    uneven.weight.data = uneven.weight.data.flip(0)  # which is replicated
    assert_same(uneven.weight.detach().full_tensor(), whole.weight.detach().flip(0))
    cut_again = uneven.weight.detach().flip(0).redistribute(placements=[Shard(-2)])
    assert_same(cut_again.full_tensor(), whole.weight.detach())
    with pytest.raises(RuntimeError, match="ascending order"):
        uneven.weight.flip(0).redistribute(placements=[Shard(0)])
    norm = uneven.weight.grad.norm()
    uneven.zero_grad()
    with pytest.raises(ValueError, match=r"extra.*full_tensor"):
        hp.save_checkpoint(tmp_path / "norm", uneven, extra=norm)
    with pytest.raises(RuntimeError, match="full_tensor"):
        norm.tolist()
    weight = model.first.weight.detach()
    with pytest.raises(RuntimeError, match="ascending order"):  # DTensor would cut it wrongly
        weight.add_(weight.redistribute(placements=[Replicate()] * 2))
    with pytest.raises(dcp.CheckpointException, match="ascending order"):
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "dcp")
    dcp.save(
        dict(hp.get_model_state_dict(model, options=hp.StateDictOptions(full_state_dict=True))),
        checkpoint_id=tmp_path / "whole",
    )
    with pytest.raises(dcp.CheckpointException, match="ascending order"):
        dcp.load(model.state_dict(), checkpoint_id=tmp_path / "whole")
    check_fixture(1, unsorted)
    check_fixture("2_released", unsorted)


@on_ranks(2, devices=ALL_DEVICES)
def test_resume_is_exact(device, tmp_path):
    mesh = mesh_of(device)
    for offload, blocking in itertools.product([False, True], repeat=2):
        check_exact_resume(tmp_path / f"{offload=},{blocking=}", mesh, offload, blocking)


def check_exact_resume(tmp_path, mesh, offload, blocking):
    model, optimizer, *_ = trained(mesh, offload=offload)
    extra = {"seen": [1], "generator": torch.full((2,), dist.get_rank())}
    hp.save_checkpoint(tmp_path, model, optimizer, extra=extra, blocking=blocking)
    extra["seen"].append(2)
    extra["generator"] += 5
    go_on(model, optimizer, mesh)
    expected = local_copy([model.state_dict(), optimizer.state_dict()["state"]])

    fresh, _ = twins(mesh, seed=1, offload=offload)
    # The second has moved on, and has state that the save does not.
    for net, its_optimizer in ((fresh, OPTIMIZERS["adamw"](two_groups(fresh))), (model, optimizer)):
        extra = hp.load_checkpoint(tmp_path, net, its_optimizer)
        assert extra["seen"] == [1] and extra["generator"].tolist() == [dist.get_rank()] * 2
        go_on(net, its_optimizer, mesh)
        assert_same(
            local_copy([net.state_dict(), its_optimizer.state_dict()["state"]]), expected, 0
        )


@on_ranks(3)
def test_moves_between_sharded_and_plain_and_between_optimizers(device, tmp_path):
    plain = plain_net()
    reference = OPTIMIZERS["adamw"](two_groups(plain))
    train(plain, reference)
    save = hp.save_checkpoint(tmp_path, plain, reference)
    assert [file.name for file in save.glob("model-*")] == ["model-00000.safetensors"]
    go_on(plain, reference)
    mesh = mesh_of(device)
    model, _ = twins(mesh, seed=1, shard_placement_fn=lambda param: Shard(param.ndim - 1))
    optimizer = hp.optim.AdamW(two_groups(model))
    assert hp.load_checkpoint(tmp_path, model, optimizer) is None
    hp.save_checkpoint(tmp_path, model, optimizer)
    go_on(model, optimizer, mesh)
    assert_same_weights(model, plain)

    other = plain_net(seed=2)
    optimizer = torch.optim.AdamW(two_groups(other), fused=True)
    hp.load_checkpoint(tmp_path, other, optimizer)
    assert optimizer.param_groups[0]["fused"]
    go_on(other, optimizer)
    assert_same(other.state_dict(), plain.state_dict())


@on_ranks(2, devices=ALL_DEVICES)
def test_swapped_optimizer_and_offloaded_model(device, tmp_path):
    def build(seed):
        model, plain = twins(mesh, seed=seed)
        config = hp.SwapOptimizerConfig(min_numel=1)
        return model, hp.swap_optimizer(OPTIMIZERS["adamw"](two_groups(model)), config), plain

    mesh = mesh_of(device)
    model, optimizer, plain = build(0)
    reference = OPTIMIZERS["adamw"](two_groups(plain))
    train(model, optimizer, mesh=mesh)
    train(plain, reference)
    hp.save_checkpoint(tmp_path / "swapped", model, optimizer, blocking=False)
    with hp.offloaded(model, optimizer):
        hp.save_checkpoint(tmp_path / "offloaded", model, optimizer)
    go_on(plain, reference)
    for name in ("swapped", "offloaded"):
        model, optimizer, _ = build(1)
        hp.load_checkpoint(tmp_path / name, model, optimizer)
        go_on(model, optimizer, mesh)
        assert_same_weights(model, plain)
    model, optimizer, _ = build(2)
    with hp.offloaded(model, optimizer):
        hp.load_checkpoint(tmp_path / "swapped", model, optimizer)
    go_on(model, optimizer, mesh)
    assert_same_weights(model, plain)


@on_ranks(4)
def test_tensor_parallel_shards(device, tmp_path):
    def build(seed, shard=True):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 10), nn.Linear(10, 3), nn.Linear(3, 4))
        if shard:
            plan = {"0": ColwiseParallel(), "1": RowwiseParallel(), "2": ColwiseParallel()}
            parallelize_module(model, mesh["tp"], plan)
            for layer in model[:2]:  # the last is left on a mesh that spans only half of the ranks
                hp.fully_shard(layer, mesh=mesh["dp"])
        return model

    mesh = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    model = build(0)
    save = hp.save_checkpoint(tmp_path, model)
    assert stored_names(save).count("model.2.weight") == 2
    plain, again = build(1, shard=False), build(2)
    for target in (plain, again):
        hp.load_checkpoint(tmp_path, target)
    assert_same(plain.state_dict(), build(0, shard=False).state_dict(), 0)
    assert_same(local_copy(again.state_dict()), local_copy(model.state_dict()), 0)

    model[2].weight.detach().to_local().add_(mesh.get_local_rank("dp"))
    with pytest.raises(ValueError, match=r"model\.2\.weight has other values"):
        hp.save_checkpoint(tmp_path, model)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.gain = nn.Parameter(torch.ones(()))
        self.local = nn.Parameter(torch.ones(3))
        self.history = []

    def forward(self, x):
        self.history.append(x[0])
        return self.norm(self.linear(x) * self.gain) * self.local

    def get_extra_state(self):
        return {"history": self.history}

    def set_extra_state(self, state):
        self.history = state["history"]


@on_ranks(2)
def test_what_is_local_to_a_rank_stays_its_own(device, tmp_path):
    def build():
        torch.manual_seed(0)
        model = Stateful()
        hp.fully_shard(model, mesh=mesh_of(device), ignored_params={model.local})
        return model, torch.optim.NAdam(model.parameters())

    model, optimizer = build()
    torch.manual_seed(dist.get_rank())
    (model(torch.randn(4, 3)) - torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    model.local.detach().add_(dist.get_rank())
    save = hp.save_checkpoint(tmp_path, model, optimizer)
    own = json.loads((save / "rank-00001.json").read_text())["record"]
    assert {*own["model"]} == {"local", "norm.running_mean", "norm.running_var", "_extra_state"}
    again, its_optimizer = build()
    hp.load_checkpoint(tmp_path, again, its_optimizer)
    for found, expected in ((again, model), (its_optimizer, optimizer)):
        assert_same(local_copy(found.state_dict()), local_copy(expected.state_dict()), 0)

    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        alone = Stateful()
        with pytest.raises(ValueError, match=r"each had their own 'local'.*strict=False"):
            hp.load_checkpoint(tmp_path, alone)
        hp.load_checkpoint(tmp_path, alone, strict=False)
        assert torch.equal(alone.local, model.local)
        assert torch.equal(alone.norm.running_mean, model.norm.running_mean)


@on_ranks(2, devices=ALL_DEVICES)
def test_resumes_into_a_meta_model(device, tmp_path):
    mesh = mesh_of(device)
    model, optimizer, plain, reference = trained(mesh)
    hp.save_checkpoint(tmp_path, model, optimizer)
    with torch.device("meta"):
        model = plain_net()
    hp.fully_shard(model, mesh=mesh)
    optimizer = OPTIMIZERS["adamw"](two_groups(model))
    hp.load_checkpoint(tmp_path, model, optimizer)
    go_on(model, optimizer, mesh)
    go_on(plain, reference)
    assert_same_weights(model, plain)


@on_ranks(2)
def test_torch_reads_the_tensors_of_a_save(device, tmp_path):
    model, optimizer, plain, _ = trained(mesh_of(device))
    save = hp.save_checkpoint(tmp_path, model, optimizer)
    state = {"model": {"first.weight": torch.empty(7, 5)}}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(save)), no_dist=True)
    torch.testing.assert_close(state["model"]["first.weight"], plain.first.weight.detach())


@on_ranks(2)
def test_wrappers_mixed_precision_and_a_gathered_model(device, tmp_path):
    def build(seed, wrap):
        model = plain_net(seed).bfloat16()
        if wrap:
            model.narrow = checkpoint_wrapper(model.narrow)
        policy = hp.MixedPrecisionPolicy(torch.bfloat16, apply_grad_on_fp32_main_grad=True)
        whole = {model.first.bias} if wrap else None
        hp.fully_shard(model, mesh=mesh, mp_policy=policy, replicate_params=whole)
        return model, hp.optim.AdamW(model.parameters(), lr=0.1)

    mesh, x = mesh_of(device), torch.ones(2, 5)
    model, optimizer = build(0, wrap=True)
    train(model, optimizer, mesh=mesh)
    model.unshard()
    hp.save_checkpoint(tmp_path, torch.compile(model, backend="eager"), optimizer)
    other, its_optimizer = build(1, wrap=False)
    other.unshard()
    hp.load_checkpoint(tmp_path, other, its_optimizer)
    with torch.no_grad():
        assert other(x) == model(x)
    pairs = ((other, its_optimizer), (model, optimizer))
    assert_same(*(hp.consolidate_optimizer_state(*p, recipient_rank=None) for p in pairs), 0)


@on_ranks(2, devices=ACCELERATORS)
def test_a_non_blocking_save_races_with_nothing(device, tmp_path):
    mesh = mesh_of(device)
    model, optimizer, *_ = trained(mesh)
    with no_races(device, device_syncs=0):
        future = hp.save_checkpoint(tmp_path, model, optimizer, blocking=False)
        train(model, optimizer, mesh=mesh)
        future.result()
