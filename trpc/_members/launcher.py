"""Starting one member: as a child process, or by connecting to a server that already runs."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from .._client import Channel, client_block
from .._errors import RPCError
from .._options import ClientSettings
from .._spawn import Heritage, Plan, Spawned
from .._transport import Address
from . import environment

Env = Mapping[str, str] | Callable[[int], Mapping[str, str]] | None


@dataclass(eq=False)
class Child:
    """One life of a member. Its channel `is_gone` once it has ended."""

    channel: Channel
    pid: int | None = None
    #: Has its server stop, with so many seconds for running calls. None if it is not ours.
    drain: Callable[[float], object] | None = None
    #: Set once its block has been left cleanly, if a teardown failed or a one-way call was lost.
    stop_error: Exception | None = None


@dataclass(frozen=True)
class Recipe:
    """What the members of a pool or a group have in common."""

    plan: Plan
    env: Env
    gpus_each: float | None
    are_ranks: bool

    def fix_env(self) -> Callable[[int], Mapping[str, str]]:
        """`env` as a function of a member's index, whose answers no longer change."""
        env = self.env
        if callable(env):
            return cache(lambda index: dict(env(index) or {}))
        shared = dict(env or {})
        return lambda index: shared


class Launcher(ABC):
    #: Whether a member's replacement may start while that member still runs.
    can_overlap = True
    #: Whether the members' processes start and stop with the block.
    owns_members = True
    #: How long the members' one-way calls may take at the end. With None they only have to arrive.
    grace: float | None = None

    @abstractmethod
    def start(self, name: str, index: int, size: int) -> AbstractAsyncContextManager[Child]:
        """The block owns the member, which is one of `size`."""

    def check_room(self, size: int) -> None:  # noqa: B027
        """Raise if there cannot be so many members."""

    def close(self) -> None:  # noqa: B027
        """After the last member has ended."""


class Place(ABC):
    """Somewhere other than this host, such as a `trpc.ray.Cluster`."""

    @abstractmethod
    def _make_launcher(self, recipe: Recipe) -> Launcher: ...


class LocalLauncher(Launcher):
    def __init__(self, recipe: Recipe) -> None:
        address = recipe.plan.address
        if address is not None and (address.scheme != "tcp" or address.port):
            raise ValueError(f"members cannot share {address}; use tcp://HOST:0, or no address")
        if recipe.gpus_each is not None and not isinstance(recipe.gpus_each, int):
            raise ValueError(f"gpus_each must be a whole number, not {recipe.gpus_each!r}")
        self._recipe = replace(recipe, plan=recipe.plan.without_arguments())
        self._instructions = recipe.plan.instructions()
        self.grace = recipe.plan.grace
        self._own_env = recipe.fix_env()
        self._cores = environment.count_cores()
        shared_env = recipe.env if isinstance(recipe.env, Mapping) else {}
        self._gpus = environment.visible_gpus(shared_env) if recipe.gpus_each else []
        self._rendezvous: tuple[str, int] | None = None
        # Two copies of a model may not fit on one GPU.
        self.can_overlap = not (recipe.gpus_each or "CUDA_VISIBLE_DEVICES" in self._own_env(0))

    def check_room(self, size: int) -> None:
        if (needed := size * (self._recipe.gpus_each or 0)) > len(self._gpus):
            raise ValueError(
                f"{size} members with gpus_each={self._recipe.gpus_each} need {needed} GPUs, and "
                f"{len(self._gpus)} are visible"
            )

    @asynccontextmanager
    async def start(self, name: str, index: int, size: int) -> AsyncIterator[Child]:
        heritage = replace(self._heritage, env=self._env_of(index, size))
        spawned = Spawned[Any](self._recipe.plan, self._instructions, name, lambda: heritage)
        child = None
        try:
            async with spawned._block:
                child = Child(spawned._channel, spawned.pid, spawned._drain)
                yield child
        except RPCError as error:
            if child is None:
                raise
            child.stop_error = error

    def close(self) -> None:
        self._instructions = {}  # with the arguments, which may be large
        if self._rendezvous is not None:
            shutil.rmtree(self._rendezvous[0], ignore_errors=True)

    @cached_property
    def _heritage(self) -> Heritage:
        """This process as it was when the first member started, for all later ones too."""
        return Heritage()

    def _env_of(self, index: int, size: int) -> dict[str, str]:
        recipe = self._recipe
        env = environment.share_of_cores(self._cores, size) | dict(self._heritage.env)
        if recipe.are_ranks:
            env = {name: value for name, value in env.items() if not environment.is_torchruns(name)}
            env = environment.loopback_only() | env
            if self._rendezvous is None:
                folder = tempfile.mkdtemp(prefix="trpc-group-")  # only its owner can open it
                self._rendezvous = folder, environment.free_port("127.0.0.1")
            folder, port = self._rendezvous
            hosts = ["127.0.0.1"] * size
            env |= environment.rank_variables(index, hosts, port, f"file://{folder}/store")
        env |= self._own_env(index)
        if recipe.gpus_each is not None:
            count = int(recipe.gpus_each)
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus[index * count : (index + 1) * count])
        return env


class Connector(Launcher):
    """For servers that are already running."""

    owns_members = False

    def __init__(self, settings: ClientSettings) -> None:
        self._settings = settings
        #: By the members' names. The name of any other member is its address.
        self.addresses: dict[str, Address] = {}

    @asynccontextmanager
    async def start(self, name: str, index: int, size: int) -> AsyncIterator[Child]:
        address, child = self.addresses.get(name) or Address.parse(name), None
        try:
            async with client_block(address, self._settings) as client:
                assert isinstance(client._caller.destination, Channel)
                child = await self._take_over(name, index, client._caller.destination)
                yield child
        except RPCError as error:
            if child is None:
                raise
            child.stop_error = error

    async def _take_over(self, name: str, index: int, channel: Channel) -> Child:
        """The member has started once this returns."""
        return Child(channel)
