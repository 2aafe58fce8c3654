"""Which units auto_shard chooses, what it passes on, and what it refuses."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor, Replicate, Shard

import hyper_parallel as hp
from hyper_parallel.blocks import find_units
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp, squares


class Holder(nn.Module):
    def __init__(self, declared=None, **children):
        super().__init__()
        self._no_split_modules = declared
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return x


class Layer(Holder):
    def __init__(self):
        super().__init__(experts=nn.ModuleList([mlp(), mlp()]))


class Stem(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)


def listed(*modules):
    return nn.ModuleList(modules)


def stage():
    return Holder(layers=listed(Layer(), Layer()))


CHOICES = {
    "a list, but not the experts in its blocks": (stage, ["layers.0", "layers.1"]),
    "nothing repeated": (lambda: Holder(a=Stem(), b=Layer().experts[0][0]), []),
    "what a Sequential repeats": (
        lambda: nn.Sequential(Stem(), Layer(), nn.Tanh(), nn.Tanh(), Layer()),
        ["1", "4"],
    ),
    "lists of containers": (
        lambda: Holder(a=listed(listed(Stem(), nn.Tanh()), nn.ModuleDict({"b": Stem()}))),
        ["a.0.0", "a.1.b"],
    ),
    "one block used twice": (lambda: Holder(a=listed(*[Layer()] * 2)), ["a.0"]),
    "declared classes, but no one-off": (
        lambda: Holder(["Layer", "Stem"], stem=Stem(), stages=listed(stage()), last=Layer()),
        ["stages.0.layers.0", "stages.0.layers.1", "last"],
    ),
    "a declaration that matches nothing": (lambda: Holder(["Gone"], a=listed(Stem())), ["a.0"]),
    "a declaring backbone beside a list": (
        lambda: Holder(backbone=Holder({"Layer"}, a=Layer(), b=Layer()), heads=listed(Stem())),
        ["backbone.a", "backbone.b", "heads.0"],
    ),
    "wrappers rather than what they wrap": (
        lambda: Holder(["Layer"], a=listed(checkpoint_wrapper(Layer()), torch.compile(Layer()))),
        ["a.0", "a.1"],
    ),
}


@pytest.mark.parametrize("case", CHOICES)
def test_the_choice_of_units(case):
    make, expected = CHOICES[case]
    assert [unit.name for unit in find_units(make())] == [*expected, ""]


def test_a_conditional_module_is_one_unit_and_comes_before_the_block_around_it():
    model = Holder(tower=stage(), layers=listed(Layer()))
    units = find_units(model, [model.tower, model.layers[0].experts])
    assert [(unit.name, unit.conditional) for unit in units] == [
        ("tower", True),
        ("layers.0.experts.0", True),
        ("layers.0.experts.1", True),
        ("layers.0", False),
        ("", False),
    ]


def tied():
    net = Net()
    net.blocks[2][0].weight = net.blocks[0][0].weight
    net.blocks[1][2].bias = net.stem.bias
    return net


@on_ranks(2, devices=ALL_DEVICES)
def test_tied_weights_stay_tied_and_train_as_the_plain_model(device):
    twins = Twins(tied)
    model = hp.auto_shard(twins.model, mesh_of(device))
    assert model is twins.model
    assert [m for m in model.modules() if isinstance(m, hp.HSDPModule)] == [model, *model.blocks]
    twins.train()
    assert model.blocks[2][0].weight is model.blocks[0][0].weight
    assert model.blocks[1][2].bias is model.stem.bias


@on_ranks(2)
def test_options_reach_every_unit_and_output_dtype_only_the_root():
    model = Net()
    hp.auto_shard(
        model,
        mp_policy=hp.MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32),
        replicate_params=(block[0].bias for block in model.blocks),
        ignored_params=iter([model.blocks[2][2].bias.requires_grad_(False)]),
        shard_placement_fn=lambda param: Shard(param.ndim - 1),
    )
    assert all(block[0].bias.placements == (Replicate(),) for block in model.blocks)
    assert model.blocks[2][0].weight.placements == model.head.weight.placements == (Shard(1),)
    assert not isinstance(model.blocks[2][2].bias, DTensor)
    model.blocks[2][2].bias.data = model.blocks[2][2].bias.data.bfloat16()
    assert model(batch(0, 0, model)).dtype == torch.float32
    assert model.blocks[0](torch.ones(DIM)).dtype == torch.bfloat16


@on_ranks(2)
def test_conditional_modules_and_ones_sharded_by_hand():
    class Optional(Net):
        def forward(self, x, extra=False):
            return super().forward(self.tower(x) if extra else x)

    def make():
        net = Optional()
        net.tower = mlp()
        return net

    twins = Twins(make)
    by_hand = hp.get_hsdp_state(hp.fully_shard(twins.model.blocks[1]))
    hp.auto_shard(twins.model, conditional=[twins.model.tower])
    assert hp.get_hsdp_state(twins.model.blocks[1]) is by_hand
    twins.train(lambda net, step, rank: net(batch(step, rank, net), step == rank).square().mean())


@on_ranks(2)
def test_a_refusal_leaves_the_model_as_it_was():
    twins = Twins()
    model = twins.model
    before = list(model.parameters())
    late = {model.head.bias}
    refusals = [
        (ValueError, "head.bias", {"shard_placement_fn": lambda p: Shard(3 * (p in late))}),
        (ValueError, "head.bias", {"ignored_params": late, "replicate_params": late}),
        (ValueError, "divisor", {"reshard_after_forward": 3}),
        (TypeError, "reshard", {"reshard": True}),
        (TypeError, "mesh", {"mesh": 2}),
        (TypeError, "list of the model's modules", {"conditional": True}),
        (TypeError, "get_submodule", {"conditional": ["head"]}),
        (ValueError, "not inside the model", {"conditional": [mlp()]}),
        (ValueError, "not inside the model", {"conditional": [model]}),
    ]
    for kind, text, options in refusals:
        with pytest.raises(kind, match=text):
            hp.auto_shard(model, **options)
    with pytest.raises(ValueError, match="has no forward"):
        hp.auto_shard(model.blocks)
    with pytest.raises(TypeError, match="takes a module"):
        hp.auto_shard(list(model.blocks))
    assert not any(isinstance(module, hp.HSDPModule) for module in model.modules())
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))

    hp.auto_shard(model)
    with pytest.raises(ValueError, match="already sharded"):
        hp.auto_shard(model)
    twins.train(squares, steps=1)
