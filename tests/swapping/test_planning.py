"""The parts of optimizer swapping that need no framework."""

import dataclasses
import itertools
import subprocess
import sys
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel.swapping import SwapOptimizerConfig, is_swap_optimizer
from hyper_parallel.swapping.batches import ParamSlice, StateSize, plan_batches
from hyper_parallel.swapping.config import resolve_config
from hyper_parallel.swapping.marker import SwapOptimizerBase

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
NUMELS = st.one_of(st.integers(0, 300), st.integers(0, 10**10))
WIDTHS = st.sampled_from([0, 2, 4, 8, 12])
SIZES = st.lists(st.builds(StateSize, NUMELS, WIDTHS, st.booleans()), max_size=20)
SWAP_TIMES = st.integers(1, 40)


def batch_bytes(sizes: list[StateSize], swap_times: int) -> list[int]:
    return [
        sum((stop - start) * sizes[index].bytes_per_element for index, start, stop in batch)
        for batch in plan_batches(sizes, swap_times)
    ]


@quick
@given(SIZES, SWAP_TIMES)
def test_pieces_cover_each_parameter_once_in_order(sizes: list[StateSize], swap_times: int) -> None:
    batches = plan_batches(sizes, swap_times)
    assert len(batches) <= swap_times
    assert all(batches)
    position = (0, 0)
    for index, start, stop in itertools.chain(*batches):
        assert (index, start) == position
        assert start < stop or sizes[index].numel == 0
        position = (index + 1, 0) if stop == sizes[index].numel else (index, stop)
    assert position == (len(sizes), 0)


@quick
@given(SIZES, SWAP_TIMES)
def test_only_large_splittable_parameters_are_cut(sizes: list[StateSize], swap_times: int) -> None:
    total = sum(size.nbytes for size in sizes)
    for index, start, _ in itertools.chain(*plan_batches(sizes, swap_times)):
        assert start % 64 == 0
        assert start == 0 or (sizes[index].splittable and sizes[index].nbytes * swap_times > total)


@quick
@given(st.lists(st.builds(StateSize, NUMELS, WIDTHS, st.just(True)), min_size=1), SWAP_TIMES)
def test_splitting_keeps_a_batch_near_its_share(sizes: list[StateSize], swap_times: int) -> None:
    share = -(-sum(size.nbytes for size in sizes) // swap_times)
    assert max(batch_bytes(sizes, swap_times)) <= share + max(share, 64 * 12)


@quick
@given(st.lists(st.integers(0, 100), min_size=1, max_size=8), st.integers(1, 5))
def test_no_other_division_has_a_smaller_peak(numels: list[int], swap_times: int) -> None:
    best = min(
        max(sum(numels[a:b]) for a, b in itertools.pairwise((0, *cuts, len(numels))))
        for cuts in itertools.combinations_with_replacement(range(len(numels)), swap_times - 1)
    )
    assert max(batch_bytes([StateSize(numel, 1) for numel in numels], swap_times)) == best


def test_an_embedding_does_not_set_the_peak() -> None:
    sizes = [StateSize(50257 * 768, 8, True)] + [StateSize(768 * 768, 8, True)] * 48
    planned = batch_bytes(sizes, 16)
    assert len(planned) == 16
    assert max(planned) < 1.02 * sum(planned) / 16


def test_equal_parameters_give_equal_batches() -> None:
    assert plan_batches([StateSize(10, 8)] * 4, 2) == [
        [ParamSlice(0, 0, 10), ParamSlice(1, 0, 10)],
        [ParamSlice(2, 0, 10), ParamSlice(3, 0, 10)],
    ]


def test_planning_refuses_impossible_input() -> None:
    with pytest.raises(ValueError, match="swap_times"):
        plan_batches([], 0)
    with pytest.raises(ValueError, match="negative"):
        plan_batches([StateSize(-1, 8)], 1)


def test_config_defaults() -> None:
    assert dataclasses.astuple(resolve_config(None)) == (16, None, 1024, False, None)
    with pytest.raises(ValueError, match="got dict"):
        resolve_config({"swap_times": 2})


def test_config_cannot_change() -> None:
    keys = ["exp_avg"]
    config: Any = SwapOptimizerConfig(state_keys=keys)
    keys.append("exp_avg_sq")
    assert config.state_keys == ("exp_avg",)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.swap_times = 2


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("swap_times", value) for value in (0, 2.0, True, None)),
        *(("min_numel", value) for value in (-1, "1")),
        *(("state_keys", value) for value in ("exp_avg", [], [1], 3, ["exp_avg", "exp_avg"])),
        ("include_master_params", None),
        ("packed_swap", 1),
    ],
)
def test_config_names_the_bad_field(field: str, value: Any) -> None:
    with pytest.raises(ValueError, match=field):
        SwapOptimizerConfig(**{field: value})


def test_is_swap_optimizer() -> None:
    class Wrapper(SwapOptimizerBase):
        pass

    assert is_swap_optimizer(Wrapper())
    assert not is_swap_optimizer(Wrapper)
    assert not is_swap_optimizer(object())


def test_swapping_imports_no_framework() -> None:
    code = (
        "import sys, hyper_parallel.swapping.batches;"
        "print(sorted({'torch', 'mindspore'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
