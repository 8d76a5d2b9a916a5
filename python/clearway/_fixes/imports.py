"""Calls back once a module has been imported, without importing it."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

Callback = Callable[[ModuleType], None]

_watched: list[tuple[str, Callback]] = []


class _Finder:
    """Lets the finders after it find a watched module, and has its loader call back at the end."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = list(sys.meta_path)
        if self not in finders or all(name != watched for watched, _ in _watched):
            return None
        later = [finder for finder in finders[finders.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            # One loader may serve many modules.
            if module.__name__ == name:
                for callback in [callback for watched, callback in _watched if watched == name]:
                    callback(module)

        spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec


_FINDER = _Finder()


def watch(name: str, callback: Callback) -> None:
    """Call back now if the module is loaded, and whenever it is loaded later."""
    _watched.append((name, callback))
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if module := sys.modules.get(name):
        callback(module)


def unwatch(callback: Callback) -> None:
    _watched[:] = [entry for entry in _watched if entry[1] != callback]
    if not _watched and _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)


def is_in(package: ModuleType, name: str) -> bool:
    """Whether a module, given by its full name, can be imported from a top-level package."""
    between = name.split(".")[1:-1]
    folders = [os.path.join(folder, *between) for folder in getattr(package, "__path__", [])]
    return name in sys.modules or PathFinder.find_spec(name, folders) is not None
