"""The task of one member of a pool.

It starts the process, keeps it in rotation while it is connected and answers, drains it when it is
to leave, and starts it again when it has died.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import anyio

from .._client import Channel
from .._errors import RPCAuthError, RPCCancelled
from .._runtime import Task
from .dispatch import Dispatch
from .launcher import Child
from .member import Member
from .replica import Replica
from .supervisor import Supervisor

logger = logging.getLogger("trpc")

# A member that has calls and is silent is pinged. If it stays silent, it gets no more calls.
_SILENCE_BEFORE_PING = 4.0
_LONGEST_SILENCE = 5.0
# A child that has had no connection for this long is not coming back, although it has not exited.
_LONGEST_ABSENCE = 10.0
# A member that ran for this long was no failed start, and is restarted at once.
_STABLE_AFTER = 10.0
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0
# A member that answers between its crashes is still of use, so it is not kept away for long.
_LONGEST_PAUSE_IF_IT_ANSWERED = 2.0


@dataclass(frozen=True)
class Policy:
    restart: bool
    stuck_timeout: float
    on_start: Callable[[Channel], Awaitable[None]] | None


def _as_timeout(seconds: float) -> float | None:
    """Never so short that the wait would return without letting other tasks run."""
    return None if seconds == math.inf else max(seconds, 1e-3)


class Keeper:
    def __init__(
        self,
        pool: Supervisor,
        dispatch: Dispatch,
        policy: Policy,
        member: Member,
        on_stuck: Callable[[Member], None],
    ) -> None:
        self.member = member
        #: While it runs a process.
        self.replica: Replica | None = None
        #: When the calls of a member that leaves are cancelled.
        self.end_of_grace = math.inf
        self._pool = pool
        self._runtime = pool.runtime
        self._dispatch = dispatch
        self._rotation = dispatch.queue.rotation
        self._policy = policy
        self._on_stuck = on_stuck
        self._stuck_since = math.inf

    async def run(self, size: Callable[[], int], *, is_awaited: bool) -> None:
        """If `is_awaited`, a first start that fails is for whoever asked for it to raise."""
        member, pause = self.member, None
        while True:
            lived, has_answered = await self._run_once(size())
            if member._is_leaving or (is_awaited and not member._has_started):
                return
            reason = member._named(member._why_failed())
            if not self._policy.restart and self._pool.owns_members:
                logger.warning("%s; it is not restarted", reason)
                return
            longest = _LONGEST_PAUSE_IF_IT_ANSWERED if has_answered else _LONGEST_PAUSE
            is_first = pause is None or lived >= _STABLE_AFTER
            pause = 0 if is_first else min(max(2 * (pause or 0), _FIRST_PAUSE), longest)
            logger.warning("%s; restarting it in %g s", reason, pause)
            await self._runtime.waiter().wait(pause)
            member._restarts += 1
            self._pool.set_state(member, "starting")

    def withdraw(self) -> None:
        """Give the member no more calls."""
        if self.replica is not None:
            self._rotation.discard(self.replica)

    async def _run_once(self, size: int) -> tuple[float, bool]:
        """Returns how long it served, and whether it answered any call."""
        member, pool = self.member, self._pool
        try:
            async with pool.launcher.start(member._name, member._index, size) as child:
                began, channel = self._runtime.now(), child.channel
                replica = self.replica = Replica(channel, self._dispatch.max_per_member)
                channel.on_room = partial(self._dispatch.queue.serve, replica)
                member._child, member._is_running = child, True
                if not pool.owns_members:  # entering a pool of addresses waits for no server
                    member._has_started = True
                    pool.changed.notify()
                try:
                    member._error = await self._serve(replica)
                finally:
                    self.withdraw()
                if member._is_leaving:
                    await self._drain(child, replica)
                else:
                    pool.set_state(member, "lost")
        except Exception as error:
            if member._is_running:  # a crash of our own
                raise
            member._error = error
            return 0, False
        finally:
            member._is_running, self.replica = False, None
            if not member._is_leaving:
                pool.set_state(member, "lost")
        return self._runtime.now() - began, replica.has_answered

    async def _serve(self, replica: Replica) -> Exception | None:
        """Returns when the member is to leave, or with the reason why it is of no more use."""
        member, pool, channel = self.member, self._pool, replica.channel
        prepared_for = None
        while not self._is_over(channel):
            if channel.state != "ready":
                if not await self._wait_while_absent(channel):
                    break
                continue
            # At an address that is not ours, each connection may be to a new server.
            process = channel if pool.owns_members else channel.end
            if prepared_for is not process:
                if (error := await self._prepare(channel)) is not None:
                    return error
                prepared_for = process
                continue
            member._has_started, member._error = True, None
            if channel.end is not None:
                channel.end.watch_threads()
            self._rotation.add(replica)
            pool.set_state(member, "ready")
            self._dispatch.queue.serve(replica)
            await self._watch(replica)
            self._rotation.discard(replica)
        return channel.make_error(may_have_run=False) if channel.make_error else None

    def _is_over(self, channel: Channel) -> bool:
        return channel.is_gone or self.member._is_leaving

    async def _wait_while_absent(self, channel: Channel) -> bool:
        """Until anything changes. Returns False for a child that is not coming back."""
        pool, state, end, problem = self._pool, channel.state, channel.end, channel.why_not_ready()
        pool.set_state(self.member, "starting" if state == "connecting" else "lost")
        if channel.make_error and isinstance(channel.make_error(may_have_run=False), RPCAuthError):
            logger.warning("%s", self.member._named(problem))

        def has_changed() -> bool:
            is_the_same = (channel.state, channel.end) == (state, end)
            return self._is_over(channel) or not is_the_same or channel.why_not_ready() != problem

        timeout = _LONGEST_ABSENCE if pool.owns_members and end is None else None
        return await channel.changed.wait_for(has_changed, self._runtime, timeout)

    async def _prepare(self, channel: Channel) -> Exception | None:
        """Run `on_start`, in a task of its own so that it is cancelled if the member goes."""
        if (on_start := self._policy.on_start) is None:
            return None
        outcomes: list[Exception | None] = []

        async def run(task: Task) -> None:
            try:
                await on_start(channel)
                outcomes.append(None)
            except Exception as error:
                error.add_note(f"It was raised by on_start, for {self.member._name}.")
                outcomes.append(error)
                self.member._on_start_error = error
            finally:
                outcomes.append(RPCCancelled(f"on_start was cancelled for {self.member._name}"))
                channel.changed.notify()

        self._pool.set_state(self.member, "starting")
        async with self._runtime.open_nursery() as nursery:
            nursery.start(run, f"on_start of {self.member._name}")
            await channel.changed.wait_for(
                lambda: outcomes or self._is_over(channel), self._runtime
            )
        return outcomes[0]

    async def _watch(self, replica: Replica) -> None:
        """Returns when the member's connection has changed, or it has come back from a silence."""
        channel, runtime, end = replica.channel, self._runtime, replica.channel.end
        wait = partial(channel.changed.wait_for, runtime=runtime)
        has_answered: Callable[[], bool] | None = None

        def is_out() -> bool:
            return self._is_over(channel) or channel.state != "ready" or channel.end is not end

        while not is_out():
            was_stuck, silence = replica.is_stuck(), replica.silent_for(runtime.now())
            until_stuck = self._check_stuck(was_stuck)
            if has_answered is not None and has_answered():
                has_answered = None
            if silence >= _SILENCE_BEFORE_PING and has_answered is None:
                # After a stall of our own loop, the member still gets its time to answer.
                has_answered, timeout = channel.ping(), _LONGEST_SILENCE - _SILENCE_BEFORE_PING
            elif silence >= _LONGEST_SILENCE and has_answered is not None:
                return await self._wait_for_answer(replica, has_answered)
            elif silence >= _SILENCE_BEFORE_PING:
                timeout = _LONGEST_SILENCE - silence
            else:
                timeout = _SILENCE_BEFORE_PING - silence if replica.load else math.inf
            replica.is_watched = not replica.load  # an idle member has no timer

            def has_news(was_stuck: bool = was_stuck) -> bool:
                has_calls_now = replica.is_watched and replica.load > 0
                return is_out() or has_calls_now or replica.is_stuck() != was_stuck

            await wait(has_news, timeout=_as_timeout(min(timeout, until_stuck)))
            replica.is_watched = False

    async def _wait_for_answer(self, replica: Replica, has_answered: Callable[[], bool]) -> None:
        channel = replica.channel
        self._rotation.discard(replica)
        self._pool.set_state(self.member, "unresponsive")

        def is_back() -> bool:
            return has_answered() or self._is_over(channel)

        def has_news() -> bool:
            return is_back() or replica.is_stuck() != was_stuck

        while not is_back():
            timeout = self._check_stuck(was_stuck := replica.is_stuck())
            await channel.changed.wait_for(has_news, self._runtime, _as_timeout(timeout))

    def _check_stuck(self, is_stuck: bool) -> float:
        """Returns the time until it must be checked again."""
        now = self._runtime.now()
        if not is_stuck or not self._pool.owns_members:
            self._stuck_since = math.inf
            return math.inf
        self._stuck_since = min(self._stuck_since, now)
        if (left := self._stuck_since + self._policy.stuck_timeout - now) > 0:
            return left
        self._on_stuck(self.member)
        return max(self._policy.stuck_timeout, _LONGEST_PAUSE)  # its replacement may fail to start

    async def _drain(self, child: Child, replica: Replica) -> None:
        """Let its calls finish, and cancel those that outlast the grace."""
        replica.is_watched = True
        reason = "it outlasted the grace of"
        with anyio.move_on_after(self.end_of_grace - self._runtime.now()):
            if child.drain is None:
                await self._wait(replica, lambda: replica.load == replica.abandoned)
            else:
                await self._stop_server(replica, child.drain)
            reason = "it waited for a thread that is stuck, in"
        message = f"the call was cancelled: {reason} {self.member._name}"
        self._dispatch.fail(replica.seats, partial(RPCCancelled, message))

    async def _stop_server(self, replica: Replica, drain: Callable[[float], object]) -> None:
        channel, wait = replica.channel, partial(self._wait, replica)
        # Streams may be waiting to hear that their server stops, so they end after that.
        await wait(
            lambda: replica.load <= replica.streams + replica.abandoned + replica.count_blocked()
        )
        if channel.statistics().calls_in_flight:  # they must arrive before the order
            has_answered = channel.ping()
            await wait(lambda: has_answered() or replica.is_at_a_standstill())
        if self._pool.make_error is not None:
            return
        drain(math.inf)
        while channel.end is not None and self._pool.make_error is None:
            await wait(lambda: channel.end is None or replica.is_at_a_standstill())
            # A thread whose caller has left may still finish what it has begun.
            now = self._runtime.now()
            left = min(self._stuck_since, now) + self._policy.stuck_timeout - now
            if not await wait(
                lambda: channel.end is None or not replica.is_at_a_standstill(), left
            ):
                drain(0)  # so that it refuses the calls that wait for a thread, and they move
                break
            self._stuck_since = math.inf
        await wait(lambda: replica.load == replica.abandoned, _LONGEST_SILENCE)

    async def _wait(
        self, replica: Replica, is_met: Callable[[], object], timeout: float | None = None
    ) -> bool:
        """The end of the pool ends the wait too."""
        return await replica.channel.changed.wait_for(
            lambda: self._pool.make_error or is_met(), self._runtime, timeout
        )
