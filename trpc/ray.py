"""The members of a pool or a group, on a Ray cluster. It needs the extra `ray`.

Each life of a member is one actor, so Ray places every member and every replacement. The actor runs
a trpc server on a thread. Ray carries only what a child's control socket would: the plan, the
reports, and the order to stop. Calls go straight to the server, with a key.
"""

import logging
import os
import queue
import secrets
import traceback
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

try:
    import ray
    from ray.exceptions import ActorDiedError, RayActorError, RayError
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "trpc.ray needs ray; install trpc with its extra `ray`", name=error.name
    ) from error

import anyio

from ._client import Channel
from ._errors import RPCConnectionLost
from ._limits import check_seconds
from ._members import environment
from ._members.launcher import Child, Launcher, Place, Recipe
from ._program import serve_until_stopped
from ._runtime import Condition, Task, current_runtime, run_in_thread, run_loop, start_thread
from ._server import Server
from ._spawn import logs, names, reports
from ._spawn.reports import Reports
from ._transport import Address, Key

__all__ = ["Cluster"]

logger = logging.getLogger("trpc")

_MOST_UNREAD_REPORTS = 1024
_REMOVAL_SECONDS = 10.0
# How long the last replies of an actor that has ended may take to arrive.
_LAST_REPLIES = 0.5


class Cluster(Place):
    """For `place=`: the Ray cluster that this process has joined with `ray.init`.

    `actor_options` are Ray's, such as `num_gpus` and `resources`. A member for which Ray finds no
    room within `placement_timeout` seconds fails to start.
    """

    def __init__(self, *, placement_timeout: float = 300.0, **actor_options: Any) -> None:
        check_seconds("placement_timeout", placement_timeout)
        if refused := actor_options.keys() & {
            "max_restarts",
            "max_concurrency",
            "lifetime",
            "name",
        }:
            raise TypeError(
                f"Cluster takes no {min(refused)}: the block owns and replaces its actors"
            )
        self._placement_timeout = placement_timeout
        self._actor_options = actor_options

    def _make_launcher(self, recipe: Recipe) -> Launcher:
        if not ray.is_initialized():
            raise RuntimeError(
                'not connected to a Ray cluster: call ray.init(address="auto") first'
            )
        if recipe.plan.address is not None:
            raise ValueError("members on Ray listen on their nodes' addresses; give no address")
        options = {"num_cpus": 1, "scheduling_strategy": "SPREAD"} | self._actor_options
        if recipe.gpus_each is not None:
            options["num_gpus"] = recipe.gpus_each
        return _RayLauncher(recipe, options, self._placement_timeout)


class _Actor:
    """Its methods run on Ray's threads."""

    def __init__(self) -> None:
        self._reports: queue.Queue[list[Any]] = queue.Queue(_MOST_UNREAD_REPORTS)
        self._server: Server | None = None
        self._host: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]

    def locate(self) -> tuple[str, int, int]:
        return self._host, environment.free_port(self._host), os.getpid()

    def set_environment(
        self, env: Mapping[str, str], is_rank: bool, log_levels: dict[str, int] | None
    ) -> None:
        """Apart from `start`, since Ray imports that one's modules before it calls it."""
        if is_rank:  # Ray itself may have been started under torchrun
            for name in list(filter(environment.is_torchruns, os.environ)):
                del os.environ[name]
        os.environ.update(env)
        if log_levels is not None:
            logs.forward(log_levels, lambda fields: self._reports.put(["log", fields]))

    def start(self, service: tuple[Any, Any, Any], how: dict[str, Any]) -> None:
        start_thread("server", partial(self._serve, *service, **how))

    def next_reports(self) -> list[list[Any]]:
        return [self._reports.get() for _ in range(max(self._reports.qsize(), 1))]

    def drain(self, grace: float) -> None:
        assert self._server is not None
        self._server.shutdown_nowait(grace)

    def _serve(
        self, factory: Any, args: Any, kwargs: Any, *, backend: Any, options: Any, one_thread: bool
    ) -> None:
        async def report_ready(server: Server) -> None:
            self._server = server
            self._reports.put(reports.ready(server))

        def report_closed(server: Server) -> None:
            self._reports.put(reports.closed(server))

        try:
            factory = names.resolve(factory) if isinstance(factory, str) else factory
            options["middleware"] = list(map(names.resolve_middleware, options["middleware"]))
            address = str(Address("tcp", self._host))
            arguments = partial(factory, *args, **kwargs), address, options, None, report_ready
            serving = partial(
                serve_until_stopped, *arguments, one_thread=one_thread, on_closed=report_closed
            )
            run_loop(backend, serving)
        except BaseException as error:
            if self._server is not None:  # the owner's block may raise it much later, or never
                traceback.print_exception(error)
            self._reports.put(reports.failed(error, self._server))
        else:
            self._reports.put(reports.ended())


