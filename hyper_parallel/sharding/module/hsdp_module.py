"""The class of a sharded module, and its methods that gather, reduce and move."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.distributed import fsdp

from hyper_parallel.device.streams import streams_of
from hyper_parallel.host.shards import Away
from hyper_parallel.sharding.module.overrides import CONVERTS_IN_HOOK, ModuleOverrides
from hyper_parallel.sharding.module.settings import SettingMethods
from hyper_parallel.sharding.runtime.finalization import Finalization
from hyper_parallel.sharding.unit import offload
from hyper_parallel.sharding.unit.membership import STATE
from hyper_parallel.sharding.unit.state import HSDPStateV2
from hyper_parallel.sharding.unit.tree import state_of_module, states_under
from hyper_parallel.sizes import parse_budget
from hyper_parallel.torch_internals.autograd import in_backward
from hyper_parallel.torch_internals.fsdp import ReductionHandle, fsdp_state
from hyper_parallel.torch_internals.modules import frame_not_compiled


class UnshardHandle(fsdp.UnshardHandle):
    """Returned by `unshard(async_op=True)`."""

    def __init__(self, state: HSDPStateV2) -> None:
        self._state: HSDPStateV2 | None = state

    def wait(self) -> None:
        """Register the unsharded parameters, ready for the current stream. All ranks call it."""
        state, self._state = self._state, None
        if state is not None:
            state.wait_for_unshard()


class GradientReductionHandle(ReductionHandle):
    """Returned by `finalize_backward(async_op=True)`."""

    def __init__(self, wait: Callable[[], None] | None) -> None:
        self._wait = wait

    def wait(self) -> None:
        """Put the reduced gradients in place, ready for the current stream. All ranks call it."""
        if self._wait is not None:
            self._wait()
            self._wait = None


def _root(module: "HSDPModule", method: str) -> HSDPStateV2:
    state = state_of_module(module)
    if state.unit.parent is not None:
        raise RuntimeError(f"{method} must be called on the root module, not on {state.unit.name}.")
    return state


class HSDPModule(SettingMethods, ModuleOverrides):
    """A sharded module. Methods that torch's `FSDPModule` has mean the same here.

    Its class keeps its name. All ranks of its mesh must make the same calls, unless a method says
    otherwise.
    """

    _orig_cls_mro_index = 5  # where torch finds the user's class: after ours, and its own

    @frame_not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        own = self.__dict__
        return own[STATE].run(self, call, args, kwargs, False, CONVERTS_IN_HOOK in own)

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gather this unit's parameters, and register them on its modules until `reshard`.

        Args:
            async_op: Only start, and return a handle to `wait()` on.
        """
        state = state_of_module(self)
        state.unshard(async_op)
        return UnshardHandle(state) if async_op else None

    def reshard(self) -> None:
        """Free this unit's unsharded parameters, and register the shards."""
        state_of_module(self).shard()

    def prefetch(self) -> None:
        """Start gathering this unit's parameters for its next forward."""
        state_of_module(self).prefetch()

    def reset_iter_state(self) -> None:
        """Drop all that is gathered or in flight, and unreduced gradients."""
        state_of_module(self).reset_iter_state()

    def set_memory_budget(self, memory: int | str | None) -> None:
        """Spend idle memory on keeping weights gathered. Call it on the root.

        Weights that have not changed are then not gathered again. The numbers stay the same.

        Args:
            memory: How much of the device the whole job may use, as bytes or text such as "80GB".
                "auto" is all that is free, and `None` keeps only what FSDP2 would.
        """
        root, size = _root(self, "set_memory_budget"), parse_budget(memory)
        if not root.scheduler.is_idle():
            raise RuntimeError("Call set_memory_budget between steps, with no backward pending.")
        for state in states_under(self, recurse=True):
            state.unit.settings.memory = size
            for group in state.param_groups:
                group.keep_weights(0)
                group.give_back()
            state.members.is_frozen.clear()
            state.resync()

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """Allow `finalize_backward`. Call it on the root.

        Until that call, what one forward keeps for its backward serves the next forwards too.

        Args:
            enabled: Whether the caller will finalize each backward.
        """
        state = _root(self, "set_manual_backward_finalization")
        if in_backward() and enabled != state.unit.settings.manual_finalization:
            raise RuntimeError(
                "set_manual_backward_finalization cannot change mode during backward."
            )
        state.unit.settings.manual_finalization = enabled

    def finalize_backward(self, *, async_op: bool = False) -> GradientReductionHandle | None:
        """Reduce and reshard what earlier backwards left, as the settings now say.

        Args:
            async_op: Only start, and return a handle to `wait()` on before gradients are read.
        """
        state, wait = _root(self, "finalize_backward"), None
        if state.orders:
            if not state.unit.settings.manual_finalization:
                raise RuntimeError(
                    "finalize_backward requires manual backward finalization. Call "
                    "set_manual_backward_finalization(True) before the forward."
                )
            wait = Finalization(state.scheduler, state.unit).wait
        handle = GradientReductionHandle(wait)
        if async_op:
            return handle
        handle.wait()
        return None

    def get_all_gather_copy_in_stream(self) -> torch.Stream:
        """The stream of all gathers and their uploads. One rank may ask alone."""
        return streams_of(state_of_module(self).mesh_info.device).gather.stream

    def offload_weights(self) -> None:
        """Move the shards and buffers of this module, and of those inside it, to the host."""
        offload.offload_shards(states_under(self, True), Away.OFFLOADED)

    def onload_weights(self) -> None:
        """Undo `offload_weights`."""
        offload.onload_shards(states_under(self, True), Away.OFFLOADED)

    def free_grad_buffers(self) -> None:
        """Drop all gradients and pooled buffers, and refuse a backward until they are built."""
        offload.drop_gradients(states_under(self, True))
        offload.forbid_gradients(states_under(self, True))

    def build_grad_buffers(self) -> None:
        """Allow a backward again. Its memory is allocated when it is needed."""
        offload.allow_gradients(states_under(self, True))

    def clear_param_storage(self, color: str | None = None) -> None:
        """Free the device memory of the parameters of one colour. The host keeps their values.

        Args:
            color: As their `color` attribute gives it. `None` does nothing.
        """
        if color is not None:
            offload.offload_shards(states_under(self, True), Away.CLEARED, color)

    def reset_param_storage(self) -> None:
        """Undo `clear_param_storage`, for every colour."""
        offload.onload_shards(states_under(self, True), Away.CLEARED)

    def _get_fsdp_state(self) -> Any:
        return fsdp_state(cast(nn.Module, self))


