"""What our optimizers share in handling state and gradients that may be DTensors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.optim import local_tensors, specs_or

LOW_PRECISION = (torch.float16, torch.bfloat16)
SCALAR_KEYS = {"step", "eta", "mu", "mu_product"}
"""The state of torch's optimizers that is one number a parameter."""

Place = Callable[[Tensor, str, Tensor], Tensor]
"""From a parameter, a key and a loaded value to the tensor that the state will hold."""

StatesOf = Callable[[Sequence[Tensor]], list[dict[str, Any]]]


def layers_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer and, from the outside in, those that it wraps, as swapping does."""
    layers = [optimizer]
    while isinstance(inner := getattr(layers[-1], "optimizer", None), Optimizer):
        layers.append(inner)
    return layers


def moved(value: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`value.to(device, dtype)`, whatever the device of its mesh."""
    local = local_or_self(value)
    result = local.to(device, dtype or local.dtype)
    return value if result is local else sharded_like(value, result)


def local_gradients(params: Sequence[Any], grads: Sequence[Any]) -> list[Tensor]:
    """Each gradient's part for this rank's shard. Tensor parallelism may leave partial sums."""
    specs = specs_or(params, None), specs_or(grads, None)
    if all(map(is_, *specs)):
        return local_tensors(grads)
    wanted, found = (list(map(getattr, each, repeat("placements"), repeat(None))) for each in specs)
    if wanted != found:
        grads = [
            grad if theirs == ours else grad.redistribute(placements=ours).to_local().clone()
            for grad, ours, theirs in zip(grads, wanted, found, strict=True)
        ]
    return local_tensors(grads)


def state_finder(optimizer: Optimizer) -> StatesOf:
    """For one step: `optimizer.state[param]` of each, by id. A tensor's hash is a Python call."""
    by_id = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))

    def states_of(params: Sequence[Tensor]) -> list[dict[str, Any]]:
        try:
            return list(map(by_id.__getitem__, map(id, params)))
        except KeyError:
            return [optimizer.state[param] for param in params]

    return states_of


def loaded_dtype(optimizer: Optimizer, param: Tensor, value: Tensor) -> torch.dtype:
    """torch casts loaded state to its parameter's dtype, which would round fp32 moments."""
    keeps_fp32 = getattr(optimizer, "supports_main_grad", False) and param.dtype in LOW_PRECISION
    if not param.is_floating_point() or (keeps_fp32 and value.dtype == torch.float32):
        return value.dtype
    return param.dtype


@contextlib.contextmanager
def placing_state(optimizer: Optimizer, place: Place) -> Iterator[None]:
    """Inside, `load_state_dict` leaves the moving and casting of state to `place`.

    Counters and other scalars still go through torch. The user's hooks see the whole state.
    """
    withheld: list[tuple[Tensor, dict[str, Any], set[str]]] = []

    def withhold(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        names = [name for group in state_dict["param_groups"] for name in group["params"]]
        params = [param for group in optimizer.param_groups for param in group["params"]]
        state = dict(state_dict["state"])
        for name, param in zip(names, params, strict=False):  # torch reports unequal counts
            if isinstance(entry := state.get(name), dict):
                keys = {key for key, value in entry.items() if torch.is_tensor(value)} - SCALAR_KEYS
                withheld.append((param, dict(entry), keys))
                state[name] = {key: value for key, value in entry.items() if key not in keys}
        return {**state_dict, "state": state}

    def restore(_: Optimizer) -> None:
        for param, entry, keys in withheld:
            state = optimizer.state[param]
            state.update({key: place(param, key, entry[key]) for key in keys})
            optimizer.state[param] = {key: state[key] for key in entry if key in state} | state

    with (
        optimizer.register_load_state_dict_pre_hook(withhold),
        optimizer.register_load_state_dict_post_hook(restore, prepend=True),
    ):
        yield
