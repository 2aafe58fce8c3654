"""Python values as JSON, so that loading them runs no code and depends on no version of torch.

Null, booleans, integers, finite floats, strings and lists stand for themselves. Every other value
is an object with one key, its kind. docs/checkpoints.md lists them: kinds may only be added.
"""

import base64
import io
import math
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_BINARY = {"bytes": bytes, "bytearray": bytearray, "bytes_io": io.BytesIO}
_KINDS: dict[Any, str] = {
    cls: kind for table in (_COLLECTIONS, _MAPPINGS, _BINARY) for kind, cls in table.items()
}
_NUMPY_KINDS = "biufcSU"  # not objects, which are pointers

StoreTensor = Callable[[torch.Tensor, str], dict[str, Any]]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r}")
    return dtype


def encode(value: Any, where: str, store: StoreTensor) -> Any:
    """`where` names the value in errors, and its tensors in `store`."""
    try:
        return _encode(value, where, store)
    except RecursionError:
        raise TypeError(f"Cannot save {where}: it contains itself.") from None


def _encode(value: Any, where: str, store: StoreTensor) -> Any:
    cls, kind = type(value), _KINDS.get(type(value), "")
    if value is None or cls in (bool, int, str):
        return value
    if cls is type(torch.__version__):
        return str(value)
    if cls is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, torch.Tensor):
        return store(value, where)
    if cls in (list, deque) or kind in _COLLECTIONS:
        items = [_encode(item, f"{where}.{index}", store) for index, item in enumerate(value)]
        if cls is deque:
            return {"deque": [items, value.maxlen]}
        return {kind: items} if kind else items
    if kind in _MAPPINGS:
        pairs = [
            [_encode(key, f"a key of {where}", store), _encode(item, f"{where}.{key}", store)]
            for key, item in value.items()
        ]
        return {kind: pairs}
    if kind in _BINARY:
        return {kind: _text(value.getvalue() if cls is io.BytesIO else value)}
    if cls is complex:
        return {"complex": _encode([value.real, value.imag], where, store)}
    if cls is range:
        return {"range": [value.start, value.stop, value.step]}
    if cls is torch.dtype:
        return {"dtype": dtype_name(value)}
    if cls is torch.device:
        return {"device": str(value)}
    if isinstance(value, Path):
        return {"path": str(value)}
    numpy = sys.modules.get("numpy")
    is_numpy = numpy is not None and (cls is numpy.ndarray or isinstance(value, numpy.generic))
    if is_numpy and value.dtype.kind in _NUMPY_KINDS and value.dtype.itemsize:
        shape = list(value.shape) if hasattr(value, "__setitem__") else None
        return {"numpy": [value.dtype.str, shape, _text(value.tobytes())]}
    raise TypeError(
        f"Cannot save {where}, a {cls.__module__}.{cls.__qualname__}: loading it would run code. "
        "Convert it to numbers, strings, bytes, tensors, numeric NumPy arrays, or plain lists, "
        "tuples, sets and dicts of those. Its state_dict() or vars() often is."
    )


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decode(value: Any, fetch: Callable[[dict[str, Any]], Any]) -> Any:
    """The inverse of `encode`. `fetch` turns what `store` returned into a tensor."""
    if isinstance(value, list):
        return [decode(item, fetch) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(content, fetch))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode(content, fetch)))
    if kind in _BINARY:
        return _BINARY[kind](base64.b64decode(content))
    match kind:
        case "tensor" | "sharded":
            return fetch(value)
        case "float":
            return float(content)
        case "complex":
            return complex(*decode(content, fetch))
        case "deque":
            return deque(*decode(content, fetch))
        case "range":
            return range(*content)
        case "dtype":
            return dtype_named(content)
        case "device":
            return torch.device(content)
        case "path":
            return Path(content)
        case "numpy":
            return _numpy_value(*content)
    raise ValueError(f"The checkpoint holds a value of the unknown kind {kind!r}.")


def references(encoded: Any) -> Iterator[dict[str, Any]]:
    """What `store` returned for each tensor in encoded values."""
    if isinstance(encoded, dict):
        about = encoded.get("tensor") or encoded.get("sharded")
        if isinstance(about, dict) and "key" in about:
            yield encoded
            return
        encoded = list(encoded.values())
    if isinstance(encoded, list):
        for item in encoded:
            yield from references(item)


def _numpy_value(dtype: str, shape: list[int] | None, text: str) -> Any:
    try:
        import numpy
    except ImportError:
        raise ImportError("The checkpoint holds NumPy values: pip install numpy") from None
    # frombuffer refuses dtypes that hold objects.
    flat = numpy.frombuffer(bytearray(base64.b64decode(text)), dtype=dtype)
    return flat[0] if shape is None else flat.reshape(shape)
