"""The places where torch offers no hook, and staying out would train wrongly in silence."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.torch_internals.modules import frame_not_compiled

_plain_data: Any = torch._C.TensorBase.__dict__["data"]


get_data: Callable[[torch.Tensor], torch.Tensor] = _plain_data.__get__
set_data: Callable[[torch.Tensor, torch.Tensor], None] = _plain_data.__set__


def set_wrapper_data(tensor: DTensor, value: DTensor) -> None:
    """Make `tensor` stand for `value`, on any device, and stay the same object."""
    with torch._C._DisableTorchDispatch():  # the device's backend says whether the types match
        _plain_data.__set__(tensor, value)
    tensor._local_tensor, tensor._spec = value._local_tensor.detach(), value._spec


def on_data(
    kind: Any,
    get: Callable[[Any], torch.Tensor],
    assign: Callable[[Any, torch.Tensor], None],
) -> None:
    """Route `.data` of a tensor class. On a DTensor, torch alone ignores an assignment."""
    kind.data = property(get, assign)


def let_views_be_pickled() -> None:
    """torch knows a wrapper by its null `data_ptr`, which a local tensor's offset spoils."""
    DTensor.data_ptr = lambda self: 0  # type: ignore[method-assign]


def on_zero_grad(callback: Callable[[torch.optim.Optimizer, bool], None]) -> None:
    """Call `callback` before every `Optimizer.zero_grad`."""
    original = torch.optim.Optimizer.zero_grad

    @functools.wraps(original)
    def zero_grad(self: torch.optim.Optimizer, set_to_none: bool = True) -> None:
        callback(self, set_to_none)
        original(self, set_to_none)

    torch.optim.Optimizer.zero_grad = zero_grad  # type: ignore[method-assign]


def on_backward(
    prepare: Callable[[Sequence[Any], bool], bool],
    translate: Callable[[Sequence[Any], bool], Sequence[Any]],
    explain: Callable[[BaseException], None],
) -> None:
    """Step in wherever `backward` and `autograd.grad` start the engine.

    `prepare` gets the roots and `create_graph`, and says whether all nodes must run on this
    thread. `translate` gets the `inputs`, and whether they are to be accumulated into. `explain`
    sees any error first, and may raise a better one.
    """
    original = torch.autograd._engine_run_backward

    @frame_not_compiled
    def run(
        roots: Any, grads: Any, retain: bool, create: bool, inputs: Any, *rest: Any, **more: Any
    ) -> Any:
        threads = not prepare(roots, create) and torch._C._is_multithreading_enabled()
        if inputs:
            inputs = tuple(translate(inputs, more.get("accumulate_grad", False)))
        try:
            with torch.autograd.set_multithreading_enabled(threads):
                return original(roots, grads, retain, create, inputs, *rest, **more)
        except RuntimeError as error:
            explain(error)
            raise

    torch.autograd._engine_run_backward = run  # type: ignore[assignment]


def on_unscale(share: Callable[[list[DTensor], torch.Tensor], None]) -> None:
    """Let `share` spread GradScaler's verdict on a list of DTensors, which it edits in place."""
    unscale = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default

    def handler(op_call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        grads, found_inf, inverse_scale = args
        local = [grad._local_tensor if isinstance(grad, DTensor) else grad for grad in grads]
        op_call(local, found_inf, inverse_scale)
        share([grad for grad in grads if isinstance(grad, DTensor)], found_inf)

    DTensor._op_dispatcher._custom_op_handlers[unscale] = handler
