"""What a marked method is to a type checker. None of this is used at run time.

A handler gets a stream argument as a `Stream`, and may annotate it as that or as an iterator. Its
caller passes any async iterable. A ParamSpec can be changed only at its front, so there is an
overload for each of the first three positions.
"""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from typing import ParamSpec, Protocol, TypeVar, overload

from .._connection.stream import Stream

P = ParamSpec("P")
Q = ParamSpec("Q")
A = TypeVar("A")
B = TypeVar("B")
Item = TypeVar("Item")
A_contra = TypeVar("A_contra", contravariant=True)
B_contra = TypeVar("B_contra", contravariant=True)
C_contra = TypeVar("C_contra", contravariant=True)
Local_co = TypeVar("Local_co", covariant=True)
Remote_co = TypeVar("Remote_co", covariant=True)


class _Given(Stream[Item], AsyncIterator[Item], Iterator[Item]):
    """A `Stream`. pyright infers `Item` from an iterator only if that is a declared base."""


class _TakesFirst(Protocol[A_contra, Q]):
    def _signature(self, a: A_contra, /, *args: Q.args, **kwargs: Q.kwargs) -> None: ...


class _TakesSecond(Protocol[A_contra, B_contra, Q]):
    def _signature(
        self, a: A_contra, b: B_contra, /, *args: Q.args, **kwargs: Q.kwargs
    ) -> None: ...


class _TakesThird(Protocol[A_contra, B_contra, C_contra, Q]):
    def _signature(
        self, a: A_contra, b: B_contra, c: C_contra, /, *args: Q.args, **kwargs: Q.kwargs
    ) -> None: ...


class RemoteMethod(Protocol[P, Remote_co]):
    def _signature(self, *args: P.args, **kwargs: P.kwargs) -> None: ...

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Remote_co: ...
    @overload
    def __call__(
        self: _TakesFirst[_Given[Item], Q],
        items: AsyncIterable[Item],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> Remote_co: ...
    @overload
    def __call__(
        self: _TakesSecond[A, _Given[Item], Q],
        a: A,
        items: AsyncIterable[Item],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> Remote_co: ...
    @overload
    def __call__(
        self: _TakesThird[A, B, _Given[Item], Q],
        a: A,
        b: B,
        items: AsyncIterable[Item],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> Remote_co: ...


class Endpoint(Protocol[P, Local_co, Remote_co]):
    """A marked method: itself on an instance, and a remote call on the class.

    A typed client has the static type of the service's class, and so the remote signatures.
    """

    @overload
    def __get__(self, instance: None, owner: type, /) -> RemoteMethod[P, Remote_co]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> Callable[P, Local_co]: ...


class IsSession(Protocol):
    def _is_session(self) -> None: ...


class SessionEndpoint(
    Endpoint[P, Local_co, Remote_co], IsSession, Protocol[P, Local_co, Remote_co]
):
    """A `@trpc.session` method. `@trpc.endpoint` can tell it from a function, and leaves it be."""
