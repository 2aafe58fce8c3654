"""Loads weights in Hugging Face's layout, each rank its own slices."""

import dataclasses
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import nn

from hyper_parallel.checkpoint.format.pieces import StoredTensor
from hyper_parallel.checkpoint.huggingface import hub_files, transformers_models
from hyper_parallel.checkpoint.model import starting
from hyper_parallel.checkpoint.model.adapters import BaseModel
from hyper_parallel.checkpoint.model.changes import being_loaded, not_reentrant
from hyper_parallel.checkpoint.model.loading import ModelLoad
from hyper_parallel.checkpoint.model.starting import Start
from hyper_parallel.checkpoint.model.ties import fill_ties, ties_of
from hyper_parallel.checkpoint.storage.paths import PathOrUrl, locate
from hyper_parallel.comm.ranks import this_rank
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
        match = _Match(model, load.tensors, stored, origin, strict)
        starts = [*match.new_tokens(), *match.new_tensors(blank), *match.new_adapters(blank)]
        load.plan_files(match.sources(), origin)
        match.report(logs=this_rank() == rank_set.ranks[0])
    with rank_set.raising_together():
        load.materialize()
    with shards_on_all_ranks(model, writing=True), not_reentrant(), being_loaded([model], []):
        with rank_set.raising_together():
            load.commit()
        starting.run(model, starts, rank_set)


class _Match:
    """Which of a model's tensors the files supply, and how the rest get their values.

    Files know the base model's names. Under peft, each of those has one or more places.
    """

    def __init__(
        self,
        model: nn.Module,
        tensors: Mapping[str, torch.Tensor],
        stored: Mapping[str, StoredTensor],
        origin: object,
        strict: bool,
    ) -> None:
        self._base, self._origin, self._strict = BaseModel(model), origin, strict
        self._plain = plain = self._base.plain
        names = {own: self._base.name_of(own) for own in tensors}
        if any(name is None and own in stored for own, name in names.items()):
            names = {own: own for own in tensors}  # the files are of the adapted model itself
        self._adapters = [own for own, name in names.items() if name is None]
        self._places: dict[str, list[str]] = {}
        for own, name in names.items():
            if name is not None:
                self._places.setdefault(name, []).append(own)
        self._shapes = {name: tuple(tensors[own[0]].shape) for name, own in self._places.items()}
        self._ties = [list(filter(None, map(names.get, tied))) for tied in ties_of(model)]
        # `to_empty` breaks the ties of a plain model, so the declared ones count as well.
        self._ties += map(list, transformers_models.declared_ties(plain).items())
        translator = transformers_models.Translator(plain, self._shapes)
        self._sources, unexpected = translator.translate(stored)
        fill_ties(self._sources, self._ties, self._shapes)
        self._unexpected = transformers_models.worth_reporting(plain, unexpected)
        used = {key.removesuffix(".weight") for key in stored.keys() - set(unexpected)}
        self._torn = [key for key in self._unexpected if key.rpartition(".")[0] in used]
        """Such as a bias or a scale, without which a layer that is loaded computes otherwise."""
        self._started: set[str] = set()

    def sources(self) -> dict[str, StoredTensor]:
        return {own: each for name, each in self._sources.items() for own in self._places[name]}

    def _not_started(self, name: str) -> list[str]:
        """The places of a tensor, and of those that are tied to it."""
        fill_ties(tied := {name: None}, self._ties, self._shapes)
        return [own for each in tied for own in self._places[each] if own not in self._started]

    def new_tokens(self) -> Iterator[Start]:
        """Also drops the source of a head for other labels, which then counts as missing."""
        tables = transformers_models.vocabulary_parameters(self._plain)
        named = self._plain.named_parameters(remove_duplicate=False)
        vocabulary = dict.fromkeys(name for name, param in named if param in tables)
        fill_ties(vocabulary, self._ties)
        for name, old in list(self._sources.items()):
            shape = self._shapes[name]
            has_grown = name in vocabulary and old.shape[1:] == shape[1:] and old.shape < shape
            is_head = name not in vocabulary and transformers_models.is_in_head(self._plain, name)
            if old.shape == shape or not (has_grown or is_head):
                continue
            if self._strict:
                raise ValueError(
                    f"{name} is {old.shape} in {self._origin} and {shape} in the model. If it has "
                    f"new {'tokens' if has_grown else 'labels'}, pass strict=False."
                )
            if is_head:
                del self._sources[name]
                continue
            self._sources[name] = dataclasses.replace(old, shape=shape)
            if targets := self._not_started(name):
                self._started.update(targets)
                yield starting.new_tokens(old, shape[0] - old.shape[0], targets)

    def new_tensors(self, blank: Collection[str]) -> Iterator[Start]:
        origin, unexpected = self._origin, self._unexpected
        missing = [name for name in self._shapes if name not in self._sources]
        needed = [n for n in missing if not transformers_models.may_be_missing(self._plain, n)]
        instead = f" It has {listing(unexpected)}, which the model lacks." if unexpected else ""
        if missing and not self._sources:
            raise ValueError(f"{origin} holds another model: it lacks {listing(missing)}.{instead}")
        if self._strict and needed:
            raise ValueError(
                f"{origin} lacks {listing(needed)}.{instead} If these are new, pass strict=False."
            )
        for name in missing:
            if targets := [own for own in self._not_started(name) if own in blank]:
                if (start := starting.new_tensor(self._plain, name, targets)) is None:
                    raise ValueError(
                        f"{origin} lacks {name!r}, which to_empty() or the meta device left "
                        "without values. Initialise it before loading, or in a transformers "
                        "model's _init_weights()."
                    )
                self._started.update(targets)
                yield start

    def new_adapters(self, blank: Collection[str]) -> list[Start]:
        if with_values := [name for name in self._adapters if name not in blank]:
            raise ValueError(
                f"The adapters already have values, such as {with_values[0]}, which may depend on "
                "the weights that this replaces. Call get_peft_model on the meta device, or later."
            )
        return starting.new_adapters(self._base, self._adapters)

    def report(self, logs: bool) -> None:
        if self._strict and self._torn:
            raise ValueError(
                f"The model's layers lack {listing(self._torn)} of {self._origin}. Build it from "
                "the config of these weights, or pass strict=False to leave them out."
            )
        if self._started and logs:
            _log.warning(
                "Starting what %s lacks of %s.", self._origin, listing(sorted(self._started))
            )
        if self._unexpected:
            warnings.warn(
                f"Leaving out {listing(self._unexpected)} of {self._origin}.", stacklevel=4
            )
