"""`connect`, the client that it gives, and `connection`, the view behind that client."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, ClassVar, TypeVar, Unpack, overload

from .._options import ClientSettings, ConnectOptions
from .._runtime import Block, Nursery, runtime_for_task
from .._transport import Address
from .caller import Caller
from .channel import HURRIED_GOODBYE, Channel, ConnectionStatistics
from .destination import State
from .verbs import CallBuilder

Service = TypeVar("Service")


class Proxy:
    """Turns names into calls."""

    _caller: Caller
    _call_type: ClassVar[type[CallBuilder]] = CallBuilder
    __iter__ = None  # or Python would iterate by way of __getitem__

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(f"{name!r}: names that start with '_' are not remote methods")
        # Kept, since to come here Python must first raise and catch an AttributeError.
        method = self.__dict__[name] = self[name]
        return method

    def __dir__(self) -> list[str]:
        return dir(type(self))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if not isinstance(name, str):
            raise TypeError(f"a method's name is text, not {name!r}")
        return partial(self._call_type, self._caller, name)

    def __repr__(self) -> str:
        destination = self._caller.destination
        state = destination.state if destination.is_open else "closed"
        return f"<trpc.{type(self).__name__} of {destination.address}, {state}>"


class Client(Proxy):
    """What `connect` gives. Every public name of it is a remote method."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller


class ClientConnection:
    """A client's own state. Get it from `trpc.connection(client)`."""

    def __init__(self, client: Proxy) -> None:
        if not isinstance(channel := client._caller.destination, Channel):
            raise TypeError(f"{channel.address} has many connections; see trpc.members(client)")
        self._client = client
        self._channel = channel

    @property
    def address(self) -> str:
        return self._channel.address

    @property
    def state(self) -> State:
        """Calls wait while "connecting", and fail at once while "lost" or "closed"."""
        return self._channel.state if self._channel.is_open else "closed"

    def statistics(self) -> ConnectionStatistics:
        return self._channel.statistics()

    async def wait_ready(self) -> None:
        """Wait until a server is there, or is there again.

        Until the first connection, it fails as a call would. Later it waits without limit,
        unless the server was a child of ours and has ended.
        """
        runtime = runtime_for_task(self._channel.runtime)
        await runtime.checkpoint()
        await self._channel.wait_ready(runtime)

    async def describe(self, *, stacks: bool = False) -> dict[str, Any]:
        """The server's `methods`, and the `calls` that it is running now, each with its `stack`."""
        description: dict[str, Any] = await self._client["trpc.describe"](stacks=stacks)
        return description

    async def shutdown_server(self) -> None:
        """Ask the server to shut down, if it allows that."""
        await self._client["trpc.shutdown"]()


def connection(client: object) -> ClientConnection:
    """The connection behind a client of either kind."""
    if not isinstance(client, Proxy):
        raise TypeError(f"connection() takes a trpc client, not {type(client).__name__}")
    return ClientConnection(client)


@overload
def connect(
    address: str, service: None = None, **options: Unpack[ConnectOptions]
) -> AbstractAsyncContextManager[Client]: ...
@overload
def connect(
    address: str, service: type[Service], **options: Unpack[ConnectOptions]
) -> AbstractAsyncContextManager[type[Service]]: ...
def connect(
    address: str, service: type | None = None, **options: Unpack[ConnectOptions]
) -> AbstractAsyncContextManager[Any]:
    """A client of the server at `address`, for as long as the `async with` block lasts.

    Entering never waits for the server; calls do. `service` is the class whose methods the server
    offers. The classes that its annotations name can then be sent, and type checkers see its calls.
    """
    if not isinstance(service, type | None):
        raise TypeError("the second argument of connect is a service's class; pass a key as key=")
    settings, parsed = ClientSettings.for_service(service, options), Address.parse(address)
    return client_block(parsed, settings)


def client_block(address: Address, settings: ClientSettings) -> Block[Client]:
    async def run_client(nursery: Nursery, block: Block[Client]) -> None:
        channel = Channel(nursery, address, settings)
        block.started(Client(Caller(channel)), channel.close, channel.on_crash)
        block.exit_error = await channel.finish(block, None)
        await block.wait_unless_hurried(channel.wait_closed, None, HURRIED_GOODBYE)

    return Block(f"client of {address}", run_client)
