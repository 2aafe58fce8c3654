"""What one rank has to save."""

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hyper_parallel.checkpoint.format.checksums import digest_of
from hyper_parallel.checkpoint.model.changes import ChangeWatch
from hyper_parallel.checkpoint.model.frozen import LEFT_OUT
from hyper_parallel.checkpoint.model.names import canonical_name, parameter_names
from hyper_parallel.checkpoint.model.stages import LIST_HINT, Stages
from hyper_parallel.checkpoint.model.ties import repeats
from hyper_parallel.checkpoint.optimizer.members import Member, members_of
from hyper_parallel.checkpoint.optimizer.reading import read_optimizer
from hyper_parallel.checkpoint.staging import HostCopy
from hyper_parallel.checkpoint.writing.entries import About, Entry, Layouts
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.regions import coordinates_of
from hyper_parallel.torch_internals.dtensor import local_or_self, sharded_dim, spec_of
from hyper_parallel.torch_internals.modules import without_wrappers

Name = tuple[str, str]
"""A section of a record, and a name in it."""


def clash(name: Name, holders: str) -> ValueError:
    what = repr(name[1]) if name[0] == "model" else f"the optimizer state of {name[1]!r}"
    return ValueError(
        f"Two stages use the name {name[1]!r} for different tensors: {holders} differ in {what}, "
        "or shard it differently. Give each layer its name in the whole model, as in a ModuleDict."
    )


