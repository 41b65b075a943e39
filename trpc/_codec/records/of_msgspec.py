"""msgspec's structs."""

import datetime as dt
import decimal
import functools
import importlib
import itertools
import operator
import re
import sys
import uuid
from collections.abc import Callable
from typing import Any

from . import checks, defaults
from .checks import ANYTHING, Check
from .defaults import Default
from .record import UNSET, Record

# By the names of the classes in `msgspec.inspect`.
_LEAVES = {
    "NoneType": checks.NONE,
    "BoolType": checks.instance_of(bool),
    "IntType": checks.INT,
    "FloatType": checks.FLOAT,
    "StrType": checks.instance_of(str),
    "BytesType": checks.instance_of(bytes),
    "ByteArrayType": checks.instance_of(bytearray),
    "DateTimeType": checks.instance_of(dt.datetime),
    "DateType": checks.instance_of(dt.date, but_not=dt.datetime),
    "TimeType": checks.instance_of(dt.time),
    "TimeDeltaType": checks.instance_of(dt.timedelta),
    "UUIDType": checks.instance_of(uuid.UUID),
    "DecimalType": checks.instance_of(decimal.Decimal),
}
_COLLECTIONS = {"VarTupleType": tuple, "SetType": set, "FrozenSetType": frozenset}
_CONSTRAINTS: dict[str, Callable[[Any, Any], Any]] = {
    "gt": operator.gt,
    "ge": operator.ge,
    "lt": operator.lt,
    "le": operator.le,
    "multiple_of": lambda number, step: number % step == 0,
    "pattern": lambda text, pattern: re.search(pattern, text),
    "tz": lambda time, is_aware: (time.tzinfo is not None) == is_aware,
}


class _NoHooks:
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """A class that keeps a list of its subclasses must not learn of ours."""


class StructRecord(Record):
    marks = frozenset({UNSET})

    def __init__(self, cls: Any) -> None:
        self._msgspec = sys.modules["msgspec"]
        names, given = cls.__struct_fields__, cls.__struct_defaults__
        fields = dict.fromkeys(names)
        fields.update(
            zip(names[len(names) - len(given) :], map(self._default_of, given), strict=True)
        )
        super().__init__(cls, fields)
        self._has_hook = hasattr(cls, "__post_init__")

    def _default_of(self, default: Any) -> Default | None:
        if isinstance(default, self._msgspec._core.Factory):
            return defaults.made_by(default.factory)
        return None if default is self._msgspec.NODEFAULT else defaults.constant(default)

    def read_fields(self, instance: Any) -> dict[str, Any]:
        values: dict[str, Any] = self._msgspec.structs.asdict(instance)
        absent = self._msgspec.UNSET
        if unset := [name for name, value in values.items() if value is absent]:
            for name in unset:
                del values[name]
            values[UNSET] = unset
        return values

    def columns(self, instances: list[Any]) -> list[list[Any]] | None:
        if self.has_attributes:
            return None
        rows = map(self._msgspec.structs.astuple, instances)
        columns = [*map(list, zip(*rows, strict=True))]
        kinds = map(type, itertools.chain.from_iterable(columns))
        return None if self._msgspec.UnsetType in kinds else columns

    def decode(self, values: Any, at_default: str | None = None) -> Any:
        if type(values) is dict and type(unset := values.get(UNSET)) is list:
            # pydantic's unset fields have values, which stay.
            names = [name for name in unset if type(name) is str and name in self.names]
            values = dict.fromkeys(names, self._msgspec.UNSET) | values
        return super().decode(values, at_default)

    def build(self, fields: dict[str, Any], values: dict[str, Any]) -> Any:
        if found := self.find_problem(self._checks, fields):
            raise self._msgspec.ValidationError(f"{found[1]} - at `$.{found[0]}`")
        if not self._has_hook:
            return self.cls(**fields)
        instance = self._msgspec.Struct.__copy__(self._blank)
        for name, value in fields.items():
            self.attributes.write(instance, name, value)
        return instance

    @functools.cached_property
    def _blank(self) -> Any:
        """An instance to copy. msgspec has no other way to make one without `__post_init__`."""
        members = {"__post_init__": lambda _: None}
        subclass = type(self.cls)(self.cls.__name__, (_NoHooks, self.cls), members)
        # With lists, since the garbage collector ignores a struct that starts with only scalars.
        blank = subclass(**{name: [] for name in self.names})
        vars(object)["__class__"].__set__(blank, self.cls)
        return blank

    @functools.cached_property
    def _checks(self) -> list[tuple[str, Check]]:
        """Made on first use, when the classes that the annotations name have all been defined."""
        info = importlib.import_module("msgspec.inspect").type_info(self.cls)
        declared = {field.name: field.type for field in self._msgspec.structs.fields(self.cls)}
        recursive, made = checks.Recursive(), []
        for field in info.fields:
            check = _check_for(field.type, recursive)
            # `type_info` leaves UnsetType out of a union.
            if "UnsetType" in repr(declared[field.name]):
                check = checks.any_of([check, checks.instance_of(self._msgspec.UnsetType)])
            made.append((field.name, check))
        return made


def _check_for(info: Any, recursive: checks.Recursive) -> Check:
    check = _type_check(info, recursive)
    check = checks.sized(
        check, getattr(info, "min_length", None), getattr(info, "max_length", None)
    )
    for name in _CONSTRAINTS:
        if (bound := getattr(info, name, None)) is not None:
            check = checks.constrained(check, functools.partial(_constraint, name, bound))
    return check


def _constraint(name: str, bound: Any, value: Any) -> str | None:
    return None if _CONSTRAINTS[name](value, bound) else f"expected {name}={bound!r}"


def _type_check(info: Any, recursive: checks.Recursive) -> Check:
    def of(inner: Any) -> Check:
        return _check_for(inner, recursive)

    match kind := type(info).__name__:
        case "Metadata":
            return of(info.type)
        case "UnionType":
            return checks.any_of([*map(of, info.types)])
        case "LiteralType":
            return checks.one_of(info.values)
        case "ListType":
            # `Sequence` and `Collection` are described as lists too, so a tuple passes.
            return checks.collection(list, of(info.item_type), also=tuple)
        case "VarTupleType" | "SetType" | "FrozenSetType":
            return checks.collection(_COLLECTIONS[kind], of(info.item_type))
        case "TupleType":
            return checks.positional(tuple, [*map(of, info.item_types)])
        case "DictType" | "FrozenDictType":
            return checks.mapping(of(info.key_type), of(info.value_type))
        case "StructType" | "EnumType" | "CustomType":
            return checks.instance_of(_origin(info.cls))
        case "TypedDictType" | "DataclassType" | "NamedTupleType":
            return recursive.check_for(info.cls, lambda: _fields_check(info, recursive))
    return _LEAVES.get(kind, ANYTHING)


def _fields_check(info: Any, recursive: checks.Recursive) -> Check:
    """For a class that is no struct, and so was not checked when it was built."""
    fields = {field.name: _check_for(field.type, recursive) for field in info.fields}
    if type(info).__name__ == "TypedDictType":
        required = [field.name for field in info.fields if field.required]
        return checks.typed_dict(fields, required, ANYTHING)
    for field in info.fields:
        if not field.required:
            fields[field.name] = checks.any_of([fields[field.name], checks.one_of([field.default])])
    return checks.with_attributes(_origin(info.cls), fields)


def _origin(cls: Any) -> Any:
    return getattr(cls, "__origin__", cls)
