"""The places where torch offers no hook, and staying out would train wrongly in silence."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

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


def around_disabled_saved_tensor_hooks(
    before: Callable[[], None], after: Callable[[], None]
) -> None:
    """`torch.func` refuses to start while saved-tensor hooks are active, so ours step aside."""
    engine = torch._C._autograd
    disable, enable = engine._saved_tensors_hooks_disable, engine._saved_tensors_hooks_enable

    def disable_after_stepping_aside(*args: Any) -> None:
        before()
        try:
            disable(*args)
        except RuntimeError:  # the user's own hooks are active
            after()
            raise

    def enable_and_return() -> None:
        enable()
        after()

    engine._saved_tensors_hooks_disable = disable_after_stepping_aside  # type: ignore[assignment]
    engine._saved_tensors_hooks_enable = enable_and_return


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
    translate: Callable[[Sequence[Any], bool], Sequence[Any]],
    explain: Callable[[BaseException], None],
) -> None:
    """Pass the `inputs` of `backward` (True) and of `autograd.grad` (False) through `translate`.

    `explain` sees any error first, and may raise a better one.
    """
    original = torch.autograd._engine_run_backward

    def run(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 4 and args[4]:
            inputs = translate(args[4], kwargs.get("accumulate_grad", False))
            args = (*args[:4], tuple(inputs), *args[5:])
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            explain(error)
            raise

    torch.autograd._engine_run_backward = run


def on_unscale(share: Callable[[list[DTensor], torch.Tensor], None]) -> None:
    """Let `share` spread GradScaler's verdict on a list of DTensors, which it edits in place."""
    unscale = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default

    def handler(op_call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        grads, found_inf, inverse_scale = args
        local = [grad._local_tensor if isinstance(grad, DTensor) else grad for grad in grads]
        op_call(local, found_inf, inverse_scale)
        share([grad for grad in grads if isinstance(grad, DTensor)], found_inf)

    DTensor._op_dispatcher._custom_op_handlers[unscale] = handler
