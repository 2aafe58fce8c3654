"""peft's adapters: the model beneath them, starting them, merging them, and their files.

peft does the arithmetic, on a plain copy of one layer, so its variants and settings all count.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from hyper_parallel.checkpoint.huggingface.transformers_models import is_transformers_model
from hyper_parallel.checkpoint.model.access import shards_of
from hyper_parallel.checkpoint.model.skeleton import skeleton, unwrapped
from hyper_parallel.torch_internals.modules import own_buffers, own_modules, own_parameters

_STARTABLE = ("LORA", "IA3", "LOHA", "LOKR")
"""The kinds whose whole start lies in the tensors of one layer."""


def is_peft_model(module: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel)


def is_adapted_layer(module: nn.Module) -> bool:
    """Whether peft put it in the place of one of the base model's."""
    if "peft" not in sys.modules:
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether it is bitsandbytes' 4-bit weight, whose elements are bits that no cast may touch."""
    return getattr(tensor, "quant_state", None) is not None


def _tensors_of(module: nn.Module, recurse: bool = True) -> dict[str, Any]:
    walks = module.named_parameters, module.named_buffers
    return {n: t for walk in walks for n, t in walk("", recurse, remove_duplicate=False)}


def _inside(module: Any) -> list[nn.Module]:
    """What one of peft's wrappers stands for: the base model's own module, then copies of it."""
    if is_peft_model(module):
        return [module.get_base_model()]
    if not is_adapted_layer(module):
        return []
    if hasattr(type(module), "get_base_layer"):
        return [module.base_layer]
    return [module.original_module, *own_modules(module).get("modules_to_save", {}).values()]


class AdaptedLayer(NamedTuple):
    module: nn.Module
    prefix: str
    """Of its tensors' names in the model."""
    base_prefix: str
    """The same in the base model."""
    configs: Mapping[str, Any]
    """peft's, by adapter."""


class BaseModel:
    """A model as it would be without peft, which may be as it is. All names are canonical."""

    def __init__(self, model: nn.Module) -> None:
        plain, copies = skeleton(model)
        self._originals = {each: original for original, each in copies.items()}
        self._names: dict[str, str | None] = dict.fromkeys(_tensors_of(plain))
        self._swaps: list[tuple[dict[str, Any], str, nn.Module]] = []
        self.layers: list[AdaptedLayer] = []
        """An outer one comes after those inside it."""
        self.plain = self._strip(plain, "", "", {})
        """The base model's skeleton."""
        for children, name, child in self._swaps:  # only now, since a module may have two parents
            children[name] = child

    def name_of(self, name: str) -> str | None:
        """What the base model calls a tensor. `None` for an adapter's own."""
        return self._names.get(name, name)

    def _strip(self, module: nn.Module, own: str, base: str, configs: Any) -> nn.Module:
        configs = getattr(module, "peft_config", configs) if "peft" in sys.modules else configs
        if inside := _inside(module):
            paths = {each: path for path, each in module.named_modules()}
            stripped = [self._strip(each, f"{own}{paths[each]}.", base, configs) for each in inside]
            if is_adapted_layer(module):
                self.layers.append(AdaptedLayer(self._originals[module], own, base, configs))
            return stripped[0]
        self._names.update({own + name: base + name for name in _tensors_of(module, recurse=False)})
        for name, child in (children := own_modules(module)).items():
            if child is not None:
                bare = self._strip(child, f"{own}{name}.", f"{base}{name}.", configs)
                self._swaps.append((children, name, bare))
        return module


