"""What one rank has to save.

Note [Written once]
A DTensor's placements say which ranks hold the same box, and the first of them writes it. Nothing
says that of plain values: BatchNorm's statistics and `extra` differ from rank to rank, an unsharded
model's weights do not. So ranks compare digests, and write only what differs from rank 0's.
"""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hyper_parallel.checkpoint.format import values
from hyper_parallel.checkpoint.format.store import HeldPiece, Record
from hyper_parallel.checkpoint.format.tensor_files import byte_blocks
from hyper_parallel.checkpoint.model.names import canonical_name, parameter_names
from hyper_parallel.checkpoint.model.ties import repeats, ties_of
from hyper_parallel.checkpoint.optimizer.members import Member, members_of
from hyper_parallel.checkpoint.optimizer.reading import read_optimizer
from hyper_parallel.checkpoint.staging import Staging
from hyper_parallel.comm.agreement import RankSet, raise_on_all_ranks, this_rank, world_size
from hyper_parallel.comm.regions import check_layout, is_first_replica, region_of
from hyper_parallel.sharding import shards_on_all_ranks
from hyper_parallel.torch_internals.dtensor import local_or_self

_FILE_OF = {"model": "model", "state": "optimizer", "optimizer": "optimizer", "extra": "extra"}


@dataclass(eq=False)
class _Entry:
    """One value of a record. Tied names share one."""

    section: str
    encoded: Any = None
    plain: list[tuple[dict[str, Any], HeldPiece]] = field(default_factory=list)
    """Its plain tensors, each with the part of `encoded` that refers to it."""


