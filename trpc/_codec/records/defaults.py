"""Whether a field is at its default, which lets a server that does not know it ignore it."""

import dataclasses
import inspect
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

_PURE_FACTORIES = (
    *(list, dict, set, tuple, frozenset, OrderedDict, Counter, deque),
    *(str, bytes, bytearray, int, float, bool),
)
# Stands for a default that only its factory knows.
OPAQUE: Any = object()


class Default(NamedTuple):
    # It is given the fields that come before this one.
    make: Callable[[dict[str, Any]], Any]
    # What `make` gives every time, or OPAQUE.
    value: Any = OPAQUE
    factory: Any = None


def constant(value: Any) -> Default:
    return Default(lambda _: value, value)


def made_by(factory: Callable[[], Any]) -> Default:
    """A sender calls no factory that may have an effect, such as one that hands out ids."""
    is_pure = factory in _PURE_FACTORIES or _gives_a_literal(factory)
    return Default(lambda _: factory(), factory() if is_pure else OPAQUE, factory)


def _gives_a_literal(function: Any) -> bool:
    """As `lambda: ["a"]` does: it uses no name, so it can reach nothing outside itself."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_names or code.co_freevars or code.co_argcount:
        return False
    return not any(map(inspect.iscode, code.co_consts))


def of_dataclass_field(field: dataclasses.Field[Any]) -> Default | None:
    if field.default_factory is not dataclasses.MISSING:
        return made_by(field.default_factory)
    return None if field.default is dataclasses.MISSING else constant(field.default)


def is_same(one: Any, other: Any) -> bool:
    """Equal, and of the same type throughout. Unlike `==`, it is sure to give a bool."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if type(one) is dict:
        return is_same([*one.items()], [*other.items()])
    if type(one) in (list, tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    try:
        if hasattr(one, "dtype") and hasattr(type(one), "all"):  # an array or a tensor
            is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
            return is_alike and bool(((one == other) | ((one != one) & (other != other))).all())
        return bool(one == other or (one != one and other != other))
    except (ValueError, RuntimeError, ArithmeticError):  # it holds an array, or a signalling NaN
        return False
