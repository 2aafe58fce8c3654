"""The settings of optimizer swapping."""

from collections.abc import Sequence
from dataclasses import dataclass

MASTER = "master_param"
"""The key under which the state holds the fp32 copy of a low-precision parameter."""


@dataclass(frozen=True)
class SwapOptimizerConfig:
    """Which optimizer state lives on the host, and how it returns for a step.

    All ranks must use the same.

    Args:
        swap_times: The most batches in a step. More batches keep less state on the device at once.
        state_keys: The kinds of state to swap, such as `("exp_avg",)`; `None` is all. The wrapper
            checks them against its optimizer. Stored as a tuple.
        min_numel: The state of a parameter with fewer elements stays on the device.
        include_master_params: Swap the fp32 masters of low-precision parameters too.
        packed_swap: Move a batch in one copy a dtype rather than one a tensor. `None` packs where
            the framework can; `True` is an error where it cannot.
    """

    swap_times: int = 16
    state_keys: Sequence[str] | None = None
    min_numel: int = 1024
    include_master_params: bool = False
    packed_swap: bool | None = None

    def __post_init__(self) -> None:
        _check_count("swap_times", self.swap_times, least=1)
        _check_count("min_numel", self.min_numel, least=0)
        if not isinstance(self.include_master_params, bool):
            raise ValueError(
                f"include_master_params must be True or False, got {self.include_master_params!r}."
            )
        if not isinstance(self.packed_swap, bool | None):
            raise ValueError(f"packed_swap must be True, False or None, got {self.packed_swap!r}.")
        if self.state_keys is not None:
            # A tuple, so that the caller's list cannot change a frozen config later.
            object.__setattr__(self, "state_keys", _checked_keys(self.state_keys))


def resolve_config(config: object) -> SwapOptimizerConfig:
    """The config that the `config` argument of a `swap_optimizer` stands for."""
    if config is None:
        return SwapOptimizerConfig()
    if not isinstance(config, SwapOptimizerConfig):
        raise ValueError(
            f"config must be a SwapOptimizerConfig or None, got {type(config).__name__}. "
            "Pass SwapOptimizerConfig(...)."
        )
    return config


def _check_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")


def _checked_keys(keys: object) -> tuple[str, ...]:
    if (
        isinstance(keys, str)
        or not isinstance(keys, Sequence)
        or not all(isinstance(key, str) for key in keys)
    ):
        raise ValueError(
            f"state_keys must be a list or tuple of names, such as ['exp_avg'], got {keys!r}."
        )
    if not keys:
        raise ValueError("state_keys is empty. Name the state to swap, or pass None for all of it.")
    if len(set(keys)) < len(keys):
        raise ValueError(f"state_keys has duplicate names: {list(keys)}. Give each name once.")
    return tuple(keys)
