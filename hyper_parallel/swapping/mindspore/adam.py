"""Swapping for `nn.Adam` and `nn.AdamWeightDecay`.

Their own `construct` is compiled, and a graph keeps the storage that it first saw, whatever is
rebound later. So these classes launch the same kernels from uncompiled code.
"""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from hyper_parallel.swapping.mindspore.base import State, Swapping


class SwapAdam(Swapping, nn.Adam):
    """The class that an `nn.Adam` takes on when it swaps."""

    @staticmethod
    def _find_state(optimizer: Any) -> State:
        if optimizer.is_group and any(optimizer.grad_centralization_flags):
            raise ValueError("Swapping does not support grad_centralization. Turn it off.")
        amsgrad = {"max_exp_avg_sq": optimizer.vhat} if optimizer.use_amsgrad else {}
        return _state(optimizer, exp_avg=optimizer.moment1, exp_avg_sq=optimizer.moment2, **amsgrad)

    def _step(self, gradients: Sequence[Tensor]) -> tuple[bool, ...]:
        for param, gradient in zip(self.parameters, gradients, strict=True):
            if gradient.dtype != param.dtype:
                raise ValueError(
                    f"The gradient of {param.name!r} is {gradient.dtype}. "
                    f"Adam needs it cast to the parameter's {param.dtype}."
                )
        rates, decays = _begin_step(self)
        ops.assign(self.beta1_power, self.beta1_power * self.beta1)
        ops.assign(self.beta2_power, self.beta2_power * self.beta2)
        moments = [self.moment1, self.moment2, *([self.vhat] if self.use_amsgrad else [])]

        def update(index: int) -> bool:
            param, gradient = self.parameters[index], gradients[index]
            # Not `decay_weight`: it would hold a second copy of every gradient at once.
            if self.exec_weight_decay and self.decay_flags[index]:
                gradient = ops.addn((param * ops.cast(decays[index], param.dtype), gradient))
            (gradient,) = self.scale_grad((gradient,))
            self.opt(
                param,
                *(moment[index] for moment in moments),
                self.beta1_power,
                self.beta2_power,
                rates[index],
                self.beta1,
                self.beta2,
                self.eps,
                gradient,
            )
            return True

        return self._each_batch(lambda span: [update(i) for i in range(span.start, span.stop)])


class SwapAdamWeightDecay(Swapping, nn.AdamWeightDecay):
    """The class that an `nn.AdamWeightDecay` takes on when it swaps."""

    @staticmethod
    def _find_state(optimizer: Any) -> State:
        if not optimizer.use_fused_opt:
            raise ValueError("Swapping needs AdamWeightDecay's use_fused_opt. Leave it True.")
        return _state(optimizer, exp_avg=optimizer.moments1, exp_avg_sq=optimizer.moments2)

    def _step(self, gradients: Sequence[Tensor]) -> tuple[bool, ...]:
        rates, decays = _begin_step(self)

        def update(index: int) -> bool:
            param = self.parameters[index]
            self.fused_opt(
                param,
                self.moments1[index],
                self.moments2[index],
                rates[index],
                self.beta1,
                self.beta2,
                self.eps,
                decays[index] if self.decay_flags[index] else 0.0,
                ops.cast(gradients[index], param.dtype),
            )
            return True

        return self._each_batch(lambda span: [update(i) for i in range(span.start, span.stop)])


def _state(optimizer: Any, **kinds: Sequence[ms.Parameter]) -> State:
    """The given kinds of state by parameter index. Raises if the optimizer cannot swap."""
    # MindSpore leaves this attribute on a cell when it compiles one of its methods.
    if hasattr(optimizer, "__parse_method__"):
        raise ValueError(
            "This optimizer has already stepped, and its compiled graph would keep the state on "
            "the device. Call swap_optimizer before the first step; to resume, load into that."
        )
    if ms.get_context("device_target") == "CPU":
        for param in optimizer.parameters:
            if param.dtype == ms.bfloat16:
                raise ValueError(
                    f"{param.name!r} is bfloat16, for which {type(optimizer).__name__} has no CPU "
                    "kernel. Use float32 or float16."
                )
    return {kind: dict(enumerate(tensors)) for kind, tensors in kinds.items()}


def _begin_step(optimizer: Any) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Each parameter's learning rate and weight decay. Then counts the step."""
    count = len(optimizer.parameters)
    decay, rate = optimizer.get_weight_decay(), optimizer.get_lr()
    optimizer.assignadd(optimizer.global_step, optimizer.global_step_increase_tensor)
    return (
        rate if optimizer.is_group_lr else [rate] * count,
        decay if optimizer.is_group else [decay] * count,
    )
