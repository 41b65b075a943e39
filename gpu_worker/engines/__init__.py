"""The engines that come with the worker. Each loads its libraries when its name is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._torch import TorchEngine
    from ._transformers import TransformersEngine
    from ._vllm import VllmEngine

__all__ = ["TorchEngine", "TransformersEngine", "VllmEngine"]

_MODULES = {
    "TorchEngine": "._torch",
    "TransformersEngine": "._transformers",
    "VllmEngine": "._vllm",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
