"""The methods of a sharded module that change its units' settings."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed import fsdp

from hyper_parallel.device.streams import run_on_stream
from hyper_parallel.sharding.unit.state import HSDPStateV2
from hyper_parallel.sharding.unit.tree import (
    groups_in,
    state_of_module,
    states_under,
)
from hyper_parallel.sizes import RESERVE
from hyper_parallel.text import size_text


def _set(module: fsdp.FSDPModule, recurse: bool, **values: Any) -> None:
    for state in states_under(module, recurse):
        vars(state.unit.settings).update(values)


@functools.cache
def _log_no_effect(method: str) -> None:
    logging.getLogger("hyper_parallel").warning(
        f"{method} has no effect: hyper_parallel gathers parameters straight into their final "
        "memory."
    )


def _check_whole_gradients_fit(states: Sequence[HSDPStateV2]) -> None:
    """Raise if unreduced gradients and the shards alone would exceed the memory budget."""
    if not isinstance(size := states[0].unit.settings.memory, int):
        return
    need = 0
    for group in groups_in(states):
        trained = itertools.compress(group.params, group.registration.trainable())
        need += sum(param.split.numel for param in trained) * group.dtypes.reduce.itemsize
        need += group.layout.numel * group.dtypes.shard.itemsize * (not group.is_offloaded)
    if need > size * (1 - RESERVE):
        raise ValueError(
            f"Without gradient sync, the shards and whole gradients take {size_text(need)}, which "
            f"does not fit the memory budget of {size_text(size)}. Let each micro-batch be "
            "reduced, or give set_memory_budget more."
        )


class SettingMethods(fsdp.FSDPModule):
    """A part of `HSDPModule`."""

    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        """Choose whether resharding keeps the memory, so that its addresses last.

        Args:
            keep: Whether to keep it.
            recurse: Whether it applies to the units inside this one too.
        """
        _set(self, recurse, keep_unsharded_storage=keep)

    def set_unshard_in_current_stream(
        self, unshard_in_current_stream: bool, *, recurse: bool = True
    ) -> None:
        """Has no effect: gathered memory always comes from the compute stream's pool.

        Args:
            unshard_in_current_stream: Ignored.
            recurse: Ignored.
        """

    def set_custom_all_reduce(self, comm: Any) -> None:
        """Replace the sum of this unit's gradients over the replicas.

        Args:
            comm: An `AllReduce`, which is always asked for `SUM`, or `None` for the default.
        """
        state = state_of_module(self)
        if state.mesh_info.shard_dim is not None and state.mesh_info.mesh.ndim == 1:
            raise ValueError(
                f"set_custom_all_reduce requires a replication mesh, but {state.unit.name} is only "
                "sharded. Use set_custom_reduce_scatter, or a 2D mesh."
            )
        state.unit.settings.custom_all_reduce = comm

    def set_reduce_scatter_input_fn(
        self, fn: Callable[..., Any] | None, /, *, recurse: bool = True
    ) -> None:
        """Not supported.

        Args:
            fn: Must be `None`.
            recurse: Ignored.
        """
        if fn is not None:
            raise NotImplementedError(
                "set_reduce_scatter_input_fn is not supported: large gradients are sent from "
                "where autograd left them, with no input buffer to fill. Remove the call."
            )

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """Choose whether backward reduces gradients.

        Args:
            requires_gradient_sync: With `False`, unsharded gradients accumulate on each rank.
            recurse: Whether it applies to the units inside this one too.
        """
        states = states_under(self, recurse)
        if not requires_gradient_sync:
            _check_whole_gradients_fit(states)
        for state in states:
            state.set_requires_grad_sync(requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """Choose whether backward sums gradients over the replicas.

        Args:
            requires_all_reduce: With `False`, reduce-scattered gradients accumulate.
            recurse: Whether it applies to the units inside this one too.
        """
        _set(self, recurse, all_reduce=requires_all_reduce)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Change `fully_shard`'s argument of this name.

        Args:
            reshard_after_forward: With `False`, parameters stay gathered for backward.
            recurse: Whether it applies to the units inside this one too.
        """
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(
                f"reshard_after_forward must be a bool, not {reshard_after_forward!r}."
            )
        _set(self, recurse, reshard_after_forward=reshard_after_forward)

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """Choose whether backward frees the unsharded parameters.

        Args:
            reshard_after_backward: With `False`, the next forward uses them again.
            recurse: Whether it applies to the units inside this one too.
        """
        _set(self, recurse, reshard_after_backward=reshard_after_backward, may_stay_gathered=True)

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """Choose whether backward gathers this unit.

        Args:
            unshard_in_backward: `False` suits a unit whose backward reads no parameter.
        """
        _set(self, False, unshard_in_backward=unshard_in_backward)

    def set_modules_to_forward_prefetch(self, modules: Sequence[fsdp.FSDPModule]) -> None:
        """Replace the default prefetch of the next unit in forward.

        Args:
            modules: The sharded modules to gather while this one runs. Empty for the default.
        """
        states = map(state_of_module, modules)
        state_of_module(self).unit.forward_prefetch = {s.unit: s.prefetch for s in states} or None

    def set_modules_to_backward_prefetch(self, modules: Sequence[fsdp.FSDPModule]) -> None:
        """Replace the default prefetch of the next unit in backward.

        Args:
            modules: The sharded modules to gather while this one runs. Empty for the default.
        """
        state_of_module(self).unit.backward_prefetch = [
            state_of_module(m).unit for m in modules
        ] or None

    def set_reduce_op_type(self, reduce_op_type: str, *, recurse: bool = True) -> None:
        """Choose the divisor of the ranks' summed gradients.

        Args:
            reduce_op_type: "avg" for the number of ranks, or "sum" for one.
            recurse: Whether it applies to the units inside this one too.
        """
        for state in states_under(self, recurse):
            state.set_reduce_op_type(reduce_op_type)

    def set_gradient_scaling_factor(self, factor: float | None, *, recurse: bool = True) -> None:
        """Multiply reduced gradients.

        Args:
            factor: A finite number, or `None` for 1.
            recurse: Whether it applies to the units inside this one too.
        """
        for state in states_under(self, recurse):
            state.set_gradient_scaling_factor(factor)

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Choose the divisor of this unit's summed gradients.

        Args:
            factor: A finite number other than 0.
        """
        if factor == 0 or not math.isfinite(factor):
            raise ValueError(f"The gradient divide factor must be finite and not 0, not {factor}.")
        _set(self, False, divisor=float(factor))

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        """The older name of `set_gradient_divide_factor`.

        Args:
            factor: A finite number other than 0.
        """
        self.set_gradient_divide_factor(factor)

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Choose whether this unit's collectives may average.

        Args:
            enable: With `True` they only sum, and the scaling is done apart.
        """
        _set(self, False, force_sum=enable)

    def set_custom_all_gather(self, comm: Any) -> None:
        """Replace this unit's all-gather.

        Args:
            comm: An `AllGather`. Values are copied into and out of the buffers that it allocates.
        """
        _set(self, False, custom_all_gather=comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        """Replace this unit's reduce-scatter.

        Args:
            comm: A `ReduceScatter`. Values are copied into and out of its buffers.
        """
        _set(self, False, custom_reduce_scatter=comm)

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: Any = None
    ) -> None:
        """Run a function on each flat buffer of this unit's reduced gradients.

        Args:
            hook: May change the buffer in place.
            stream: The stream to run it on. Not for an HSDP mesh.
        """
        mesh_info = state_of_module(self).mesh_info
        if stream is not None and mesh_info.replicas:
            raise ValueError("set_all_reduce_hook takes no stream on an HSDP mesh.")

        def on_stream(reduced: torch.Tensor) -> None:
            run_on_stream(stream, mesh_info.device, functools.partial(hook, reduced))

        _set(self, False, all_reduce_hook=hook if stream is None else on_stream)

    def set_post_optim_event(self, event: torch.Event) -> None:
        """Make the next forward wait for an event, as well as for the current stream.

        Args:
            event: Recorded after the optimizer's step.
        """
        state_of_module(self).scheduler.wait_before_forward = event

    def set_reduce_scatter_max_input_buffers(
        self, max_input_buffers: int, *, recurse: bool = True
    ) -> None:
        """Trade memory for overlap in backward.

        Args:
            max_input_buffers: How many units' reduce-scatters may be in flight.
            recurse: Whether it applies to the units inside this one too.
        """
        if type(max_input_buffers) is not int:
            raise TypeError(f"max_input_buffers must be an int, not {max_input_buffers!r}.")
        if max_input_buffers < 1:
            raise ValueError(f"max_input_buffers must be at least 1, not {max_input_buffers}.")
        _set(self, recurse, reduces_in_flight=max_input_buffers)

    def set_separate_reduce_scatter_group(
        self, enable: bool = True, *, recurse: bool = True
    ) -> None:
        """Choose whether reduce-scatters have a process group apart from the gathers'.

        Args:
            enable: Whether they do.
            recurse: Whether it applies to the units inside this one too.
        """
        _set(self, recurse, separate_reduce_group=enable)
        if state_of_module(self).orders:
            for group in groups_in(states_under(self, recurse)):
                group.connect(None)

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Has no effect: every backward ends with its gradients in place.

        Args:
            is_last_backward: Ignored.
        """

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """Choose what a parameter that no rank has used gets. Ranks may always use different ones.

        Args:
            reduce_scatter_unused_params: With `True` a gradient of zeros, or else none.
            recurse: Whether it applies to the units inside this one too.
        """
        _set(self, recurse, zeros_for_unused=reduce_scatter_unused_params)

    def _set_unshard_async_op(self, async_op: bool) -> None:
        """Has no effect: gathered memory always comes from the compute stream."""

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """Has no effect, and logs so: in FSDP2 it changes only speed.

        Args:
            enable: Ignored.
        """
        if enable:
            _log_no_effect("set_allocate_memory_from_process_group_for_comm")

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        """Has no effect, and logs so: in FSDP2 it changes only speed.

        Args:
            backend: Ignored.
        """
        _log_no_effect("set_symm_mem_for_comm")
