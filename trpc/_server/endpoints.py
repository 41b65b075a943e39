"""Which of a service's methods are offered, and how each is run."""

import functools
import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterator,
    Mapping,
)
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from .._limits import MAX_METHOD_NAME

if TYPE_CHECKING:
    from .._client import Call, StreamCall

P = ParamSpec("P")
T = TypeVar("T")
Local_co = TypeVar("Local_co", covariant=True)
Remote_co = TypeVar("Remote_co", covariant=True)

_MARK = "__trpc_endpoint__"


class Endpoint(Protocol[P, Local_co, Remote_co]):
    """A marked method, for type checkers: itself on an instance, a remote call on the class.

    A typed client has the static type of the service's class, and so the remote signatures.
    """

    @overload
    def __get__(self, instance: None, owner: type, /) -> Callable[P, Remote_co]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> Callable[P, Local_co]: ...


@overload
def endpoint(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], /
) -> "Endpoint[P, Coroutine[Any, Any, T], Call[T]]": ...
@overload
def endpoint(  # type: ignore[overload-overlap]
    method: Callable[Concatenate[Any, P], AsyncIterator[T]], /
) -> "Endpoint[P, AsyncGenerator[T, None], StreamCall[T]]": ...
@overload
def endpoint(  # type: ignore[overload-overlap]
    method: Callable[Concatenate[Any, P], Iterator[T]], /
) -> "Endpoint[P, Generator[T, None, None], StreamCall[T]]": ...
@overload
def endpoint(method: Callable[Concatenate[Any, P], T], /) -> "Endpoint[P, T, Call[T]]": ...
def endpoint(method: Any, /) -> Any:
    """Mark a method as offered. A service that marks any method offers only the marked ones."""
    function = method.__func__ if isinstance(method, staticmethod | classmethod) else method
    if not callable(function):
        raise TypeError(f"@trpc.endpoint marks methods, not {type(method).__name__} objects")
    setattr(function, _MARK, True)
    return method


def _function_of(attribute: Any) -> Any:
    """The function behind a class's attribute, or None if that is no method."""
    if isinstance(attribute, staticmethod | classmethod):
        attribute = attribute.__func__
    if isinstance(attribute, functools.partialmethod):
        return attribute.func
    binds = hasattr(type(attribute), "__get__") or inspect.isbuiltin(attribute)
    return attribute if binds and callable(attribute) and not inspect.isclass(attribute) else None


def endpoints(service: object, *, marked_only: bool = False) -> dict[str, Callable[..., Any]]:
    """The methods that `service` offers, by name. No property is evaluated.

    A plain dict offers its functions, and a module those that it defines.
    """
    if type(service) in (dict, MappingProxyType) and isinstance(service, Mapping):
        return dict(service)
    if inspect.isclass(service):
        raise TypeError(f"serve an instance of {service.__qualname__}, not the class")
    if isinstance(service, ModuleType):
        namespaces: list[Mapping[str, Any]] = [
            {
                name: value
                for name, value in vars(service).items()
                if getattr(value, "__module__", None) == service.__name__
            }
        ]
    else:
        namespaces = [vars(cls) for cls in reversed(type(service).__mro__)]
    functions: dict[str, Any] = {}
    marked = set()
    for namespace in namespaces:
        for name, attribute in namespace.items():
            functions[name] = function = _function_of(attribute)
            if getattr(function, _MARK, False) is True:
                marked.add(name)  # an override is marked as well
    return {
        name: method
        for name, function in functions.items()
        if function is not None
        and not name.startswith("_")
        and (name in marked or not (marked or marked_only))
        and callable(method := getattr(service, name))
    }


class Handler:
    """An offered function, and what kind it is."""

    __slots__ = ("function", "is_stream", "is_threaded", "name", "subject", "task_name")

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"cannot offer {name!r}: a {type(function).__name__} is not callable")
        if not isinstance(name, str) or not 0 < len(name) <= MAX_METHOD_NAME or name[0] == "_":
            raise ValueError(f"cannot offer {name!r}; give it a name that does not start with '_'")
        self.name = name
        self.subject = f"the result of {name!r}"
        self.task_name = f"call of {name!r}"
        self.function = function
        self.is_stream, self.is_threaded = _classify(function)

    def describe(self) -> dict[str, Any]:
        try:
            signature = str(inspect.signature(self.function))
        except (TypeError, ValueError):  # a built-in function may not tell
            signature = "(...)"
        doc = inspect.getdoc(self.function)
        return {"name": self.name, "signature": signature, "doc": doc, "stream": self.is_stream}


def name_function(func: Callable[..., Any], name: str | None) -> Handler:
    name = name or getattr(func, "__name__", "<unnamed>")
    if name in ("<lambda>", "<unnamed>"):
        raise ValueError(f"{func!r} has no name of its own; give it a name=")
    return Handler(name, func)


def handlers_of(service: object) -> list[Handler]:
    return [Handler(name, method) for name, method in endpoints(service).items()]


def _classify(function: Any) -> tuple[bool, bool]:
    """(is a stream, needs a thread), looking through decorators that only wrap."""
    while function is not None:
        for candidate in (function, type(function).__call__):
            if inspect.isasyncgenfunction(candidate):
                return True, False
            if inspect.iscoroutinefunction(candidate):
                return False, False
            if inspect.isgeneratorfunction(candidate):
                return True, True
        is_partial = isinstance(function, functools.partial)
        function = function.func if is_partial else getattr(function, "__wrapped__", None)
    return False, True
