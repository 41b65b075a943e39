"""A block that gives a client of either kind, as `connect`, `spawn`, `pool` and `group` do."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar, cast, overload

from .._client import Client, Destination
from .._runtime import Block, Nursery, ThreadPool, is_clean_exit, protected
from .client import BlockingCaller, RPCClient

AsyncClient = TypeVar("AsyncClient")


class ClientBlock(ABC, Generic[AsyncClient]):
    """`async with` gives an async client, and `with` an RPCClient."""

    _client: RPCClient
    #: The threads for the callbacks of futures, if the block is entered by `with`.
    _finishers: ThreadPool | None = None

    def __init__(self, name: str) -> None:
        self._block = Block[Client](f"client of {name}", self._run)

    @protected
    async def __aenter__(self) -> AsyncClient:
        return cast(AsyncClient, await self._block.__aenter__())

    @protected
    async def __aexit__(self, exc_type: type[BaseException] | None, *exc_info: Any) -> bool | None:
        await self._block.__aexit__(exc_type, *exc_info)
        return None

    @overload
    def __enter__(self: "ClientBlock[Client]") -> RPCClient: ...
    @overload
    def __enter__(self) -> AsyncClient: ...
    def __enter__(self) -> Any:
        self._finishers = ThreadPool("future", 4)
        self._client = RPCClient.__new__(RPCClient)._open(self._block, self._finishers)
        return self._client

    def __exit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        self._client._close(hurry=not is_clean_exit(error))

    @abstractmethod
    async def _run(self, nursery: Nursery, block: Block[Client]) -> None: ...


class BorrowedClient(RPCClient):
    """A blocking client of a channel that belongs to another block, whose threads it shares."""

    def __init__(self, finishers: ThreadPool, destination: Destination) -> None:
        self._caller = BlockingCaller(destination, finishers)

    def _close(self, *, hurry: bool) -> None:
        """Nothing: the channel closes with its own block."""
