"""The autograd engine."""

from collections.abc import Callable, Iterable
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack


class _NoContext:
    """As `nullcontext`, but without Python frames, since each unit enters it many times."""

    __enter__ = __exit__ = "".format  # takes any arguments, and its result is false


NO_CONTEXT: Any = _NoContext()

next_node_id = torch._C._autograd._get_sequence_nr
engine_uses_threads = torch._C._is_multithreading_enabled
backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph

gradient_hooks: Callable[[torch.Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")
accumulation_hooks: Callable[[torch.Tensor], dict[int, Any] | None] = attrgetter(
    "_post_accumulate_grad_hooks"
)


backward_id = torch._C._current_graph_task_id


def in_backward() -> bool:
    return backward_id() != -1


def backward_accumulates_everywhere() -> bool:
    """False inside `autograd.grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def call_after_backward(callback: Callable[[], None]) -> None:
    """If backward raises, the engine drops `callback` without calling it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


running_node: Callable[[], Any] = torch._C._current_autograd_node


def will_get_gradient(leaf: torch.Tensor) -> bool:
    """Whether the graph of the running backward leads to `leaf`."""
    if not (leaf.requires_grad and in_backward() and backward_accumulates_everywhere()):
        return False
    with torch.enable_grad():  # `get_gradient_edge` reshapes, which DTensor does in mesh order
        view: Any = leaf.unsqueeze(0).grad_fn
    return torch._C._will_engine_execute_node(view.next_functions[0][0])


def in_custom_function() -> bool:
    """Whether an `autograd.Function`'s forward is running, as in a reentrant checkpoint."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_custom_code() -> bool:
    """Whether the forward or backward of an `autograd.Function` is running."""
    node = torch._C._current_autograd_node()
    return in_custom_function() or isinstance(node, torch.autograd.function.BackwardCFunction)


def needs_graph(tensors: Iterable[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


node_id: Callable[[Any], int] = methodcaller("_sequence_nr")
LEAF_NODE_ID = 2**64 - 1
"""That of every node which accumulates into a leaf."""


def set_node_id(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def skip_node_ids(until: int) -> None:
    """Each thread numbers its nodes for itself, and its counter only moves by making nodes."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.empty(0, device="cpu", requires_grad=True)
        for _ in range(until - next_node_id()):
            leaf.view(-1)


def outside_transforms() -> Any:
    """A context in which `torch.func` does not see, or refuse, our own work on buffers."""
    if torch._C._are_functorch_transforms_active():
        return temporarily_clear_interpreter_stack()
    return NO_CONTEXT


def profiler_is_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def saves_plainly() -> bool:
    """Whether saved-tensor hooks are allowed here, and none are on, as a checkpoint's would be."""
    engine: Any = torch._C._autograd
    return engine._saved_tensors_hooks_is_enabled() and not engine._top_saved_tensors_default_hooks(
        True
    )
