"""The client, whose names are remote methods."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from .._connection.stream import Stream
from .._errors import RPCStreamingError
from .._methods import offered_by, session_kind
from .._options import ClientSettings
from .._protocol import Kind, Mode
from .._runtime import Block, Nursery, protected
from .._transport import Address
from .caller import Caller
from .channel import HURRIED_GOODBYE, Channel
from .entering import begin_exit, end_exit
from .remote_method import RemoteMethod
from .verbs import CallBuilder

_RETURNING = (Kind.FUNCTION, Kind.COROUTINE, Kind.BATCHED)


class EnterableCall(CallBuilder):
    """Its block gives a stream or a session's client, whichever the server says the method is."""

    #: While its block is entered.
    _stream: Stream[Any] | None = None

    @protected
    async def __aenter__(self) -> Any:
        return self._enter(await self._open().__aenter__())

    @protected
    async def __aexit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        stream = self._leave()
        try:
            if (session := begin_exit(stream, error)) is not None:
                try:
                    await anext(stream)
                except Exception as outcome:
                    end_exit(session, error, outcome)
        finally:
            stream.close()

    def __enter__(self) -> Any:
        self._guard = None
        raise TypeError(f"an async client's call of {self._method!r} is entered with `async with`")

    def __exit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    def _open(self) -> Stream[Any]:
        request = self._make(Mode.STREAM)._replace(is_entered=True)
        return self._caller.stream(request, is_implicit=False)

    def _enter(self, stream: Stream[Any]) -> Any:
        if self._stream is not None:  # an exit could not tell which of the two blocks it ends
            stream.close()
            raise RuntimeError(f"{self!r} is entered already; make a new call for each block")
        session = stream._inlet.open_session
        if session is None and not stream._inlet.is_sent and self._is_of_a_session():
            stream.close()
            raise RPCStreamingError(f"the client's middleware did not let {self._method!r} open")
        offer = self._caller.offer()
        if (listed := offer and offer.methods.get(self._method)) and listed.kind in _RETURNING:
            stream.close()
            message = f"{self._method!r} is not a stream, and is not marked with @trpc.session"
            raise RPCStreamingError(message, TypeError(message))
        self._stream = stream
        if session is None:
            return stream
        return SessionClient(self._caller.of_session(session), type(self))

    def _is_of_a_session(self) -> bool:
        if (offer := self._caller.offer()) is not None:
            return offer.method(self._method).kind == Kind.SESSION
        return session_kind(getattr(self._caller.service, self._method, None)) is not None

    def _leave(self) -> Stream[Any]:
        stream, self._stream = self._stream, None
        if stream is None:
            raise RuntimeError(f"cannot leave {self!r}, which is not entered")
        return stream


class Proxy:
    """Turns names into calls."""

    _caller: Caller
    _call_type: type[CallBuilder] = EnterableCall
    __iter__ = None  # or Python would iterate by way of __getitem__

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(f"{name!r}: names that start with '_' are not remote methods")
        # Kept, since to come here Python must first raise and catch an AttributeError.
        method = self.__dict__[name] = RemoteMethod(self._call_type, self._caller, name)
        method.service = self._caller.service
        return method

    def __dir__(self) -> list[str]:
        return list({*dir(type(self)), *filter(str.isidentifier, self._remote_names())})

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if not isinstance(name, str):
            raise TypeError(f"a method's name is text, not {name!r}")
        return partial(self._call_type, self._caller, name)  # made for each call, so kept cheap

    def __repr__(self) -> str:
        destination = self._caller.destination
        state = destination.state if destination.is_open else "closed"
        return f"<trpc.{type(self).__name__} of {destination.address}, {state}>"

    def _remote_names(self) -> Iterable[str]:
        """The server's own list, or while there is no connection that of the service's class."""
        if (offer := self._caller.offer()) is not None:
            return offer.methods
        service = self._caller.service
        return () if service is None else offered_by(service)


class Client(Proxy):
    """What `connect` gives. Every public name of it is a remote method."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller


class SessionClient(Proxy):
    """What a session's block gives. Every public name of it is a method of what was yielded."""

    def __init__(self, caller: Caller, call_type: type[CallBuilder]) -> None:
        self._caller = caller
        self._call_type = call_type


def client_block(address: Address, settings: ClientSettings) -> Block[Client]:
    return Block(f"client of {address}", partial(run_client, address, settings))


async def run_client(
    address: Address,
    settings: ClientSettings,
    nursery: Nursery,
    block: Block[Client],
    grace: float | None = None,
) -> None:
    """`grace` is for a server that ends with the block: the time that its one-way calls get."""
    channel = Channel(nursery, address, settings)
    block.started(Client(Caller(channel)), channel.close, channel.on_crash)
    block.exit_error = await channel.finish(block, grace)
    await block.wait_unless_hurried(channel.wait_closed, None, HURRIED_GOODBYE)
