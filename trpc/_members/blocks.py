"""`pool`, `group` and `members`."""

import inspect
import math
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from .._blocking.client_block import BorrowedClient, ClientBlock
from .._client import Caller, Channel, Client, Proxy
from .._limits import check_count, check_seconds
from .._options import ClientSettings
from .._runtime import Block, Nursery, interruptible, portable_context, run_in_thread
from .._spawn import ChildOptions, make_plan
from .._spawn.reports import first_of
from .._transport import Address, check_settings
from .group import Group, GroupByAddress, RankConnector
from .keeper import Policy
from .launcher import Connector, Env, Launcher, LocalLauncher, Place, Recipe
from .pool import Pool
from .resolving import ResolvingPool
from .supervisor import Supervisor, async_client
from .view import Members

AsyncClient = TypeVar("AsyncClient")
Service = TypeVar("Service")
Factory = Callable[..., Any] | str


MakeClient = Callable[[Channel], Any]


class _MembersOptions(ChildOptions, total=False):
    env: Env
    gpus_each: float | None
    place: Place | None
    name: str | None


class PoolOptions(_MembersOptions, total=False):
    restart: bool
    idempotent: Collection[str]
    max_per_member: int | None
    stuck_timeout: float
    on_start: Callable[[Any], object] | None
    resolve_every: float | None


class GroupOptions(_MembersOptions, total=False):
    straggler_timeout: float


class MembersBlock(ClientBlock[AsyncClient]):
    """`async with` gives the async client of a pool or a group, and `with` an RPCClient."""

    def __init__(self, name: str, make_owner: Callable[[Nursery, MakeClient], Supervisor]) -> None:
        super().__init__(name)
        self._make_owner = make_owner

    async def _run(self, nursery: Nursery, block: Block[Client]) -> None:
        finishers = self._finishers
        make_client = async_client if finishers is None else partial(BorrowedClient, finishers)
        owner = self._make_owner(nursery, make_client)
        try:
            await owner.start()
            block.started(Client(Caller(owner)), owner.close, owner.on_crash)
            dropped = await owner.finish(block, owner.launcher.grace)
            await block.wait_unless_hurried(owner.wait_stopped, None, 0)
            block.exit_error = first_of(*owner.stop_errors, dropped)
        finally:
            owner.abort()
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
    service: None = None,
    **options: Unpack[PoolOptions],
) -> MembersBlock[Client]: ...
@overload
def pool(
    factory: Factory | Sequence[str],
    size: int | None = None,
    *,
    service: type[Service],
    **options: Unpack[PoolOptions],
) -> MembersBlock[type[Service]]: ...
def pool(
    factory: Factory | Sequence[str],
    size: int | None = None,
    *,
    service: type | None = None,
    **options: Unpack[PoolOptions],
) -> MembersBlock[Any]:
    """`size` replicas of a service, in processes that the block owns. A call runs on one of them.

    A call waits in the pool until a member can start it, and a member runs at most `max_per_member`
    calls. One that dies is restarted, unless `restart` is false. Its calls move to another member
    if they had not run, or if their method is named in `idempotent`. One whose threads have all
    been held by cancelled calls for `stuck_timeout` seconds is replaced. `on_start` is given the
    client of each new member, which gets no calls until that has succeeded.

    `gpus_each` shares out the GPUs, `env` may be a function of a member's index, and `place` puts
    the members on a cluster. The other arguments are `spawn`'s.

    Given a list of addresses, it balances over those servers, owns none of them, and takes the
    options of `connect`. With `resolve_every`, a host's name stands for all of its addresses, and
    is looked up again after that many seconds.
    """
    name, restart = options.pop("name", None), options.pop("restart", True)
    idempotent, on_start = options.pop("idempotent", ()), options.pop("on_start", None)
    check_seconds("stuck_timeout", stuck_timeout := options.pop("stuck_timeout", 60.0))
    if (max_per_member := options.pop("max_per_member", None)) is not None:
        check_count("max_per_member", max_per_member)
    if on_start is not None and not callable(on_start):
        raise TypeError(f"on_start takes a function of a member's client, not {on_start!r}")
    if isinstance(idempotent, str) or not all(isinstance(method, str) for method in idempotent):
        raise TypeError(f"idempotent takes a list of names of methods, not {idempotent!r}")
    if (resolve_every := options.pop("resolve_every", None)) is not None:
        check_seconds("resolve_every", resolve_every)
        if not resolve_every:
            raise ValueError("resolve_every must be above 0")
    addresses: list[str] = []
    if callable(factory) or isinstance(factory, str):
        if isinstance(factory, str) and "://" in factory:
            raise TypeError(f"give a pool its addresses as a list, as in [{factory!r}]")
        if size is None:
            raise TypeError("a pool needs a size: how many members to start")
        if resolve_every is not None:
            raise TypeError("resolve_every is for a pool of addresses")
        name = name or _short_name(factory)
        launcher, settings = _prepare(factory, size, are_ranks=False, service=service, **options)
    else:
        if size is not None:
            raise TypeError("a pool of addresses takes no size")
        addresses = list(dict.fromkeys(str(Address.parse(address)) for address in factory))
        name = name or "servers"
        settings = ClientSettings.for_service(service, options)
        for address in addresses:
            check_settings(Address.parse(address), settings.transport, is_server=False)
        launcher = Connector(settings)

    def make_pool(nursery: Nursery, make_client: MakeClient) -> Pool:
        prepare = None if on_start is None else partial(_run_on_start, on_start, make_client)
        make: Callable[..., Pool] = Pool
        if resolve_every is not None:
            make = partial(ResolvingPool, resolve_every=resolve_every)
        return make(
            nursery,
            make_client,
            settings=settings,
            launcher=launcher,
            policy=Policy(restart, stuck_timeout, prepare),
            service=name,
            size=size or 0,
            idempotent=frozenset(idempotent),
            max_per_member=max_per_member or math.inf,
            addresses=addresses,
        )

    return MembersBlock(f"pool of {name}", make_pool)


