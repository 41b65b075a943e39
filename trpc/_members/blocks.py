"""`pool`, `group` and `members`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, overload

from .._blocking import RPCClient
from .._blocking.client_block import BorrowedClient, ClientBlock
from .._client import Caller, Client, Proxy
from .._limits import check_count, check_seconds
from .._options import ClientSettings
from .._runtime import Backend, Block, Nursery
from .._spawn import make_plan
from .._transport import Address
from .group import Group
from .launcher import Connector, Env, Launcher, LocalLauncher, Place, Recipe
from .member import Supervisor
from .pool import Pool
from .view import Members

AsyncClient = TypeVar("AsyncClient")
Service = TypeVar("Service")
Factory = Callable[..., Any] | str


class MembersBlock(ClientBlock[AsyncClient]):
    """`async with` gives the async client of a pool or a group, and `with` an RPCClient."""

    def __init__(self, name: str, make_owner: Callable[[Nursery], Supervisor]) -> None:
        super().__init__(name)
        self._make_owner = make_owner

    def __enter__(self) -> RPCClient:
        client = super().__enter__()
        self._owner.make_client = partial(BorrowedClient, client._finishers)
        return client

    async def _run(self, nursery: Nursery, block: Block[Client]) -> None:
        owner = self._owner = self._make_owner(nursery)
        try:
            await owner.start()
            block.started(Client(Caller(owner)), owner.close, owner.on_crash)
            await owner.changed.wait_for(lambda: owner.state == "closed", nursery.runtime)
            await block.wait_unless_hurried(owner.wait_stopped, None, 0)
        finally:
            nursery.cancel()
            try:
                await nursery.runtime.shielded(owner.wait_stopped)
            finally:
                owner.launcher.close()


@overload
def pool(
    factory: Factory | Sequence[str],
    size: int | None = None,
    *,
    restart: bool = ...,
    idempotent: Collection[str] = ...,
    args: Iterable[Any] = ...,
    kwargs: Mapping[str, Any] | None = ...,
    env: Env = ...,
    gpus_each: float | None = ...,
    place: Place | None = ...,
    name: str | None = ...,
    backend: Backend = ...,
    service: None = None,
    **options: Any,
) -> MembersBlock[Client]: ...
@overload
def pool(
    factory: Factory | Sequence[str],
    size: int | None = None,
    *,
    restart: bool = ...,
    idempotent: Collection[str] = ...,
    args: Iterable[Any] = ...,
    kwargs: Mapping[str, Any] | None = ...,
    env: Env = ...,
    gpus_each: float | None = ...,
    place: Place | None = ...,
    name: str | None = ...,
    backend: Backend = ...,
    service: type[Service],
    **options: Any,
) -> MembersBlock[type[Service]]: ...
def pool(
    factory: Factory | Sequence[str],
    size: int | None = None,
    *,
    restart: bool = True,
    idempotent: Collection[str] = (),
    name: str | None = None,
    **options: Any,
) -> MembersBlock[Any]:
    """`size` replicas of a service, in processes that the block owns. A call runs on one of them.

    A member that dies is restarted, unless `restart` is false. Its calls move to another member if
    they had not run, or if their method is named in `idempotent`.

    `gpus_each` shares out the GPUs, `env` may be a function of a member's index, and `place` puts
    the members on a cluster. The other arguments are `spawn`'s.

    Given a list of addresses, it balances over those servers, owns none of them, and takes the
    options of `connect`.
    """
    if isinstance(idempotent, str) or not all(isinstance(method, str) for method in idempotent):
        raise TypeError(f"idempotent takes a list of names of methods, not {idempotent!r}")
    addresses: list[str] = []
    if callable(factory) or isinstance(factory, str):
        if isinstance(factory, str) and "://" in factory:
            raise TypeError(f"give a pool its addresses as a list, as in [{factory!r}]")
        if size is None:
            raise TypeError("a pool needs a size: how many members to start")
        name = name or _short_name(factory)
        launcher, settings = _prepare(factory, size, are_ranks=False, **options)
    else:
        if size is not None:
            raise TypeError("a pool of addresses takes no size")
        addresses = list(dict.fromkeys(str(Address.parse(address)) for address in factory))
        name = name or "servers"
        settings = ClientSettings.for_service(options.pop("service", None), options)
        launcher = Connector(settings)
    make_pool = partial(
        Pool,
        settings=settings,
        launcher=launcher,
        service=name,
        size=size or 0,
        restart=restart,
        idempotent=frozenset(idempotent),
        addresses=addresses,
    )
    return MembersBlock(f"pool of {name}", make_pool)


@overload
def group(
    factory: Factory,
    size: int,
    *,
    straggler_timeout: float = ...,
    args: Iterable[Any] = ...,
    kwargs: Mapping[str, Any] | None = ...,
    env: Env = ...,
    gpus_each: float | None = ...,
    place: Place | None = ...,
    name: str | None = ...,
    backend: Backend = ...,
    service: None = None,
    **options: Any,
) -> MembersBlock[Client]: ...
@overload
def group(
    factory: Factory,
    size: int,
    *,
    straggler_timeout: float = ...,
    args: Iterable[Any] = ...,
    kwargs: Mapping[str, Any] | None = ...,
    env: Env = ...,
    gpus_each: float | None = ...,
    place: Place | None = ...,
    name: str | None = ...,
    backend: Backend = ...,
    service: type[Service],
    **options: Any,
) -> MembersBlock[type[Service]]: ...
def group(
    factory: Factory,
    size: int,
    *,
    straggler_timeout: float = 5.0,
    name: str | None = None,
    **options: Any,
) -> MembersBlock[Any]:
    """`size` ranks of a service, in processes that the block owns. A call runs on all of them.

    It gives a list, in rank order. An argument `trpc.each(values)` gives each rank its own value.
    All ranks are stopped if one dies, or if one has failed or been cancelled and the others do not
    finish that call within `straggler_timeout` seconds.

    Each rank's environment has what `torch.distributed` needs, and `one_thread` is on. The other
    arguments are `pool`'s and `spawn`'s.
    """
    check_seconds("straggler_timeout", straggler_timeout)
    name = name or _short_name(factory)
    options.setdefault("one_thread", True)
    launcher, settings = _prepare(factory, size, are_ranks=True, **options)
    make_group = partial(
        Group,
        settings=settings,
        launcher=launcher,
        service=name,
        size=size,
        straggler_timeout=straggler_timeout,
    )
    return MembersBlock(f"group of {name}", make_group)


def members(client: object) -> Members:
    """The members behind the client of a pool or a group."""
    owner = client._caller.channel if isinstance(client, Proxy) else None
    if not isinstance(owner, Supervisor):
        raise TypeError(f"members() takes the client of a pool or a group, not {client!r}")
    return Members(owner, client)


def _short_name(factory: Factory) -> str:
    return factory if isinstance(factory, str) else getattr(factory, "__name__", repr(factory))


def _prepare(
    factory: Factory,
    size: int,
    *,
    are_ranks: bool,
    env: Env = None,
    gpus_each: float | None = None,
    place: Place | None = None,
    forward_logs: bool = True,
    **options: Any,
) -> tuple[Launcher, ClientSettings]:
    check_count("size", size)
    if not isinstance(place, Place | None):
        raise TypeError(f"place takes a trpc.ray.Cluster, not {place!r}")
    if gpus_each is not None and not (isinstance(gpus_each, int | float) and gpus_each >= 0):
        raise ValueError(f"gpus_each must be a number, 0 or more, not {gpus_each!r}")
    plan = make_plan(factory, forward_logs=forward_logs, **options)
    recipe = Recipe(plan, env, gpus_each, are_ranks)
    launcher = LocalLauncher(recipe) if place is None else place._make_launcher(recipe)
    launcher.check_room(size)
    return launcher, plan.client
