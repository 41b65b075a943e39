"""The router's link to one worker: connect, follow its load and blocks, and reconnect."""

import dataclasses
import logging
import math
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal, Protocol

import anyio

import trpc

from .._publish.blocks import publish_blocks
from .._publish.load import Load
from .._publish.records import Record
from .._tasks import background
from .balancer import Account

logger = logging.getLogger("gpu_worker")

State = Literal["joining", "ready", "draining", "down"]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# Each step sends stats. A worker that has our requests and sends none is asked for its health.
_SILENCE_SECONDS = 5.0


class Fleet(Protocol):
    """What a link needs of its owner."""

    def admit(self, link: "Link", info: dict[str, Any]) -> Account: ...
    def dismiss(self, account: Account) -> None: ...
    def forget(self, link: "Link") -> None: ...
    def notify(self) -> None: ...
    async def wait_for(self, ready: Callable[[], object]) -> None: ...


class Link:
    """One address. Each connection to it gets a fresh account, so no state outlives a worker."""

    def __init__(self, members: Fleet, address: str) -> None:
        self.address = address
        self.state: State = "joining"
        self.problem: Exception | None = None
        self.client: Any = None
        self.calls = 0
        self.hung = False
        self.leaving = False
        self.gone = anyio.Event()
        self._members = members
        self._account: Account | None = None
        self._stats: Record = {}
        self._life = anyio.CancelScope()
        self._drain = anyio.Event()

    async def run(self, connect_options: dict[str, Any]) -> None:
        try:
            with self._life:
                await self._keep_connected(connect_options)
        finally:
            self._members.forget(self)
            self.gone.set()

    def leave(self, grace: float | None) -> None:
        """Take no more requests, and disconnect once those here have ended, or after `grace`."""
        self.leaving = True
        if self.state not in ("ready", "draining"):
            grace = 0
        self._start_draining()
        end = math.inf if grace is None else anyio.current_time() + grace
        self._life.deadline = min(self._life.deadline, end)

    def refused(self, account: Account) -> None:
        """The worker turned a call away because it is shutting down."""
        if account is self._account:
            self._start_draining()

    def describe(self) -> dict[str, Any]:
        account = self._account
        return {
            "address": self.address,
            "state": self.state,
            "problem": None if self.problem is None else str(self.problem),
            "requests": account.requests if account else 0,
            "cached_blocks": len(account.cached) if account else 0,
            "load": dataclasses.asdict(account.load if account else Load()),
            "stats": dict(self._stats) if account else {},
        }

    async def _keep_connected(self, connect_options: dict[str, Any]) -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                async with trpc.connect(self.address, **connect_options) as self.client:
                    await self._serve()
            except* Exception as group:
                # Whatever one worker does or says takes that worker out, never the router.
                problem = _first_of(group)
            else:
                problem = ConnectionError(f"the worker at {self.address} is shutting down")
            if self.leaving:
                return
            if self.state != "down":
                pause = _FIRST_PAUSE
            self._go_down(problem)
            # trpc waits for a server to come. This spares one that answers, but is of no use.
            await anyio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _serve(self) -> None:
        await self.client.health()
        info = await self.client.info()
        self.hung = False
        self._drain = anyio.Event()
        self._account = account = self._members.admit(self, info)
        try:
            async with background() as tasks:
                caught_up = anyio.Event(), anyio.Event()
                tasks.start_soon(self._follow_load, account, caught_up[0])
                tasks.start_soon(self._follow_blocks, account, caught_up[1])
                for event in caught_up:
                    await event.wait()
                if not self._drain.is_set():
                    account.available = True
                    self.problem = None
                    self._enter("ready")
                    logger.info("The worker at %s is ready", self.address)
                await self._drain.wait()
                await self._members.wait_for(lambda: not account.requests)
        finally:
            self._account = None
            self._members.dismiss(account)

    async def _follow_load(self, account: Account, caught_up: anyio.Event) -> None:
        async with self.client.fetch_stats_loop_async().remote_streaming() as stats:
            while True:
                with anyio.move_on_after(_SILENCE_SECONDS) as silence:
                    records = await anext(stats, None)
                if silence.cancelled_caught:
                    if self.calls:
                        await self._check_health()
                    continue
                if records is None:
                    break
                self._stats = records[-1]
                account.publish(Load.from_stats(self._stats))
                caught_up.set()
                self._members.notify()
        self._start_draining()
        caught_up.set()

    async def _check_health(self) -> None:
        try:
            await self.client.health()
        except trpc.RPCRemoteError:
            self.hung = True
            raise

    async def _follow_blocks(self, account: Account, caught_up: anyio.Event) -> None:
        events = self._unbroken_events(caught_up)
        await publish_blocks(events, account, block_size=account.block_size)
        self._start_draining()
        caught_up.set()

    async def _unbroken_events(self, caught_up: anyio.Event) -> AsyncIterator[list[Record]]:
        """The worker's cache events. After a gap they start again, from a fresh snapshot."""
        while True:
            async with self.client.fetch_kv_cache_events_loop_async().remote_streaming() as stream:
                last = None
                async for events in stream:
                    if _has_gap(last, events):
                        if last is None:
                            raise ValueError("its cache events do not start with a whole snapshot")
                        logger.warning("Missed cache events of %s; reading it anew", self.address)
                        break
                    last = events[-1]["event_id"]
                    yield events
                    caught_up.set()
                    self._members.notify()
                else:
                    return

    def _start_draining(self) -> None:
        self._drain.set()
        if self._account is not None and self._account.available:
            self._account.available = False
            self._enter("draining")

    def _go_down(self, problem: Exception) -> None:
        if str(problem) != str(self.problem):
            logger.warning("The worker at %s is down: %s", self.address, problem)
        self.problem = problem
        self._enter("down")

    def _enter(self, state: State) -> None:
        self.state = state
        self._members.notify()


def _has_gap(last: int | None, events: list[Record]) -> bool:
    for event in events:
        if event["data"]["type"] != "created" and (last is None or event["event_id"] != last + 1):
            return True
        last = event["event_id"]
    return False


def _first_of(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error
