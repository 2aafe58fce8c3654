"""Writes a model in Hugging Face's layout, through a little of rank 0's memory."""

import tempfile
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch

from hyper_parallel.checkpoint.format import folder
from hyper_parallel.checkpoint.huggingface import hub_files
from hyper_parallel.checkpoint.model.access import shards_of
from hyper_parallel.checkpoint.model.changes import ChangeWatch, not_reentrant
from hyper_parallel.checkpoint.model.exported import Exported, Recipe
from hyper_parallel.checkpoint.model.stages import LIST_HINT, Models, Stages
from hyper_parallel.checkpoint.storage.location import Location
from hyper_parallel.checkpoint.storage.paths import PathOrUrl, locate
from hyper_parallel.checkpoint.writing.division import Division
from hyper_parallel.checkpoint.writing.snapshot import Snapshot
from hyper_parallel.comm.ranks import RankSet, this_rank
from hyper_parallel.comm.whole.gather import gather
from hyper_parallel.comm.whole.scatter import scatter
from hyper_parallel.device.discovery import HOST, on_rank_device

BATCH_BYTES = 16 << 20
"""Rank 0 holds this much at a time, or one tensor if that is larger."""


class _TensorSource(NamedTuple):
    """A tensor, and the ranks that put it together on the first of them."""

    dtype: torch.dtype
    shape: torch.Size
    ranks: Sequence[int]


def check_dtype(dtype: object) -> None:
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise ValueError(f"dtype must be a floating torch.dtype or None, not {dtype!r}.")


@on_rank_device()
@torch.no_grad()
def export_safetensors(
    model: Models,
    path: PathOrUrl,
    *,
    dtype: torch.dtype | None = None,
    merge_adapters: bool = False,
) -> None:
    """Write the model's weights in Hugging Face's layout.

    All ranks of the model's mesh must call this; for an unsharded model or a list of stages, all of
    the world. The first one writes, and the buffers are its own.

    Args:
        model: The model, or a list of this rank's pipeline stages. One of transformers gets its
            config and its published names, so that `from_pretrained(path)` opens it. One of peft
            gets its adapter's files.
        path: The folder or its URL. An earlier export there is replaced only at the end.
        dtype: What floating tensors are cast to. By default, each keeps its shard's.
        merge_adapters: Write the base model that peft's `merge_and_unload` would leave. The model
            does not change.
    """
    stages, rank_set = Stages.of(model), RankSet.world()
    if not stages.is_part:
        rank_set = RankSet.holding(shards_of(stages.modules[0]), if_plain=rank_set)
    writer: hub_files.WeightsWriter | None = None
    with not_reentrant():
        rank_set.announce("exports the model")
        ChangeWatch(stages).check_on_all(rank_set)
        with rank_set.raising_together():
            check_dtype(dtype)
            if folder.is_save(root := locate(path)):
                raise ValueError(f"{root} is a save. Export to a folder of its own.")
        with stages.showing_shards():
            try:
                with rank_set.raising_together():
                    parts = [Exported(module, dtype, merge_adapters) for module in stages.modules]
                (is_adapter,) = rank_set.max([any(part.is_adapter for part in parts)])
                recipes = {key: r for part in parts for r in part.recipes for key in r.outputs}
                files = hub_files.plan_files(_sources(stages, recipes, rank_set), bool(is_adapter))
                with rank_set.raising_together():
                    if this_rank() == rank_set.ranks[0]:
                        _check_holds_no_other_kind(root, bool(is_adapter))
                        writer = hub_files.WeightsWriter(root)
                        with tempfile.TemporaryDirectory() as scratch:
                            for part in parts[:1]:
                                part.write_configs(Path(scratch))
                            for file in Path(scratch).iterdir():
                                (writer.draft / file.name).write(file.read_bytes())
                maker = _Maker(stages, recipes, rank_set)
                for name, sources in files.items():
                    with rank_set.raising_together():
                        if writer is not None:
                            writer.begin_file(name, sources)
                    _write_file(writer, maker, sources, rank_set)
                with rank_set.raising_together():
                    if writer is not None:
                        writer.publish()
            finally:
                if writer is not None:
                    writer.close()


