"""Our own hooks on a group's parameters, by which the scheduler hears of their gradients."""

import weakref
from typing import Any, Protocol

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.regions import redistributed
from hyper_parallel.sharding.grads.outside import averaged
from hyper_parallel.sharding.params.param import OwnHook
from hyper_parallel.torch_internals.autograd import accumulation_hooks, gradient_hooks, running_node
from hyper_parallel.torch_internals.dtensor import local_tensor
from hyper_parallel.torch_internals.tensors import no_torch_function


class GradientListener(Protocol):
    def is_idle(self) -> bool:
        """Whether no forward or backward is running, and none awaits its backward."""

    def on_unsharded_gradient(self, group: Any, nbytes: int) -> None:
        """Autograd has accumulated the gradient of one of the group's unsharded parameters."""

    def on_outside_gradient(self, group: Any) -> None:
        """The group has been handed a shard's gradient. See Note [Reading outside a unit]."""


class _Hook(OwnHook):
    """Holds its group weakly: the garbage collector cannot follow a tensor's hooks."""

    __slots__ = ("group", "index", "nbytes")
    group: "weakref.ref[Any]"
    index: int
    nbytes: int


class _UnshardedHook(_Hook):
    __slots__ = ()

    def __call__(self, unsharded: torch.Tensor) -> None:
        if (group := self.group()) is not None:
            group.listener.on_unsharded_gradient(group, self.nbytes)


class _ShardedHook(_Hook):
    """Takes a gradient that autograd would put straight into a shard's `grad`, for delivery."""

    __slots__ = ()

    def __call__(self, grad: torch.Tensor) -> None:
        # A tensor's hook cannot withhold a gradient, but its node's hooks can, and they run next.
        node = running_node()
        if hasattr(node, "variable") and self not in node.metadata:
            node.metadata[self] = node.register_prehook(self._take)

    def _take(self, grads: Any) -> tuple[None] | None:
        (grad,), group = grads, self.group()
        if group is None or grad is None:
            return None
        param = group.params[self.index]
        if not isinstance(grad, DTensor) and param.sharding_spec.is_model_parallel:
            return None
        if group.registration.trainable()[self.index]:  # or else it was frozen since the forward
            with no_torch_function(), torch.no_grad():
                if not isinstance(grad, DTensor):  # this rank's own, from a custom `Function`
                    mean = averaged(grad, param, group.gradient_factor)
                    own, grad = grad, param.shard_of(mean.to(param.dtype))
                    group.gradients.own_reads.note_sent(param, own, local_tensor(grad))
                elif not param.fits(grad):
                    grad = redistributed(grad, param.sharding_spec.placements)
                group.listener.on_outside_gradient(group)
                group.gradients.add_outside(param, grad.to_local().detach())
        return (None,)


def hook_parameters(group: Any) -> None:
    """Hook both forms of each of the group's parameters, or point their hooks at it."""
    with no_torch_function():
        for index, param in enumerate(group.params):
            for tensor, kind, hooks_of, register in (
                (param.sharded_param, _ShardedHook, gradient_hooks, "register_hook"),
                (
                    param.unsharded,
                    _UnshardedHook,
                    accumulation_hooks,
                    "register_post_accumulate_grad_hook",
                ),
            ):
                if tensor is None or not (tensor.is_floating_point() or tensor.is_complex()):
                    continue
                hook = next((h for h in (hooks_of(tensor) or {}).values() if type(h) is kind), None)
                if hook is None:  # a frozen parameter takes no hook, but may be thawed later
                    hook, trainable = kind(), tensor.requires_grad
                    getattr(tensor.requires_grad_(True), register)(hook)
                    tensor.requires_grad_(trainable)
                hook.group, hook.index = weakref.ref(group), index
                hook.nbytes = param.split.numel * group.dtypes.compute.itemsize
