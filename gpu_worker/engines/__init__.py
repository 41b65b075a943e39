"""The engines that come with the worker. Each loads its libraries when its name is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._torch import TorchEngine

__all__ = ["TorchEngine"]

_MODULES = {"TorchEngine": "._torch"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
