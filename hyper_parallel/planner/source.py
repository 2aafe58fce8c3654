"""A transformers model on the meta device, from a config.json. No code but transformers' runs."""

import contextlib
import copy
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hyper_parallel.checkpoint.huggingface.hub_files import HUB_NAME, without_conflicts

_CONFIG = "config.json"
_ADVICE = "Build the model yourself on the meta device, and pass the module to hyper_parallel.plan."


@dataclass(frozen=True)
class ModelSource:
    """Where a model came from, so that a plan can print the code that builds it again."""

    name: str
    config_file: Path | None
    """`None` for a model on the hub."""
    weights: str | None
    """What to give `load_pretrained`, if there are weights."""
    model_class: str
    config_class: str
    title: str
    """What was planned, with how that differs from what the config describes."""
    lora: tuple[int, torch.dtype] | None = None
    """The adapters' rank, and the dtype of the frozen weights."""


def build(name_or_path: str | os.PathLike[str]) -> tuple[nn.Module, ModelSource]:
    """Build the model on the meta device, in fp32 whatever dtype its config gives."""
    try:
        import transformers
    except ImportError:
        raise ImportError(
            "Planning from a name or a config.json needs transformers: "
            "pip install '.[hub]' in a clone of hyper_parallel"
        ) from None
    name, path = os.fspath(name_or_path), Path(name_or_path).expanduser().absolute()
    local: Path | None = None
    weights: str | None = name
    if name and path.exists():
        local = path = path / _CONFIG if path.is_dir() else path
        if not path.is_file():
            raise FileNotFoundError(f"{path.parent} has no {_CONFIG}.")
        has_weights = path.name == _CONFIG and any(path.parent.glob("*.safetensors"))
        weights = str(path.parent) if has_weights else None
    elif isinstance(name_or_path, str) and HUB_NAME.fullmatch(name) and path.suffix != ".json":
        path = _download(name)
    else:
        raise FileNotFoundError(f"There is no file or folder {name!r}.")

    settings = _read(path)
    kind = settings.get("model_type")
    if not isinstance(kind, str):
        raise ValueError(f'{name} gives no "model_type", so it is not a transformers config.')
    if kind not in transformers.CONFIG_MAPPING:
        remote = " The code that it names is never run." if "auto_map" in settings else ""
        raise ValueError(
            f"transformers {transformers.__version__} has no model of type {kind!r}.{remote} "
            f"{_ADVICE}"
        )

    def construct(settings: dict[str, Any]) -> Any:
        config = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(settings))
        with torch.device("meta"):
            return _model_class(transformers, config)(config).float()

    is_quantized, named = settings.get("quantization_config"), settings.get("architectures")
    try:
        model = construct(settings)
    except Exception as error:  # each architecture fails in its own way
        blame = _blame(settings, construct)
        raise ValueError(f"transformers cannot build {name}{blame}: {error}") from error
    planned = model_class = type(model).__name__
    planned += f" in place of {named}" if named and model_class not in named else ""
    planned += ", without its quantization" if is_quantized else ""
    config_class = type(model.config).__name__
    return model, ModelSource(
        name, local, weights, model_class, config_class, f"{name} ({planned})"
    )


def _blame(settings: dict[str, Any], construct: Callable[[dict[str, Any]], Any]) -> str:
    """Names a key at fault, which transformers' errors often do not. It changes `settings`.

    Doubtful values are dropped one after another until the model builds.
    """

    def doubtful(table: dict[str, Any], prefix: str) -> Iterator[str]:
        for key, value in list(table.items()):
            if isinstance(value, dict):
                yield from doubtful(value, f"{prefix}{key}.")
            if key != "model_type" and not (type(value) in (int, float) and value > 0):
                del table[key]
                yield f' with "{prefix}{key}": {json.dumps(value)}'

    for blame in doubtful(settings, ""):
        with contextlib.suppress(Exception):
            construct(settings)
            return blame
    return ""


def with_lora(
    model: nn.Module, origin: ModelSource, rank: int, dtype: torch.dtype
) -> tuple[nn.Module, ModelSource]:
    try:
        import peft
    except ImportError:
        raise ImportError("lora_rank needs peft: pip install peft") from None
    frozen: Any = model.to(dtype)
    with torch.device("meta"):
        adapted = peft.get_peft_model(frozen, peft.LoraConfig(r=rank, target_modules="all-linear"))
    return adapted, replace(origin, lora=(rank, dtype))


def checkpointing_switch(model: nn.Module) -> str | None:
    """The name of the method that turns on a transformers model's checkpointing."""
    if not getattr(model, "supports_gradient_checkpointing", False):
        return None
    names = ("activation_checkpointing_enable", "gradient_checkpointing_enable")
    return next((name for name in names if hasattr(model, name)), None)


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, _CONFIG))
    except Exception as error:  # the hub's errors share no base class
        raise OSError(
            f"There is no file or folder {name!r}, and the hub did not supply a {_CONFIG} for "
            f"that name: {error}"
        ) from error


def _read(path: Path) -> dict[str, Any]:
    def checked(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        settings = without_conflicts(pairs)
        for key, value in pairs:
            # transformers takes "owner/name" here for a kernel to download and run.
            if key.endswith("_implementation") and "/" in str(value):
                raise ValueError(f"{key} names remote code, which is never run. Remove that key")
        return settings

    if path.suffix in (".safetensors", ".bin", ".pt", ".gguf"):
        raise ValueError(f"{path} holds weights. Name the {_CONFIG} that belongs to them.")
    try:  # from bytes, json detects UTF-16 and skips a byte order mark
        settings = json.loads(path.read_bytes(), object_pairs_hook=checked)
    except ValueError as error:
        raise ValueError(f"Cannot read {path} as a JSON config: {error}.") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(settings).__name__}.")
    return settings


def _model_class(transformers: Any, config: Any) -> Any:
    named = config.architectures
    for name in [named] if isinstance(named, str) else named or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    mappings = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING]
    if config.is_encoder_decoder:
        mappings.insert(0, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
    for mapping in mappings:
        if type(config) in mapping and isinstance(found := mapping[type(config)], type):
            return found
    raise ValueError('it names no known class under "architectures".')
