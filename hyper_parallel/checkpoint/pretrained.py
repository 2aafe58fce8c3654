"""Loads weights in Hugging Face's layout, each rank its own slices."""

import warnings

from torch import nn

from hyper_parallel.checkpoint.format.pieces import StoredTensor
from hyper_parallel.checkpoint.huggingface import hub_files, transformers_models
from hyper_parallel.checkpoint.model.changes import being_loaded, not_reentrant
from hyper_parallel.checkpoint.model.loading import ModelLoad
from hyper_parallel.checkpoint.model.skeleton import skeleton
from hyper_parallel.checkpoint.model.ties import fill_ties, ties_of
from hyper_parallel.checkpoint.storage.paths import PathOrUrl, locate
from hyper_parallel.device.discovery import on_rank_device
from hyper_parallel.sharding import shards_on_all_ranks
from hyper_parallel.text import listing


@on_rank_device()
def load_pretrained(model: nn.Module, name_or_path: PathOrUrl, *, strict: bool = True) -> None:
    """Fill the model from weights in Hugging Face's layout, each rank its own slices.

    All ranks of the model's mesh must call this.

    Args:
        model: The model, sharded or not. It may be on the meta device. Values are cast to its
            dtypes.
        name_or_path: A folder, a safetensors file, the URL of either, or a hub name.
        strict: Whether what the files lack is an error. With `False` it keeps its values, as a new
            head should.
    """
    load = ModelLoad(model)
    load.rank_set.announce("loads pretrained weights")
    with load.rank_set.raising_together():
        stored = hub_files.open_weights(name_or_path)
        origin = locate(name_or_path) if "://" in str(name_or_path) else name_or_path
        load.plan_files(_match(model, load, stored, origin, strict), origin)
    with load.rank_set.raising_together():
        load.materialize()
    with (
        shards_on_all_ranks(model, writing=True),
        load.rank_set.raising_together(),
        not_reentrant(),
        being_loaded([model], []),
    ):
        load.commit()


def _match(
    model: nn.Module, load: ModelLoad, stored: dict[str, StoredTensor], origin: object, strict: bool
) -> dict[str, StoredTensor]:
    plain, _ = skeleton(model)
    shapes = {name: tuple(tensor.shape) for name, tensor in load.tensors.items()}
    sources, unexpected = transformers_models.Translator(plain, shapes).translate(stored, shapes)
    # `to_empty` breaks the ties of a plain model, so the declared ones count as well.
    fill_ties(sources, [*ties_of(model), *transformers_models.declared_ties(plain).items()], shapes)
    unexpected = transformers_models.worth_reporting(plain, unexpected)
    missing = [name for name in shapes if name not in sources]
    needed = [name for name in missing if not transformers_models.may_be_missing(plain, name)]
    instead = f" It has {listing(unexpected)}, which the model lacks." if unexpected else ""
    if shapes and not sources:
        raise ValueError(f"{origin} holds another model: it lacks {listing(missing)}.{instead}")
    if strict and needed:
        raise ValueError(
            f"{origin} lacks {listing(needed)}.{instead} If these are new, pass strict=False to "
            "keep their values."
        )
    if without_values := [name for name in missing if load.tensors[name].is_meta]:
        raise ValueError(
            f"{origin} lacks {listing(without_values)}, and they are on the meta device. Give "
            "them values before sharding: build their modules on a real device."
        )
    if without_values := load.without_values(sources):
        raise ValueError(
            f"{origin} lacks {listing(without_values)}, which to_empty() left without values. "
            "Initialise them before loading."
        )
    if unexpected:
        warnings.warn(f"Leaving out {listing(unexpected)} of {origin}.", stacklevel=3)
    return sources
