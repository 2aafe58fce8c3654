"""What an export of a model holds, and how each tensor of it is made from the model's."""

import warnings
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from hyper_parallel.checkpoint.huggingface import transformers_models
from hyper_parallel.checkpoint.model import adapters
from hyper_parallel.checkpoint.model.access import shards_of
from hyper_parallel.checkpoint.model.names import canonical_name, parameter_names
from hyper_parallel.checkpoint.model.skeleton import skeleton
from hyper_parallel.checkpoint.model.starting import Tensors, drawn
from hyper_parallel.checkpoint.model.ties import ties_of
from hyper_parallel.checkpoint.tensors.subclasses import as_plain
from hyper_parallel.device.discovery import HOST
from hyper_parallel.text import listing


class Recipe(NamedTuple):
    inputs: Tensors
    """The model's tensors, by name."""
    outputs: Tensors
    """The files' tensors on the meta device, by key."""
    make: Callable[[Tensors], Tensors]
    """From whole inputs to at least the outputs, in any dtype."""


class Exported:
    """The `recipes` of one model's files, and its configs. Make it while the shards show."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, merge: bool) -> None:
        self._dtype, self._is_untied = dtype, False
        state = {canonical_name(model, key): value for key, value in model.state_dict().items()}
        self._state = {name: t for name, t in state.items() if isinstance(t, torch.Tensor)}
        self._plain = skeleton(model)[0]
        self.is_adapter = not merge and adapters.has_adapter_files(self._plain)
        if self.is_adapter:
            keys = adapters.adapter_keys(self._plain, self._state)
            self.recipes = [self._copying(name, key) for key, name in keys.items()]
            _check_adapter_is_complete(model, set(keys.values()))
            return
        if (dtype or merge) and any(map(adapters.is_packed, shards_of(model))):
            raise ValueError(
                "4-bit weights cannot be cast or merged in an export. Export the adapter, load it "
                "into the model without quantization, and export that."
            )
        if others := [name for name in state if name not in self._state]:
            message = f"Safetensors holds only tensors. Leaving out {listing(others)}."
            warnings.warn(message, stacklevel=2)
        if merge:
            recipes, ties = self._merging(model)
        else:
            recipes, ties = [self._copying(name, name) for name in self._state], ties_of(model)
        self.recipes = _published(self._plain, recipes, self._left_out(ties, recipes))

    def write_configs(self, folder: Path) -> None:
        if self.is_adapter:
            adapters.write_adapter_config(self._plain, folder)
        elif transformers_models.is_transformers_model(self._plain):
            transformers_models.write_configs(self._plain, folder, self._dtype, self._is_untied)

    def _output(self, name: str) -> torch.Tensor:
        tensor = self._state[name]
        stays = transformers_models.stays_in_fp32(self._plain, name)
        dtype = self._dtype if self._dtype and tensor.is_floating_point() and not stays else None
        return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta")

    def _copying(self, name: str, key: str) -> Recipe:
        inputs = {name: as_plain(self._state[name], name)}
        return Recipe(inputs, {key: self._output(name)}, lambda wholes: {key: wholes[name]})

    def _merging(self, model: nn.Module) -> tuple[list[Recipe], list[list[str]]]:
        """The base model's tensors, and the ties that are left among them."""
        adapters.mergeable(model)  # refuses prompts
        base = adapters.BaseModel(model)
        self._plain, recipes, adapted = base.plain, [], set[str]()
        for layer in reversed(base.layers):  # an outer one merges those inside it
            own = [n for n in self._state if n.startswith(layer.prefix) and n not in adapted]
            inputs = {name: as_plain(self._state[name], name) for name in own}
            outputs = {key: self._output(name) for name in own if (key := base.name_of(name))}
            recipes.append(Recipe(inputs, outputs, partial(_merged, layer, outputs)))
            adapted.update(own)
        keys = {name: base.name_of(name) or name for name in self._state if name not in adapted}
        recipes += [self._copying(name, key) for name, key in keys.items()]
        declared = transformers_models.declared_ties(base.plain)
        changed = set(map(base.name_of, adapted))
        self._is_untied = not changed.isdisjoint([*declared, *declared.values()])
        ties = [[keys[name] for name in tied if name in keys] for tied in ties_of(model)]
        return recipes, [] if self._is_untied else ties

    def _left_out(self, ties: list[list[str]], recipes: list[Recipe]) -> set[str]:
        """All but one name of each tied weight, as far as a load restores the tie."""
        present = {name for recipe in recipes for name in recipe.outputs}
        from_transformers = transformers_models.is_transformers_model(self._plain)
        declared, left_out = transformers_models.declared_ties(self._plain), set()
        for names in ties:
            restored = [name for name in names if declared.get(name) in names]
            spare = restored if from_transformers else names[1:]
            if present.intersection(names).difference(spare):
                left_out.update(spare)
        return left_out


