"""How the classes that describe their own fields are taken apart and rebuilt.

Those are enums, NamedTuples, dataclasses, and the classes of pydantic, msgspec and attrs. A record
travels as a dict of its fields, so that either side can gain a field first. None of the three
libraries is ever imported here: a program that has such a class has imported its library.
"""

import dataclasses
import enum
import inspect
import sys
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from types import SimpleNamespace
from typing import Any, NamedTuple

# What a record's dict may hold beside its fields. A receiver that does not know them ignores them.
ITEMS = "__items__"
UNSET = "__unset__"

_CONTAINERS: tuple[Any, ...] = (OrderedDict, dict, UserDict, list, UserList, deque, set)
_FROZEN_CONTAINERS = (tuple, frozenset)


class Coder(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    # Whether `decode` may make a list of any iterable that it finds, as pydantic does.
    expands: bool = False
    # Short cuts for a long list. If `encode` only reads attributes, their names; and a `decode` for
    # all the rows, which gives None where they need to be taken one by one.
    fields: list[str] | None = None
    decode_all: Callable[[Sequence[Any]], list[Any] | None] | None = None


class Refused(TypeError):
    """A class of a kind that has a coder, which must not be built or cannot be. It says why."""


def _derives(cls: type, module: str, *names: str) -> bool:
    library = sys.modules.get(module)
    return library is not None and issubclass(cls, tuple(getattr(library, n) for n in names))


def is_pydantic_model(cls: type) -> bool:
    return _derives(cls, "pydantic.main", "BaseModel")


def is_library_class(cls: type) -> bool:
    """Whether it is pydantic's, msgspec's or attrs'."""
    return (
        is_pydantic_model(cls)
        or _derives(cls, "msgspec", "Struct")
        or (hasattr(cls, "__attrs_attrs__") and not dataclasses.is_dataclass(cls))
    )


def has_fields(cls: type) -> bool:
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    return is_named_tuple or dataclasses.is_dataclass(cls) or is_library_class(cls)


def coder_for(cls: Any) -> Coder | None:
    if issubclass(cls, enum.Flag):
        return Coder(lambda flag: flag.value, cls)
    if issubclass(cls, enum.Enum):
        return Coder(lambda member: member.name, lambda name: cls[name])
    if dataclasses.is_dataclass(cls):
        return _dataclass(cls)
    if is_pydantic_model(cls):
        return _pydantic_model(cls)
    if _derives(cls, "msgspec", "Struct"):
        return _msgspec_struct(cls)
    if hasattr(cls, "__attrs_attrs__"):
        return _attrs_class(cls)
    if has_fields(cls):
        return Coder(
            cls._asdict,
            lambda values: cls(**{name: values[name] for name in cls._fields if name in values}),
        )
    # The values that pydantic's fields make of plain text.
    if _derives(cls, "pydantic.networks", "AnyUrl"):
        return Coder(str, cls)
    if _derives(cls, "pydantic.types", "SecretStr", "SecretBytes"):
        return Coder(cls.get_secret_value, cls)
    return None


def validating_coder_for(cls: Any) -> Coder | None:
    """As `coder_for`, but pydantic validates its own dataclasses, which `register` leaves alone."""
    if not (dataclasses.is_dataclass(cls) and "__pydantic_validator__" in vars(cls)):
        return coder_for(cls)
    _check_pydantic_schema(cls)
    given = [field.name for field in dataclasses.fields(cls) if field.init]

    def decode(values: dict[str, Any]) -> Any:
        validator = vars(cls)["__pydantic_validator__"]
        instance = object.__new__(cls)  # type: ignore[arg-type]
        arguments = sys.modules["pydantic_core"].ArgsKwargs(
            (), {name: values[name] for name in given if name in values}
        )
        validator.validate_python(arguments, self_instance=instance, by_alias=False, by_name=True)
        return instance

    return Coder(_dataclass(cls).encode, decode, expands=True)


def _dataclass(cls: Any) -> Coder:
    def default_of(field: dataclasses.Field[Any]) -> Callable[[Any], Any] | None:
        if field.default is not dataclasses.MISSING:
            return lambda _: field.default
        if (factory := field.default_factory) is not dataclasses.MISSING:
            return lambda _: factory()
        return None

    return _record(cls, {field.name: default_of(field) for field in dataclasses.fields(cls)})


def _attrs_class(cls: Any) -> Coder:
    attr = sys.modules["attr"]

    def default_of(default: Any) -> Callable[[Any], Any] | None:
        if isinstance(default, attr.Factory):
            return default.factory if default.takes_self else lambda _: default.factory()
        return None if default is attr.NOTHING else lambda _: default

    record = _record(cls, {field.name: default_of(field.default) for field in attr.fields(cls)})
    # With cache_hash=True, __hash__ counts on __init__ to have set this.
    cache = "_attrs_cached_hash"
    caches_hash = cache in getattr(getattr(cls.__hash__, "__code__", None), "co_names", ())

    def decode(values: dict[str, Any]) -> Any:
        instance = record.decode(values)
        if caches_hash:
            object.__setattr__(instance, cache, None)
        attr.validate(instance)
        return instance

    return Coder(record.encode, decode, fields=record.fields)


def _record(cls: Any, defaults: dict[str, Callable[[Any], Any] | None]) -> Coder:
    """Bypasses `__init__`: a converter or `__post_init__` would change a field a second time."""
    names = defaults.keys()
    base = next((b for b in (*_CONTAINERS, *_FROZEN_CONTAINERS) if issubclass(cls, b)), None)
    # Where no slot or property stands between a field and the instance's dict, that is quicker.
    is_plain = bool(cls.__dictoffset__) and not any(
        hasattr(type(vars(owner).get(name)), "__set__") for owner in cls.__mro__ for name in names
    )

    def encode(instance: Any) -> dict[str, Any]:
        values = {name: getattr(instance, name) for name in names}
        if base is not None:
            values[ITEMS] = _items_of(instance, base, values)
        return values

    def decode(values: dict[str, Any]) -> Any:
        instance = cls.__new__(cls) if base is None else _container(cls, base, values)
        if is_plain and values.keys() == names:
            instance.__dict__.update(values)
            return instance
        for name, default in defaults.items():
            if name in values:
                object.__setattr__(instance, name, values[name])
            elif default is not None:
                object.__setattr__(instance, name, default(instance))
            else:
                raise TypeError(f"the field {name!r} is missing")
        return instance

    def decode_all(rows: Sequence[Any]) -> list[Any] | None:
        if {*map(type, rows)} != {dict} or not all(map(names.__eq__, map(dict.keys, rows))):
            return None
        instances = [*map(object.__new__, repeat(cls, len(rows)))]
        deque(map(object.__setattr__, instances, repeat("__dict__"), rows), maxlen=0)
        return instances

    if base is not None:
        return Coder(encode, decode)
    is_bare = is_plain and cls.__new__ is object.__new__ and not inspect.isabstract(cls)
    return Coder(encode, decode, False, [*names], decode_all if is_bare else None)


def _items_of(instance: Any, base: Any, fields: dict[str, Any]) -> list[Any]:
    if not issubclass(base, Mapping):
        return list(instance)
    # An item that is also a field, as all of a ModelOutput's are, is sent once.
    return [
        [key] if type(key) is str and key in fields and fields[key] is item else [key, item]
        for key, item in base.items(instance)
    ]


def _container(cls: Any, base: Any, values: dict[str, Any]) -> Any:
    items = values.get(ITEMS, [])
    if type(items) is not list:
        raise TypeError("its items are not a list")
    if base in _FROZEN_CONTAINERS:
        return base.__new__(cls, items)
    instance = cls.__new__(cls)
    if not issubclass(base, Mapping):
        base.__init__(instance, items)
        return instance
    base.__init__(instance)
    for item in items:
        # Not through the class's own __setitem__, which may refuse, or set a field.
        base.__setitem__(instance, item[0], item[1] if len(item) > 1 else values[item[0]])
    return instance


def _pydantic_model(cls: Any) -> Coder:
    _check_pydantic_schema(cls)
    names = list(cls.model_fields)
    allows_extra = cls.model_config.get("extra") == "allow"

    def encode(model: Any) -> dict[str, Any]:
        values = {name: vars(model)[name] for name in names}
        if allows_extra:
            values |= model.model_extra or {}
        # A handler may rely on `exclude_unset`, as for a partial update.
        if unset := [name for name in names if name not in model.model_fields_set]:
            values[UNSET] = unset
        return values

    def decode(values: dict[str, Any]) -> Any:
        fields = {
            name: value
            for name, value in values.items()
            # No field's name starts so, but the options of pydantic-settings' constructor do.
            if name != UNSET and (allows_extra or not name.startswith("_"))
        }
        given = fields["root"] if cls.__pydantic_root_model__ else fields
        model = cls.model_validate(given, by_alias=False, by_name=True)
        if type(unset := values.get(UNSET)) is list:
            model.model_fields_set.difference_update(unset)
        return model

    return Coder(encode, decode, expands=True)


def _check_pydantic_schema(cls: Any) -> None:
    """pydantic also validates a nested class from a plain dict, so the whole schema counts."""
    try:
        # One that was defined before the classes that it names is completed by this first use.
        pending = [dict(cls.__pydantic_core_schema__)]
    except Exception as error:
        raise Refused(f"pydantic cannot validate it: {str(error).splitlines()[0]}") from error
    imports = sys.modules["pydantic._internal._validators"].import_string
    seen = set()
    while pending:
        part: Any = pending.pop()
        if part is imports:
            raise Refused("it has an ImportString, and nothing is imported on a peer's word")
        if type(part) in (dict, list, tuple) and id(part) not in seen:
            seen.add(id(part))
            pending.extend(part.values() if type(part) is dict else part)


def _msgspec_struct(cls: Any) -> Coder:
    msgspec = sys.modules["msgspec"]
    names = cls.__struct_fields__

    def encode(struct: Any) -> dict[str, Any]:
        values = {name: getattr(struct, name) for name in names}
        return {name: value for name, value in values.items() if value is not msgspec.UNSET}

    def decode(values: dict[str, Any]) -> Any:
        # As attributes, which go by the fields' own names whatever `rename` or `array_like` say.
        fields = SimpleNamespace(**{name: values[name] for name in names if name in values})
        return msgspec.convert(fields, cls, from_attributes=True)

    return Coder(encode, decode)
