"""One value of a record, taken apart into JSON and the tensors that this rank holds of it."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from xxhash import xxh3_128

from hyper_parallel.checkpoint.format import values
from hyper_parallel.checkpoint.format.grid import Grid
from hyper_parallel.checkpoint.format.pieces import byte_blocks
from hyper_parallel.checkpoint.format.version_2 import HeldPiece
from hyper_parallel.checkpoint.tensors import subclasses
from hyper_parallel.comm.regions import check_layout, is_first_replica, region_of
from hyper_parallel.torch_internals.dtensor import local_tensor, spec_of

About = dict[str, Any]
"""The part of an encoded value that refers to a tensor. Its key and rank are filled in last."""


class Plain(NamedTuple):
    about: About
    piece: HeldPiece


class Layout(NamedTuple):
    """What DTensors of one shape and sharding have in common."""

    grid: Grid
    is_first_replica: bool
    start: tuple[int, ...]


class Layouts:
    """Works out and checks each layout once, since training waits for that."""

    def __init__(self) -> None:
        self._known: dict[Any, Layout] = {}
        self._grids: dict[Any, Grid] = {}

    def of(self, tensor: DTensor, key: str) -> Layout:
        spec = spec_of(tensor)
        if (layout := self._known.get(kind := (spec, local_tensor(tensor).shape))) is None:
            check_layout(key, tensor)
            if (cuts := (spec.mesh, spec.placements, spec.ndim)) not in self._grids:
                self._grids[cuts] = Grid.of(tensor)
            region = region_of(tensor)
            is_first = is_first_replica(tensor) and region.numel > 0
            layout = Layout(self._grids[cuts], is_first, region.offsets)
            self._known[kind] = layout
        return layout


@dataclass(eq=False)
class Shard:
    """This rank's box of a DTensor."""

    about: About
    key: str
    grid: Grid
    is_first_replica: bool
    start: tuple[int, ...]
    held: list[Plain]
    """The box itself, or the tensors inside an opaque subclass."""
    subclass: dict[str, Any] | None

    def digest(self) -> int:
        return _digest(str(self.start), self.held)


@dataclass(eq=False)
class Entry:
    """Tied names share one."""

    section: str
    encoded: Any = None
    outline: int = 0
    """A digest of all but its tensors' values and keys."""
    plain: list[Plain] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)

    @staticmethod
    def of(
        section: str,
        where: str,
        value: Any,
        layouts: Layouts | None,
        describe: Callable[[DTensor, str], About] = lambda *_: {},
    ) -> "Entry":
        """Without `layouts`, it may hold no DTensor. `describe` adds to what is said of one."""
        entry = Entry(section)
        # A model has a tensor of its own to load into. Anything else is rebuilt from the file.
        is_rebuilt = not (section == "model" and isinstance(value, torch.Tensor))

        def store(tensor: torch.Tensor, key: str) -> dict[str, Any]:
            if not isinstance(tensor, DTensor):
                return _take_apart(entry.plain, is_rebuilt, tensor, key)
            if layouts is None:
                raise TypeError(
                    f"Cannot save {key}, a DTensor. Make it a parameter or buffer of the model, or "
                    "put it in `extra`."
                )
            held: list[Plain] = []
            grid, is_first, start = layouts.of(tensor, key)
            local = _take_apart(held, is_rebuilt, tensor, key)
            # Asking a shard itself is slow, and a spec's dtype can be another tensor's.
            whole: About = {**_about(local_tensor(tensor)), "shape": [*spec_of(tensor).shape]}
            about = whole | describe(tensor, key)
            subclass = local if "subclass" in local else None
            entry.shards.append(
                Shard(about, about.get("key", key), grid, is_first, start, held, subclass)
            )
            return {"sharded": about}

        entry.encoded = values.encode(value, where, store)
        entry.outline = _digest(json.dumps(entry.encoded), [])
        return entry

    def digest(self) -> int:
        """Of all but its DTensors' values."""
        return _digest(str(self.outline), self.plain)

    def equals(self, other: "Entry") -> bool:
        """On this rank."""
        mine, theirs = (
            [e.digest(), *((s.grid, s.digest()) for s in e.shards)] for e in (self, other)
        )
        return mine == theirs

    def pieces(self) -> Iterator[HeldPiece]:
        """Those that this rank may have to write."""
        yield from (piece for _, piece in self.plain)
        yield from (piece for s in self.shards if s.is_first_replica for _, piece in s.held)


def _about(tensor: torch.Tensor) -> About:
    return {"dtype": values.dtype_name(tensor.dtype), "shape": [*tensor.shape]}


def _take_apart(
    held: list[Plain], is_rebuilt: bool, tensor: torch.Tensor, key: str
) -> dict[str, Any]:
    """Add the dense tensors of this rank's part to `held`, and return what refers to them."""
    if nn.parameter.is_lazy(tensor) or (local := subclasses.local_values(tensor)).is_meta:
        raise ValueError(f"Cannot save {key}: it has no values yet. Load or initialise it first.")
    if not subclasses.wraps_others(local):
        if not subclasses.is_dense(local):
            raise TypeError(f"Cannot save {key}: it is not a dense tensor. Convert it to one.")
        held.append(Plain(_about(local), HeldPiece(key, (0,) * local.ndim, local)))
        return {"tensor": held[-1].about}
    if local.is_nested or local.layout != torch.strided:
        raise TypeError(f"Cannot save {key}: it is not a dense tensor. Convert it to one.")
    inner, context = subclasses.flattened(local)
    if any(isinstance(each, DTensor) for each in inner.values()):
        raise TypeError(f"Cannot save {key}: it is a {type(local).__name__} around a DTensor.")
    about = {
        **_about(local),
        "key": key,
        "class": subclasses.class_name(local),
        "stride": [*local.stride()],
        "inner": {n: _take_apart(held, is_rebuilt, t, f"{key}.{n}") for n, t in inner.items()},
    }
    try:
        in_context: list[Plain] = []
        store = partial(_take_apart, in_context, True)
        about["context"] = values.encode(context, f"{key}'s context", store)
        held += in_context
    except TypeError:
        if is_rebuilt:
            raise
    if not is_rebuilt:
        about["settings"] = subclasses.without_place(repr(context))
    return {"subclass": about}


def _digest(text: str, held: Iterable[Plain]) -> int:
    digest = xxh3_128(text.encode())
    for _, piece in held:
        for block in byte_blocks(piece.data):
            digest.update(block)
    return digest.intdigest()
