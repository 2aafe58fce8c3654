"""Loads weights in Hugging Face's layout, each rank its own slices."""

import dataclasses
import logging
import warnings
from collections import defaultdict
from collections.abc import Collection

from torch import nn

from hyper_parallel.checkpoint.format.pieces import StoredTensor
from hyper_parallel.checkpoint.huggingface import hub_files, transformers_models
from hyper_parallel.checkpoint.model import starting
from hyper_parallel.checkpoint.model.adapters import BaseModel
from hyper_parallel.checkpoint.model.changes import being_loaded, not_reentrant
from hyper_parallel.checkpoint.model.loading import ModelLoad
from hyper_parallel.checkpoint.model.ties import fill_ties, ties_of
from hyper_parallel.checkpoint.storage.paths import PathOrUrl, locate
from hyper_parallel.device.discovery import on_rank_device
from hyper_parallel.sharding import shards_on_all_ranks
from hyper_parallel.text import listing

_log = logging.getLogger("hyper_parallel")


@on_rank_device()
def load_pretrained(model: nn.Module, name_or_path: PathOrUrl, *, strict: bool = True) -> None:
    """Fill the model from weights in Hugging Face's layout, each rank its own slices.

    All ranks of the model's mesh must call this.

    Args:
        model: The model, sharded or not. It may be on the meta device, and then also have peft's
            adapters, which start as peft starts them. Values are cast to its dtypes.
        name_or_path: A folder, a safetensors file, the URL of either, or a hub name.
        strict: Whether what the files lack is an error. With `False`, a new head and the rows of
            new tokens start as transformers starts them. A head that has values keeps them.
    """
    load = ModelLoad(model)
    rank_set = load.rank_set.announce("loads pretrained weights")
    # A rank whose shard is empty cannot tell whether the tensor has values.
    blank = {name for each in rank_set.distinct(load.without_values(())) for name in each.value}
    with rank_set.raising_together():
        stored = hub_files.open_weights(name_or_path)
        origin = locate(name_or_path) if "://" in str(name_or_path) else name_or_path
        shapes = {name: tuple(tensor.shape) for name, tensor in load.tensors.items()}
        sources, starts = _match(model, shapes, blank, stored, origin, strict)
        load.plan_files(sources, origin)
    with rank_set.raising_together():
        load.materialize()
    with shards_on_all_ranks(model, writing=True), not_reentrant(), being_loaded([model], []):
        with rank_set.raising_together():
            load.commit()
        starting.run(model, starts, rank_set)


def _match(
    model: nn.Module,
    own_shapes: dict[str, tuple[int, ...]],
    blank: Collection[str],
    stored: dict[str, StoredTensor],
    origin: object,
    strict: bool,
) -> tuple[dict[str, StoredTensor], list[starting.Start]]:
    """The model's tensors that the files supply, and how the rest get their values."""
    base = BaseModel(model)
    plain, adapters = base.plain, [name for name in own_shapes if base.name_of(name) is None]
    # peft's `modules_to_save` gives one tensor of the base model several places.
    places: dict[str, list[str]] = defaultdict(list)
    for name in own_shapes:
        places[base.name_of(name) or name].append(name)
    if not stored.keys().isdisjoint(adapters):  # the files are of the adapted model itself
        places, adapters = {name: [name] for name in own_shapes}, []
    shapes = {name: own_shapes[own[0]] for name, own in places.items() if own[0] not in adapters}
    base_names = {each: name for name, own in places.items() for each in own}
    # `to_empty` breaks the ties of a plain model, so the declared ones count as well.
    ties = [[base_names[name] for name in tied if name in base_names] for tied in ties_of(model)]
    ties += map(list, transformers_models.declared_ties(plain).items())

    def all_places(name: str) -> list[str]:
        tied = {name: None}
        fill_ties(tied, ties, shapes)
        return [own for each in tied for own in places[each]]

    sources, unexpected = transformers_models.Translator(plain, shapes).translate(stored, shapes)
    fill_ties(sources, ties, shapes)
    unexpected = transformers_models.worth_reporting(plain, unexpected)
    starts, started = [], set[str]()
    vocabulary = dict.fromkeys(transformers_models.vocabulary_tensors(plain))
    fill_ties(vocabulary, ties)
    for name, old in list(sources.items()):
        shape = shapes[name]
        has_grown = name in vocabulary and old.shape[1:] == shape[1:] and old.shape < shape
        is_head = name not in vocabulary and transformers_models.is_in_head(plain, name)
        if old.shape == shape or not (has_grown or is_head):
            continue
        if strict:
            raise ValueError(
                f"{name} is {old.shape} in {origin} and {shape} in the model. If it has new "
                f"{'tokens' if has_grown else 'labels'}, pass strict=False."
            )
        if has_grown:
            sources[name] = dataclasses.replace(old, shape=shape)
            if started.isdisjoint(targets := all_places(name)):
                starts.append(starting.new_tokens(old, shape[0] - old.shape[0], targets))
                started.update(targets)
        else:
            del sources[name]

    missing = [name for name in shapes if name not in sources]
    needed = [name for name in missing if not transformers_models.may_be_missing(plain, name)]
    instead = f" It has {listing(unexpected)}, which the model lacks." if unexpected else ""
    if shapes and not sources:
        raise ValueError(f"{origin} holds another model: it lacks {listing(missing)}.{instead}")
    if strict and needed:
        raise ValueError(
            f"{origin} lacks {listing(needed)}.{instead} If these are new, pass strict=False."
        )
    for name in missing:
        if targets := [own for own in all_places(name) if own in blank and own not in started]:
            if (start := starting.new_tensor(plain, name, targets)) is None:
                raise ValueError(
                    f"{origin} lacks {name!r}, which has had no values since it was built on the "
                    "meta device. Give it values before loading, or fill it in the model's "
                    "_init_weights() or its module's reset_parameters()."
                )
            starts.append(start)
            started.update(targets)
    if with_values := [name for name in adapters if name not in blank]:
        raise ValueError(
            f"The adapters already have values, such as {with_values[0]}, which may depend on the "
            "weights that this call replaces. Call get_peft_model on the meta device, or after it."
        )
    starts += starting.new_adapters(base, adapters)
    if started:
        _log.warning(
            "%s lacks all or part of %s, which start anew.", origin, listing(sorted(started))
        )
    if unexpected:
        warnings.warn(f"Leaving out {listing(unexpected)} of {origin}.", stacklevel=4)
    return {own: source for name, source in sources.items() for own in places[name]}, starts
