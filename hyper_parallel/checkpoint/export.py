"""Writes a model in Hugging Face's layout, through a little of rank 0's memory."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import nn

from hyper_parallel.checkpoint.format import folder
from hyper_parallel.checkpoint.huggingface import hub_files, transformers_models
from hyper_parallel.checkpoint.model.access import shards_of
from hyper_parallel.checkpoint.model.changes import ChangeWatch, not_reentrant
from hyper_parallel.checkpoint.model.names import canonical_name
from hyper_parallel.checkpoint.model.skeleton import skeleton
from hyper_parallel.checkpoint.model.stages import LIST_HINT, Models, Stages
from hyper_parallel.checkpoint.model.ties import ties_of
from hyper_parallel.checkpoint.storage.paths import PathOrUrl, locate
from hyper_parallel.checkpoint.tensors.subclasses import as_plain
from hyper_parallel.checkpoint.writing.division import Division
from hyper_parallel.checkpoint.writing.snapshot import Snapshot
from hyper_parallel.comm.ranks import RankSet, this_rank
from hyper_parallel.comm.whole.gather import gather
from hyper_parallel.comm.whole.scatter import scatter
from hyper_parallel.device.discovery import HOST, on_rank_device
from hyper_parallel.text import listing

BATCH_BYTES = 16 << 20
"""Rank 0 holds this much at a time, or one tensor if that is larger."""


class _TensorSource(NamedTuple):
    """A tensor, and the ranks that put it together on the first of them."""

    dtype: torch.dtype
    shape: torch.Size
    ranks: Sequence[int]


@on_rank_device()
def export_safetensors(model: Models, path: PathOrUrl) -> None:
    """Write the model's weights in Hugging Face's layout.

    All ranks of the model's mesh must call this; for an unsharded model or a list of stages, all of
    the world. The first one writes, and the buffers are its own.

    Args:
        model: The model, or a list of this rank's pipeline stages. One of transformers also gets
            its config, so that `from_pretrained(path)` opens it.
        path: The folder or its URL. An earlier export there is replaced only at the end.
    """
    stages, rank_set = Stages.of(model), RankSet.world()
    if not stages.is_part:
        rank_set = RankSet.holding(shards_of(stages.modules[0]), if_plain=rank_set)
    writer: hub_files.WeightsWriter | None = None
    with not_reentrant():
        rank_set.announce("exports the model")
        ChangeWatch(stages.modules).check_on_all(rank_set)
        with rank_set.raising_together():
            if folder.is_save(root := locate(path)):
                raise ValueError(f"{root} is a save. Export to a folder of its own.")
        with stages.showing_shards():
            try:
                with rank_set.raising_together():
                    plain = [skeleton(module)[0] for module in stages.modules]
                    tensors = {
                        name: as_plain(tensor, name)
                        for pair in zip(stages.modules, plain, strict=True)
                        for name, tensor in _tensors_to_write(*pair).items()
                    }
                files = hub_files.plan_files(_sources(stages, tensors, rank_set))
                with rank_set.raising_together():
                    if this_rank() == rank_set.ranks[0]:
                        writer = hub_files.WeightsWriter(root)
                        if plain and transformers_models.is_transformers_model(plain[0]):
                            transformers_models.write_configs(plain[0], writer.draft)
                for name, sources in files.items():
                    with rank_set.raising_together():
                        if writer is not None:
                            writer.begin_file(name, sources)
                    _write_file(writer, stages, tensors, sources, rank_set)
                with rank_set.raising_together():
                    if writer is not None:
                        writer.publish()
            finally:
                if writer is not None:
                    writer.close()


def _sources(
    stages: Stages, tensors: Mapping[str, torch.Tensor], rank_set: RankSet
) -> dict[str, _TensorSource]:
    """All stages' tensors, the same on all ranks."""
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
        n: _TensorSource(t.dtype, t.shape, stages.ranks_holding([t]).ranks)
        for n, t in tensors.items()
    }
    sources: dict[str, _TensorSource] = {}
    # A plain tensor is its rank's alone, so one rank speaks for each stage.
    speaks = this_rank() == min(snapshot.span, default=this_rank())
    for stage in rank_set.distinct(mine if speaks else {}):
        for name, source in stage.value.items():
            sources.setdefault(name, source)
    return sources


def _write_file(
    writer: hub_files.WeightsWriter | None,
    stages: Stages,
    tensors: Mapping[str, torch.Tensor],
    sources: Mapping[str, _TensorSource],
    rank_set: RankSet,
) -> None:
    for ranks, run in groupby(sources.items(), key=lambda item: item[1].ranks):
        for batch in hub_files.batches(dict(run), BATCH_BYTES):
            wholes: dict[str, torch.Tensor] = {}
            with rank_set.raising_together():  # it fails on all of `ranks`, or on none
                if this_rank() in ranks:
                    own = {name: tensors[name] for name in batch}
                    holders = stages.ranks_holding(own.values()) if stages.is_part else rank_set
                    wholes = gather(own, ranks[0], holders) or {}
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


def _tensors_to_write(model: nn.Module, plain: nn.Module) -> dict[str, torch.Tensor]:
    state = {canonical_name(model, key): value for key, value in model.state_dict().items()}
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    if others := [name for name in state if name not in tensors]:
        warnings.warn(
            f"Safetensors holds only tensors. Leaving out {listing(others)}.", stacklevel=3
        )
    from_transformers = transformers_models.is_transformers_model(plain)
    declared = transformers_models.declared_ties(plain)
    translator = transformers_models.Translator(plain, set(tensors))
    if changed := [name for name in tensors if not translator.reads_back(name)]:
        raise ValueError(
            f"from_pretrained would convert {listing(changed)} as it loads them. Use the model's "
            "save_pretrained on a full state dict from get_model_state_dict."
        )
    for names in ties_of(model):
        # from_pretrained restores only the ties that the model declares.
        left_out = (
            [n for n in names if declared.get(n) in names] if from_transformers else names[1:]
        )
        if any(name in tensors for name in names if name not in left_out):
            for name in left_out:
                tensors.pop(name, None)
    return tensors
