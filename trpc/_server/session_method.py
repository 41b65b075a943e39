"""`@trpc.session`."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from .._methods import SESSION
from .endpoint_type import SessionEndpoint

if TYPE_CHECKING:
    from .._client import SessionCall

P = ParamSpec("P")
T = TypeVar("T")


@overload
def session(
    method: Callable[Concatenate[Any, P], AsyncIterator[T]], /
) -> "SessionEndpoint[P, AbstractAsyncContextManager[T], SessionCall[T]]": ...
@overload
def session(
    method: Callable[Concatenate[Any, P], Iterator[T]], /
) -> "SessionEndpoint[P, AbstractContextManager[T], SessionCall[T]]": ...
def session(method: Any, /) -> Any:
    """Offer a generator that yields once. What it yields is served until the caller's block ends.

    If that block is left cleanly, the generator is resumed. If not, or if the caller dies, it gets
    an exception at its `yield`. On an instance, the method is an ordinary context manager.
    """
    if isinstance(method, staticmethod | classmethod):
        inner_session: Any = session(method.__func__)
        return type(method)(inner_session)
    inner = inspect.unwrap(method) if callable(method) else method
    manager: Any
    if inspect.isasyncgenfunction(inner):
        manager, kind = asynccontextmanager(method), "async"
    elif inspect.isgeneratorfunction(inner):
        manager, kind = contextmanager(method), "plain"
    else:
        name = getattr(method, "__name__", method)
        raise TypeError(f"@trpc.session needs a generator that yields once, which {name!r} is not")
    setattr(manager, SESSION, kind)
    return manager
