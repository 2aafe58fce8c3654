"""Teaches accelerate, transformers and peft about sharded models.

Left alone, they wrap such a model in DDP and save rank 0's shards as if they were the whole. They
offer no hook for either, so a few of their methods are replaced. Each replacement calls the
original unless it is given a model that `fully_shard` has sharded.

This file imports nothing of ours or theirs, so any layer may call `install`.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_ADAPTERS = {
    "accelerate.accelerator": ("accelerator", "adapt"),
    "peft.peft_model": ("pretrained", "adapt_peft"),
    "transformers.generation.utils": ("generation", "adapt"),
    "transformers.modeling_utils": ("pretrained", "adapt_transformers"),
    "transformers.trainer": ("trainer", "adapt"),
}


def _adapt(module: ModuleType) -> None:
    file, function = _ADAPTERS[module.__name__]
    getattr(importlib.import_module(f"{__name__}.{file}"), function)(module)


class _AdaptOnImport:
    """transformers imports lazily, so `Trainer` often arrives after the model is sharded."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _ADAPTERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        later = [finder for finder in later if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve many modules
                _adapt(module)

        spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


@functools.cache
def install() -> None:
    """Adapt the libraries that are imported now, and the others if they ever are."""
    sys.meta_path.insert(0, _AdaptOnImport())
    for module in [sys.modules.get(name) for name in _ADAPTERS]:
        if module is not None:
            _adapt(module)
