"""The places where torch offers no hook, and staying out would train wrongly in silence.

docs/patches.md lists them, with the rule that they follow.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.data import dataloader

from hyper_parallel.torch_internals.modules import frame_not_compiled
from hyper_parallel.torch_internals.optim import without_hooks

_plain_data: Any = torch._C.TensorBase.__dict__["data"]


get_data: Callable[[torch.Tensor], torch.Tensor] = _plain_data.__get__
set_data: Callable[[torch.Tensor, torch.Tensor], None] = _plain_data.__set__


class _AppliedPatch(NamedTuple):
    find: Callable[[], Any]
    put: Callable[[Any], None]
    original: Any


_applied: dict[str, _AppliedPatch] = {}
_waiting: dict[str, Callable[[], None]] = {}


def _patch(name: str, owner: Any, key: Any, make: Callable[[Any], Any]) -> None:
    """Put `make(original)` in place of an attribute, or of a dict's entry."""
    get, put = (dict.get, dict.__setitem__) if isinstance(owner, dict) else (getattr, setattr)
    patch = _AppliedPatch(
        partial(get, owner, key, None), partial(put, owner, key), get(owner, key, None)
    )
    if patch.original is None:
        raise RuntimeError(
            f"torch {torch.__version__} has no {name}, which hyper_parallel has to patch. Install "
            "a torch that docs/devices.md lists, or upgrade hyper_parallel."
        )
    if _applied.setdefault(name, patch) is patch:
        patch.put(make(patch.original))


def apply_once_imported(module: str, apply: Callable[[], None]) -> None:
    """Have `check_all` call `apply` once, when someone else has imported `module`."""
    _waiting[module] = apply


def check_all() -> None:
    """Apply the patches that are due, and raise if someone has put an original back.

    A wrapper around a patch is fine.
    """
    for module in [module for module in _waiting if module in sys.modules]:
        _waiting[module]()
        del _waiting[module]
    for name, (find, _, original) in _applied.items():
        if find() is original:
            raise RuntimeError(
                f"hyper_parallel's patch of {name} has been removed, so a sharded model could "
                "train wrongly. Do not put the original back. See docs/patches.md."
            )


def set_wrapper_data(tensor: DTensor, value: DTensor) -> None:
    """Make `tensor` stand for `value`, on any device, and stay the same object."""
    with (
        torch._C.DisableTorchFunctionSubclass(),
        torch._C._DisableTorchDispatch(),
    ):  # the device's backend says whether the types match
        _plain_data.__set__(tensor, value)
    tensor._local_tensor, tensor._spec = value._local_tensor.detach(), value._spec


def on_dtensor_data(
    get: Callable[[Any], torch.Tensor], assign: Callable[[Any, torch.Tensor], None]
) -> None:
    """Route `DTensor.data`. torch alone ignores an assignment to it."""
    _patch("DTensor.data", DTensor, "data", lambda _: property(get, assign))


