"""From a model's name, or a factory, to an engine."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

Model: TypeAlias = str | os.PathLike[str] | Callable[..., object]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def checked_model(model: Model) -> str | Callable[..., object]:
    """`model` in a form that can be sent to another process."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    if not callable(model):
        raise TypeError(
            "expected a model's name, a folder, or a class or function that makes an engine, "
            f"not an instance of {type(model).__name__}"
        )
    return model


@dataclass(frozen=True)
class EngineSource:
    model: str | Callable[..., object]
    options: Mapping[str, Any]

    @property
    def name(self) -> str:
        if isinstance(self.model, str):
            return self.model
        return getattr(self.model, "__qualname__", type(self.model).__qualname__)

    @contextmanager
    def open(self) -> Iterator[Any]:
        engine = self.build()
        try:
            yield engine
        finally:
            if hasattr(engine, "close"):
                engine.close()

    def build(self) -> Any:
        if not isinstance(self.model, str):
            return self.model(**self.options)
        try:
            from ..engines._torch import TorchEngine
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"serving {self.model} needs {error.name}: install trpc's extra `worker`"
            ) from error
        return TorchEngine(self.model, **self.options)
