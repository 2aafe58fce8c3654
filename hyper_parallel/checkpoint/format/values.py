"""Python values as JSON, so that loading them runs no code and depends on no version of torch.

Null, booleans, integers, finite floats, strings and lists stand for themselves. Every other value
is an object with one key, its kind. docs/checkpoints.md lists them: kinds may only be added.
"""

import base64
import io
import math
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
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
_TENSOR_KINDS = ("tensor", "sharded", "subclass")

MAX_DEPTH = 100
"""Of containers in containers. Each takes three levels of JSON, of which Python parses 1,000."""
MAX_BYTES = 128 << 20
"""Of one value as JSON, about. The contents of its tensors are not in there."""
_MAX_INT_BITS = 14_000  # Python converts no more than 4,300 digits to or from text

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
    if _measure(value, where, 0, {})[1] > MAX_BYTES:
        raise ValueError(
            f"Cannot save {where}: apart from its tensors it takes over {MAX_BYTES >> 20} MiB. "
            "Make long lists, arrays and byte strings tensors."
        )
    return _encode(value, where, store)


def _measure(value: Any, where: str, depth: int, seen: dict[int, Any]) -> tuple[int, int]:
    """Its depth and about its size, counting what it holds twice but going through it once."""
    cls = type(value)
    if cls in (str, bytes, bytearray, io.BytesIO):
        return 0, 4 + len(value.getbuffer() if cls is io.BytesIO else value) * 4 // 3
    if cls is int and value.bit_length() > _MAX_INT_BITS:
        raise ValueError(f"Cannot save {where}: it holds an int of over {_MAX_INT_BITS} bits.")
    if cls not in (list, deque) and cls not in _KINDS:
        return 0, 16 + (value.nbytes * 4 // 3 if _is_numpy(value) else 0)
    if id(value) not in seen and depth < MAX_DEPTH:  # all that has an entry is alive in the whole
        seen[id(value)] = None
        deepest = nbytes = 0
        for item in chain(value, value.values()) if isinstance(value, dict) else value:
            its_depth, its_bytes = _measure(item, where, depth + 1, seen)
            deepest, nbytes = max(deepest, its_depth), nbytes + its_bytes
            if nbytes > MAX_BYTES:
                break
        seen[id(value)] = deepest + 1, nbytes + 16
    measured = seen.get(id(value), (1, 0))
    if measured is None:
        raise TypeError(f"Cannot save {where}: it contains itself.")
    if depth + measured[0] > MAX_DEPTH:
        raise ValueError(f"Cannot save {where}: it is nested more than {MAX_DEPTH} deep.")
    return measured


def _is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and (type(value) is numpy.ndarray or isinstance(value, numpy.generic))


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
        return {"range": encode([value.start, value.stop, value.step], where, store)}
    if cls is torch.dtype:
        return {"dtype": dtype_name(value)}
    if cls is torch.device:
        return {"device": str(value)}
    if isinstance(value, Path):
        return {"path": str(value)}
    if _is_numpy(value) and value.dtype.kind in _NUMPY_KINDS and value.dtype.itemsize:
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
        return list(map(decode, value, repeat(fetch)))
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](list(map(decode, content, repeat(fetch))))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(k, fetch): decode(item, fetch) for k, item in content})
    if kind in _BINARY:
        return _BINARY[kind](base64.b64decode(content))
    if kind in _TENSOR_KINDS:
        return fetch(value)
    match kind:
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


def tensor_about(encoded: Any) -> dict[str, Any] | None:
    """The `key`, `dtype` and `shape` of an encoded value that is a tensor."""
    is_tensor = isinstance(encoded, dict) and next(iter(encoded)) in _TENSOR_KINDS
    return next(iter(encoded.values())) if is_tensor else None


def copy_of(encoded: Any) -> str | None:
    """For a DTensor of `extra`, the name of the parameter that it is sharded like."""
    return (tensor_about(encoded) or {}).get("like")


def dicts_in(encoded: Any, path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """The path and the items of each dict in an encoded value. The caller may change the items."""
    if isinstance(encoded, list):
        for number, item in enumerate(encoded):
            yield from dicts_in(item, f"{path}[{number}]")
    elif isinstance(encoded, dict):
        ((kind, content),) = encoded.items()
        if kind == "tuple":
            yield from dicts_in(content, path)
        elif kind in _MAPPINGS:
            yield path, content
            for key, item in content:
                yield from dicts_in(item, f"{path}[{key!r}]")


def references(encoded: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """What `store` returned for each tensor in encoded values."""
    pending = list(encoded)
    while pending:
        value = pending.pop()
        if tensor_about(value) is not None:
            yield value
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value


def _numpy_value(dtype: str, shape: list[int] | None, text: str) -> Any:
    try:
        import numpy
    except ImportError:
        raise ImportError("The checkpoint holds NumPy values: pip install numpy") from None
    # frombuffer refuses dtypes that hold objects.
    flat = numpy.frombuffer(bytearray(base64.b64decode(text)), dtype=dtype)
    return flat[0] if shape is None else flat.reshape(shape)