def _check_adapter_is_complete(model: nn.Module, held: set[str]) -> None:
    """The pretrained weights and the tensors `held` must give this model."""
    base, new = adapters.BaseModel(model), drawn(model)
    replaced = {base.name_of(name) or name for name in held}
    for param, names in parameter_names(model).items():
        is_lost = param in new and replaced.isdisjoint(base.name_of(n) or n for n in names)
        if is_lost or (param.requires_grad and held.isdisjoint(names)):
            raise ValueError(
                f"{names[0]} {'is trained' if param.requires_grad else 'started at random'}, but "
                "an adapter's files do not hold it. Name its module in modules_to_save, or pass "
                "merge_adapters=True."
            )


def _merged(layer: adapters.AdaptedLayer, keys: Collection[str], wholes: Tensors) -> Tensors:
    def value_of(name: str, tensor: torch.Tensor) -> torch.Tensor:
        key = layer.prefix + name
        return wholes.pop(key) if key in wholes else tensor.to(HOST, copy=True)

    made = adapters.merged(layer.module, value_of).state_dict(prefix=layer.base_prefix)
    if added := [key for key in made if key not in keys]:
        raise ValueError(
            f"Merging adds {listing(added)}, which the base model lacks. Leave merge_adapters off."
        )
    return made


def _published(plain: nn.Module, recipes: list[Recipe], left_out: Collection[str]) -> list[Recipe]:
    """The same recipes, ending in the keys and the layout of the model's published files."""
    own = {name: t for r in recipes for name, t in r.outputs.items() if name not in left_out}
    public = transformers_models.published(plain, dict(own))
    renamed = {tensor: key for key, tensor in public.items()}
    keys: dict[str, str] = {}  # of the tensors that are written as they are
    translator = transformers_models.Translator(plain, {n: t.shape for n, t in own.items()})
    for name, tensor in own.items():
        if tensor in renamed:
            keys[name] = renamed[tensor]
        elif not _converts_alone(plain, {name: tensor}, public):
            keys[name] = name  # the published files fuse it with others
            if not translator.reads_back(name):
                raise ValueError(
                    f"from_pretrained would convert {name} as it loads it. Use the model's "
                    "save_pretrained."
                )

    def convert(tensors: Tensors) -> Tensors:
        kept = {keys[name]: tensor for name, tensor in tensors.items() if name in keys}
        rest = {name: t for name, t in tensors.items() if name in own and name not in keys}
        return kept | (transformers_models.published(plain, rest) if rest else {})

    def converting(recipe: Recipe) -> Recipe:
        return Recipe(recipe.inputs, convert(recipe.outputs), lambda x: convert(recipe.make(x)))

    return list(map(converting, recipes))


def _converts_alone(plain: nn.Module, one: Tensors, public: Tensors) -> bool:
    try:
        parts = transformers_models.published(plain, one)
        return all(public[key].shape == part.shape for key, part in parts.items())
    except Exception:  # each of transformers' conversions fails in its own way
        return False