def _filled(layer: nn.Module, value_of: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    """A plain copy of a layer for peft to change. `value_of` gives each tensor from its name."""
    plain, copies = skeleton(layer)
    originals = {each: original for original, each in copies.items()}
    for path, module in plain.named_modules():
        vars(module).update(
            {k: v.copy() for k, v in vars(module).items() if type(v) in (list, dict)}
        )
        for table in own_parameters, own_buffers:
            for name, tensor in table(originals[module]).items():
                if tensor is not None:
                    value = value_of(f"{path}.{name}".lstrip("."), tensor)
                    is_param = table is own_parameters
                    table(module)[name] = nn.Parameter(value, False) if is_param else value
    return plain


def mergeable(model: Any) -> nn.Module:
    """The module without its wrappers, peft's outermost among them."""
    if not is_peft_model(model := unwrapped(model)):
        return model
    config = model.active_peft_config
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise ValueError(
            f"A {config.peft_type.value} adapter cannot be merged into the weights. Leave "
            "merge_adapters off."
        )
    return unwrapped(model.get_base_model())


def merged(layer: nn.Module, value_of: Callable[[str, torch.Tensor], torch.Tensor]) -> nn.Module:
    """What `merge_and_unload` would leave of an adapted layer. It changes the values given."""
    from peft.tuners import lora

    plain = _filled(layer, value_of)
    if isinstance(layer, lora.LoraLayer) and any(map(is_packed, shards_of(layer))):
        plain.__class__, plain.fan_in_fan_out = lora.Linear, False  # its own would quantize again
    is_on = not plain.disable_adapters
    if hasattr(plain, "unload_and_optionally_merge_module"):
        return plain.unload_and_optionally_merge_module(is_on, safe_merge=False, adapter_names=None)
    if is_on and not set(plain.active_adapters) <= set(plain.merged_adapters):
        plain.merge()
    return plain.get_base_layer()


def startable(layer: AdaptedLayer) -> dict[str, list[str]]:
    """The adapters of a layer that `started` can start, each with the names of its tensors."""
    tables = getattr(type(layer.module), "adapter_layer_names", ())
    found: dict[str, list[str]] = {}
    for name in _tensors_of(skeleton(layer.module)[0]):
        table, adapter, *_ = *name.split("."), ""
        config = layer.configs.get(adapter)
        if table in tables and config is not None and _can_start(config):
            found.setdefault(adapter, []).append(layer.prefix + name)
    return found


def _can_start(config: Any) -> bool:
    # On the meta device, the load of a trained adapter does nothing. Its only traces are notes on
    # the config: ours from integrations/meta_loads.py, and peft's if it was read from a file.
    notes = ("_hyper_parallel_loaded", "_peft_version_missing")
    may_be_trained = config.inference_mode or any(hasattr(config, note) for note in notes)
    is_tied = getattr(config, "target_modules_to_tie", None)
    return config.peft_type in _STARTABLE and not (may_be_trained or is_tied)


def needed_to_start(layer: AdaptedLayer, adapter: str) -> list[str]:
    """The base layer's parameters, if the start may depend on them, as DoRA's and PiSSA's do."""
    plain: Any = skeleton(layer.module)[0]
    how = getattr(layer.configs[adapter], "init_lora_weights", True)
    if how in (True, False, "gaussian") and adapter not in getattr(plain, "lora_variant", ()):
        return []
    weights = set(plain.get_base_layer().parameters())
    return [layer.prefix + name for name, param in plain.named_parameters() if param in weights]


def draws_base(layer: AdaptedLayer, adapter: str) -> bool:
    """Whether what the start leaves of the base weight depends on the seed."""
    return "_niter_" in str(getattr(layer.configs[adapter], "init_lora_weights", ""))


def started(
    layer: AdaptedLayer, adapter: str, wholes: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The tensors that peft makes or replaces as it adds an adapter to a layer, by name."""

    def value_of(name: str, tensor: torch.Tensor) -> torch.Tensor:
        unread = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        return wholes.get(layer.prefix + name, unread)

    plain, config = _filled(layer.module, value_of), layer.configs[adapter]
    before = {name: tensor.detach() for name, tensor in _tensors_of(plain).items()}
    takes = inspect.signature(plain.update_layer).parameters
    sizes = {k: getattr(plain, k)[adapter] for k in ("r", "lora_alpha", "alpha") if k in takes}
    plain.update_layer(adapter, **sizes, config=config)
    # PiSSA and OLoRA also take their part out of the base weight, the latter in place.
    may_change_base = isinstance(getattr(config, "init_lora_weights", None), str)
    return {
        layer.prefix + name: tensor.detach()
        for name, tensor in _tensors_of(plain).items()
        if not tensor.is_set_to(before[name]) or (may_change_base and layer.prefix + name in wholes)
    }


def has_adapter_files(model: nn.Module) -> bool:
    """Whether it is peft's, or one of transformers to which `add_adapter` has given one."""
    is_host = is_peft_model(model) or is_transformers_model(model)
    return is_host and bool(getattr(model, "peft_config", None))


def adapter_keys(plain: Any, state: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The keys of peft's file, each with the name of its tensor in `state`."""
    from peft import get_peft_model_state_dict

    (adapter, config), *others = plain.peft_config.items()
    blanks = {name: torch.empty(tensor.shape, device="meta") for name, tensor in state.items()}
    names = {blank: name for name, blank in blanks.items()}
    is_computed = config.is_prompt_learning
    chosen = {} if others or is_computed else get_peft_model_state_dict(plain, blanks, adapter)
    if not chosen or any(blank not in names for blank in chosen.values()):
        what = "several adapters" if others else f"a {config.peft_type.value} adapter"
        raise ValueError(f"For the files of {what}, call model.save_pretrained on all ranks.")
    prefix = "" if is_peft_model(plain) else "base_model.model."
    return {prefix + key: names[blank] for key, blank in chosen.items()}


def write_adapter_config(plain: Any, folder: Path) -> None:
    (config,) = map(copy.copy, plain.peft_config.values())
    base = type((_inside(plain) or [plain])[0])
    config.inference_mode = True
    # Without a task, AutoPeftModel finds the base model's class from this.
    origin = {"base_model_class": base.__name__, "parent_library": base.__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else origin)
