"""Replaces methods of other libraries, and notices when a replacement is not in force.

Note [Loud patches]: a patch that is missing lets a library train or save a sharded model wrongly,
and in silence. But the library must go on working for plain models. So patching never raises.
Instead, whenever a sharded model reaches one patch, the others of that module are checked.
"""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from hyper_parallel.integrations.import_hook import when_imported

_ADAPTERS = {
    "accelerate.accelerator": ("accelerator", "adapt"),
    "peft.peft_model": ("pretrained", "adapt_peft"),
    "transformers.generation.utils": ("generation", "adapt"),
    "transformers.modeling_utils": ("pretrained", "adapt_transformers"),
    "transformers.trainer": ("trainer", "adapt"),
}


@dataclass(frozen=True)
class Patch:
    owner: Any
    """The class or module that has the target, or None if that is gone too."""
    path: str
    original: Any
    """None if the target is gone."""
    replacement: Any

    def fault(self) -> str | None:
        name = self.path.rpartition(".")[2]
        if self.original is None:
            return (
                f"This version of its library has no {self.path}, so a sharded model could be "
                "trained or saved wrongly. Install the version in docs/integrations.md."
            )
        # Someone's wrapper around ours is fine. One that does not say what it wraps is trusted.
        ends = (self.replacement, self.original)
        reached = inspect.unwrap(getattr(self.owner, name, self.original), stop=ends.__contains__)
        if reached is self.original:
            return (
                f"hyper_parallel's patch of {self.path} has been removed, so a sharded model "
                "could be trained or saved wrongly. Do not put the original back, and wrap the "
                "method only after fully_shard. See docs/patches.md."
            )
        return None


patches: dict[str, list[Patch]] = {}
"""By the name of the module that was adapted."""


def patch(
    module: ModuleType,
    path: str,
    replacement: Callable[..., Any],
    when: Callable[..., bool] | None,
    *,
    is_checked: bool = True,
) -> None:
    """Make `module`'s function or `Class.method` call `replacement(original, ...)`.

    `when` gets a call's arguments, and says whether it is ours; any other goes to the original
    untouched. Without it, `replacement` must decide that, and call `check_module` itself.
    A patch that also serves FSDP2's jobs, which need none of the others, is not `is_checked`.
    `replacement` always calls the original, which may be someone else's wrapper.
    """
    owner_name, _, name = path.rpartition(".")
    owner = getattr(module, owner_name, None) if owner_name else module
    original: Any = None if owner is None else getattr(owner, name, None)
    if original is None:
        patches.setdefault(module.__name__, []).append(Patch(owner, path, None, None))
        return

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if when is not None:
            if not when(*args, **kwargs):
                return original(*args, **kwargs)
            if is_checked:
                check_module(module.__name__)
        return replacement(original, *args, **kwargs)

    setattr(owner, name, method)
    patches.setdefault(module.__name__, []).append(Patch(owner, path, original, method))


def call_changed(
    original: Callable[..., Any],
    names: Sequence[str],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    **changes: Any,
) -> Any:
    """Call `original` with some arguments changed, each in the way that the caller passed it.

    `names` are those of its first parameters. Its signature cannot tell them, since it may be
    someone's wrapper that takes `*args`.
    """
    first = [changes.pop(name, value) for name, value in zip(names, args, strict=False)]
    return original(*first, *args[len(first) :], **(kwargs | changes))


@contextlib.contextmanager
def shadowed(target: object, **attributes: Any) -> Iterator[None]:
    """Give one object these attributes for a while, to steer an original that uses them."""
    own = vars(target)
    hidden = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(hidden)


def check_module(name: str) -> None:
    """Raise unless every patch of the module `name` is in force. See Note [Loud patches]."""
    for other in _ADAPTERS:
        if sys.modules.get(other) is not None and other not in patches:
            raise RuntimeError(
                f"{other} was imported without hyper_parallel's patches, because its hook in "
                f"sys.meta_path was removed or bypassed. Import {other} before fully_shard."
            )
    for fault in filter(None, map(Patch.fault, patches.get(name, ()))):
        raise RuntimeError(fault)


def check_patches(model: object) -> None:
    """Raise unless the patches of a sharded model's own classes are in force."""
    for name in dict.fromkeys(cls.__module__ for cls in type(model).__mro__):
        if name in _ADAPTERS:
            check_module(name)


def has_patches(model: object) -> bool:
    return any(cls.__module__ in _ADAPTERS for cls in type(model).__mro__)


def _adapt(module: ModuleType) -> None:
    file, function = _ADAPTERS[module.__name__]
    patches[module.__name__] = []
    getattr(importlib.import_module(f"{__package__}.{file}"), function)(module)


@functools.cache
def install() -> None:
    """transformers imports lazily, so `Trainer` often arrives after the model is sharded."""
    when_imported(_ADAPTERS, _adapt)
