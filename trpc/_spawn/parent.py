"""Starting a child, and seeing it to its end."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar, cast, overload

from .._blocking import RPCClient
from .._client import Caller, Channel, Client
from .._errors import RPCConnectionLost
from .._failures import to_error
from .._limits import check_seconds
from .._options import ClientSettings, ServerSettings, check_names
from .._protocol import Code, Failure
from .._runtime import Backend, Block, Nursery, Runtime, check_backend
from .._transport import Address
from .._transport.address import unique_unix_address
from .._transport.binding import remove_if_stale
from . import control, names
from .process import ChildProcess

logger = logging.getLogger("trpc")

AsyncClient = TypeVar("AsyncClient")
Service = TypeVar("Service")

# How long a child may take to stop when its owner is in a hurry, as after Ctrl-C.
_HURRIED_EXIT = 0.5
# How long a service may take to tidy up and exit, once its server has closed.
_TIDY_EXIT = 5.0
# A dying process closes its sockets a moment before its status can be read.
_STATUS_LAG = 0.5


class Spawned(Generic[AsyncClient]):
    """`async with` gives the child's async client, and `with` an RPCClient."""

    _client: RPCClient

    def __init__(
        self,
        plan: dict[str, Any],
        name: str,
        env: Mapping[str, str],
        server: ServerSettings,
        client: ClientSettings,
    ) -> None:
        self._address = Address.parse(plan["address"])
        self._plan = control.frame(plan)
        self._name = name
        self._env = env
        self._settings = client
        self._longest_exit = server.thread_timeout + server.close_timeout + _TIDY_EXIT
        self._process: ChildProcess | None = None
        self._block = Block[Client](f"client of {name}", self._run)
        self._is_used = False

    @property
    def pid(self) -> int:
        """The child's process id."""
        if self._process is None:
            raise RuntimeError("there is no child until the block is entered")
        return self._process.pid

    async def __aenter__(self) -> AsyncClient:
        return cast(AsyncClient, await self._use().__aenter__())

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        await self._block.__aexit__(*exc_info)
        return None

    def __enter__(self) -> RPCClient:
        self._client = RPCClient.__new__(RPCClient)
        return self._client._open(self._use())

    def __exit__(self, exc_type: type[BaseException] | None, *exc_info: object) -> None:
        self._client._close(hurry=exc_type is not None)

    def _use(self) -> Block[Client]:
        if self._is_used:
            raise RuntimeError("a spawn can be entered only once; call spawn again")
        self._is_used = True
        return self._block

    async def _run(self, nursery: Nursery, block: Block[Client]) -> None:
        process = self._process = ChildProcess(nursery, self._env)
        try:
            address = Address.parse(await self._wait_until_ready(nursery.runtime, process))
            channel = Channel(nursery, address, self._settings, partial(self._ask_if_dead, process))
            block.started(Client(Caller(channel)), channel.close, channel.on_crash)
            await channel.changed.wait_for(lambda: channel.state == "closed", nursery.runtime)
            await self._stop(block, channel, process)
        finally:
            try:
                await process.aclose()
            finally:
                if self._address.has_file:
                    with suppress(OSError):  # it is not the child's, and stays
                        remove_if_stale(self._address.place)

    async def _wait_until_ready(self, runtime: Runtime, process: ChildProcess) -> str:
        try:
            await control.send(runtime, process.control, self._plan)
            report, *details = await control.receive(runtime, process.control)
        except ConnectionError:
            await process.wait()
            death = f"{self._name} {process.describe_end()} while it started"
            raise RPCConnectionLost(death, ChildProcessError(death), may_have_run=False) from None
        if report == "ready":
            return str(details[0])
        _, message, trace, cause = details
        raise to_error(
            Failure(Code.RAISED, f"{self._name} failed to start: {message}", trace, cause)
        )

    async def _ask_if_dead(self, process: ChildProcess) -> str | None:
        has_ended = await process.wait(_STATUS_LAG)
        return f"{self._name} {process.describe_end()}" if has_ended else None

    async def _stop(self, block: Block[Client], channel: Channel, process: ChildProcess) -> None:
        """Let the client close and the child exit. Each gets less time in a hurried block."""
        await block.wait_unless_hurried(channel.wait_closed, None, _HURRIED_EXIT / 2)
        process.ask_to_stop()
        await block.wait_unless_hurried(process.wait, self._longest_exit, _HURRIED_EXIT)
        if process.status is None and not block.is_hurried:
            logger.warning(
                "%s did not exit within %g s; killing it", self._name, self._longest_exit
            )


