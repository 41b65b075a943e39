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
from .._methods import MARK, batch_options, offered_by, offered_in, session_kind
from .._protocol import Kind, Method
from .endpoint_type import Endpoint, IsSession

if TYPE_CHECKING:
    from .._client import Call, StreamCall

P = ParamSpec("P")
T = TypeVar("T")


class _IsBatched(Protocol):
    """A `@trpc.batched` method, whose type has its remote signature."""

    def with_runner(self, runner: Any, /) -> Any: ...


AlreadyRemote = TypeVar("AlreadyRemote", bound=_IsBatched | IsSession)


@overload
def endpoint(method: AlreadyRemote, /) -> AlreadyRemote: ...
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
    setattr(function, MARK, True)
    return method


def endpoints(service: object, *, marked_only: bool = False) -> dict[str, Callable[..., Any]]:
    """The methods that `service` offers, by name. No property is evaluated.

    A plain dict offers its functions, and a module those that it defines.
    """
    if type(service) in (dict, MappingProxyType) and isinstance(service, Mapping):
        return dict(service)
    if inspect.isclass(service):
        raise TypeError(f"serve an instance of {service.__qualname__}, not the class")
    if isinstance(service, ModuleType):
        own = {
            name: value
            for name, value in vars(service).items()
            if getattr(value, "__module__", None) == service.__name__
        }
        names = offered_in([own], marked_only=marked_only)
    else:
        names = offered_by(type(service), marked_only=marked_only)
    return {name: method for name in names if callable(method := getattr(service, name))}


class Handler:
    """An offered function, and what kind it is."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"cannot offer {name!r}: a {type(function).__name__} is not callable")
        if not isinstance(name, str) or not 0 < len(name) <= MAX_METHOD_NAME or name[0] == "_":
            raise ValueError(f"cannot offer {name!r}; give it a name that does not start with '_'")
        self.name = name
        self.subject = f"the result of {name!r}"
        self.task_name = f"call of {name!r}"
        self.function = function
        self.session = session_kind(function)
        self.is_stream, self.is_threaded = (False, False) if self.session else _classify(function)
        self.batching = batch_options(function)

    @property
    def method(self) -> Method:
        """As the handshake lists it."""
        if self.session:
            return Method(Kind.SESSION)
        if self.is_stream:
            return Method(Kind.GENERATOR if self.is_threaded else Kind.ASYNC_GENERATOR)
        if (options := self.batching) is not None:
            return Method(Kind.BATCHED, options.max_size, options.max_wait, options.idempotent)
        return Method(Kind.FUNCTION if self.is_threaded else Kind.COROUTINE)

    def describe(self) -> dict[str, Any]:
        try:
            signature = str(inspect.signature(self.function))
        except (TypeError, ValueError):  # a built-in function may not tell
            signature = "(...)"
        doc = inspect.getdoc(self.function)
        kinds = {"stream": self.is_stream, "session": self.session is not None}
        return {"name": self.name, "signature": signature, "doc": doc, **kinds}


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
