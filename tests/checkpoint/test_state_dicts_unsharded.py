"""State dicts and consolidation of unsharded models, with no process group."""

import copy
import dataclasses
import inspect

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as torch_helpers
from torch.optim.optimizer import register_optimizer_step_post_hook

import hyper_parallel as hp
from tests.checkpoint.state_twins import OPTIMIZERS, assert_same, plain_net, train, two_groups

Options = hp.StateDictOptions
MORE_OPTIMIZERS = {
    **OPTIMIZERS,
    "flat": hp.optim.AdamW,
    "adafactor": torch.optim.Adafactor,
    "adadelta": torch.optim.Adadelta,
    "adamax": torch.optim.Adamax,
    "asgd": torch.optim.ASGD,
    "radam": torch.optim.RAdam,
    "rprop": torch.optim.Rprop,
}


@pytest.mark.parametrize("verb", ["get", "set"])
@pytest.mark.parametrize("noun", ["model_state_dict", "optimizer_state_dict", "state_dict"])
def test_signatures_are_torchs(verb, noun):
    def outline(lib):
        parameters = inspect.signature(getattr(lib, f"{verb}_{noun}")).parameters
        return [(p.name, p.kind, p.default) for p in parameters.values()]

    assert outline(hp) == outline(torch_helpers)


def test_torch_has_added_no_option_that_we_would_ignore():
    assert {field.name for field in dataclasses.fields(Options)} <= {
        *("full_state_dict", "cpu_offload", "ignore_frozen_params", "keep_submodule_prefixes"),
        *("strict", "broadcast_from_rank0", "flatten_optimizer_state_dict", "dsd_fqn_modifiers"),
    }


@pytest.mark.parametrize("name", MORE_OPTIMIZERS)
def test_initial_state_is_the_same_as_none(name):
    models = [plain_net() for _ in range(3)]
    reference, ours, theirs = (MORE_OPTIMIZERS[name](two_groups(model)) for model in models)
    steps, rng = [], torch.get_rng_state()
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        initial = hp.get_optimizer_state_dict(models[1], ours)
        hp.set_optimizer_state_dict(models[1], ours, copy.deepcopy(initial))
    assert not steps and torch.equal(rng, torch.get_rng_state())
    assert_same(ours.state_dict(), reference.state_dict(), tolerance=0)

    # The values are right too, for a loader that keeps them.
    for key, param in models[2].named_parameters():
        theirs.state[param].update(initial["state"].get(key, {}) if name != "momentum" else {})
    for model, optimizer in zip(models, (reference, ours, theirs), strict=True):
        model.uses_late = True
        train(model, optimizer)
        assert_same(model.state_dict(), models[0].state_dict(), tolerance=0)
    assert_same(
        hp.get_optimizer_state_dict(models[0], reference)["state"].keys(), initial["state"].keys()
    )


@pytest.mark.parametrize("maximize", [False, True])
def test_a_real_buffer_of_zeros_is_kept(maximize):
    model = nn.Linear(2, 2)
    first, second = (
        torch.optim.SGD(model.parameters(), momentum=0.9, dampening=0.5, maximize=maximize)
        for _ in range(2)
    )
    model.bias.grad = torch.zeros(2)
    first.step()
    hp.set_optimizer_state_dict(model, second, hp.get_optimizer_state_dict(model, first))
    assert [param is model.bias for param in second.state] == [True]


def test_an_optimizer_that_cannot_be_tried_out_gives_no_empty_template():
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="initial state of LBFGS is unknown"):
        hp.get_optimizer_state_dict(model, torch.optim.LBFGS(model.parameters()))


def test_consolidation_copies_and_keeps_scalars_wide_on_bf16():
    model = nn.Linear(2, 2).bfloat16()
    first, second = (torch.optim.NAdam(model.parameters()) for _ in range(2))
    model(torch.ones(2).bfloat16()).sum().backward()
    first.step()
    state = hp.consolidate_optimizer_state(model, first)
    hp.load_consolidated_optimizer_state(model, second, state)
    for entry in state["state"].values():
        entry["step"] += 1
        entry["exp_avg"] += 1
    assert_same(second.state_dict(), first.state_dict(), tolerance=0)
    assert second.state[model.bias]["mu_product"].dtype == torch.float32


def test_state_takes_the_dtype_that_the_optimizer_steps_in():
    model = plain_net()
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    train(model, optimizer)
    narrow = plain_net().bfloat16()
    resumed = OPTIMIZERS["adamw"](narrow.parameters())
    hp.load_consolidated_optimizer_state(narrow, resumed, optimizer.state_dict())
    assert resumed.state[narrow.first.bias]["exp_avg"].dtype == torch.bfloat16


