"""Starting a child, and seeing it to its end."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, Unpack, overload

import anyio

from .._blocking.client_block import ClientBlock
from .._blocking.operation import operation
from .._client import Caller, Channel, Client
from .._client.channel import HURRIED_GOODBYE
from .._limits import check_seconds
from .._runtime import Block, Nursery, Runtime, Task
from .._transport import Address
from .._transport.address import unique_unix_address
from .._transport.binding import remove_if_stale
from . import control
from .heritage import Heritage
from .plan import ChildOptions, Plan, make_plan
from .process import ChildProcess
from .reports import SHORTEST_GRACE, Reports, first_of

AsyncClient = TypeVar("AsyncClient")
Service = TypeVar("Service")

# A dying process closes its sockets a moment before its status can be read.
_STATUS_LAG = 0.5


class Spawned(ClientBlock[AsyncClient]):
    """`async with` gives the child's async client, and `with` an RPCClient."""

    _channel: Channel

    def __init__(
        self,
        plan: Plan,
        instructions: dict[str, Any],
        name: str,
        make_heritage: Callable[[], Heritage],
    ) -> None:
        super().__init__(name)
        self._plan = plan.without_arguments()
        self._instructions = instructions
        self._address = plan.address or Address.parse(unique_unix_address())
        self._name = name
        self._make_heritage = make_heritage
        self._process: ChildProcess | None = None

    @property
    def pid(self) -> int:
        """The child's process id."""
        return self._entered().pid

    @operation
    async def wait(self) -> int:
        """Wait for the child's end. Returns its exit code, or minus the signal that killed it."""
        process = self._entered()
        await process.ended.wait_in_any_loop(lambda: process.status is not None)
        assert process.status is not None
        return process.status

    @operation
    async def stop(self, grace: float = 30.0) -> int:
        """Refuse new calls, give running ones `grace` seconds, and then `wait`.

        The teardown then has the `grace` that `spawn` was given, after which the child is killed.
        """
        check_seconds("grace", grace)
        process = self._entered()
        process.runtime.run(self._begin_stop, process, grace)
        return await self.wait()

    def _get_runtime(self) -> Runtime | None:
        return None if self._process is None else self._process.runtime

    def _entered(self) -> ChildProcess:
        if self._process is None:
            raise RuntimeError("there is no child until the block is entered")
        return self._process

    async def _run(self, nursery: Nursery, block: Block[Client]) -> None:
        runtime, heritage = nursery.runtime, self._make_heritage()
        reports = self._reports = Reports(self._name, self._plan, runtime)
        process = self._process = ChildProcess(nursery, heritage)
        try:
            nursery.start(partial(self._read_reports, process), f"reports of {self._name}")
            await self._send_instructions(process, heritage)
            address = await reports.wait_ready()
            ask_if_dead = partial(self._ask_if_dead, process)
            channel = Channel(nursery, Address.parse(address), self._plan.client, ask_if_dead)
            self._channel = channel
            nursery.start(partial(self._tell_of_death, process), f"wait for {self._name}")
            await channel.changed.wait_for(lambda: channel.state != "connecting", runtime)
            if channel.make_error is not None and not channel.statistics().connections_made:
                raise channel.make_error(may_have_run=False)
            block.started(Client(Caller(channel)), channel.close, channel.on_crash)
            dropped = await channel.finish(block, self._plan.grace)
            await self._stop_with_block(block, process)
            block.exit_error = first_of(reports.stop_error, dropped)
        finally:
            try:
                process.kill()
                await runtime.shielded(reports.wait_end)
            finally:
                await process.aclose()
                if self._address.has_file:
                    with suppress(OSError):  # it is not the child's, and stays
                        remove_if_stale(self._address.place)

    async def _send_instructions(self, process: ChildProcess, heritage: Heritage) -> None:
        log_levels = heritage.log_levels if self._plan.forward_logs else None
        own = {"address": str(self._address), "log_levels": log_levels}
        message = control.frame(self._instructions | own)
        del self._instructions  # the arguments may be large, and are needed only once
        with suppress(ConnectionError):  # it has died, which its reports show too
            await control.send(process.runtime, process.control, message)

    async def _read_reports(self, process: ChildProcess, task: Task) -> None:
        try:
            with suppress(ConnectionError):  # the child has closed its socket, as it exits
                while True:
                    self._reports.add(await control.receive(process.runtime, process.control))
            await process.wait()
        finally:
            how = "was killed" if process.status is None else process.describe_end()
            self._reports.note_end(how, is_clean=process.status == 0)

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
        elif self._channel.is_open:
            stop = partial(self._stop_within, process, grace)
            self._channel.nursery.start(stop, f"stop of {self._name}")

    async def _stop_within(self, process: ChildProcess, grace: float, task: Task) -> None:
        channel, runtime = self._channel, process.runtime
        end_of_grace = runtime.now() + grace
        with anyio.move_on_after(grace):  # the calls must arrive before the order to stop
            await channel.wait_received()
        grace = max(end_of_grace - runtime.now(), 0)
        self._drain(grace)
        await self._reports.wait_stop(grace)
        process.kill()

    def _drain(self, grace: float) -> None:
        with suppress(OSError):  # it has gone, or has a socket full of such orders
            self._entered().control.send(control.frame(grace))

    async def _stop_with_block(self, block: Block[Client], process: ChildProcess) -> None:
        """Let the client close and the child exit. Each gets little time in a hurried block."""
        await block.wait_unless_hurried(self._channel.wait_closed, None, HURRIED_GOODBYE)
        process.ask_to_stop()
        await block.wait_unless_hurried(self._reports.wait_stop, None, SHORTEST_GRACE)
        if block.is_hurried:
            self._reports.note_hurry()


class SpawnOptions(ChildOptions, total=False):
    env: Mapping[str, str] | None
    name: str | None


@overload
def spawn(
    factory: Callable[..., Any] | str, *, service: None = None, **options: Unpack[SpawnOptions]
) -> Spawned[Client]: ...
@overload
def spawn(
    factory: Callable[..., Any] | str, *, service: type[Service], **options: Unpack[SpawnOptions]
) -> Spawned[type[Service]]: ...
def spawn(
    factory: Callable[..., Any] | str,
    *,
    service: type | None = None,
    **options: Unpack[SpawnOptions],
) -> Spawned[Any]:
    """Serve what `factory(*args, **kwargs)` returns, in a child process that the block owns.

    If that is an async context manager, or a plain one of `contextlib`'s, the child enters it and
    serves what it gives. `env` adds to the environment, and `name` is what errors call the child.
    `service` is as in `connect`, and by default the factory's class.

    `grace` is how long running calls have after a SIGTERM. At the block's end, the one-way calls
    get as long, and then so does the child's teardown. If either fails, a clean exit raises that.

    With `one_thread`, the factory and every plain handler run on one thread that has no event loop.
    With `forward_logs`, the child's log records go to this process's `logging` as well.

    The other options are those of `serve` and `connect`; `middleware` and `tensor_device` are for
    this side only. `child_options` are for the child's `serve` alone. Its middleware travels by
    name, and a class among it is made with no arguments.
    """
    env, name = dict(options.pop("env", None) or {}), options.pop("name", None)
    plan = make_plan(factory, service=service, **options)
    instructions = plan.instructions()
    name = name or f"the child process of {instructions['factory']}"
    return Spawned(plan, instructions, name, lambda: Heritage(env={**os.environ, **env}))
