"""What a transformers model says about its files. Nothing else touches transformers."""

import contextlib
import copy
import dataclasses
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hyper_parallel.checkpoint.format.pieces import StoredTensor
from hyper_parallel.comm.regions import Region
from hyper_parallel.device.discovery import HOST


def is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


@torch.no_grad()
def initialised(
    plain: nn.Module, places: Sequence[tuple[nn.Module, str]], fill: int, may_reset: bool
) -> list[torch.Tensor]:
    """What a model's own initialisers make of some tensors of its skeleton, on the host.

    Those are transformers'. Outside its models, with `may_reset`, they are `reset_parameters`.
    What they do not write keeps the value `fill`.
    """
    blanks = [getattr(*place) for place in places]
    for place, blank in zip(places, blanks, strict=True):
        value = torch.full_like(blank, fill, device=HOST)
        setattr(*place, nn.Parameter(value, False) if isinstance(blank, nn.Parameter) else value)
    holders = {module for module, _ in places}

    def visit(module: Any, initialise: Callable[[nn.Module], None]) -> bool:
        if is_transformers_model(module):
            initialise = module._init_weights
        below = [visit(child, initialise) for child in module.children()]
        if module in holders or any(below):
            with contextlib.suppress(Exception):  # its tensors are then found not to be written
                initialise(module)
            return True
        return False

    def reset(module: nn.Module) -> None:
        if may_reset:
            getattr(module, "reset_parameters", lambda: None)()

    with HOST:
        visit(plain, reset)
    values = [getattr(*place) for place in places]
    for place, blank in zip(places, blanks, strict=True):
        setattr(*place, blank)
    return values


def vocabulary_parameters(model: Any) -> set[torch.Tensor]:
    """The parameters of its embedding and its language head, which have a row for each token."""
    params: set[torch.Tensor] = set()
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            params.update(getattr(model, getter)().parameters())
    return params


def is_in_head(model: Any, name: str) -> bool:
    prefix = getattr(model, "base_model_prefix", "")
    return hasattr(model, prefix) and not name.startswith(f"{prefix}.")