FSDPModule = HSDPModule


def refuse_unknown_methods() -> None:
    """Make the methods that a newer torch adds to `FSDPModule` raise: we lack their state."""
    for name, method in vars(fsdp.FSDPModule).items():
        if not name.startswith("_") and getattr(HSDPModule, name) is method:
            setattr(HSDPModule, name, functools.partialmethod(_unknown_method, name))


def _unknown_method(module: HSDPModule, name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"FSDPModule.{name} of torch {torch.__version__} is not supported by this version of "
        "hyper_parallel. Remove the call, or upgrade hyper_parallel."
    )


@functools.cache
def sharded_class(plain: type[nn.Module]) -> type:
    """The sharded subclass of `plain`. It has the same name, by which libraries recognise it."""

    @functools.wraps(plain.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.__dict__[STATE].unit.forward_calls:
            return plain.forward(self, *args, **kwargs)
        return self.__dict__[STATE].run(self, plain.forward, (self, *args), kwargs)

    # The compiler keeps a bounded cache for each code object, so each class needs its own.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    namespace = {
        "forward": forward,
        "__module__": plain.__module__,
        "__qualname__": plain.__qualname__,
        "__doc__": plain.__doc__,
    }
    metaclass: Any = type(plain)
    base: Any = plain
    while base.__dictoffset__:
        base = base.__base__
    if base is object:
        return metaclass(plain.__name__, (HSDPModule, plain), namespace)

    # Python changes an object's class only to one whose first bases end alike, here in `ABC` or
    # `Generic`. So `plain` must be the first base, and still come after ours in the lookup.
    def mro(cls: type) -> list[type]:
        ours = HSDPModule.__mro__[:-1]
        others = [each for each in metaclass.mro(cls) if each not in ours]
        return [*others[: others.index(plain)], *ours, *others[others.index(plain) :]]

    ours_first = type(metaclass.__name__, (metaclass,), {"mro": mro})
    return ours_first(plain.__name__, (plain, HSDPModule), namespace)


class _ForwardMethod:
    """Runs a method with its unit gathered. Unlike a closure, it follows a `deepcopy`."""

    def __init__(self, module: nn.Module, method: Callable[..., Any]) -> None:
        self._module = module
        functools.update_wrapper(self, method, updated=())

    @frame_not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self.__wrapped__  # type: ignore[attr-defined]
        return self._module.__dict__[STATE].run(self._module, method, args, kwargs)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Gather a module's parameters around another method too. All ranks must call it.

    Args:
        module: If it is not sharded, nothing happens.
        method_name: A method that reads parameters itself.
    """
    if not isinstance(module, HSDPModule):
        return
    if not callable(getattr(module, method_name, None)):
        raise ValueError(f"{type(module).__name__} has no method {method_name!r}.")
    setattr(module, method_name, _ForwardMethod(module, getattr(module, method_name)))


def share_comm_ctx(modules: Iterable[fsdp.FSDPModule]) -> None:
    """Schedule several sharded models as one, so that they share the buffers in flight.

    All ranks must call it.

    Args:
        modules: Their roots.
    """
    states = list(map(state_of_module, modules))
    for state in states[1:]:
        states[0].share_scheduler(state)