def _check_holds_no_other_kind(root: Location, is_adapter: bool) -> None:
    others = (
        (hub_files.SINGLE_FILE, hub_files.INDEX_FILE) if is_adapter else ("adapter_config.json",)
    )
    for name in others:
        if (root / name).is_file():
            raise ValueError(
                f"{root} has {name}, and from_pretrained would add the adapter to the weights "
                "beside it. Export to a folder of its own."
            )


def _sources(
    stages: Stages, recipes: Mapping[str, Recipe], rank_set: RankSet
) -> dict[str, _TensorSource]:
    """All stages' tensors, the same on all ranks."""
    tensors = {key: recipe.outputs[key] for key, recipe in recipes.items()}
    if not stages.is_part:
        facts = [f"{name} {tuple(t.shape)} {t.dtype}" for name, t in tensors.items()]
        hint = f"All ranks must export the same model. {LIST_HINT}"
        rank_set.check_same(facts, hint=hint)
        return {
            name: _TensorSource(t.dtype, t.shape, rank_set.ranks) for name, t in tensors.items()
        }
    snapshot = Snapshot(is_part=True)
    with rank_set.raising_together():
        snapshot.add_model(stages)
    Division(snapshot, this_rank(), rank_set.run)  # refuses one name for two tensors
    mine = {
        n: _TensorSource(t.dtype, t.shape, stages.ranks_holding(recipes[n].inputs.values()).ranks)
        for n, t in tensors.items()
    }
    sources: dict[str, _TensorSource] = {}
    # A plain tensor is its rank's alone, so one rank speaks for each stage.
    speaks = this_rank() == min(snapshot.span, default=this_rank())
    for stage in rank_set.distinct(mine if speaks else {}):
        for name, source in stage.value.items():
            sources.setdefault(name, source)
    return sources


class _Maker:
    """Follows each recipe once, on the first of the ranks that hold its inputs."""

    def __init__(self, stages: Stages, recipes: Mapping[str, Recipe], rank_set: RankSet) -> None:
        self._stages, self._recipes, self._rank_set = stages, dict(recipes), rank_set
        self.ready: dict[str, torch.Tensor] = {}

    def prepare(self, keys: Sequence[str], first: int) -> None:
        due = {id(r): r for key in keys if (r := self._recipes.get(key)) is not None}
        inputs = {name: t for recipe in due.values() for name, t in recipe.inputs.items()}
        if not inputs:
            return
        is_part = self._stages.is_part
        holders = self._stages.ranks_holding(inputs.values()) if is_part else self._rank_set
        wholes = gather(inputs, first, holders)
        for recipe in due.values():
            for key in recipe.outputs:
                self._recipes.pop(key, None)
            if wholes is not None:
                made = recipe.make(wholes)
                self.ready.update({k: made[k].to(t.dtype) for k, t in recipe.outputs.items()})


def _write_file(
    writer: hub_files.WeightsWriter | None,
    maker: _Maker,
    sources: Mapping[str, _TensorSource],
    rank_set: RankSet,
) -> None:
    for ranks, run in groupby(sources.items(), key=lambda item: item[1].ranks):
        for batch in hub_files.batches(dict(run), BATCH_BYTES):
            with rank_set.raising_together():
                if this_rank() in ranks:
                    maker.prepare(list(batch), ranks[0])
            wholes = {name: maker.ready.pop(name) for name in batch if name in maker.ready}
            if ranks[0] != rank_set.ranks[0]:
                received = {
                    name: torch.empty(source.shape, dtype=source.dtype, device=HOST)
                    for name, source in (batch.items() if writer is not None else ())
                }
                scatter(wholes, list(received.items()), ranks[0], rank_set)
                wholes = received
            with rank_set.raising_together():
                if writer is not None:
                    for name in batch:
                        writer.append(wholes.pop(name))
