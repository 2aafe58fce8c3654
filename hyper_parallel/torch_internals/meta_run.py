"""Running a model on the meta device, with the allocations that it would make on an accelerator."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

_MOST_KNOWN_INTEGERS, _MOST_KNOWN_FLOATS = 1 << 22, 1 << 17


def _each(change: Callable[[Any], Any], value: Any) -> Any:
    """An operator's arguments or results, changed. Lists become tuples, which can be hashed."""
    if isinstance(value, tuple | list):
        return tuple([_each(change, item) for item in value])
    return change(value)


def _form(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return type(value), value


def _to_meta(value: Any) -> Any:
    """For tensors that a model makes or keeps on the host. Scalars may stay there."""
    stray = isinstance(value, Tensor) and not value.is_meta and value.dim()
    return value.to("meta") if stray else value


class MetaRun(TorchDispatchMode):
    """Tells `on_change` of each meta storage's bytes as it comes and goes.

    Small tensors that follow from the inputs alone are also computed on the host, because models
    branch on their masks and positions.
    """

    def __init__(self, on_change: Callable[[int], None]) -> None:
        super().__init__()
        self._on_change = on_change
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._known = WeakIdKeyDictionary()
        self._results: dict[Any, Any] = {}

    def adopt(self, tensor: Tensor) -> Tensor:
        """A meta tensor that stands for `tensor`."""
        twin = torch.empty_like(tensor, device="meta")
        if not tensor.is_meta and self._is_worth_knowing(twin):
            self._known[twin] = tensor.detach().to("cpu", copy=True)
        return twin

    @staticmethod
    def _is_worth_knowing(tensor: Any) -> bool:
        if not isinstance(tensor, Tensor):
            return False
        limit = _MOST_KNOWN_FLOATS if tensor.is_floating_point() else _MOST_KNOWN_INTEGERS
        return tensor.numel() <= limit

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        values: list[Any] = []
        _each(values.append, (args, [*kwargs.values()]))
        given = [value for value in values if isinstance(value, Tensor)]
        device = kwargs.get("device")
        if not any(t.is_meta for t in given) and getattr(device, "type", None) != "meta":
            return op(*args, **kwargs)
        known = all(not t.is_meta or t in self._known for t in given)
        if known and torch.Tag.data_dependent_output in op.tags:
            return self._on_host(op, args, kwargs)
        if known and torch.Tag.dynamic_output_shape in op.tags:
            result = self._on_host(op, args, kwargs)
            return _each(self.adopt, result)
        if known and getattr(device, "type", None) == "cpu":  # as in `tolist`
            return self._on_host(op, args, kwargs)
        for tensor in given:
            if tensor.is_meta:  # a view of a weight, or an edit of one, is nothing new
                self._counted.add(tensor.untyped_storage())
        result = self._on_meta(op, _each(_to_meta, args), kwargs)
        if known and self._is_worth_knowing(result):
            self._known[result] = self._on_host(op, args, kwargs)
        elif op._schema.is_mutable and given:
            self._known.pop(given[0], None)
        _each(self._count, result)
        return result

    def _on_host(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def real(value: Any) -> Any:
            if isinstance(value, torch.device):
                return torch.device("cpu")
            return self._known[value] if isinstance(value, Tensor) and value.is_meta else value

        return op(*_each(real, args), **{key: _each(real, v) for key, v in kwargs.items()})

    def _on_meta(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Many meta kernels are slow Python, and every block asks what the first did."""
        if op.is_view or op._schema.is_mutable or op is torch.ops.aten._unsafe_view.default:
            return op(*args, **kwargs)
        key = (op, _each(_form, args), tuple(kwargs), _each(_form, [*kwargs.values()]))
        if (form := self._results.get(key)) is not None:
            return torch.empty_strided(form[0], form[1], dtype=form[2], device="meta")
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self._results[key] = _form(result)
        return result

    def _count(self, value: Any) -> None:
        if isinstance(value, Tensor) and value.is_meta and value.layout == torch.strided:
            storage = value.untyped_storage()
            if storage not in self._counted:
                self._counted.add(storage)
                self._on_change(storage.nbytes())
                weakref.finalize(storage, self._on_change, -storage.nbytes())


class _FusedAttention(torch.autograd.Function):
    """Keeps what a flash kernel keeps, which is no matrix of scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        if query.shape[-1] == value.shape[-1]:
            output = torch.empty_like(query)
        else:
            output = query.new_empty(*query.shape[:-1], value.shape[-1])
        log_sums = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, mask, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return tuple(torch.empty_like(tensor) if needed else None for tensor, needed in inputs)


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **_: Any) -> Tensor:
    mask = rest[0] if rest else None
    if mask is not None and mask.dtype == torch.bool:  # the kernels take a bias
        mask = torch.empty_like(mask, dtype=query.dtype)
    return _FusedAttention.apply(query, key, value, mask)


def _dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(tensor, p, train)[0] if train and p > 0 else tensor


@contextlib.contextmanager
def accelerator_kernels() -> Iterator[None]:
    """Meta tensors get fused attention and dropout, in place of the decomposed ones."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            library.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
            library.impl("dropout", _dropout, "AutogradMeta")
        yield
