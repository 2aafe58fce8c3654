"""The autograd engine."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

next_node_id = torch._C._autograd._get_sequence_nr
engine_uses_threads = torch._C._is_multithreading_enabled
backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph

gradient_hooks: Callable[[torch.Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")
accumulation_hooks: Callable[[torch.Tensor], dict[int, Any] | None] = attrgetter(
    "_post_accumulate_grad_hooks"
)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_accumulates_everywhere() -> bool:
    """False inside `autograd.grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def call_after_backward(callback: Callable[[], None]) -> None:
    """If backward raises, the engine drops `callback` without calling it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_custom_function() -> bool:
    """Whether an `autograd.Function`'s forward is running, as in a reentrant checkpoint."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def node_id(node: Any) -> int:
    return node._sequence_nr()


def profiler_is_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled
