"""What is swapped is really gone from the tensors that the kernels use."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, nn

from hyper_parallel.mindspore import swap_optimizer
from hyper_parallel.swapping import SwapOptimizerConfig
from tests.mindspore.support import (
    LARGE,
    SHAPES,
    bits,
    equal_params,
    make_params,
    released,
    train,
    working_state,
)


def names(prefixes: list[str], params: Any = LARGE) -> set[str]:
    return {f"{prefix}.{param}" for prefix in prefixes for param in params}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, names(["moment1", "moment2", "vhat"])),
        ({"min_numel": 0, "packed_swap": False}, names(["moment1", "moment2", "vhat"], SHAPES)),
        ({"state_keys": ["exp_avg"], "min_numel": 67 * 33}, {"moment1.embed"}),
        ({"state_keys": ["exp_avg_sq", "max_exp_avg_sq"]}, names(["moment2", "vhat"])),
    ],
)
def test_the_config_chooses_the_state(config: dict[str, Any], expected: set[str]) -> None:
    optimizer = nn.Adam(make_params(), use_amsgrad=True)
    swap_optimizer(optimizer, SwapOptimizerConfig(**config))
    assert released(optimizer) == expected
    train(optimizer, 0, 1)
    assert released(optimizer) == expected


@pytest.mark.parametrize(
    ("config", "prefixes"),
    [
        ({}, ["adam_m", "adam_v"]),
        ({"include_master_params": True, "state_keys": ["exp_avg"]}, ["adam_m", "main_param"]),
        ({"state_keys": ["master_param"]}, ["main_param"]),
    ],
)
def test_masters_swap_on_request(formers_adamw: type, config: Any, prefixes: list[str]) -> None:
    optimizer = formers_adamw(make_params(ms.bfloat16))
    train(swap_optimizer(optimizer, SwapOptimizerConfig(**config)), 0)
    assert released(optimizer) == names(prefixes)


def test_one_batch_is_resident_at_a_time() -> None:
    optimizer = swap_optimizer(nn.Adam(equal_params(32, 1024)))
    kernel, resident = optimizer.opt, []

    def watched(param: Parameter, moment: Parameter, *rest: Any) -> Any:
        host = optimizer.state_dict()[moment.name]
        assert not np.shares_memory(moment.asnumpy(), host.asnumpy())
        resident.append(sum(t.untyped_storage().nbytes() for t in working_state(optimizer)))
        return kernel(param, moment, *rest)

    optimizer.opt = watched
    train(optimizer, 0)
    assert resident == [32 * 1024 * 8 // 16] * 32


def test_a_failed_kernel_leaves_the_state_on_the_host() -> None:
    optimizer = swap_optimizer(nn.Adam(make_params()))
    train(optimizer, 0)
    away, before = released(optimizer), bits(optimizer)

    def failing(*args: Any) -> None:
        raise MemoryError

    optimizer.opt = failing
    with pytest.raises(MemoryError):
        train(optimizer, 1)
    assert released(optimizer) == away
    assert all(bits(optimizer)[name] == before[name] for name in away)


def test_a_fresh_process_holds_the_state_once_and_no_torch() -> None:
    """In its own process, where no memory that earlier tests freed can hide a second copy."""
    command = [sys.executable, "-m", "tests.mindspore.fresh_process"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    report = json.loads(output.splitlines()[-1])
    assert "hyper_parallel.mindspore" in report["imports"]
    assert "torch" not in report["imports"]
    for name in ("Adam", "AdamWeightDecay"):
        assert 0.9 < report["copies of the state"][name] < 1.3
