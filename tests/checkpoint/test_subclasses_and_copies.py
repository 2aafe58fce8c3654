"""torchao's tensor subclasses, and DTensors in `extra`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import hyper_parallel as hp
from tests.checkpoint.state_twins import assert_same, mesh_of, plain_net, trained, twins
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.safetensors_files import load_file


@on_ranks(4, devices=ALL_DEVICES)
def test_an_averaged_copy_resumes_on_any_mesh(device, tmp_path):
    model, _, plain, _ = trained(mesh_of(device, 2, 2))
    average = {name: param.detach() * 2 for name, param in model.named_parameters()}
    mesh = model.first.weight.device_mesh
    other = distribute_tensor(torch.arange(22.0, device=device), mesh, [Replicate(), Shard(0)])
    extra = {"named": average, "listed": [*average.values()], "other": other}
    hp.save_checkpoint(tmp_path, model, extra=extra, blocking=False)
    expected = {name: param.detach() * 2 for name, param in plain.named_parameters()}
    expected = {"named": expected, "listed": [*expected.values()], "other": torch.arange(22.0)}

    assert_same(hp.load_checkpoint(tmp_path, plain_net(1)), expected)
    for options in {"offload": True}, {"shard_placement_fn": lambda p: Shard(p.ndim - 1)}:
        model, _ = twins(mesh_of(device), seed=1, **options)
        extra = hp.load_checkpoint(tmp_path, model)
        assert extra["other"].full_tensor().tolist() == list(range(22))
        for copies in extra["named"].values(), extra["listed"]:
            for each, param in zip(copies, model.parameters(), strict=True):
                assert each.placements == param.placements
                assert torch.equal(each.to_local(), 2 * param.detach().to_local())


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 128, bias=False), nn.Tanh(), nn.Linear(128, 32))


def train(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
        model(torch.randn(16, 128, generator=generator)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    return {name: whole.clone() for name, whole in hp.whole_parameters(model)}


@on_ranks(2)
def test_float8_weights(tmp_path):
    float8 = pytest.importorskip("torchao.float8")

    def build(seed, **options):
        config = float8.Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
        model = float8.convert_to_float8_training(layers(seed), config=config)
        hp.fully_shard(model, **options)
        return model, torch.optim.AdamW(model.parameters(), lr=0.01)

    model, optimizer = build(0)
    train(model, optimizer, [0, 1])
    hp.save_checkpoint(tmp_path / "run", model, optimizer)
    hp.export_safetensors(model, tmp_path / "export")
    hp.load_checkpoint(tmp_path / "run", plain := layers(1))
    assert_same(plain.state_dict(), load_file(tmp_path / "export/model.safetensors"), 0)
    train(model, optimizer, [2, 3])

    again, its_optimizer = build(2)
    hp.load_checkpoint(tmp_path / "run", again, its_optimizer)
    assert type(again[0].weight.to_local()) is type(model[0].weight.to_local()) is not torch.Tensor
    train(again, its_optimizer, [2, 3])
    x = torch.ones(16, 128)
    with torch.no_grad():
        assert torch.equal(again(x), model(x))


class Scaled(torch.Tensor):
    """Integers, with a scale that is in no tensor."""

    def __new__(cls, codes, settings):
        tensor = cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        tensor.codes, tensor.settings = codes, settings
        return tensor

    def __tensor_flatten__(self):
        return ["codes"], self.settings

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return cls(args[0].codes, args[0].settings)  # for `detach`, and `copy_` onto itself


def test_a_subclass_loads_only_into_one_with_its_settings(tmp_path):
    def build(code, scale, device):
        codes = torch.full((3,), code, dtype=torch.int8)
        (model := nn.Module()).register_buffer("weight", Scaled(codes, (scale, device)))
        return model

    hp.save_checkpoint(tmp_path, build(5, 0.5, torch.device("cuda:1")))
    with pytest.raises(ValueError, match=r"weight was saved.*0\.5.*0\.25"):
        hp.load_checkpoint(tmp_path, build(0, 0.25, torch.device("cuda:1")))
    hp.load_checkpoint(tmp_path, model := build(0, 0.5, torch.device("cpu")))
    assert model.weight.codes.tolist() == [5] * 3


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
@on_ranks(2)
def test_quantized_optimizer_state(tmp_path, name):
    kind = getattr(pytest.importorskip("torchao.optim"), name)
    torch.compiler.set_stance("force_eager")

    def build(seed, shard=hp.fully_shard):
        model = shard(layers(seed))
        return model, kind(model.parameters(), lr=0.01)

    model, optimizer = build(0)
    train(model, optimizer, [0, 1])
    assert type(optimizer.state[model[0].weight]["exp_avg"].to_local()) is not torch.Tensor
    hp.save_checkpoint(tmp_path, model, optimizer, blocking=False)
    train(model, optimizer, [2, 3])
    again, its_optimizer = build(1)
    hp.load_checkpoint(tmp_path, again, its_optimizer)
    train(again, its_optimizer, [2, 3])
    assert_same(weights(again), weights(model), 0)

    plain, its_optimizer = build(2, shard=lambda model: model)
    before = copy.deepcopy(plain.state_dict())
    with pytest.raises(ValueError, match=r"exp_avg.*cannot be resharded"):
        hp.load_checkpoint(tmp_path, plain, its_optimizer)
    assert_same(plain.state_dict(), before, 0)
    hp.load_checkpoint(tmp_path, plain)