def stays_in_fp32(model: Any, name: str) -> bool:
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def published(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Some of a model's tensors, as `save_pretrained` names and cuts them."""
    loading = sys.modules.get("transformers.core_model_loading")  # since transformers 5
    if loading is None or not is_transformers_model(model):
        return tensors
    return loading.revert_weight_conversion(model, tensors)


def has_had_values(module: nn.Module) -> bool:
    """Whether transformers has given it values, which it does not do on the meta device."""
    return getattr(module, "_is_hf_initialized", False)


def declared_ties(model: Any) -> dict[str, str]:
    """The names that files leave out, each with the name that it is tied to."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def worth_reporting(model: Any, unexpected: Iterable[str]) -> list[str]:
    """Without the keys that the model knows its older files to hold."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    patterns = [*patterns, r"(^|\.)(rotary_emb\.inv_freq|position_ids|num_batches_tracked)$"]
    return [key for key in unexpected if not any(re.search(p, key) for p in patterns)]


def may_be_missing(model: Any, name: str) -> bool:
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def write_configs(model: Any, folder: Path, dtype: torch.dtype | None, is_untied: bool) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = dtype or model.dtype
    if is_untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(folder)
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        # save_pretrained refuses settings that generate only warns about.
        model.generation_config.to_json_file(folder / "generation_config.json")


class Translator:
    """Turns the keys of a file into a model's names, as `from_pretrained` does."""

    def __init__(self, model: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = shapes
        self._prefix = getattr(model, "base_model_prefix", "")
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        if is_transformers_model(model):
            try:
                from transformers.conversion_mapping import get_model_conversion_mapping
            except ImportError:  # before transformers 5, files hold the model's own names
                return
            for rule in get_model_conversion_mapping(model):
                (self._converters if hasattr(rule, "operations") else self._renamings).append(rule)

    def _known(self, key: str) -> str | None:
        """The model's name for `key`, with the base model's prefix added or dropped."""
        prefix = f"{self._prefix}."
        spellings = (key, key.removeprefix(prefix), prefix + key)
        return next((name for name in spellings if name in self._shapes), None)

    def route(self, key: str) -> tuple[str | None, Any, str | None]:
        """The name that `key` feeds, and the converter and its pattern if it passes through one."""
        renamed, converter, pattern = key, None, None
        for renaming in self._renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        for candidate in self._converters:
            renamed, pattern = candidate.rename_source_key(renamed)
            if pattern is not None:
                converter = candidate
                break
        if (name := self._known(renamed)) is not None:
            return name, converter, pattern
        return self._known(key), None, None

    def reads_back(self, name: str) -> bool:
        """Whether a tensor stored under the model's own name arrives there unchanged."""
        arrives, converter, _ = self.route(name)
        return arrives == name and (converter is None or _only_if_shapes_differ(converter))

    def translate(
        self, stored: Mapping[str, StoredTensor]
    ) -> tuple[dict[str, StoredTensor], list[str]]:
        """The tensor for each name that the files supply, and the keys that feed no name."""
        feeds: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
        converters, unexpected = {}, []
        for key in sorted(stored, key=_natural_order):
            name, converter, pattern = self.route(key)
            if name is None:
                unexpected.append(key)
                continue
            feeds[name][pattern].append(key)
            if converter is not None:
                converters[name] = converter
        sources = {}
        for name, feed in feeds.items():
            keys = [key for group in feed.values() for key in group]
            converter = converters.get(name)
            if len(keys) > 1 and None in feed:
                raise ValueError(f"The keys {keys[0]} and {keys[1]} both stand for {name}.")
            if converter is None or (
                _only_if_shapes_differ(converter) and stored[keys[0]].shape == self._shapes[name]
            ):
                sources[name] = stored[keys[0]]
                continue
            groups = [[stored[key] for key in feed[p]] for p in converter.source_patterns]
            if (joined := _convert(converter, list(filter(None, groups)))) is None:
                steps = ", ".join(type(step).__name__ for step in converter.operations)
                raise ValueError(
                    f"transformers makes {name} from {', '.join(keys[:4])} by {steps}, which "
                    "load_pretrained cannot do to these tensors a slice at a time. Load this "
                    "model with from_pretrained, and then shard it."
                )
            sources[name] = joined
        return sources, unexpected


def _natural_order(key: str) -> list[tuple[int, str]]:
    """Expert 2 comes before expert 10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in key.split(".")]


def _only_if_shapes_differ(converter: Any) -> bool:
    return all(getattr(step, "check_dims", False) for step in converter.operations)


def _convert(converter: Any, groups: list[list[StoredTensor]]) -> StoredTensor | None:
    """Stacking and concatenating only move pieces about, so they need no reading."""
    for step in converter.operations:
        match type(step).__name__:
            case "MergeModulelist":
                inputs = [[_unsqueeze(tensor, step.dim) for tensor in group] for group in groups]
            case "Concatenate":
                inputs = [[tensor for group in groups for tensor in group]]
            case _:
                return None
        joined = [_concatenate(group, step.dim) for group in inputs]
        groups = [[tensor] for tensor in joined if tensor is not None]
        if len(groups) < len(joined):
            return None
    return groups[0][0] if len(groups) == 1 else None


def _unsqueeze(tensor: StoredTensor, dim: int) -> StoredTensor:
    dim %= len(tensor.shape) + 1

    def insert(sizes: Sequence[int], value: int) -> tuple[int, ...]:
        return (*sizes[:dim], value, *sizes[dim:])

    pieces = [
        dataclasses.replace(p, box=Region(insert(p.box.offsets, 0), insert(p.box.sizes, 1)))
        for p in tensor.pieces_in(tensor.box)
    ]
    return StoredTensor.of(tensor.dtype, insert(tensor.shape, 1), pieces)


def _concatenate(tensors: Sequence[StoredTensor], dim: int) -> StoredTensor | None:
    dim %= len(tensors[0].shape)
    kinds: set[tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]] = {
        (tensor.dtype, tensor.shape[:dim], tensor.shape[dim + 1 :]) for tensor in tensors
    }
    if len(kinds) > 1:
        return None
    pieces, length = [], 0
    for tensor in tensors:
        for piece in tensor.pieces_in(tensor.box):
            start = list(piece.box.offsets)
            start[dim] += length
            pieces.append(dataclasses.replace(piece, box=Region(tuple(start), piece.box.sizes)))
        length += tensor.shape[dim]
    dtype, before, after = kinds.pop()
    return StoredTensor.of(dtype, (*before, length, *after), pieces)
