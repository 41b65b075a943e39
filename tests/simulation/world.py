"""Plays a schedule: servers that come and go, clients, and the network between them."""

import gc
import logging
import re
from contextlib import contextmanager
from unittest.mock import patch

import trio
import trio.testing
from trio._core import _run as trio_scheduler
from trio.lowlevel import enable_ki_protection

import trpc
from trpc._protocol.messages import unpack_frame
from trpc._transport.memory import _MemoryLink

from .callers import client_middleware, make_call, retry_once
from .faults import Bug, Faults, side
from .ledger import Ledger, Lifetime
from .middleware import GaveUp, server_middleware
from .schedule import LONG, TICK
from .service import Planned, Service, pause

# In mock seconds: far more than any schedule needs.
_HORIZON = 1000
_EXPECTED_LOGS = ("the one-way call of", "still waiting for a server")


def play(schedule):
    """Returns the ledger. The same schedule gives the same one."""
    ledger = Ledger(schedule)
    world = _World(schedule, ledger)
    with repeatable(schedule.seed), _tapped(ledger), world.faults.watching():
        trio.run(world.run, clock=trio.testing.MockClock(autojump_threshold=0))
    return ledger


@contextmanager
def repeatable(seed):
    """trio shuffles its tasks, and the collector runs finalizers whenever it likes."""
    trio_scheduler._r.seed(seed)
    trio_scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        trio_scheduler._ALLOW_DETERMINISTIC_SCHEDULING = False
        trio_scheduler._r.seed()


@contextmanager
def _tapped(ledger):
    send = _MemoryLink.send

    def note_and_send(link, frame, attachment=None):
        now = trio.current_time()
        ledger.messages += [(now, link, *[*fields, None][:2]) for fields in unpack_frame(frame)[0]]
        send(link, frame, attachment)

    def send_chunk(link, chunk):
        send(link, bytes(chunk))  # it holds no messages

    def note_log(record):
        # The error of a handler whose caller has left: its own, or that of an item too large.
        planned = (Planned, GaveUp, trpc.RPCEncodeError)
        is_planned = record.exc_info and isinstance(record.exc_info[1], planned)
        ledger.logged_as_lost += count_lost(record)
        is_expected = is_planned or record.msg.startswith(_EXPECTED_LOGS)
        ledger.expect(is_expected, "quiet log", f"{record.getMessage()} {record.exc_info}")
        return False

    logger = logging.getLogger("trpc")
    logger.addFilter(note_log)
    try:
        with patch.multiple(_MemoryLink, send=note_and_send, send_borrowed=send_chunk):
            yield
    finally:
        logger.removeFilter(note_log)


def count_lost(record):
    """How many one-way calls a log record reports as lost."""
    found = re.match(r"the one-way call of '\w+'(?: and (\d+) more)? may be", record.getMessage())
    return 1 + int(found[1] or 0) if found else 0


def count_dropped(error):
    """How many one-way calls the RPCCancelled of a clean exit reports."""
    return int(re.match(r"(\d+) one-way call", str(error))[1])


async def let_pass(steps):
    for _ in range(steps):
        await trio.lowlevel.checkpoint()


def _tasks():
    return trio.lowlevel.current_statistics().tasks_living


