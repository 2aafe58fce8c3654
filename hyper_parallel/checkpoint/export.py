"""Writes a model in Hugging Face's layout, through a little of rank 0's memory."""

import os
import warnings

import torch
from torch import nn

from hyper_parallel.checkpoint.format import folder
from hyper_parallel.checkpoint.huggingface import hub_files, transformers_models
from hyper_parallel.checkpoint.model.access import shards_of
from hyper_parallel.checkpoint.model.names import canonical_name, check_is_model
from hyper_parallel.checkpoint.model.skeleton import skeleton
from hyper_parallel.checkpoint.model.ties import ties_of
from hyper_parallel.comm.agreement import RankSet, check_same, raise_on_all_ranks, this_rank
from hyper_parallel.comm.gather_scatter import gather
from hyper_parallel.sharding import shards_on_all_ranks
from hyper_parallel.text import listing

BATCH_BYTES = 16 << 20
"""Rank 0 holds this much at a time, or one tensor if that is larger."""


def export_safetensors(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the model's weights in Hugging Face's layout.

    All ranks of the model's mesh must call this; for an unsharded model, all of the world. The
    first one writes, and the buffers are its own.

    Args:
        model: The model. One of transformers also gets its config, so that `from_pretrained(path)`
            opens it.
        path: The folder. An earlier export there is replaced once the new one is written.
    """
    check_is_model(model)
    writer: hub_files.WeightsWriter | None = None
    rank_set = RankSet.holding(shards_of(model), if_plain=RankSet.world())
    rank_set.announce("exports the model")
    with shards_on_all_ranks(model):
        try:
            with raise_on_all_ranks(rank_set.groups):
                root = folder.local_path(path)
                if folder.is_save(root):
                    raise ValueError(f"{root} is a save. Export to a folder of its own.")
                plain, _ = skeleton(model)
                files = hub_files.plan_files(_tensors_to_write(model, plain))
                if this_rank() == rank_set.ranks[0]:
                    writer = hub_files.WeightsWriter(root)
                    if transformers_models.is_transformers_model(plain):
                        transformers_models.write_configs(plain, writer.draft)
            facts = [
                f"{k} {tuple(t.shape)} {t.dtype}" for f in files.values() for k, t in f.items()
            ]
            check_same(facts, rank_set.groups, hint="All ranks must export the same model.")
            for name, tensors in files.items():
                _write_file(writer, name, tensors, rank_set)
            with raise_on_all_ranks(rank_set.groups):
                if writer is not None:
                    writer.publish()
        finally:
            if writer is not None:
                writer.close()


def _write_file(
    writer: hub_files.WeightsWriter | None,
    name: str,
    tensors: dict[str, torch.Tensor],
    rank_set: RankSet,
) -> None:
    with raise_on_all_ranks(rank_set.groups):
        if writer is not None:
            writer.begin_file(name, tensors)
    for batch in hub_files.batches(tensors, BATCH_BYTES):
        wholes = gather(batch, rank_set.ranks[0], rank_set=rank_set) or {}
        with raise_on_all_ranks(rank_set.groups):
            if writer is not None:
                for key in batch:
                    writer.append(wholes.pop(key))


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
