"""Which of our modules knows which library's values. Each is imported only once one is met."""

import functools
import importlib
from typing import Any

from . import tags
from .tags import Unbuildable

# By the package, or else the module, that defines a value's class.
_MODULES = {
    "numpy": "arrays",
    "torch": "tensors",
    "pandas": "frames",
    "pyarrow": "tables",
    "PIL": "images",
    "transformers": "model_inputs",
    "tokenizers": "model_inputs",
    f"{__package__}.buffers": "buffers",
}

# The values that their library puts together from parts: (our module, the library, our function)
COMPOSITES = {
    tags.FRAME: ("frames", "pandas", "rebuild_frame"),
    tags.SERIES: ("frames", "pandas", "rebuild_series"),
    tags.INDEX: ("frames", "pandas", "rebuild_index"),
    tags.PANDAS_ARRAY: ("frames", "pandas", "rebuild_array"),
    tags.PANDAS_SCALAR: ("frames", "pandas", "rebuild_scalar"),
    tags.ARROW: ("tables", "pyarrow", "rebuild"),
    tags.IMAGE: ("images", "Pillow", "rebuild"),
    tags.IMAGE_INFO: ("images", "Pillow", "rebuild_info"),
    tags.MODEL_INPUTS: ("model_inputs", "transformers", "rebuild"),
    tags.TOKEN_ENCODING: ("model_inputs", "tokenizers", "rebuild_encoding"),
}


@functools.lru_cache(maxsize=256)
def library_of(kind: Any) -> Any:
    """The module of ours that knows the library of a class, if any does."""
    origin = str(kind.__module__)
    module = _MODULES.get(origin.partition(".")[0]) or _MODULES.get(origin)
    return module and importlib.import_module(f".{module}", __package__)


@functools.cache
def load(module: str, library: str) -> Any:
    """Our module for a value that has arrived."""
    try:
        return importlib.import_module(f".{module}", __package__)
    except ImportError as error:
        raise not_installed(library) from error


def not_installed(library: str) -> Unbuildable:
    return Unbuildable(f"it needs {library}, which is not installed here")


def rebuild_composite(tag: int, parts: list[Any]) -> Any:
    module, library, function = COMPOSITES[tag]
    try:
        return getattr(load(module, library), function)(*parts)
    except Unbuildable:
        raise
    except ImportError as error:
        raise not_installed(error.name or library) from error
    except Exception as error:
        # Not a protocol error: an honest peer may have another version of the library.
        raise Unbuildable(f"this process's {library} cannot build it: {error!r:.300}") from error
