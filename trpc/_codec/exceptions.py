"""Exceptions as values. Only built-in and registered types are ever rebuilt."""

import builtins
import functools
import inspect
from typing import Any

from .. import _errors
from . import registry
from .attributes import attributes_of
from .cbor import ARRAY, MAP, TAG, TEXT, head
from .mixed_errors import MixedError, mixed_again
from .tags import EXCEPTION, expect, type_name

_WIDEST_MARGIN = 4096
_BUILT_IN = {
    cls.__name__: cls
    for cls in vars(builtins).values()
    if isinstance(cls, type)
    and issubclass(cls, BaseException)
    and cls.__module__ == "builtins"
    and not cls.__name__.startswith("_")
}

for _name, _class in vars(_errors).items():
    if _name.startswith("RPC"):
        registry.register(_class, f"trpc.{_name}")


class RemoteException(Exception):
    """Stands in for an exception that cannot be rebuilt here, and names its type.

    One that has crossed the wire is also an instance of that type's nearest built-in base.
    """

    def __init__(self, type_name: str, message: str) -> None:
        BaseException.__init__(self, type_name, message)  # the other base may want other arguments
        self.type_name = type_name

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _stand_in, (*self.args, _built_in_base(type(self)).__name__), vars(self)


def _stand_in(name: str, message: str, base: object) -> RemoteException:
    known: Any = _BUILT_IN.get(base) if type(base) is str else None
    error = _stand_in_class(known or Exception)(name, message)
    if isinstance(error, SyntaxError):
        error.msg = str(error)  # which is what a traceback prints of one
    return error


@functools.cache
def _stand_in_class(base: Any) -> type[RemoteException]:
    # A stand-in must never pass for Ctrl-C or an exit, and has no members to be a group of.
    if base is Exception or not issubclass(base, Exception) or issubclass(base, ExceptionGroup):
        return RemoteException
    # With its own __init__, OSError leaves the arguments alone.
    members = {"__module__": "trpc", "__init__": RemoteException.__init__}
    return type(RemoteException.__name__, (RemoteException, base), members)


def without_state(error: BaseException, message: str) -> BaseException:
    """One of the same class that holds only `message`, or a stand-in if none can be made."""
    cls, base = type(error), _built_in_base(type(error))
    if isinstance(error, RemoteException):
        return _stand_in(error.type_name, message, base.__name__)
    try:
        blank: BaseException = base.__new__(cls)
    except TypeError:  # a class that is written in C or Rust
        return _stand_in(type_name(cls), message, base.__name__)
    blank.args = (message,)
    return blank


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception as problem:
        return f"<its str() raised {type(problem).__name__}>"


def is_known(cls: type) -> bool:
    return (
        issubclass(cls, RemoteException | MixedError)
        or cls in registry.by_type
        or _BUILT_IN.get(cls.__name__) is cls
    )


def _parts(cls: type, message: str, arguments: list[Any], attributes: dict[str, Any]) -> list[Any]:
    base = _built_in_base(cls)
    if cls is base and cls not in registry.by_type:
        return ["built-in", cls.__name__, message, arguments, attributes]
    entry = registry.by_type.get(cls)
    origin, name = ("registered", entry.name) if entry else ("other", type_name(cls))
    return [origin, name, message, arguments, attributes, base.__name__]


def encode_outline(error: BaseException, message: str) -> bytes:
    """An exception as its type and its message alone, which no limit can refuse."""
    error = error.unmixed() if isinstance(error, MixedError) else error
    origin, name, _, _, _, *base = _parts(type(error), message, [], {})
    arguments, attributes = head(ARRAY, 1) + _text(message), head(MAP, 0)
    parts = [*map(_text, (origin, name, message)), arguments, attributes, *map(_text, base)]
    return head(TAG, EXCEPTION) + head(ARRAY, len(parts)) + b"".join(parts)


def _text(text: str) -> bytes:
    raw = text.encode()
    return head(TEXT, len(raw)) + raw


def take_apart(error: BaseException) -> list[Any]:
    """[origin, name, message, arguments, attributes], and a class's nearest built-in base."""
    error = error.unmixed() if isinstance(error, MixedError) else error
    cls: Any = type(error)
    if isinstance(error, RemoteException):
        return ["other", *error.args, [], {}, _built_in_base(cls).__name__]
    if not is_known(cls):
        return _parts(cls, text_of(error), [], {})
    # An OSError keeps its file names outside `args`, and an ImportError its module's name.
    _, arguments, *state = _built_in_base(cls).__reduce__(error)
    attributes = {
        name: value
        for name, value in (attributes_of(cls).read(error) | (state[0] if state else {})).items()
        # From Python 3.12 these hold the object that lacked the attribute, and `args` again.
        if not (isinstance(error, AttributeError) and name in ("obj", "args"))
        and name not in attributes_of(cls).left_out
    }
    return _parts(cls, text_of(error), list(arguments), attributes)


def rebuild(parts: list[Any]) -> BaseException:
    match parts:
        case [str(origin), str(name), str(message), list(arguments), dict(attributes), *more]:
            base_name = more[0] if more else None
        case _:
            raise ValueError("a malformed exception")
    cls: Any = None
    if origin == "built-in":
        cls = _BUILT_IN.get(name)
    elif origin == "registered" and name in registry.by_name:
        cls = registry.by_name[name].cls
    if cls is None or not issubclass(cls, BaseException):
        return _stand_in(name, message, base_name)
    try:
        return mixed_again(_build(cls, arguments, attributes))
    except (TypeError, ValueError, AttributeError, OverflowError):
        return _stand_in(name, message, _built_in_base(cls).__name__)


def _build(cls: Any, arguments: list[Any], attributes: dict[Any, Any]) -> BaseException:
    # These two make a tuple of their second argument, which could be a vast range.
    takes_items = issubclass(cls, SyntaxError | BaseExceptionGroup) and len(arguments) == 2
    if takes_items and type(arguments[1]) not in (list, tuple):
        raise TypeError("its second argument is not a list")
    # The class's own constructor may take other arguments than those that it kept.
    base = _built_in_base(cls)
    error: BaseException = base.__new__(cls, *arguments)
    base.__init__(error, *arguments)
    held = attributes_of(cls)
    for name, value in attributes.items():
        if name == "__notes__":
            held.write(error, name, expect(list, value))
        elif expect(str, name).startswith("__"):
            continue
        elif not held.is_descriptor(name):
            held.write(error, name, value)
        elif inspect.ismemberdescriptor(held.member(name)):  # as an ImportError's `name` is
            base.__setattr__(error, name, value)
        elif inspect.isdatadescriptor(held.member(name)) and name != "args":
            held.write(error, name, value)  # a property's own storage, which hides nothing
        else:
            raise TypeError("an attribute would hide a method, or replace the arguments")
    if isinstance(error, SyntaxError):
        _check_offsets(error)
    return error


def _check_offsets(error: SyntaxError) -> None:
    """A traceback underlines the text between the two offsets, however far apart they are."""
    width = len(error.text) if type(error.text) is str else 0
    for offset in (error.offset, error.end_offset):
        if offset is not None and abs(expect(int, offset)) > width + _WIDEST_MARGIN:
            raise ValueError("an offset lies far outside its text")


def _built_in_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if _BUILT_IN.get(base.__name__) is base)