class _RayLauncher(Launcher):
    # A replacement may need the very resources that the old member holds.
    can_overlap = False

    def __init__(self, recipe: Recipe, options: dict[str, Any], placement_timeout: float) -> None:
        plan = recipe.plan
        key = plan.server_options.get("key") or secrets.token_bytes(32)
        self._plan = replace(
            plan.without_arguments(),
            server_options=plan.server_options | {"key": key},
            client=plan.client if plan.client.key else replace(plan.client, key=Key(key)),
        )
        # Copied now, so that a replacement starts as the first members did.
        self._service: Any = ray.put((plan.factory, plan.args, plan.kwargs))
        self._log_levels = logs.levels() if plan.forward_logs else None
        self.grace = plan.grace
        self._own_env = recipe.fix_env()
        self._are_ranks = recipe.are_ranks
        self._options = options
        self._placement_timeout = placement_timeout
        # One thread waits for reports, and one is free for the rest.
        self._actor_class: Any = ray.remote(_Actor).options(**options, max_concurrency=2)
        self._places: dict[int, tuple[str, int]] = {}
        self._placed = Condition()

    @asynccontextmanager
    async def start(self, name: str, index: int, size: int) -> AsyncIterator[Child]:
        runtime, plan = current_runtime(), self._plan
        actor, deadline = self._actor_class.remote(), anyio.current_time() + self._placement_timeout
        try:
            try:
                try:
                    host, port, pid = await self._wait_placed(actor, name, deadline)
                except ActorDiedError as error:
                    # Ray places actors on a dead node until it learns of the death, as it now has.
                    # None of the user's code has run, so a second try repeats nothing.
                    logger.warning("placing %s again: %s", name, error)
                    actor = self._actor_class.remote()
                    host, port, pid = await self._wait_placed(actor, name, deadline)
                env = await self._rank_variables(index, size, host, port)
                env |= self._own_env(index)
                await _result(actor.set_environment.remote(env, self._are_ranks, self._log_levels))
                how: dict[str, Any] = {"backend": plan.backend, "options": plan.server_options}
                how["one_thread"] = plan.one_thread
                await _result(actor.start.remote(self._service, how))
            except RayError as error:
                message = f"{name} failed to start: {error}"
                raise RPCConnectionLost(message, error, may_have_run=False) from None
            life = _Life(actor, name, Reports(name, plan, runtime))
            async with runtime.open_nursery() as nursery:
                nursery.start(life.read_reports, f"reports of {name}")
                address = await life.reports.wait_ready()
                channel = Channel(nursery, Address.parse(address), plan.client, life.ask_if_dead)
                nursery.start(partial(life.tell_of_end, channel), f"watcher of {name}")
                try:
                    await channel.wait_ready(runtime)
                    child = Child(channel, pid, actor.drain.remote)
                    yield child
                finally:
                    channel.close()
                dropped = await channel.finish(None, plan.grace)
                await channel.wait_closed()
                actor.drain.remote(0)
                await life.reports.wait_stop()
                child.stop_error = reports.first_of(life.reports.stop_error, dropped)
        finally:
            await runtime.shielded(partial(_remove, actor, name))

    def close(self) -> None:
        self._service = None  # Ray frees the arguments with the last reference to them

    async def _wait_placed(self, actor: Any, name: str, deadline: float) -> Any:
        with anyio.CancelScope(deadline=deadline):
            return await _result(actor.locate.remote())
        raise TimeoutError(
            f"Ray found no room for {name} within placement_timeout={self._placement_timeout:g} s. "
            f"It needs {self._options}: add nodes, or ask for less"
        )

    async def _rank_variables(self, index: int, size: int, host: str, port: int) -> dict[str, str]:
        """They depend on where every rank has been placed."""
        if not self._are_ranks:
            return {}
        self._places[index] = host, port
        self._placed.notify()
        await self._placed.wait_for(lambda: len(self._places) == size, current_runtime())
        hosts = [self._places[rank][0] for rank in range(size)]
        master = Address("tcp", *self._places[0])
        return environment.rank_variables(index, hosts, master.port, str(master))


class _Life:
    """Follows one actor from its start to its end."""

    def __init__(self, actor: Any, name: str, reports: Reports) -> None:
        self._actor = actor
        self._name = name
        self.reports = reports

    async def read_reports(self, task: Task) -> None:
        try:
            while not self.reports.is_torn_down:
                for report in await _result(self._actor.next_reports.remote()):
                    self.reports.add(report)
        except RayActorError as error:
            self.reports.note_end(f"died on Ray: {' '.join(str(error).split())}", is_clean=False)
        else:
            self.reports.note_end("has stopped", is_clean=True)

    async def ask_if_dead(self) -> str | None:
        return self.reports.end and f"{self._name} {self.reports.end}"

    async def tell_of_end(self, channel: Channel, task: Task) -> None:
        await self.reports.wait_end()
        # A node that has vanished closes no connection, and Ray may know of it before we do.
        await channel.changed.wait_for(lambda: channel.end is None, channel.runtime, _LAST_REPLIES)
        channel.give_up(f"{self._name} {self.reports.end}")


async def _remove(actor: Any, name: str) -> None:
    with anyio.move_on_after(_REMOVAL_SECONDS) as removal, suppress(RayActorError):
        await run_in_thread(current_runtime(), "removal of an actor", partial(ray.kill, actor))
        while True:  # until the error that confirms its death
            await _result(actor.next_reports.remote())
    if removal.cancelled_caught:
        logger.warning("Ray has not confirmed the removal of %s", name)


async def _result(reference: Any) -> Any:
    """Ray's own `await` needs asyncio."""
    future, waiter = reference.future(), current_runtime().waiter()
    future.add_done_callback(lambda _: waiter.wake())
    await waiter.wait()
    return future.result()
