"""The client, whose names are remote methods."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from .._connection.stream import Stream
from .._methods import offered_by
from .._options import ClientSettings
from .._protocol import Mode
from .._runtime import Block, Nursery, protected
from .._transport import Address
from .caller import Caller
from .channel import HURRIED_GOODBYE, Channel
from .entering import begin_exit, end_exit
from .remote_method import RemoteMethod
from .verbs import CallBuilder


class EnterableCall(CallBuilder):
    """Its block gives a stream or a session's client, whichever the server says the method is."""

    @protected
    async def __aenter__(self) -> Any:
        await self._open().__aenter__()
        return self._entered()

    @protected
    async def __aexit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        try:
            if (session := begin_exit(self._stream, error)) is not None:
                try:
                    await anext(self._stream)
                except Exception as outcome:
                    end_exit(session, error, outcome)
        finally:
            self._stream.close()

    def _open(self) -> Stream[Any]:
        request = self._make(Mode.STREAM)._replace(is_entered=True)
        self._stream = self._caller.stream(request, is_implicit=False)
        return self._stream

    def _entered(self) -> Any:
        if (session := self._stream._inlet.open_session) is None:
            return self._stream
        return SessionClient(self._caller.of_session(session), type(self))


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
        method.service = self._service_class()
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

    def _service_class(self) -> type | None:
        return self._caller.destination.settings.admitted.service

    def _remote_names(self) -> Iterable[str]:
        """The server's own list, or while there is no connection that of the service's class."""
        if (offer := self._caller.destination.offer()) is not None:
            return offer.methods
        service = self._service_class()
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

    def _service_class(self) -> type | None:
        return None

    def _remote_names(self) -> Iterable[str]:
        return () if self._caller.within is None else self._caller.within.offer.methods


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
