"""Members of a pool or a group that are servers in memory, and that die, stall and drain.

    async with taking_turns(), trpc.pool(Service, 2, place=(place := InMemory())) as client:
        place.processes[0].kill()

The factory is given its `Process`. Plain handlers need `threads.taking_turns`.
"""

import math
from contextlib import ExitStack, asynccontextmanager

import anyio
import trio

import trpc
from trpc._client import Channel
from trpc._members.launcher import Child, Launcher, Place
from trpc._runtime import Block, Condition
from trpc._server.service_threads import OneThread
from trpc._spawn.names import resolve_middleware
from trpc._transport import Address

_STATUS_LAG = 0.5


class Killed(Exception):
    """Ends the handlers of a process that is dead, as the kernel would."""


class _Network(trpc.testing.Network):
    """Nothing gets through in either direction while its server stalls."""

    stalled_until = 0

    @property
    def delay(self):
        return self._delay + max(self.stalled_until - trio.current_time(), 0)

    @delay.setter
    def delay(self, seconds):
        self._delay = seconds


class Process:
    """One life of a member. Times are those of the mock clock."""

    def __init__(self, number, index, size, delay):
        self.number, self.index, self.size = number, index, size
        self.now = trio.lowlevel.current_clock().current_time  # for any thread
        self.started = self.now()
        self.draining = self.ended = math.inf
        self.was_killed = False
        self.network = _Network(delay=delay)
        self.server = None
        self.changed = Condition()
        self._start_up = trio.CancelScope()

    def __repr__(self):
        how = "killed" if self.was_killed else "ended"
        times = f"started {self.started}, draining {self.draining}, {how} {self.ended}"
        return f"<process {self.number} of member {self.index}: {times}>"

    @property
    def has_ended(self):
        return self.ended != math.inf

    def kill(self):
        """As SIGKILL does. What was on its way, in either direction, is lost."""
        if self.has_ended:
            return
        self.was_killed = True
        self._end()
        self.network.cut()
        self._start_up.cancel()
        if self.server is not None:
            self.server.fail(Killed())

    def stall(self, seconds):
        """It seems frozen to its client, though the handlers that it has go on."""
        self.network.stalled_until = max(self.network.stalled_until, self.now() + seconds)

    def drain(self, grace):
        """As SIGTERM does."""
        if self.server is None:
            self.kill()
        elif not self.has_ended:
            self.draining = min(self.draining, self.now())
            self.server.shutdown_nowait(grace)

    def sleep(self, seconds):
        """For a plain handler. Only the end of the process interrupts it."""
        if self.changed.block_until(lambda: self.has_ended, seconds):
            raise Killed

    async def run(self, plan, start_time):
        try:
            with self._start_up:
                await trio.sleep(start_time)
            if self.has_ended:
                return
            with ExitStack() as stack:
                service = plan.factory(self)
                one_thread = stack.enter_context(OneThread()) if plan.one_thread else None
                middleware = map(resolve_middleware, plan.server_options.get("middleware", ()))
                options = plan.server_options | {"middleware": list(middleware)}
                async with trpc.serve(service, self.network.address, **options) as server:
                    server._dispatcher.workers.adopt(one_thread, None)
                    if not self.has_ended:
                        self.server = server
                        self.changed.notify()
                        await server.wait_closed()
                self._end()
        finally:
            self._end()

    def _end(self):
        self.ended = min(self.ended, self.now())
        self.changed.notify()


class InMemory(Place):
    """`processes` has every life of every member, in the order in which they started."""

    def __init__(self, *, delay=0.0, start_time=0.0, can_overlap=True):
        self.delay = delay
        self.start_time = start_time
        self.can_overlap = can_overlap
        self.processes = []

    def living(self):
        return [process for process in self.processes if not process.has_ended]

    def _make_launcher(self, recipe):
        return _Launcher(self, recipe.plan)


class _Launcher(Launcher):
    """It takes the steps of `spawn`, with a task in place of the process."""

    def __init__(self, place, plan):
        self.can_overlap = place.can_overlap
        self.grace = plan.grace
        self._place = place
        self._plan = plan

    @asynccontextmanager
    async def start(self, name, index, size):
        place, child = self._place, None
        process = Process(len(place.processes), index, size, place.delay)
        place.processes.append(process)
        try:
            async with Block(name, lambda *args: self._own(name, process, *args)) as child:
                yield child
        except trpc.RPCError as error:
            if child is None:
                raise
            child.stop_error = error

    async def _own(self, name, process, nursery, block):
        runtime, plan, death = nursery.runtime, self._plan, f"{name} has ended"

        async def wait_end(timeout=None):
            return await process.changed.wait_for(lambda: process.has_ended, runtime, timeout)

        async def ask_if_dead():
            return death if await wait_end(_STATUS_LAG) else None

        async def tell_of_death(task):
            await wait_end()
            await channel.changed.wait_for(lambda: channel.end is None, runtime)
            channel.give_up(death)

        try:
            nursery.start(lambda task: process.run(plan, self._place.start_time), "process")
            await process.changed.wait_for(lambda: process.server or process.has_ended, runtime)
            if process.has_ended:
                raise trpc.RPCConnectionLost(death, may_have_run=False)
            address = Address.parse(process.network.address)
            channel = Channel(nursery, address, plan.client, ask_if_dead)
            nursery.start(tell_of_death, f"wait for {name}")
            await channel.changed.wait_for(lambda: channel.state != "connecting", runtime)
            if channel.make_error is not None and not channel.statistics().connections_made:
                raise channel.make_error(may_have_run=False)
            child = Child(channel, process.number, process.drain)
            block.started(child, channel.close, channel.on_crash)
            block.exit_error = await channel.finish(block, plan.grace)
            await block.wait_unless_hurried(channel.wait_closed, None, 0)
            process.drain(0)
            with anyio.move_on_after(plan.longest_close):
                await block.wait_unless_hurried(wait_end, None, 0)
        finally:
            process.kill()
