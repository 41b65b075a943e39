"""Records: dataclasses, NamedTuples, and the classes of pydantic, msgspec and attrs.

    record.py           the dict that a record travels as, and what all kinds share
    of_*.py             one file for each library
    defaults.py         whether a field is at its default
    checks.py           a field's type and constraints, checked without converting it
    pydantic_checks.py  those checks, made from a core schema of pydantic's

None of the libraries is imported here: a program that has such a class has imported its library.
"""

import dataclasses
import sys
from typing import Any

from .of_attrs import AttrsRecord
from .of_msgspec import StructRecord
from .of_pydantic import ModelRecord, PydanticDataclassRecord
from .of_stdlib import DataclassRecord, NamedTupleRecord
from .record import ATTRIBUTE, ITEMS, UNSET, Record, Refused

__all__ = [
    "ATTRIBUTE",
    "ITEMS",
    "UNSET",
    "Record",
    "Refused",
    "derives",
    "has_fields",
    "is_library_class",
    "is_pydantic_model",
    "record_for",
]


def derives(cls: type, module: str, *names: str) -> bool:
    library = sys.modules.get(module)
    return library is not None and issubclass(cls, tuple(getattr(library, n) for n in names))


def is_pydantic_model(cls: type) -> bool:
    return derives(cls, "pydantic.main", "BaseModel")


def _kind_of(cls: type) -> type[Record] | None:
    if is_pydantic_model(cls):
        return ModelRecord
    if dataclasses.is_dataclass(cls):
        return PydanticDataclassRecord if "__pydantic_validator__" in vars(cls) else DataclassRecord
    if derives(cls, "msgspec", "Struct"):
        return StructRecord
    if hasattr(cls, "__attrs_attrs__"):
        return AttrsRecord
    return NamedTupleRecord if issubclass(cls, tuple) and hasattr(cls, "_fields") else None


def is_library_class(cls: type) -> bool:
    """Whether it is pydantic's, msgspec's or attrs'."""
    return _kind_of(cls) not in (None, DataclassRecord, NamedTupleRecord)


def has_fields(cls: type) -> bool:
    return _kind_of(cls) is not None


def record_for(cls: type) -> Record | None:
    """Raises Refused for a record's class whose instances must not be built, or cannot be."""
    kind: Any = _kind_of(cls)
    return None if kind is None else kind(cls)
