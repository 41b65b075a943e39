"""Starting a child, and seeing it to its end."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, overload

from .._blocking.client_block import ClientBlock
from .._client import Caller, Channel, Client
from .._limits import check_seconds
from .._runtime import Backend, Block, Condition, Nursery, Runtime, Task
from .._transport import Address
from .._transport.address import unique_unix_address
from .._transport.binding import remove_if_stale
from . import control, logs, reports
from .plan import Plan, make_plan
from .probe import Probe
from .process import ChildProcess

logger = logging.getLogger("trpc")

AsyncClient = TypeVar("AsyncClient")
Service = TypeVar("Service")

# How long a child may take to stop when its owner is in a hurry, as after Ctrl-C.
_HURRIED_EXIT = 0.5
# A dying process closes its sockets a moment before its status can be read.
_STATUS_LAG = 0.5


class Spawned(ClientBlock[AsyncClient]):
    """`async with` gives the child's async client, and `with` an RPCClient."""

    _channel: Channel

    def __init__(
        self, plan: Plan, instructions: dict[str, Any], name: str, env: Mapping[str, str]
    ) -> None:
        super().__init__(name)
        self._plan = plan
        self._instructions = instructions
        self._address = plan.address or Address.parse(unique_unix_address())
        self._name = name
        self._env = env
        self._process: ChildProcess | None = None
        self._plain_methods: list[str] = []
        self._start_report: list[Any] | None = None
        self._has_read_all = False
        self._reported = Condition()

    @property
    def pid(self) -> int:
        """The child's process id."""
        return self._entered().pid

    async def wait(self) -> int:
        """Wait for the child's end. Returns its exit code, or minus the signal that killed it."""
        process = self._entered()
        await process.ended.wait_in_any_loop(lambda: process.status is not None)
        assert process.status is not None
        return process.status

    async def stop(self, grace: float = 30.0) -> int:
        """Refuse new calls, give running ones `grace` seconds, and then `wait`.

        A child that does not exit by itself after that is killed.
        """
        check_seconds("grace", grace)
        process = self._entered()
        process.runtime.run(self._begin_stop, process, grace)
        return await self.wait()

    def _entered(self) -> ChildProcess:
        if self._process is None:
            raise RuntimeError("there is no child until the block is entered")
        return self._process

    async def _run(self, nursery: Nursery, block: Block[Client]) -> None:
        runtime = nursery.runtime
        process = self._process = ChildProcess(nursery, self._env)
        try:
            nursery.start(partial(self._read_reports, process), f"reports of {self._name}")
            address = Address.parse(await self._wait_for_start(runtime, process))
            ask_if_dead = partial(self._ask_if_dead, process)
            channel = self._channel = Channel(nursery, address, self._plan.client, ask_if_dead)
            nursery.start(partial(self._tell_of_death, process), f"wait for {self._name}")
            await channel.changed.wait_for(lambda: channel.state != "connecting", runtime)
            if channel.make_error is not None and not channel.statistics().connections_made:
                raise channel.make_error(may_have_run=False)
            block.started(Client(Caller(channel)), channel.close, channel.on_crash)
            await channel.changed.wait_for(lambda: channel.state == "closed", runtime)
            await self._stop_with_block(block, process)
        finally:
            try:
                process.kill()
                await runtime.shielded(partial(self._wait_for_last_reports, runtime))
            finally:
                await process.aclose()
                if self._address.has_file:
                    with suppress(OSError):  # it is not the child's, and stays
                        remove_if_stale(self._address.place)

    async def _wait_for_start(self, runtime: Runtime, process: ChildProcess) -> str:
        log_levels = logs.levels() if self._plan.forward_logs else None
        own = {"address": str(self._address), "log_levels": log_levels}
        with suppress(ConnectionError):  # it has died, which its reports show too
            await control.send(runtime, process.control, control.frame(self._instructions | own))
        await self._reported.wait_for(lambda: self._start_report or self._has_read_all, runtime)
        if self._start_report is None:
            await process.wait()
            raise reports.died_while_starting(f"{self._name} {process.describe_end()}")
        address, self._plain_methods = reports.read_start(self._start_report, self._name)
        return address

    async def _read_reports(self, process: ChildProcess, task: Task) -> None:
        try:
            with suppress(ConnectionError):  # the child has ended
                while True:
                    report = await control.receive(process.runtime, process.control)
                    if report[0] == "log":
                        logs.deliver(report[1], self._name)
                    else:
                        self._start_report = report
                        self._reported.notify()
        finally:
            self._has_read_all = True
            self._reported.notify()

    async def _wait_for_last_reports(self, runtime: Runtime) -> None:
        await self._reported.wait_for(lambda: self._has_read_all, runtime)

    async def _ask_if_dead(self, process: ChildProcess) -> str | None:
        has_ended = await process.wait(_STATUS_LAG)
        return f"{self._name} {process.describe_end()}" if has_ended else None

    async def _tell_of_death(self, process: ChildProcess, task: Task) -> None:
        channel = self._channel
        await process.wait()
        # Its last replies may still be unread.
        await channel.changed.wait_for(lambda: channel.end is None, process.runtime)
        channel.give_up(f"{self._name} {process.describe_end()}")

    def _begin_stop(self, process: ChildProcess, grace: float) -> None:
        if not hasattr(self, "_channel"):  # it is still starting, and has no calls
            process.kill()
        elif self._channel.state != "closed":
            stop = partial(self._stop_within, process, grace)
            self._channel.nursery.start(stop, f"stop of {self._name}")

    async def _stop_within(self, process: ChildProcess, grace: float, task: Task) -> None:
        channel, runtime = self._channel, process.runtime
        end_of_grace = runtime.now() + grace
        if channel.statistics().calls_in_flight:  # they must arrive before the order to stop
            await channel.changed.wait_for(Probe(channel).has_ended, runtime, grace)
        grace = max(end_of_grace - runtime.now(), 0)
        self._drain(grace)
        if not await process.wait(grace + self._plan.longest_exit):
            self._warn_of_kill()
            process.kill()

    def _drain(self, grace: float) -> None:
        with suppress(OSError):  # it has gone, or has a socket full of such orders
            self._entered().control.send(control.frame(grace))

    async def _stop_with_block(self, block: Block[Client], process: ChildProcess) -> None:
        """Let the client close and the child exit. Each gets less time in a hurried block."""
        await block.wait_unless_hurried(self._channel.wait_closed, None, _HURRIED_EXIT / 2)
        process.ask_to_stop()
        await block.wait_unless_hurried(process.wait, self._plan.longest_exit, _HURRIED_EXIT)
        if process.status is None and not block.is_hurried:
            self._warn_of_kill()

    def _warn_of_kill(self) -> None:
        seconds = self._plan.longest_exit
        logger.warning("%s did not exit within %g s; killing it", self._name, seconds)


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
    one_thread: bool = ...,
    forward_logs: bool = ...,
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
    one_thread: bool = ...,
    forward_logs: bool = ...,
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
    one_thread: bool = False,
    forward_logs: bool = False,
    service: type | None = None,
    child_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Spawned[Any]:
    """Serve what `factory(*args, **kwargs)` returns, in a child process that the block owns.

    If that is an async context manager, the child enters it and serves what it gives. `env` adds
    to the environment, `name` is what errors call the child, and `grace` is how long it drains
    on SIGTERM. `service` is as in `connect`, and by default the factory's class.

    With `one_thread`, the factory and every plain handler run on one thread that has no event loop.
    With `forward_logs`, the child's log records go to this process's `logging`.

    `options` are those of `serve` and `connect`; `middleware` and `tensor_device` are for this
    side only. `child_options` are for the child's `serve` alone. Its middleware travels by name,
    and a class among it is made with no arguments.
    """
    plan = make_plan(
        factory,
        args=args,
        kwargs=kwargs,
        address=address,
        backend=backend,
        grace=grace,
        one_thread=one_thread,
        forward_logs=forward_logs,
        service=service,
        child_options=child_options,
        **options,
    )
    instructions = plan.instructions()
    name = name or f"the child process of {instructions['factory']}"
    return Spawned(plan, instructions, name, dict(env or {}))
