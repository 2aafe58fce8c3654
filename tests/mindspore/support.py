"""Small models, gradients and exact comparisons."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor

# "gamma" is exempt from weight decay by its name, and is below the default min_numel.
SHAPES = {"embed": (67, 33), "gamma": (33,), "up": (33, 41), "down": (41, 33), "head": (1031,)}
LARGE = ["embed", "up", "down", "head"]
STATE_ATTRIBUTES = [
    *("moment1", "moment2", "vhat"),
    *("moments1", "moments2"),
    *("exp_avg", "exp_avg_sq", "fp32_params"),
]


def random(shape: tuple[int, ...], dtype: Any, rng: np.random.Generator) -> Tensor:
    return Tensor(rng.standard_normal(shape, dtype=np.float32)).astype(dtype)


def make_params(dtype: Any = ms.float32, seed: int = 0) -> list[Parameter]:
    """`gamma` is always float32, so that a low-precision model is a mixed one."""
    rng = np.random.default_rng(seed)
    return [
        Parameter(random(shape, ms.float32 if name == "gamma" else dtype, rng), name)
        for name, shape in SHAPES.items()
    ]


def equal_params(count: int, numel: int) -> list[Parameter]:
    return [Parameter(Tensor(np.ones(numel, np.float32)), f"p{i}") for i in range(count)]


def gradients(optimizer: Any, seed: int = 0) -> tuple[Tensor, ...]:
    rng = np.random.default_rng(100 + seed)
    return tuple(random(param.shape, param.dtype, rng) for param in optimizer.parameters)


def train(optimizer: Any, *seeds: int) -> None:
    for seed in seeds:
        optimizer(gradients(optimizer, seed))


def bits(cell: Any) -> dict[str, tuple[Any, ...]]:
    """Everything in the cell's state dict, weights and counters included."""
    return {
        key: (value.shape, value.dtype, value.asnumpy().tobytes())
        for key, value in cell.state_dict().items()
    }


def assert_identical(actual: Any, expected: Any) -> None:
    got, wanted = bits(actual), bits(expected)
    assert list(got) == list(wanted)
    assert [key for key in wanted if got[key] != wanted[key]] == []


def working_state(optimizer: Any) -> list[Parameter]:
    """The state tensors that the kernels are given."""
    return [tensor for name in STATE_ATTRIBUTES for tensor in getattr(optimizer, name, ())]


def released(optimizer: Any) -> set[str]:
    return {t.name for t in working_state(optimizer) if t.untyped_storage().nbytes() == 0}