@overload
def spawn(
    factory: Callable[..., Any] | str,
    *,
    args: Iterable[Any] = ...,
    kwargs: Mapping[str, Any] | None = ...,
    env: Mapping[str, str] | None = ...,
    address: str | None = ...,
    name: str | None = ...,
    backend: Backend = ...,
    grace: float = ...,
    service: None = None,
    child_options: Mapping[str, Any] | None = ...,
    **options: Any,
) -> Spawned[Client]: ...
@overload
def spawn(
    factory: Callable[..., Any] | str,
    *,
    args: Iterable[Any] = ...,
    kwargs: Mapping[str, Any] | None = ...,
    env: Mapping[str, str] | None = ...,
    address: str | None = ...,
    name: str | None = ...,
    backend: Backend = ...,
    grace: float = ...,
    service: type[Service],
    child_options: Mapping[str, Any] | None = ...,
    **options: Any,
) -> Spawned[type[Service]]: ...
def spawn(
    factory: Callable[..., Any] | str,
    *,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    env: Mapping[str, str] | None = None,
    address: str | None = None,
    name: str | None = None,
    backend: Backend = "asyncio",
    grace: float = 30.0,
    service: type | None = None,
    child_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Spawned[Any]:
    """Serve what `factory(*args, **kwargs)` returns, in a child process that the block owns.

    If that is an async context manager, the child enters it and serves what it gives. `env` adds
    to the environment, `name` is what errors call the child, and `grace` is how long it drains
    on SIGTERM. `service` is as in `connect`, and by default the factory's class.

    `options` are those of `serve` and `connect`; `middleware` and `tensor_device` are for this
    side only. `child_options` are for the child's `serve` alone. Its middleware travels by name,
    and a class among it is made with no arguments.
    """
    if names.is_importing_main:
        raise RuntimeError(
            "the main script called spawn while a child was importing it; put the call under "
            '`if __name__ == "__main__":`'
        )
    check_backend(backend)
    check_seconds("grace", grace)
    check_names(options, ServerSettings.names() | ClientSettings.names())
    client_options = ClientSettings.pick(options)
    server_options = ServerSettings.pick(options | {"middleware": (), "tensor_device": None})
    server_options |= child_options or {}
    middleware = [names.name_of(entry) for entry in server_options.pop("middleware")]
    if server_options["tensor_device"] is not None:
        server_options["tensor_device"] = str(server_options["tensor_device"])
    parsed = Address.parse(unique_unix_address() if address is None else address)
    if parsed.scheme in ("inproc", "memory"):
        raise ValueError(f"{parsed} cannot reach another process; use unix://, ipc:// or tcp://")
    factory_name = names.name_of(factory)
    arguments: dict[int | str, Any] = dict(enumerate(args))
    positional = len(arguments)
    arguments |= (kwargs or {}).items()
    code = {
        place: names.name_of(value) for place, value in arguments.items() if names.is_code(value)
    }
    data = {place: value for place, value in arguments.items() if place not in code}
    plan = {
        "factory": factory_name,
        "code": code,
        "arguments": control.pack(data, f"the arguments of {factory_name}"),
        "positional": positional,
        "main": names.main_script(),
        "argv": list(sys.argv),
        "address": str(parsed),
        "options": {"allow_remote_shutdown": True} | server_options,
        "middleware": middleware,
        "backend": backend,
        "grace": grace,
    }
    return Spawned(
        plan,
        name or f"the child process of {factory_name}",
        dict(env or {}),
        ServerSettings.parse(server_options),
        ClientSettings.for_service(service or factory, client_options),
    )
