"""What cannot swap is refused by name, and left as it was."""

import sys
from collections.abc import Iterator
from typing import Any

import mindspore as ms
import pytest
from mindspore import nn, ops

from hyper_parallel.mindspore import swap_optimizer
from hyper_parallel.swapping import SwapOptimizerConfig
from tests.mindspore.support import SHAPES, bits, gradients, make_params, released, train


def assert_refused(optimizer: Any, cause: str, **config: Any) -> None:
    before = type(optimizer), bits(optimizer), released(optimizer)
    with pytest.raises(ValueError, match=cause):
        swap_optimizer(optimizer, SwapOptimizerConfig(**config))
    assert (type(optimizer), bits(optimizer), released(optimizer)) == before


@pytest.fixture
def restore_mode() -> Iterator[None]:
    yield
    ms.set_context(mode=ms.PYNATIVE_MODE)


def test_unsupported_optimizers() -> None:
    class AdamW(nn.Adam):
        pass

    assert_refused(nn.SGD(make_params()), "Unsupported optimizer .*SGD")
    assert_refused(AdamW(make_params()), "Unsupported optimizer .*AdamW")
    assert_refused(swap_optimizer(nn.Adam(make_params())), "already swaps")


@pytest.mark.parametrize("option", ["use_lazy", "use_offload"])
def test_adam_variants(option: str) -> None:
    assert_refused(nn.Adam(make_params(), **{option: True}), option)


@pytest.mark.parametrize("option", ["use_parallel", "enable_cpu_offload"])
def test_options_that_cannot_be_built_on_a_cpu(optimizer_class: type, option: str) -> None:
    optimizer = optimizer_class(make_params())
    setattr(optimizer, option, True)
    assert_refused(optimizer, option)


def test_updates_that_have_no_swapping_path(formers_adamw: type) -> None:
    assert_refused(formers_adamw(make_params(), use_fused=True), "fused")
    centred = nn.Adam([{"params": make_params(), "grad_centralization": True}])
    assert_refused(centred, "grad_centralization")
    unfused = nn.AdamWeightDecay(make_params())
    unfused.use_fused_opt = False
    assert_refused(unfused, "use_fused_opt")
    assert_refused(nn.AdamWeightDecay(make_params(ms.bfloat16)), "bfloat16")


def test_another_mindformers(formers_adamw: type, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(sys.modules["mindformers"], "__version__", "2.1.0")
    assert_refused(formers_adamw(make_params()), r"not 2\.1\.0")


def test_distributed_parameters(formers_adamw: type) -> None:
    optimizer = formers_adamw(make_params())
    optimizer.parameters[2].device_mesh = object()
    assert_refused(optimizer, "'up' is a DTensor")


def test_configs_that_do_not_fit(optimizer_class: type) -> None:
    optimizer = optimizer_class(make_params())
    assert_refused(optimizer, "packed_swap", packed_swap=True)
    for key in ("max_exp_avg_sq", "master_param", "momentum"):
        assert_refused(optimizer, f"{key}.*lacks", state_keys=["exp_avg", key])


def test_masters_of_an_optimizer_that_keeps_none() -> None:
    assert_refused(nn.Adam(make_params(ms.float16)), "no fp32 masters", include_master_params=True)


def test_duplicate_state_names() -> None:
    params = make_params()
    params[0].name = "moment1.up"
    assert_refused(nn.Adam(params), r"duplicate state names, \['moment1.up'\]")


@pytest.mark.parametrize("cls", [nn.Adam, nn.AdamWeightDecay])
def test_an_optimizer_that_was_compiled(cls: type) -> None:
    optimizer = cls(make_params())
    train(optimizer, 0)
    assert_refused(optimizer, "already stepped")


@pytest.mark.usefixtures("restore_mode")
def test_graph_mode() -> None:
    optimizer = nn.Adam(make_params())
    ms.set_context(mode=ms.GRAPH_MODE)
    assert_refused(optimizer, "PyNative")


@pytest.mark.usefixtures("restore_mode")
@pytest.mark.parametrize("how", ["jit", "graph mode"])
def test_a_compiled_step(optimizer_class: type, how: str) -> None:
    optimizer = swap_optimizer(optimizer_class(make_params()))
    before, grads = bits(optimizer), gradients(optimizer)

    def step(grads: Any) -> Any:
        return optimizer(grads)

    if how == "graph mode":
        ms.set_context(mode=ms.GRAPH_MODE)
    with pytest.raises(ValueError, match="cannot be compiled"):
        (ms.jit(step) if how == "jit" else step)(grads)
    assert bits(optimizer) == before


def test_bad_gradients(optimizer_class: type) -> None:
    optimizer = swap_optimizer(optimizer_class(make_params()))
    before, good = bits(optimizer), gradients(optimizer)
    cases = [
        (good[:-1], "5 gradients, got 4"),
        ((*good, good[0]), "5 gradients, got 6"),
        (good[0], "tuple of 5 gradients"),
        ((*good[:-1], None), "'head'.*NoneType"),
        ((ops.ones(SHAPES["embed"]).to_coo(), *good[1:]), "'embed'.*COOTensor"),
        ((*good[:-1], ops.ones(1)), r"'head'.*got shape \(1,\)"),
    ]
    if optimizer_class is nn.Adam:
        cases.append(((*good[:-1], good[-1].half()), "'head' is Float16"))
    for bad, cause in cases:
        with pytest.raises(ValueError, match=cause):
            optimizer(bad)
    assert bits(optimizer) == before