@interruptible
async def _run_on_start(
    on_start: Callable[[Any], object], make_client: MakeClient, channel: Channel
) -> None:
    if make_client is async_client or inspect.iscoroutinefunction(on_start):
        outcome = on_start(async_client(channel))
        if not isinstance(outcome, Awaitable):
            raise TypeError("on_start must be an async function, unless `with` enters the pool")
        await outcome
        return
    call = partial(portable_context().run, on_start, make_client(channel))
    if isinstance(await run_in_thread(channel.runtime, "on_start", call), Awaitable):
        raise TypeError("on_start returned a call that was never sent; give it .remote()")


@overload
def group(
    factory: Factory, size: int, *, service: None = None, **options: Unpack[GroupOptions]
) -> MembersBlock[Client]: ...
@overload
def group(
    factory: Factory, size: int, *, service: type[Service], **options: Unpack[GroupOptions]
) -> MembersBlock[type[Service]]: ...
@overload
def group(
    factory: Sequence[str], *, service: None = None, **options: Unpack[GroupOptions]
) -> MembersBlock[Client]: ...
@overload
def group(
    factory: Sequence[str], *, service: type[Service], **options: Unpack[GroupOptions]
) -> MembersBlock[type[Service]]: ...
def group(
    factory: Factory | Sequence[str],
    size: int | None = None,
    *,
    service: type | None = None,
    **options: Unpack[GroupOptions],
) -> MembersBlock[Any]:
    """`size` ranks of a service, in processes that the block owns. A call runs on all of them.

    It gives a list, in rank order. An argument `trpc.each(values)` gives each rank its own value.
    All ranks are stopped if one dies, or if one has failed or been cancelled and the others do not
    finish that call within `straggler_timeout` seconds.

    Each rank's environment has what `torch.distributed` needs, and `one_thread` is on. The other
    arguments are `pool`'s and `spawn`'s.

    Given a list of addresses, those servers are the ranks, and it only ever hangs up on them.
    Entering waits for each for `connect_timeout`. It takes `grace`, and the options of `connect`.
    """
    check_seconds("straggler_timeout", straggler_timeout := options.pop("straggler_timeout", 5.0))
    if not (callable(factory) or isinstance(factory, str)):
        if size is not None:
            raise TypeError("a group of addresses takes no size")
        return _group_by_address(factory, service, straggler_timeout, **options)
    if isinstance(factory, str) and "://" in factory:
        raise TypeError(f"give a group its addresses as a list, as in [{factory!r}]")
    if size is None:
        raise TypeError("a group needs a size: how many ranks to start")
    name = options.pop("name", None) or _short_name(factory)
    options.setdefault("one_thread", True)
    launcher, settings = _prepare(factory, size, are_ranks=True, service=service, **options)
    make_group = partial(
        Group,
        settings=settings,
        launcher=launcher,
        service=name,
        size=size,
        straggler_timeout=straggler_timeout,
    )
    return MembersBlock(f"group of {name}", make_group)


def _group_by_address(
    texts: Sequence[str], service: type | None, straggler_timeout: float, /, **options: Any
) -> MembersBlock[Any]:
    if not isinstance(texts, Sequence):
        raise TypeError(f"a group takes a factory, or a list of addresses in rank order: {texts!r}")
    addresses = [Address.parse(text) for text in texts]
    if not addresses:
        raise ValueError("a group needs at least one address")
    check_seconds("grace", grace := options.pop("grace", 30.0))
    name = options.pop("name", None) or "servers"
    settings = ClientSettings.for_service(service, options)
    make_group = partial(
        GroupByAddress,
        settings=settings,
        launcher=RankConnector(settings, addresses, grace),
        service=name,
        straggler_timeout=straggler_timeout,
    )
    return MembersBlock(f"group of {name}", make_group)


def members(client: object) -> Members:
    """The members behind the client of a pool or a group."""
    owner = client._caller.destination if isinstance(client, Proxy) else None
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
    **options: Any,
) -> tuple[Launcher, ClientSettings]:
    env, gpus_each, place = (options.pop(name, None) for name in ("env", "gpus_each", "place"))
    check_count("size", size)
    if not isinstance(place, Place | None):
        raise TypeError(f"place takes a trpc.ray.Cluster, not {place!r}")
    if gpus_each is not None and not (isinstance(gpus_each, int | float) and gpus_each >= 0):
        raise ValueError(f"gpus_each must be a number, 0 or more, not {gpus_each!r}")
    plan = make_plan(factory, **{"forward_logs": True, **options})
    recipe = Recipe(plan, env, gpus_each, are_ranks)
    launcher = LocalLauncher(recipe) if place is None else place._make_launcher(recipe)
    launcher.check_room(size)
    return launcher, plan.client
