"""A call that has been built, and the verbs that send it."""

import weakref
from abc import abstractmethod
from collections.abc import Coroutine, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, Literal, Protocol, TypeVar, overload

from .._connection.stream import Stream, warn_never_sent
from .._protocol import Mode
from .._served import served
from .caller import Caller
from .request import CallRequest, Values

T_co = TypeVar("T_co", covariant=True)
Metadata = dict[str, Any] | None


def how_to_send(method: str) -> str:
    return f"write `await {method}(...)`, or with no event loop `{method}(...).remote()`"


class CallBuilder(Coroutine[Any, Any, Any]):
    """What `client.method(...)` returns. Nothing is sent until it is awaited, read or told to.

    It is a coroutine, so that `asyncio.create_task` takes it.
    """

    _coroutine: Coroutine[Any, Any, Any] | None = None

    def __init__(self, caller: Caller, method: str, /, *args: Any, **kwargs: Any) -> None:
        self._caller = caller
        self._method = method
        self._args = args
        self._kwargs = kwargs
        # Noted now, since `gather` and `wait_for` send it from a task of their own.
        parent = served.get()
        self._parent = parent if parent is not None and parent.is_current() else None
        # A verb drops this. `__del__` would run for every call, and discard a Ctrl-C that met it.
        advice = "await it, or give it a verb"
        self._guard: object = weakref.ref(self, partial(warn_never_sent, method, advice))

    def __repr__(self) -> str:
        return f"<trpc call of {self._method!r}>"

    def __bool__(self) -> bool:
        raise TypeError(
            f"the call of {self._method!r} is neither true nor false, only its result is; "
            + how_to_send(self._method)
        )

    def __await__(self) -> Generator[Any, None, Any]:
        return self._caller.call(self._make(Mode.UNARY)).__await__()

    def send(self, value: Any, /) -> Any:
        return self._resume("send", value)

    def throw(self, *error: Any) -> Any:
        return self._resume("throw", *error)

    def close(self) -> None:
        self._resume("close")
        self._coroutine = None

    def remote_async(
        self,
        timeout: float | None = None,
        need_response: bool = True,
        *,
        block: bool = True,
        metadata: Metadata = None,
    ) -> Any:
        """A coroutine for the result. With `need_response=False` it ends once it is queued."""
        mode = Mode.UNARY if need_response else Mode.ONE_WAY
        return self._caller.call(self._make(mode, timeout, block, metadata))

    def remote_streaming(
        self,
        timeout: float | None = None,
        *,
        block: bool = True,
        metadata: Metadata = None,
        window: int | None = None,
    ) -> Stream[Any]:
        """A stream that stays open until it is closed.

        `timeout` bounds the wait for each item, and `window` how many items it may run ahead.
        """
        request = self._make(Mode.STREAM, timeout, block, metadata, window)
        return self._caller.stream(request, is_implicit=False)

    def __aiter__(self) -> Stream[Any]:
        return self._caller.stream(self._make(Mode.STREAM), is_implicit=True)

    def _resume(self, step: str, *arguments: Any) -> Any:
        """Once the coroutine has ended it is forgotten, so that the call can be sent again."""
        coroutine = self._coroutine or self._caller.call(self._make(Mode.UNARY))
        self._coroutine = None
        awaited = getattr(coroutine, step)(*arguments)
        self._coroutine = coroutine
        return awaited

    def _make(
        self,
        mode: int,
        timeout: float | None = None,
        block: bool = True,
        metadata: Metadata = None,
        window: int | None = None,
    ) -> CallRequest[Values]:
        self._guard = None
        values = Values(self._args, self._kwargs, metadata)
        parent, within = self._parent, self._caller.within
        return CallRequest(values, self._method, mode, timeout, block, parent, window, within)


class Call(Coroutine[Any, Any, T_co], Generic[T_co]):
    """For type checkers: a typed client's call of a method that returns.

    Both kinds of client have the static type of the service's class, so this has the verbs of both.
    """

    @abstractmethod
    def __await__(self) -> Generator[Any, None, T_co]: ...

    @overload
    async def remote_async(
        self,
        timeout: float | None = None,
        need_response: Literal[True] = True,
        *,
        block: bool = True,
        metadata: Metadata = None,
    ) -> T_co: ...
    @overload
    async def remote_async(
        self,
        timeout: float | None = None,
        need_response: bool = True,
        *,
        block: bool = True,
        metadata: Metadata = None,
    ) -> T_co | None: ...
    @abstractmethod
    async def remote_async(self, *args: Any, **kwargs: Any) -> Any: ...

    @overload
    def remote(
        self,
        timeout: float | None = None,
        need_response: Literal[True] = True,
        *,
        block: bool = True,
        metadata: Metadata = None,
    ) -> T_co: ...
    @overload
    def remote(
        self,
        timeout: float | None = None,
        need_response: bool = True,
        *,
        block: bool = True,
        metadata: Metadata = None,
    ) -> T_co | None: ...
    @abstractmethod
    def remote(self, *args: Any, **kwargs: Any) -> Any: ...

    @overload
    def remote_future(
        self,
        timeout: float | None = None,
        need_response: Literal[True] = True,
        *,
        block: bool = True,
        metadata: Metadata = None,
    ) -> Future[T_co]: ...
    @overload
    def remote_future(
        self,
        timeout: float | None = None,
        need_response: bool = True,
        *,
        block: bool = True,
        metadata: Metadata = None,
    ) -> Future[T_co | None]: ...
    @abstractmethod
    def remote_future(self, *args: Any, **kwargs: Any) -> Any: ...


class SessionCall(Protocol, Generic[T_co]):
    """For type checkers: a typed client's call of a `@trpc.session` method."""

    async def __aenter__(self) -> type[T_co]: ...

    async def __aexit__(self, *exc_info: object) -> None: ...

    def __enter__(self) -> type[T_co]: ...

    def __exit__(self, *exc_info: object) -> None: ...


class StreamCall(Protocol, Generic[T_co]):
    """For type checkers: a typed client's call of a method that yields."""

    def __iter__(self) -> Stream[T_co]: ...

    def __aiter__(self) -> Stream[T_co]: ...

    async def __aenter__(self) -> Stream[T_co]: ...

    async def __aexit__(self, *exc_info: object) -> None: ...

    def remote_streaming(
        self,
        timeout: float | None = None,
        *,
        block: bool = True,
        metadata: Metadata = None,
        window: int | None = None,
    ) -> Stream[T_co]: ...
