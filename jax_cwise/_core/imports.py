"""Acts on a module when someone else imports it."""

import dataclasses
import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """Calls `action(module)` as soon as the module is there, which may be now or never."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


@dataclasses.dataclass
class _Finder:
    name: str
    action: Callable[[Any], None]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = name == self.name and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            self.action(module)

        spec.loader.exec_module = execute_and_act
        return spec
