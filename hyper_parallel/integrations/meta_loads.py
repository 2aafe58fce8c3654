"""Notes a trained adapter that is loaded into a model on the meta device, which drops its values.

`load_pretrained` would then start a fresh one in its place. Such a load leaves no trace and comes
before any call of ours, so importing the package starts this watch. It imports no framework.
"""

import functools
from types import ModuleType
from typing import Any

from hyper_parallel.integrations.import_hook import when_imported

_LOADERS = {"peft.peft_model": "PeftModel", "transformers.integrations.peft": "PeftAdapterMixin"}


def _watch(module: ModuleType) -> None:
    owner: Any = getattr(module, _LOADERS[module.__name__], None)
    if (original := getattr(owner, "load_adapter", None)) is None:
        return

    @functools.wraps(original)
    def load_adapter(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if any(param.is_meta for param in self.parameters()):
            for config in self.peft_config.values():
                config._hyper_parallel_loaded = True
        return result

    owner.load_adapter = load_adapter


def watch() -> None:
    when_imported(_LOADERS, _watch)