class _World:
    """Its own tasks are shielded from Ctrl-C. The callers and the handlers are not."""

    def __init__(self, schedule, ledger):
        self._schedule = schedule
        self._ledger = ledger
        self._network = trpc.testing.Network(delay=schedule.delay * TICK)
        self.faults = Faults(ledger, self._note_crash)
        self._clients = {}
        self._closers = [trio.Event() for _ in schedule.client_options]
        self._last_server = None
        self._is_over = trio.Event()

    async def run(self):
        """trio delivers a deferred Ctrl-C to the main task, so this only waits for those."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._play, is_played := trio.Event())
            while not is_played.is_set():
                try:
                    await is_played.wait()
                except KeyboardInterrupt:
                    self._ledger.faults_seen += 1

    @enable_ki_protection
    async def _play(self, is_played):
        tasks_before = _tasks()
        with trio.move_on_after(_HORIZON) as horizon:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._serve_each_life)
                for number in range(len(self._closers)):
                    await nursery.start(self._keep_client, number)
                await self._direct()
                self.faults.disarm()
                await pause(4 * LONG)
                await self._inspect_at_rest()
                for event in (*self._closers, self._is_over):
                    event.set()
        waiting = [n for n, call in enumerate(self._ledger.calls) if call.outcome is None]
        self._ledger.expect(not horizon.cancelled_caught, "ends once", f"it hangs; calls {waiting}")
        self._ledger.expect(_tasks() == tasks_before, "nothing left", "a task outlives its block")
        is_played.set()

    def _note_crash(self, whose):
        ledger, now = self._ledger, trio.current_time()
        if whose == "server":
            lifetime = ledger.lives[-1]
            lifetime.ending = "crash"
            lifetime.stopping = min(lifetime.stopping, now)
            lifetime.end_of_grace = min(lifetime.end_of_grace, now)
        else:
            ledger.crashed.add(whose)
            ledger.closed.setdefault(whose, now)

    async def _direct(self):
        schedule, ledger = self._schedule, self._ledger
        scopes = [trio.CancelScope() for _ in schedule.calls]
        async with trio.open_nursery() as callers:
            for event in schedule.events:
                if event.at * TICK > trio.current_time():
                    await trio.sleep_until(event.at * TICK)
                await let_pass(event.steps)
                match event.what:
                    case "call":
                        call, scope = schedule.calls[event.whom], scopes[event.whom]
                        client = self._clients[call.client]
                        callers.start_soon(make_call, client, call, schedule, ledger, scope)
                    case "cancel":
                        scopes[event.whom].cancel()
                    case "close":
                        ledger.closed.setdefault(event.whom, trio.current_time())
                        self._closers[event.whom].set()
                    case "cut":
                        ledger.cuts.append(trio.current_time())
                        self._network.cut()
                    case "heal":
                        self._network.heal()
                    case "crash":
                        self.faults.crash_at(event.whom)
                    case "interrupt":
                        self.faults.interrupt_after(event.whom)

    @contextmanager
    def _surviving_faults(self):
        try:
            yield
        except (Bug, KeyboardInterrupt):
            self._ledger.faults_seen += 1

    @enable_ki_protection
    async def _keep_client(self, number, task_status):
        schedule = self._schedule
        side.set(number)
        middleware = [retry_once] * schedule.client_retries
        middleware += [client_middleware(self._ledger)] * schedule.client_middleware
        options = schedule.client_options[number] | {"middleware": middleware}
        try:
            with self._surviving_faults():
                async with trpc.connect(self._network.address, **options) as client:
                    self._clients[number] = client
                    task_status.started()
                    await self._closers[number].wait()
        except trpc.RPCCancelled as error:
            self._ledger.dropped[number] = count_dropped(error)
        self._ledger.left[number] = trio.current_time()

    @enable_ki_protection
    async def _serve_each_life(self):
        """If the last crashes, another like it follows."""
        side.set("server")
        *mortal, last = self._schedule.lives
        for life in mortal:
            await self._serve(life)
        while not self._is_over.is_set():
            await self._serve(last)

    async def _serve(self, life):
        await pause(life.gap)
        number = len(self._ledger.lives)
        self._ledger.lives.append(Lifetime(trio.current_time()))
        with trio.CancelScope() as scope, self._surviving_faults():
            async with trpc.serve(
                Service(self._schedule, self._ledger, number),
                self._network.address,
                middleware=server_middleware(self._schedule, self._ledger),
                **self._schedule.server_options,
            ) as server:
                if life.ending is None:
                    self._last_server = server
                    await self._is_over.wait()
                else:
                    await self._live_and_end(life, server, scope)
        running = [run for call in self._ledger.calls for run in call.runs if run.life == number]
        running += [batch.run for batch in self._ledger.batches]
        is_clean = all(run.how for run in running) and not self._ledger.running.total()
        self._ledger.expect(is_clean, "nothing left", "a handler outlives its server")

    async def _live_and_end(self, life, server, scope):
        await pause(life.length)
        await let_pass(life.steps)
        lifetime = self._ledger.lives[-1]
        if lifetime.ending == "crash":
            await trio.sleep_forever()  # its block is about to cancel us
        lifetime.ending = life.ending
        lifetime.stopping = trio.current_time()
        lifetime.end_of_grace = lifetime.stopping + life.grace * TICK
        if life.ending == "shutdown":
            await server.shutdown(life.grace * TICK)
        elif life.ending == "fail":
            server.fail(Planned("fatal"))
            await server.wait_closed()
        elif life.ending == "cancel":
            scope.cancel()
            await trio.sleep_forever()

    async def _inspect_at_rest(self):
        """With every fault over, nothing is held, and each open client has found the server."""
        expect = self._ledger.expect
        open_clients = {n: c for n, c in self._clients.items() if n not in self._ledger.closed}
        expect(self._last_server is not None, "ends once", "a server's shutdown hangs")
        if self._last_server is None:
            return
        server = self._last_server.statistics()
        held = (server.calls_running, server.calls_queued, server.connections)
        expect(held == (0, 0, len(open_clients)), "nothing left", server)
        allowance = 0
        for number, client in open_clients.items():
            state = trpc.connection(client).statistics()
            # Small payloads are acknowledged in batches, so a part of one batch may remain.
            batch = min(256 << 10, self._schedule.limit("max_buffered_bytes", number) / 2)
            allowance += batch
            is_idle = not (state.calls_in_flight or state.calls_waiting)
            expect(is_idle and state.buffered_bytes < batch, "nothing left", state)
            try:
                answer = await client.probe()
            except trpc.RPCError as error:
                answer = error
            expect(answer == len(self._ledger.lives) - 1, "recovers", repr(answer))
        expect(server.buffered_bytes <= allowance, "nothing left", server)