class Snapshot:
    def __init__(self, is_part: bool) -> None:
        self.is_part = is_part
        self.entries: dict[Name, Entry] = {}
        self.parameters: set[str] = set()
        self.span: set[int] = set()
        """The ranks of the model's meshes."""
        self._keys: set[str] = set()
        self._layouts = Layouts()
        self._alike: dict[Any, OrderedDict[str, None]] = defaultdict(OrderedDict)
        """The model's DTensors, by shape and sharding. Those last copied in `extra` come last."""
        self._on_host: dict[str, bool] = {}
        self._named: set[Entry] = set()
        self._staging = HostCopy()
        self._watch: ChangeWatch | None = None

    @staticmethod
    def take(
        stages: Stages,
        optimizers: Sequence[Optimizer],
        extra: Any,
        omit: Callable[[], Collection[str]],
        *,
        copy: bool,
    ) -> "Snapshot":
        """All ranks call this. Without `copy`, the snapshot holds views of the live tensors.

        `omit` gives the names to leave out, once changes to gathered weights have reached shards.
        """
        snapshot, world = Snapshot(stages.is_part), RankSet.world()
        snapshot._watch = ChangeWatch(stages, optimizers)
        snapshot._watch.check_on_all(world)
        with contextlib.ExitStack() as stack:
            with (
                world.raising_together()
            ):  # one stage's lazy init may fail where another's does not
                stack.enter_context(stages.showing_shards())
                names = stages.parameter_names()
                members = [list(members_of(optimizer, names)) for optimizer in optimizers]
            omitted, hint = omit(), f"All ranks must save the same model. {LIST_HINT}"
            with world.raising_together(hint) as facts, torch.no_grad():
                states = [  # each fails on all of its own ranks, or on none
                    read_optimizer(optimizer, its, stages.ranks_holding(m.param for m in its))
                    for optimizer, its in zip(optimizers, members, strict=True)
                ]
                snapshot.add_model(stages, omitted)
                snapshot._add_extra(extra)
                for each in zip(optimizers, members, states, strict=True):
                    snapshot._add_optimizer(*each)
                facts += () if stages.is_part else snapshot._facts()
                if copy:
                    entries = dict.fromkeys(snapshot.entries.values())
                    snapshot._staging.copy([piece for e in entries for piece in e.pieces()])
                    snapshot.check_unchanged()
                    snapshot._watch = None
        return snapshot

    def check_unchanged(self) -> None:
        if self._watch is not None:
            self._watch.check()

    def add_model(self, stages: Stages, omitted: Collection[str] = ()) -> None:
        for module in stages.modules:
            self._add_stage(module, omitted)
        for mesh in {mesh for _, mesh, _ in self._alike}:
            self.span.update(coordinates_of(mesh))

    def _add_stage(self, model: nn.Module, omitted: Collection[str]) -> None:
        state = [(canonical_name(model, key), value) for key, value in model.state_dict().items()]
        tied_names = parameter_names(model).values()
        self.parameters.update(*tied_names)
        first_names = repeats(dict(state), tied_names)
        seen: dict[str, Entry] = {}
        for name, value in state:
            if entry := seen.get(first_names.get(name, name)):
                self._add(name, entry)
                continue
            is_sharded, saved = isinstance(value, DTensor), LEFT_OUT if name in omitted else value
            entry = Entry.of("model", f"model.{name}", saved, self._layouts if is_sharded else None)
            seen[name] = self._add(name, entry)
            if is_sharded:
                spec = spec_of(value)
                self._alike[spec.shape, spec.mesh, spec.placements][name] = None
                self._on_host[name] = local_or_self(value).is_cpu

    def _add_extra(self, extra: Any) -> None:
        self._add("value", Entry.of("extra", "extra", extra, self._layouts, self._describe_copy))

    def _describe_copy(self, tensor: DTensor, key: str) -> About:
        """How to shard a DTensor of `extra` on another mesh: like a parameter, if one matches."""
        alike = self._alike.get(
            (tensor.shape, tensor.device_mesh, tensor.placements), OrderedDict()
        )
        parts = without_wrappers(key).split(".")
        endings = (".".join(parts[start:]) for start in range(1, len(parts)))
        if like := next((name for name in endings if name in alike), next(iter(alike), "")):
            alike.move_to_end(like)
        writer = self._layouts.of(tensor, key).grid.ranks[0]  # `extra` is each mesh's own
        return {
            "key": f"rank{writer}.{key}" if writer else key,
            "like": like or None,
            "mesh": [*tensor.device_mesh.shape],
            "dims": list(map(sharded_dim, tensor.placements)),
            "on_host": local_or_self(tensor).is_cpu and not self._on_host.get(like, False),
        }

    def _add_optimizer(
        self, optimizer: Optimizer, members: Sequence[Member], indexed: Mapping[str, Any]
    ) -> None:
        names = {member.index: member.name for member in members}
        for index, name in names.items():
            state = indexed["state"].get(index) or None
            self._add(name, Entry.of("state", f"optimizer.state.{name}", state, self._layouts))
        about = {
            "class": type(getattr(optimizer, "optimizer", optimizer)).__name__,
            "param_groups": [
                {**group, "params": [names[index] for index in group["params"]]}
                for group in indexed["param_groups"]
            ],
            "other_state": {k: v for k, v in indexed["state"].items() if k not in names},
            "other": {k: v for k, v in indexed.items() if k not in ("state", "param_groups")},
        }
        # The same on the ranks that have this optimizer, wherever it is in their lists.
        name = f"{about['class']}-{digest_of(ascii([*names.values()]).encode())}"
        self._add(name, Entry.of("optimizer", f"optimizer.{name}", about, None))

    def _add(self, name: str, entry: Entry) -> Entry:
        """Returns the entry that stands for it, which may be an equal one of another stage."""
        known = self.entries.setdefault((entry.section, name), entry)
        if known is not entry:
            if known.equals(entry):
                return known
            if entry.section != "model" and not self.is_part:
                raise ValueError(f"Two optimizers have {name!r}. Give each parameter to one.")
            raise clash((entry.section, name), "two of this rank's")
        if entry not in self._named:
            self._named.add(entry)
            for shard in entry.shards:
                shard.about["key"] = shard.key = self._unused(shard.key)
            for _, piece in entry.plain:
                piece.key = self._unused(piece.key)
        return entry

    def _unused(self, key: str) -> str:
        while key in self._keys:
            key += "'"
        self._keys.add(key)
        return key

    def _facts(self) -> list[str]:
        """What is the same on all ranks, unless they hold different stages."""
        return [
            f"{section} {name!r}"
            + "".join(f" ({tuple(s.about['shape'])}, {s.about['dtype']})" for s in entry.shards)
            for (section, name), entry in self.entries.items()
            if section != "extra"
        ]

    def release(self) -> None:
        self.entries.clear()
        self._named.clear()
        self._watch = None
        self._staging.release()
