"""How the classes that need no `encode` and `decode` are taken apart and rebuilt."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from .records import Record, derives, record_for
from .tags import expect

_MOST_UNNAMED_BITS = 64


class Coder(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    # If the class is a record's. It knows more than the two functions, such as the defaults.
    record: Record | None = None


def coder_for(cls: Any) -> Coder | None:
    """Raises Refused for a record's class whose instances must not be built, or cannot be."""
    if issubclass(cls, enum.Flag):
        return Coder(_flag_parts, functools.partial(_flag, cls))
    if issubclass(cls, enum.Enum):
        return Coder(lambda member: member.name, lambda name: cls[expect(str, name)])
    if (record := record_for(cls)) is not None:
        return Coder(record.encode, record.decode, record)
    # The values that pydantic's fields make of plain text.
    if derives(cls, "pydantic.networks", "AnyUrl"):
        return Coder(str, lambda text: cls(expect(str, text)))
    if derives(cls, "pydantic.types", "SecretStr", "SecretBytes"):
        kind = str if derives(cls, "pydantic.types", "SecretStr") else bytes
        return Coder(cls.get_secret_value, lambda secret: cls(expect(kind, secret)))
    if derives(cls, "pydantic_core", "TzInfo"):
        return Coder(_offset_in_seconds, lambda seconds: cls(expect(int, seconds)))
    return None


def _offset_in_seconds(zone: Any) -> int:
    return int(zone.utcoffset(None).total_seconds())


def _flag_parts(flag: enum.Flag) -> list[str | int]:
    return [*_names_in(type(flag), flag._value_)]


@functools.lru_cache(maxsize=1024)
def _names_in(cls: Any, value: int) -> tuple[str | int, ...]:
    """The members' names, and then the bits that have no name, if there are any."""
    parts: list[str | int] = []
    rest = value
    # Single bits first: a name for several, such as ALL, may mean more of them on the other side.
    for member in (*cls, *cls.__members__.values()):
        if member._value_ & rest and member._value_ & value == member._value_:
            parts.append(member._name_)
            rest &= ~member._value_
    return (*parts, rest) if rest else (*parts,)


def _flag(cls: Any, parts: Any) -> Any:
    value, has_unnamed_bits = 0, False
    for part in expect(list, parts):
        if type(part) is str:
            value |= cls._member_map_[part]._value_
            continue
        if expect(int, part).bit_length() > _MOST_UNNAMED_BITS:
            raise ValueError(f"it has bits with no name, past the first {_MOST_UNNAMED_BITS}")
        if any(member._value_ & part for member in cls):
            raise ValueError(f"the bits {part:#x} have a name here, and none on the other side")
        value, has_unnamed_bits = value | part, True
    is_new = value not in cls._value2member_map_
    flag = cls(value)
    if has_unnamed_bits and is_new and isinstance(flag, int):
        # A flag's class keeps every value that it has seen, and a peer has no end of these.
        cls._value2member_map_.pop(value, None)
    if flag._value_ != value and has_unnamed_bits:
        raise ValueError("it has bits that its class here would drop")
    return flag
