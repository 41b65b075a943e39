"""The types that a program has registered. Each travels under a name that both sides know."""

import enum
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

from .annotations import Search
from .coders import Coder, coder_for
from .records import Refused, has_fields, is_library_class
from .tags import type_name

T = TypeVar("T")


class Registration(NamedTuple):
    cls: type
    name: str
    # None for an exception that travels as its arguments and attributes.
    coder: Coder | None


by_type: dict[type, Registration] = {}
by_name: dict[str, Registration] = {}
# Those that were registered with subclasses=True.
families: dict[type, Registration] = {}
# The classes that the fields of registered pydantic, msgspec and attrs classes name. Users of those
# libraries hand over the outermost class, and count on the rest to follow.
named_in_fields: list[type] = []
# Re-entrant, since a signal handler may import a module that registers its types.
_lock = threading.RLock()


def find(cls: type) -> Registration | None:
    entry = by_type.get(cls)
    if entry is None and families:
        return next((families[base] for base in cls.__mro__ if base in families), None)
    return entry


def needs_no_coder(cls: type) -> bool:
    return has_fields(cls) or issubclass(cls, enum.Enum)


@overload
def register(
    cls: type[T],
    name: str | None = None,
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
    *,
    subclasses: bool = False,
) -> type[T]: ...
@overload
def register(
    *,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
    subclasses: bool = False,
) -> Callable[[type[T]], type[T]]: ...
def register(
    cls: type | None = None,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
    *,
    subclasses: bool = False,
) -> Any:
    """Let values of `cls` cross the wire. Both sides register it under the same name.

    A dataclass, NamedTuple, enum or exception needs nothing more, nor does a class of pydantic,
    msgspec or attrs. Anything else needs `encode`, which returns a value that can be sent, and
    `decode`, which rebuilds the original from it. With `subclasses`, those two also serve every
    subclass that has no registration of its own.
    """
    if cls is None:
        return lambda cls: register(cls, name, encode, decode, subclasses=subclasses)
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, not {cls!r}")
    if (encode is None) != (decode is None):
        raise TypeError(f"give both encode= and decode= for {type_name(cls)}, or neither")
    if subclasses and encode is None:
        raise TypeError(
            f"subclasses=True needs encode= and decode=: a peer cannot name the subclass of "
            f"{type_name(cls)} to build"
        )
    if name is None:
        name = cls.__qualname__
    if not isinstance(name, str) or not name or not name.isprintable():
        raise ValueError(f"the name for {type_name(cls)} must be printable text, not {name!r}")
    coder = Coder(encode, decode) if encode and decode else _default_coder(cls)
    search = Search()
    if encode is None and is_library_class(cls):
        search.add_class(cls)
    with _lock:
        holder = by_name.get(name)
        if holder and not is_redefinition(holder.cls, cls):
            raise ValueError(
                f"the name {name!r} is taken by {type_name(holder.cls)}; "
                f"register {type_name(cls)} with another name="
            )
        if cls in by_type and by_type[cls].name != name:
            raise ValueError(f"{type_name(cls)} is already registered as {by_type[cls].name!r}")
        by_type[cls] = by_name[name] = Registration(cls, name, coder)
        if subclasses:
            families[cls] = by_type[cls]
        else:
            families.pop(cls, None)
        named_in_fields.extend(search.classes)
    return cls


def is_redefinition(old: type, new: type) -> bool:
    """Whether a notebook's cell has been run again, or a class is registered twice."""
    return old is new or (
        old.__module__ == new.__module__ == "__main__" and old.__qualname__ == new.__qualname__
    )


def _default_coder(cls: type) -> Coder | None:
    if issubclass(cls, BaseException):
        return None
    family = "add subclasses=True if the values are instances of its subclasses"
    try:
        coder = coder_for(cls)
    except Refused as reason:
        raise TypeError(
            f"{type_name(cls)} needs encode= and decode=, since {reason}; {family}"
        ) from None
    if coder is None:
        raise TypeError(
            f"{type_name(cls)} is no dataclass, NamedTuple, enum or exception, nor a class of "
            f"pydantic, msgspec or attrs; register it with encode= and decode=, and {family}"
        )
    return coder
