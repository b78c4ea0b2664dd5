"""Offers `experts_implementation="triton_tiles"` to transformers, whichever of the two is imported first.

It imports neither transformers nor torch, which take seconds.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "triton_tiles"
INTERFACE_MODULE = "transformers.integrations.moe"


def _register(module: ModuleType, forward: Callable[..., Any]) -> None:
    if interface := getattr(module, "ExpertsInterface", None):
        interface.register(NAME, forward)


class _RegisterOnImport:
    """A finder that finds nothing itself, and only adds a step to the loading of one module."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward, self._is_searching = forward, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != INTERFACE_MODULE or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _register(module, self._forward)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def offer_experts(forward: Callable[..., Any]) -> None:
    if INTERFACE_MODULE in sys.modules:
        _register(sys.modules[INTERFACE_MODULE], forward)
    else:
        sys.meta_path.insert(0, _RegisterOnImport(forward))  # type: ignore[arg-type]
