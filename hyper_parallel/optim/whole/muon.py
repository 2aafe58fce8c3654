"""Muon with sharded momentum, whose Newton-Schulz iteration runs once for each matrix."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.comm.whole.owners import OwnerTask, WholeSpec
from hyper_parallel.device.discovery import rank_device
from hyper_parallel.optim.state import local_gradients, note_stepped, run_closure
from hyper_parallel.optim.whole.dispatcher import Dispatcher, Dispatchers, mesh_of
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.optim import adjusted_muon_lr, gradients, newton_schulz

_MOMENTUM = "momentum_buffer"
_MOST_STEPS = 99  # torch's limit


class Muon(torch.optim.Muon):
    """`torch.optim.Muon` for sharded matrices, with the numbers of the unsharded model.

    Each matrix is orthogonalised on one rank. The momentum stays sharded, in torch's state-dict
    layout. Each rank builds its own, after `fully_shard`.

    Args:
        *args: Those of `torch.optim.Muon`: the matrices or their groups, `lr`, and so on.
        **kwargs: Likewise.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    __init__.__signature__ = inspect.signature(torch.optim.Muon.__init__)  # type: ignore[attr-defined]

    @functools.cached_property
    def _dispatchers(self) -> Dispatchers:
        return Dispatchers("Muon")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the matrices that have a gradient. All ranks of their meshes must call this.

        Args:
            closure: If given, it is called first, with gradients enabled.

        Returns:
            The closure's result, or `None`.
        """
        loss = run_closure(closure)
        params = [param for group in self.param_groups for param in group["params"]]
        groups = [group for group in self.param_groups for _ in group["params"]]
        grads = gradients(params)
        for param, grad, group in zip(params, grads, groups, strict=True):
            if grad is not None:
                _check(param, grad, group)
        with torch.no_grad():
            for dispatcher, positions in self._dispatchers.of(params):
                self._step_on_mesh(
                    dispatcher, [n for n in positions if grads[n] is not None], params, groups
                )
        note_stepped(self)
        return loss

    def _step_on_mesh(
        self,
        dispatcher: Dispatcher,
        stepped: list[int],
        params: Sequence[Tensor],
        groups: Sequence[dict[str, Any]],
    ) -> None:
        action = f"steps Muon with {len(stepped)} gradients"
        send = dispatcher.prepare(action, {n: _spec_of(params[n]) for n in stepped})
        chosen = [params[n] for n in stepped]
        grads = dict(zip(stepped, local_gradients(chosen, gradients(chosen)), strict=True))
        momenta = {n: self._momentum(params[n]) for n in stepped}
        for n in stepped:  # on every replica, though only the owner's reads it
            momenta[n].lerp_(grads[n], 1 - groups[n]["momentum"])

        def direction(n: int) -> Tensor:
            group, momentum = groups[n], momenta[n]
            mixed = grads[n].lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
            return mixed.bfloat16()

        def orthogonalise(n: int, whole: Tensor) -> Tensor:
            group = groups[n]
            return newton_schulz(whole, group["ns_coefficients"], group["ns_steps"], group["eps"])

        def update(n: int, change: Tensor) -> None:
            group, shard = groups[n], local_or_self(params[n])
            lr: Any = group["lr"].squeeze() if isinstance(group["lr"], Tensor) else group["lr"]
            shard.mul_(1 - lr * group["weight_decay"])
            rate = adjusted_muon_lr(lr, group["adjust_lr_fn"], params[n].shape)
            shard.add_(change.to(shard.device), alpha=-rate)

        send(OwnerTask([direction], orthogonalise, update))

    def _momentum(self, param: Tensor) -> Tensor:
        state = self.state[param]
        if _MOMENTUM not in state:
            state[_MOMENTUM] = sharded_like(param, torch.zeros_like(local_or_self(param)))
        return local_or_self(state[_MOMENTUM])


def _spec_of(param: Tensor) -> WholeSpec:
    """A matrix travels in bf16, to the mesh's device even if its shards are offloaded.

    The iteration begins by rounding to bf16, so that loses nothing.
    """
    mesh = mesh_of(param)
    device = param.device if mesh is None else rank_device(mesh.device_type)
    return WholeSpec.like(param)._replace(dtype=torch.bfloat16, device=device)


def _check(param: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
    """Refuse early what torch refuses halfway through its step, which only an owner reaches."""
    if param.is_complex() or grad.is_sparse:
        raise RuntimeError(
            f"Muon takes neither complex parameters nor sparse gradients, as that of shape "
            f"{tuple(param.shape)} has. Give it to another optimizer."
        )
    if param.ndim != 2:
        raise ValueError(
            f"Muon steps matrices, but has a parameter of shape {tuple(param.shape)}. Give it to "
            "another optimizer, such as AdamW."
        )
    if len(group["ns_coefficients"]) != 3 or group["ns_steps"] > _MOST_STEPS:
        raise ValueError(
            f"Muon needs three ns_coefficients and at most {_MOST_STEPS} ns_steps, but has "
            f"{group['ns_coefficients']} and {group['ns_steps']}."
        )