def test_wrappers_leave_no_prefix():
    plain, inner = plain_net(), plain_net(1)
    inner.late = checkpoint_wrapper(torch.compile(inner.late, backend="eager"))
    inner.narrow = torch.compile(checkpoint_wrapper(inner.narrow), backend="eager")
    model = torch.compile(inner, backend="eager")
    reference, optimizer = (OPTIMIZERS["adamw"](net.parameters()) for net in (plain, model))
    train(plain, reference)
    weights, state = hp.get_state_dict(plain, reference)
    hp.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_same(hp.get_state_dict(model, optimizer), (weights, state), tolerance=0)


@pytest.mark.parametrize("flat", [False, True])
def test_state_follows_names_across_orders_ties_and_optimizers(flat):
    model = plain_net()
    whole = torch.optim.Adam(model.parameters(), lr=0.3)
    train(model, whole)
    state = hp.get_optimizer_state_dict(
        model, whole, options=Options(flatten_optimizer_state_dict=flat)
    )
    if not flat:
        state["state"]["tied.weight"] = state["state"].pop("first.weight")
        state["param_groups"][0]["params"][0] = "tied.weight"
    halves = [torch.optim.Adam(group["params"]) for group in two_groups(model)]
    hp.set_optimizer_state_dict(model, iter(halves), state)
    assert [half.param_groups[0]["lr"] for half in halves] == [0.3, 0.3]
    assert_same(
        hp.get_optimizer_state_dict(model, halves)["state"],
        hp.get_optimizer_state_dict(model, whole)["state"],
        tolerance=0,
    )
    halves[0].param_groups[0]["lr"] = 0.1
    with pytest.raises(ValueError, match="in one group, but were saved with lr"):
        hp.set_optimizer_state_dict(model, whole, hp.get_optimizer_state_dict(model, halves))


def test_frozen_parameters_submodules_and_loose_loading():
    model, other = plain_net(), plain_net(1)
    model.first.weight.requires_grad_(False)
    skipping = Options(ignore_frozen_params=True)
    trainable = hp.get_model_state_dict(model, options=skipping)
    assert set(model.state_dict()) - set(trainable) == {
        "first.weight",
        "tied.weight",
        "narrow.bias",
    }
    assert hp.set_model_state_dict(model, trainable, options=skipping) == ([], [])

    assert list(hp.get_model_state_dict(model, submodules={model.late})) == [
        "late.weight",
        "late.bias",
    ]
    bare = Options(keep_submodule_prefixes=False)
    part = hp.get_model_state_dict(model, submodules={model.late}, options=bare)
    assert list(part) == ["weight", "bias"]
    given = {other.late: {**part, "stray": torch.ones(1)}}
    result = hp.set_model_state_dict(other, given, options=Options(strict=False))
    assert "first.bias" in result.missing_keys and result.unexpected_keys == ["late.stray"]
    assert torch.equal(other.late.weight, model.late.weight)


class Renaming(nn.Module):
    """Its hooks show `inner.weight` as `weight`, and it has extra state."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Embedding(2, 2)
        self.extra = {"seen": torch.rand(3)}
        self.register_state_dict_post_hook(
            lambda _, state, *__: state.update(weight=state.pop("inner.weight"))
        )
        self.register_load_state_dict_pre_hook(
            lambda _, state, *__: state.update({"inner.weight": state.pop("weight")})
        )

    def renamed(self):
        return {"weight": "inner"}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


def test_renamed_keys_and_extra_state():
    model, other = Renaming(), Renaming()
    options = Options(full_state_dict=True, broadcast_from_rank0=True, dsd_fqn_modifiers="renamed")
    hp.set_model_state_dict(other, hp.get_model_state_dict(model, options=options), options=options)
    assert_same(other.state_dict(), model.state_dict(), tolerance=0)
    model.inner.requires_grad_(False)
    options.ignore_frozen_params = True
    assert list(hp.get_model_state_dict(model, options=options)) == ["_extra_state"]


def test_refusals():
    model = plain_net()
    with pytest.raises(ValueError, match="Build the optimizer after"):
        hp.get_optimizer_state_dict(model, torch.optim.SGD(plain_net().parameters()))
    with pytest.raises(ValueError, match="needs `full_state_dict=True`"):
        hp.set_model_state_dict(model, {}, options=Options(broadcast_from_rank0=True))
    with pytest.raises(TypeError, match="Expected an optimizer"):
        hp.consolidate_optimizer_state(model, None)


@pytest.mark.parametrize("flat", [False, True])
def test_state_that_belongs_to_no_parameter_survives(flat):
    model = plain_net()
    first, second = (torch.optim.Adam(model.parameters()) for _ in range(2))
    train(model, first)
    first.state["all"] = {"steps": 2, "norms": torch.rand(3)}
    options = Options(flatten_optimizer_state_dict=flat)
    hp.set_optimizer_state_dict(
        model, second, hp.get_optimizer_state_dict(model, first, options=options)
    )
    assert_same(second.state_dict(), first.state_dict(), tolerance=0)
