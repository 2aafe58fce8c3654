"""Saving and loading see the true values, and interchange with an optimizer that does not swap."""

from typing import Any

import mindspore as ms
import pytest

from hyper_parallel.mindspore import swap_optimizer
from hyper_parallel.swapping import SwapOptimizerConfig
from tests.mindspore.support import assert_identical, bits, make_params, released, train

MASTERS = SwapOptimizerConfig(include_master_params=True)


def through_state_dict(source: Any, target: Any) -> None:
    ms.save_checkpoint(source.state_dict(), "state.ckpt")
    target.load_state_dict(ms.load_checkpoint("state.ckpt"), strict=False)


def through_cell(source: Any, target: Any) -> None:
    ms.save_checkpoint(source, "cell.ckpt")
    assert ms.load_param_into_net(target, ms.load_checkpoint("cell.ckpt")) == ([], [])


@pytest.mark.parametrize("transfer", [through_state_dict, through_cell])
def test_training_continues_across_checkpoints(optimizer_class: Any, transfer: Any) -> None:
    dtype = ms.bfloat16 if optimizer_class.__name__ == "AdamW" else ms.float32

    def build(seed: int) -> Any:
        return optimizer_class(make_params(dtype, seed), [0.4, 0.3, 0.2, 0.1, 0.05, 0.01])

    reference = build(0)
    train(reference, *range(6))
    relay = [swap_optimizer(build(0), MASTERS), build(1), swap_optimizer(build(2), MASTERS)]
    away = released(relay[-1])
    for leg, optimizer in enumerate(relay):
        if leg:
            transfer(relay[leg - 1], optimizer)
            assert released(relay[-1]) == away
        train(optimizer, 2 * leg, 2 * leg + 1)
    assert_identical(relay[-1], reference)


@pytest.mark.parametrize("transfer", [through_state_dict, through_cell])
def test_rolling_back_an_optimizer_that_has_stepped(optimizer_class: type, transfer: Any) -> None:
    plain, swapped = optimizer_class(make_params()), swap_optimizer(optimizer_class(make_params()))
    train(plain, 0)
    train(swapped, 7, 8)
    transfer(plain, swapped)
    for optimizer in (plain, swapped):
        train(optimizer, 1, 2)
    assert_identical(swapped, plain)


def test_swapping_can_begin_after_loading(optimizer_class: type) -> None:
    plain, resumed = optimizer_class(make_params()), optimizer_class(make_params(seed=1))
    train(plain, 0)
    through_cell(plain, resumed)
    for optimizer in (plain, swap_optimizer(resumed)):
        train(optimizer, 1, 2)
    assert_identical(resumed, plain)


def test_a_strict_load_copies(optimizer_class: type) -> None:
    source, target = (swap_optimizer(optimizer_class(make_params(seed=s))) for s in (0, 1))
    train(source, 0)
    assert target.load_state_dict(source.state_dict()) == ([], [])
    assert_identical(target, source)
    before = bits(source)
    train(target, 1)
    assert bits(source) == before


def test_a_state_that_does_not_fit_changes_nothing() -> None:
    optimizer = swap_optimizer(ms.nn.Adam(make_params()))
    before = bits(optimizer)
    state = ms.nn.Adam(make_params(seed=1)).state_dict()
    with pytest.raises(ValueError, match=r"'moment2\.head' must be a Tensor of shape \(1031,\)"):
        optimizer.load_state_dict({**state, "moment2.head": ms.ops.ones(3)})
    state["stray"] = state.pop("moment1.up")
    with pytest.raises(ValueError, match=r"lacks \['moment1.up'\] and adds \['stray'\]"):
        optimizer.load_state_dict(state)
    assert bits(optimizer) == before
    assert optimizer.load_state_dict(state, strict=False) == (["moment1.up"], ["stray"])


def test_swapped_masters_reload_from_the_model(formers_adamw: type) -> None:
    plain = formers_adamw(make_params(ms.bfloat16))
    swapped = swap_optimizer(formers_adamw(make_params(ms.bfloat16)), MASTERS)
    stale = bits(swapped)["main_param.up"]
    for optimizer in (plain, swapped):
        weights = {param.name: param for param in make_params(ms.bfloat16, seed=1)}
        optimizer.load_state_dict(weights, strict=False)
        optimizer.reload_main_params_from_model()
    assert bits(swapped)["main_param.up"] != stale
    for optimizer in (plain, swapped):
        train(optimizer, 0)
    assert_identical(swapped, plain)