def on_new_parameter(convert: Callable[[Any], Any]) -> None:
    """Pass the data of each new `nn.Parameter` through `convert`."""

    def make(original: Any) -> Any:
        @wraps(original)
        def new(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
            return original(cls, convert(data), requires_grad)

        return staticmethod(new)

    _patch("Parameter.__new__", torch.nn.Parameter, "__new__", make)


def let_views_be_pickled(is_ours: Callable[[DTensor], bool]) -> None:
    """torch knows a wrapper by its null `data_ptr`, which a local tensor's offset spoils."""

    def make(original: Any) -> Any:
        return lambda self: 0 if is_ours(self) else original(self)

    _patch("DTensor.data_ptr", DTensor, "data_ptr", make)


def on_dtensor_unpickled(callback: Callable[[DTensor], None]) -> None:
    """Call `callback` on each DTensor that `torch.load` has rebuilt, once it has its attributes."""

    def set_state(tensor: DTensor, state: Any) -> None:
        torch._utils._set_obj_state(tensor, state)  # as torch does unless the method is overridden
        callback(tensor)

    _patch("DTensor.__setstate__", DTensor, "__setstate__", lambda _: set_state)


def on_zero_grad(callback: Callable[[torch.optim.Optimizer, bool], Any]) -> None:
    """Call `callback` before every `Optimizer.zero_grad`, which runs in the context it returns."""

    def make(original: Any) -> Any:
        @wraps(original)
        def zero_grad(self: torch.optim.Optimizer, set_to_none: bool = True) -> None:
            with callback(self, set_to_none):
                original(self, set_to_none)

        return zero_grad

    _patch("Optimizer.zero_grad", torch.optim.Optimizer, "zero_grad", make)


def _unless_compiling(original: Any, ours: Callable[..., Any]) -> Any:
    """A function that calls `ours(original, ...)`, but `original` where the compiler traces it."""

    @wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return ours(original, *args, **kwargs)

    return either


def on_adamw_step(ours: Callable[..., Any]) -> None:
    """Let `ours` take the steps of `torch.optim.AdamW` itself, inside the step's hooks.

    Subclasses keep torch's step, and so does an AdamW that another library has wrapped.
    """
    kind = torch.optim.AdamW

    def make(original: Any) -> Any:
        written = without_hooks(original)
        if written.__code__.co_filename != Optimizer.step.__code__.co_filename:
            return wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))

        def exact_class(step: Any, self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return (partial(ours, step) if type(self) is kind else step)(self, *args, **kwargs)

        step: Any = _unless_compiling(written, exact_class)
        step.torchs_own = written
        if written is not original:  # torch has added its hooks already
            step = Optimizer.profile_hook_step(step)
            step.hooked = True
        return step

    _patch("AdamW.step", kind, "step", make)


def on_clip_grad_norm(ours: Callable[..., Any]) -> None:
    """Let `ours` take the calls of torch's `clip_grad_norm_`, under every name for it."""
    function: Any = torch.nn.utils.clip_grad.clip_grad_norm_
    # It is a wrapper for `no_grad`, whose closure holds the function as written.
    for cell in function.__closure__ or ():
        if cell.cell_contents is getattr(function, "__wrapped__", cell):
            _patch("clip_grad_norm_", cell, "cell_contents", partial(_unless_compiling, ours=ours))


def around_adafactor(flag: ContextVar[bool]) -> None:
    """Set `flag` during the arithmetic of torch's Adafactor, but not its closure or hooks."""

    def flagged(original: Any, *args: Any, **kwargs: Any) -> Any:
        token = flag.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            flag.reset(token)

    make = partial(_unless_compiling, ours=flagged)
    _patch("adafactor", sys.modules["torch.optim._adafactor"], "adafactor", make)


def on_stream_entered(device_type: str, callback: Callable[[], None]) -> None:
    """Call `callback` as a `with` block makes a stream of this type of device the current one."""

    def make(original: Any) -> Any:
        @frame_not_compiled
        def enter(self: Any) -> Any:
            entered = original(self)
            callback()
            return entered

        return enter

    for name in "StreamContext", "Stream":
        owner = getattr(torch.get_device_module(device_type), name, None)
        if hasattr(owner, "__enter__") and owner is not torch.Stream:
            _patch(f"{device_type}.{name}.__enter__", owner, "__enter__", make)


def on_loader_workers(wrap: Callable[[Any], Callable[[int], None]]) -> None:
    """Start every `DataLoader`'s workers with `wrap(worker_init_fn)`, which may ignore SIGTERM.

    So where torch or Python's exit would end a worker by that signal, they kill it.
    """

    def kill(iterator_ref: Any, process_ref: Any) -> None:
        if (iterator := iterator_ref()) is not None and iterator._worker_pids_set:
            iterator._worker_pids_set = False  # or torch would report the death as a failure
            torch._C._remove_worker_pids(id(iterator))
        process_ref().kill()

    def make(original: Any) -> Any:
        def start(self: Any, loader: Any) -> None:
            own = loader.worker_init_fn
            loader.worker_init_fn = wrap(own)
            try:
                original(self, loader)
            finally:
                loader.worker_init_fn = own
            for process in (worker._popen for worker in self._workers):
                process.terminate = partial(kill, weakref.ref(self), weakref.ref(process))

        return start

    _patch("DataLoader's iterator", dataloader._MultiProcessingDataLoaderIter, "__init__", make)


def on_backward(
    prepare: Callable[[Sequence[Any], bool], bool],
    run_for: Callable[[Callable[..., Any], Sequence[Any], bool, bool], Any],
    explain: Callable[[BaseException], None],
) -> None:
    """Step in wherever `backward` and `autograd.grad` start the engine.

    `prepare` gets the roots and `create_graph`, and says whether all nodes must run on this
    thread. If there are `inputs`, `run_for` gets the engine, them, whether they are to be
    accumulated into, and whether some may be unused. `explain` sees any error first, and may raise
    a better one.
    """

    def make(original: Any) -> Any:
        @frame_not_compiled
        def run(
            roots: Any,
            grads: Any,
            retain: bool,
            create: bool,
            inputs: Any,
            allow_unreachable: bool,
            **more: Any,
        ) -> Any:
            threads = not prepare(roots, create) and torch._C._is_multithreading_enabled()
            engine = partial(original, roots, grads, retain, create, **more)
            try:
                with torch.autograd.set_multithreading_enabled(threads):
                    if not inputs:
                        return engine(inputs, allow_unreachable)
                    return run_for(engine, inputs, more["accumulate_grad"], allow_unreachable)
            except RuntimeError as error:
                explain(error)
                raise

        return run

    _patch("autograd._engine_run_backward", torch.autograd, "_engine_run_backward", make)


def on_unscale(
    is_ours: Callable[[DTensor], bool], around: Callable[[list[DTensor], torch.Tensor], Any]
) -> None:
    """Let GradScaler unscale local tensors in the context that `around` returns.

    `around` gets the DTensors among the gradients, and the flag that says if one overflowed.
    """

    def make(original: Any) -> Any:
        def handler(op_call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            grads, found_inf, inverse_scale = args
            sharded = [grad for grad in grads if isinstance(grad, DTensor)]
            if not any(map(is_ours, sharded)):
                return original(op_call, args, kwargs)
            with around(sharded, found_inf):
                op_call([getattr(g, "_local_tensor", g) for g in grads], found_inf, inverse_scale)
            return None

        return handler

    unscale = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
    _patch("DTensor's unscale handler", DTensor._op_dispatcher._custom_op_handlers, unscale, make)
