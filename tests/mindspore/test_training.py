"""Swapped training equals unswapped training, to the bit."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn

from hyper_parallel.mindspore import swap_optimizer
from hyper_parallel.swapping import SwapOptimizerConfig, is_swap_optimizer
from tests.mindspore.support import assert_identical, bits, gradients, make_params, released, train


class GrowingDecay(nn.Cell):
    def construct(self, step: Tensor) -> Tensor:
        return step.astype(ms.float32) * 0.01 + 0.01


def check(build: Callable[[], Any], **config: Any) -> None:
    plain, swapped = build(), swap_optimizer(build(), SwapOptimizerConfig(**config))
    start = bits(swapped)["embed"]
    for step in range(4):
        results = [optimizer(gradients(optimizer, step)) for optimizer in (plain, swapped)]
        assert len(results[0]) == len(results[1])
        assert_identical(swapped, plain)
        assert released(swapped)
    assert bits(swapped)["embed"] != start
    assert swapped.global_step.item() == 4


@pytest.mark.parametrize("swap_times", [1, 2, 16])
def test_any_number_of_batches(optimizer_class: type, swap_times: int) -> None:
    check(lambda: optimizer_class(make_params(), 0.01, weight_decay=0.1), swap_times=swap_times)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_nesterov": True},
        {"use_amsgrad": True, "beta2": 0.5},
        {"loss_scale": 100.0, "weight_decay": 0.1},
    ],
    ids=str,
)
def test_adam_options(options: dict[str, Any]) -> None:
    check(lambda: nn.Adam(make_params(), 0.01, **options), min_numel=0)


def test_float16(optimizer_class: type) -> None:
    check(lambda: optimizer_class(make_params(ms.float16), 0.01, eps=1e-3, weight_decay=0.1))


@pytest.mark.parametrize("masters", [False, True])
def test_bfloat16_with_masters(formers_adamw: type, masters: bool) -> None:
    check(
        lambda: formers_adamw(make_params(ms.bfloat16), 0.01, weight_decay=0.1),
        include_master_params=masters,
    )


def test_schedules_advance_once_a_call(optimizer_class: type) -> None:
    check(lambda: optimizer_class(make_params(), nn.CosineDecayLR(0.001, 0.1, 6)))


@pytest.mark.parametrize("cls", [nn.Adam, nn.AdamWeightDecay])
def test_weight_decay_advances_once_a_call(cls: type) -> None:
    check(lambda: cls(make_params(), [0.4, 0.3, 0.2, 0.1], weight_decay=GrowingDecay()))


@pytest.mark.parametrize("rate", [None, 0.05, [0.4, 0.3, 0.2, 0.1]], ids=str)
def test_parameter_groups(optimizer_class: type, rate: Any) -> None:
    def build() -> Any:
        params = make_params()
        groups = [
            {"params": params[::2], "weight_decay": 0.2},
            {"params": params[1::2], **({"lr": rate} if rate else {})},
            {"order_params": params},
        ]
        return optimizer_class(groups, 0.01)

    check(build, swap_times=3)


@pytest.mark.parametrize("cls", [nn.Adam, nn.AdamWeightDecay])
def test_a_scalar_parameter(cls: type) -> None:
    def build() -> Any:
        return cls([*make_params(), Parameter(Tensor(2.0, ms.float32), "scale")])

    check(build, min_numel=0)


def test_the_learning_rate_can_be_set_between_steps(optimizer_class: type) -> None:
    plain, swapped = optimizer_class(make_params()), swap_optimizer(optimizer_class(make_params()))
    for optimizer in (plain, swapped):
        train(optimizer, 0)
        ms.ops.assign(optimizer.learning_rate, Tensor(0.5, ms.float32))
        train(optimizer, 1)
    assert_identical(swapped, plain)


def test_it_is_still_the_same_optimizer(optimizer_class: type) -> None:
    optimizer = optimizer_class(make_params())
    assert not is_swap_optimizer(optimizer)
    assert swap_optimizer(optimizer) is optimizer
    assert is_swap_optimizer(optimizer)
    assert isinstance(optimizer, optimizer_class)


def test_a_network_learns_in_a_train_step_cell(optimizer_class: type) -> None:
    rng = np.random.default_rng(0)
    inputs, targets = (Tensor(rng.standard_normal((8, 40), dtype=np.float32)) for _ in range(2))

    def run(wrap: Callable[[Any], Any]) -> tuple[Any, list[float]]:
        net = nn.Dense(40, 40, weight_init="zeros", bias_init="ones")
        optimizer = wrap(optimizer_class(net.trainable_params(), 0.01))
        step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer)
        return step, [step(inputs, targets).item() for _ in range(5)]

    (plain, expected), (swapped, losses) = run(lambda optimizer: optimizer), run(swap_optimizer)
    assert losses == expected
    assert losses[-1] < losses[0]
    assert_identical(swapped, plain)
    assert len(released(swapped.optimizer)) == 2


def test_compiled_forward_and_backward_see_the_updates(optimizer_class: type) -> None:
    inputs = Tensor(np.random.default_rng(0).standard_normal((8, 40), dtype=np.float32))

    def run(wrap: Callable[[Any], Any]) -> list[float]:
        net = nn.Dense(40, 40, weight_init="ones", bias_init="ones")
        optimizer = wrap(optimizer_class(net.trainable_params(), 0.01))

        @ms.jit
        def forward(x: Tensor) -> Tensor:
            return net(x).square().mean()

        losses = []
        for _ in range(4):
            loss, grads = ms.value_and_grad(forward, None, optimizer.parameters)(inputs)
            losses.append(loss.item())
            optimizer(grads)
        return losses

    losses = run(swap_optimizer)
    assert losses == run(lambda optimizer: optimizer)
    assert losses == sorted(set(losses), reverse=True)
