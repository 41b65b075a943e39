"""`connect`, and `connection`, the view behind the client that it gives."""

from typing import Any, TypeVar, Unpack, overload

from ._blocking.client_block import ClientBlock
from ._blocking.operation import operation
from ._client import Channel, Client, ConnectionStatistics, Proxy, run_client
from ._client.destination import State
from ._options import ClientSettings, ConnectOptions
from ._runtime import Block, Nursery, Runtime, runtime_for_task
from ._transport import Address

Service = TypeVar("Service")


class ClientConnection:
    """A client's own state. Get it from `trpc.connection(client)`."""

    def __init__(self, client: Proxy) -> None:
        if not isinstance(channel := client._caller.destination, Channel):
            raise TypeError(
                f"{channel.address} has many connections; take one with "
                "trpc.connection(trpc.members(client)[0].client)"
            )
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

    @operation
    async def wait_ready(self) -> None:
        """Wait until a server is there, or is there again.

        Until the first connection, it fails as a call would. Later it waits without limit,
        unless the server was a child of ours and has ended.
        """
        runtime = runtime_for_task(self._channel.runtime)
        await runtime.checkpoint()
        await self._channel.wait_ready(runtime)

    @operation
    async def describe(self, *, stacks: bool = False) -> dict[str, Any]:
        """The server's `methods`, and the `calls` that it is running now, each with its `stack`."""
        description: dict[str, Any] = await self._client["trpc.describe"](stacks=stacks)
        return description

    @operation
    async def shutdown_server(self) -> None:
        """Ask the server to shut down, if it allows that."""
        await self._client["trpc.shutdown"]()

    def _get_runtime(self) -> Runtime:
        return self._channel.runtime


def connection(client: object) -> ClientConnection:
    """The connection behind a client of either kind."""
    if not isinstance(client, Proxy):
        raise TypeError(f"connection() takes a trpc client, not {type(client).__name__}")
    return ClientConnection(client)


class _Connect(ClientBlock[Any]):
    def __init__(self, address: Address, settings: ClientSettings) -> None:
        super().__init__(str(address))
        self._address = address
        self._settings = settings

    async def _run(self, nursery: Nursery, block: Block[Client]) -> None:
        await run_client(self._address, self._settings, nursery, block)


@overload
def connect(
    address: str, service: None = None, **options: Unpack[ConnectOptions]
) -> ClientBlock[Client]: ...
@overload
def connect(
    address: str, service: type[Service], **options: Unpack[ConnectOptions]
) -> ClientBlock[type[Service]]: ...
def connect(
    address: str, service: type | None = None, **options: Unpack[ConnectOptions]
) -> ClientBlock[Any]:
    """A client of the server at `address`, for as long as the block lasts.

    `async with` gives an async client, and `with` an RPCClient.

    Entering never waits for the server; calls do. `service` is the class whose methods the server
    offers. The classes that its annotations name can then be sent, and type checkers see its calls.
    """
    if not isinstance(service, type | None):
        raise TypeError("the second argument of connect is a service's class; pass a key as key=")
    settings, parsed = ClientSettings.for_service(service, options), Address.parse(address)
    return _Connect(parsed, settings)