class Snapshot:
    def __init__(self) -> None:
        self._rank, self._world_size = this_rank(), world_size()
        self._entries: dict[tuple[str, str], _Entry] = {}
        self._keys: set[str] = set()
        self._shards: list[tuple[str, HeldPiece]] = []
        self._repeated: list[HeldPiece] = []
        """Shards on a mesh that leaves out some ranks, which may hold the same box."""
        self._digests: dict[Any, bytes] = {}
        self._staging = Staging()
        self.sharded_sizes: dict[str, int] = {}
        self.facts: list[str] = []
        """What has to be the same on all ranks."""

    @staticmethod
    def take(model: nn.Module, optimizer: Optimizer | None, extra: Any, copy: bool) -> "Snapshot":
        """All ranks call this. Without `copy`, the snapshot holds views of the live tensors."""
        snapshot, rank_set = Snapshot(), RankSet.world()
        with shards_on_all_ranks(model), torch.no_grad():
            with raise_on_all_ranks(rank_set.groups):
                names = parameter_names(model)
                snapshot._add_model(model)
                snapshot._add("extra", "value", "extra", extra)
                members = [] if optimizer is None else list(members_of(optimizer, names))
            state = None if optimizer is None else read_optimizer(optimizer, members, rank_set)
            with raise_on_all_ranks(rank_set.groups):
                if optimizer is not None and state is not None:
                    snapshot._add_optimizer(optimizer, members, state)
                if copy:
                    plain = (piece for e in snapshot._unique_entries() for _, piece in e.plain)
                    snapshot._staging.copy([*(piece for _, piece in snapshot._shards), *plain])
        return snapshot

    def _add_model(self, model: nn.Module) -> None:
        state = [(canonical_name(model, key), value) for key, value in model.state_dict().items()]
        first_names = repeats(dict(state), ties_of(model))
        for name, value in state:
            if tied := self._entries.get(("model", first_names.get(name, name))):
                self._entries["model", name] = tied
            else:
                self._add("model", name, f"model.{name}", value, isinstance(value, DTensor))

    def _add_optimizer(
        self, optimizer: Optimizer, members: list[Member], indexed: dict[str, Any]
    ) -> None:
        names = {member.index: member.name for member in members}
        for index, name in names.items():
            state = indexed["state"].get(index) or None
            self._add("state", name, f"optimizer.state.{name}", state, may_be_sharded=True)
        about = {
            "class": type(getattr(optimizer, "optimizer", optimizer)).__name__,
            "param_groups": [
                {**group, "params": [names[index] for index in group["params"]]}
                for group in indexed["param_groups"]
            ],
            "other_state": {k: v for k, v in indexed["state"].items() if k not in names},
            "other": {k: v for k, v in indexed.items() if k not in ("state", "param_groups")},
        }
        for name, value in about.items():
            self._add("optimizer", name, f"optimizer.{name}", value)

    def _add(
        self, section: str, name: str, where: str, value: Any, may_be_sharded: bool = False
    ) -> None:
        entry = self._entries[section, name] = _Entry(section)
        self.facts.append(where)

        def store(tensor: torch.Tensor, key: str) -> dict[str, Any]:
            _check_savable(tensor, key, may_be_sharded)
            while key in self._keys:
                key += "'"
            self._keys.add(key)
            about = {"key": key, "dtype": values.dtype_name(tensor.dtype), "shape": [*tensor.shape]}
            piece = HeldPiece(key, region_of(tensor).offsets, local_or_self(tensor).detach())
            if not isinstance(tensor, DTensor):
                entry.plain.append((about, piece))
                return {"tensor": about}
            self.facts.append(f"{key} ({tuple(tensor.shape)}, {tensor.dtype})")
            self.sharded_sizes[key] = tensor.shape.numel()
            if piece.data.numel() and is_first_replica(tensor):
                self._shards.append((section, piece))
                if tensor.device_mesh.size() < self._world_size:
                    self._repeated.append(piece)
            return {"sharded": about}

        entry.encoded = values.encode(value, where, store)

    def _unique_entries(self) -> list[_Entry]:
        return list(dict.fromkeys(self._entries.values()))

    def digests(self) -> dict[Any, bytes]:
        """What the other ranks need to know of this one. See Note [Written once]."""
        if self._world_size == 1:
            return {}
        boxes = {(p.key, p.start): _digest("", [p]) for p in self._repeated}
        of_entry = {
            entry: _digest(json.dumps(entry.encoded), [piece for _, piece in entry.plain])
            for entry in self._unique_entries()
        }
        self._digests = {**boxes, **{name: of_entry[e] for name, e in self._entries.items()}}
        return boxes if self._rank else self._digests

    def own_part(
        self, digests: list[dict[Any, bytes]]
    ) -> tuple[Record, dict[str, list[HeldPiece]]]:
        """This rank's record and its pieces by file, given every rank's `digests`."""
        record: Record = {section: {} for section in _FILE_OF}
        own = {
            key: entry
            for key, entry in self._entries.items()
            if not self._rank or digests[0][key] != self._digests[key]
        }
        for (section, name), entry in own.items():
            record[section][name] = entry.encoded
        pieces = defaultdict(list)
        for entry in dict.fromkeys(own.values()):
            for about, piece in entry.plain:
                if self._rank:
                    about["key"] = piece.key = f"rank{self._rank}.{piece.key}"
                pieces[_FILE_OF[entry.section]].append(piece)
        earlier = {
            box: digest for theirs in digests[: self._rank] for box, digest in theirs.items()
        }
        for section, piece in self._shards:
            box = (piece.key, piece.start)
            if box not in earlier:
                pieces[_FILE_OF[section]].append(piece)
            elif earlier[box] != self._digests[box]:
                raise ValueError(
                    f"{piece.key} has other values on ranks outside its mesh, and a save holds one "
                    "model. Shard it on a mesh of all ranks"
                )
        return record, pieces

    def release(self) -> None:
        for held in (self._entries, self._shards, self._repeated):
            held.clear()
        self._staging.release()


def _check_savable(tensor: torch.Tensor, name: str, may_be_sharded: bool) -> None:
    local = local_or_self(tensor)
    if isinstance(tensor, DTensor) and not may_be_sharded:
        raise TypeError(
            f"Cannot save {name}, a DTensor. Make it a parameter or buffer of the model, or save "
            "its to_local()."
        )
    if nn.parameter.is_lazy(local) or local.is_meta:
        raise ValueError(f"Cannot save {name}: it has no values yet. Load or initialise it first.")
    wraps_others = hasattr(local, "__tensor_flatten__")
    if local.layout != torch.strided or local.is_quantized or local.is_nested or wraps_others:
        raise TypeError(f"Cannot save {name}: it is not a dense tensor. Convert it to one.")
    check_layout(name, tensor)


def _digest(text: str, pieces: list[HeldPiece]) -> bytes:
    digest = hashlib.sha256(text.encode())
    for piece in pieces:
        for block in byte_blocks(piece.data):
            digest.update(block)
    return digest.digest()
