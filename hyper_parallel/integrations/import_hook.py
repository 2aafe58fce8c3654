"""Acts on another library's module once it is imported, without importing it."""

import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder:
    def __init__(self, names: Collection[str], action: Callable[[ModuleType], None]) -> None:
        self._names, self._action = names, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        later = [finder for finder in later if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve many modules
                self._action(module)

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def when_imported(names: Collection[str], action: Callable[[ModuleType], None]) -> None:
    """Call `action` on those of the modules that are imported now, and on the others later."""
    sys.meta_path.insert(0, _Finder(names, action))
    for module in [sys.modules.get(name) for name in names]:
        if module is not None:
            action(module)
