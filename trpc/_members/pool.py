"""A pool: each call goes to one member, and members that die are replaced.

Calls take no task here. `submit` makes an attempt on the least busy of the members that are *in
rotation*, and the attempt's end either ends the call or makes the next attempt. With nobody in
rotation, calls wait in a backlog.

Each member's task does the rest. It starts the process, keeps it in rotation while it is connected
and answers, drains it when it is to leave, and starts it again when it has died.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial

from .._client import Channel
from .._client.call import Backlog, ClientCall
from .._connection.failures import overloaded
from .._errors import RPCCancelled, RPCConnectionLost
from .._options import ClientSettings
from .._runtime import Nursery, Task, protected
from .._spawn.probe import Probe
from .attempt import Attempt, mark_sent
from .launcher import Child, Connector, Launcher
from .least_busy import LeastBusy
from .member import Member, Supervisor

logger = logging.getLogger("trpc")

_SILENCE_BEFORE_PROBE = 5.0
# A child that has had no connection for this long is not coming back, although it has not exited.
_LONGEST_ABSENCE = 10.0
# An idempotent call may be what kills its members, so it must not visit them all.
_MOST_RUNS = 3
# A member that ran for this long was no failed start, and is restarted at once.
_STABLE_AFTER = 10.0
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0
# A member that answers between its crashes is still of use, so it is not kept away for long.
_LONGEST_PAUSE_IF_IT_ANSWERED = 2.0


class _Replica:
    """The calls of one life of a member."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.load = 0
        self.streams = 0
        self.busy_since = 0.0
        self.has_answered = False
        #: Whether its member's task must be woken when `load` changes. Mostly a timer does.
        self.is_watched = False

    def silent_for(self, now: float) -> float:
        end = self.channel.end
        return now - max(self.busy_since, end.heard_at if end else 0) if self.load else 0


class Pool(Supervisor):
    def __init__(
        self,
        nursery: Nursery,
        settings: ClientSettings,
        launcher: Launcher,
        *,
        service: str,
        size: int,
        restart: bool,
        idempotent: Collection[str],
        addresses: Iterable[str] = (),
    ) -> None:
        super().__init__(nursery, f"the pool of {service}", settings, launcher)
        self.owns_members = not isinstance(launcher, Connector)
        self._service = service
        self._size = size
        self._restart = restart
        self._idempotent = idempotent
        self._first_addresses = addresses
        self._rotation = LeastBusy[_Replica]()
        self._replicas: dict[Member, _Replica] = {}  # of the members that run
        self._backlog = Backlog()
        # For each call that is on a member: its attempt, where that is, and how often it has run.
        self._attempts: dict[ClientCall, tuple[Attempt, _Replica, int]] = {}
        self._runs_of_waiting: dict[ClientCall, int] = {}
        self._is_timing_calls = False
        self._is_changing = False
        # New members of a roll, each with the old one that must end before it can start.
        self._successors: dict[Member, Member] = {}

    async def start(self) -> None:
        await self._grow(range(self._size))
        for address in self._first_addresses:
            self.add(address)
        await self._wait_until(lambda: all(member._child for member in self.members))
        self.state = "ready"

    # The way of a call.

    def submit(self, call: ClientCall) -> None:
        if self._accept(call):
            self._route(call, 0)

    def cancel(self, call: ClientCall, error: BaseException | None = None) -> None:
        self._backlog.discard(call)
        self._runs_of_waiting.pop(call, None)
        call.end(error)
        if (entry := self._attempts.get(call)) is not None:
            entry[0].channel.cancel(entry[0])

    def _unfinished_calls(self) -> list[ClientCall]:
        return [*self._backlog, *self._attempts]

    def _route(self, call: ClientCall, runs: int) -> None:
        # A member's task may not yet have seen that its connection is lost.
        while (replica := self._rotation.take()) and replica.channel.state != "ready":
            self._rotation.discard(replica)
            self._rotation.release(replica)
            replica.channel.changed.notify()
        if replica is None:
            self._hold(call, runs)
            return
        if replica.load == 1:
            replica.busy_since = self.runtime.now()
        attempt = Attempt(call, call.payload, replica.channel, self._on_attempt_end)
        attempt.block, attempt.on_sent = call.block, partial(mark_sent, call)
        if call.inlet is not None:
            attempt.inlet = call.inlet
            replica.streams += 1
        self._attempts[call] = attempt, replica, runs
        if replica.is_watched:
            replica.channel.changed.notify()
        replica.channel.submit(attempt)

    def _on_attempt_end(self, attempt: Attempt) -> None:
        call, error = attempt.call, attempt.error
        _, replica, runs = self._attempts.pop(call)
        self._rotation.release(replica)
        replica.streams -= call.inlet is not None
        if replica.is_watched:
            replica.channel.changed.notify()
        if attempt.reply is not None or (call.inlet is not None and call.inlet.items_put):
            replica.has_answered = True
        elif isinstance(error, RPCConnectionLost | RPCCancelled) and call.state != "done":
            runs += error.may_have_run
            call.note_queued(False)
            is_idempotent = call.method in self._idempotent or (
                attempt.connection is not None
                and attempt.connection.session.offer.method(call.method).is_idempotent
            )
            may_run_again = is_idempotent and runs < _MOST_RUNS
            # An upload that has begun cannot be read again.
            if (may_run_again or not runs) and not attempt.upload_ids:
                self._route(call, runs)
                return
            error.may_have_run = runs > 0
        call.connection = attempt.connection
        call.end(error, attempt.reply)

    def _hold(self, call: ClientCall, runs: int) -> None:
        """Keep a call until a member is ready."""
        call.waiting_since = self.runtime.now()
        self._backlog.add(call)
        self._runs_of_waiting[call] = runs
        if self._backlog.is_overfull(self.settings.limits) and not call.block and not runs:
            reason = f"{call.method!r} was not sent: too many calls wait for {self.address}"
            self.cancel(call, overloaded(reason))
        elif not self._is_timing_calls:
            self._is_timing_calls = True
            self.nursery.start(self._time_waiting_calls, "connect timer", self._context.copy())

    async def _time_waiting_calls(self, task: Task) -> None:
        """One timer serves all the waiting calls: it is set for the one that has waited longest."""
        wait = partial(self.changed.wait_for, runtime=self.runtime)
        while self._backlog.count:
            if self._successors:  # a roll has taken the member away, and must fail no call
                await wait(lambda: not self._successors or not self._backlog.count)
                continue
            now = self.runtime.now()
            limit = 0 if self._is_extinct() else self.settings.connect_timeout
            reasons = "; ".join(map(_why_not_ready, self.members)) or "it has none"
            for call in self._backlog:
                if (left := call.waiting_since + limit - now) > 0:
                    await wait(lambda: not self._backlog.count or self._is_extinct(), timeout=left)
                    break
                within = f" within connect_timeout={limit:g} s" if limit else ""
                message = f"no member of {self.address} was ready{within}: {reasons}"
                may_have_run = self._runs_of_waiting[call] > 0
                self.cancel(call, RPCConnectionLost(message, may_have_run=may_have_run))
        self._is_timing_calls = False

    def _is_extinct(self) -> bool:
        return self.owns_members and not self._supervised

    # The life of a member.

    async def _supervise(self, member: Member) -> None:
        pause, old = None, self._successors.get(member)
        await self.changed.wait_for(lambda: old not in self._supervised, self.runtime)
        while True:
            lived, has_answered = await self._run_once(member)
            # A first start that fails is for whoever asked for it to raise.
            if member._is_leaving or not (member._child or old):
                return
            reason = member._named(member._error)
            if not self._restart:
                logger.warning("%s; it is not restarted", reason)
                return
            longest = _LONGEST_PAUSE_IF_IT_ANSWERED if has_answered else _LONGEST_PAUSE
            is_first = pause is None or lived >= _STABLE_AFTER
            pause = 0 if is_first else min(max(2 * (pause or 0), _FIRST_PAUSE), longest)
            logger.warning("%s; restarting it in %g s", reason, pause)
            await self.runtime.waiter().wait(pause)
            member._restarts += 1
            self._set_state(member, "starting")

    async def _run_once(self, member: Member) -> tuple[float, bool]:
        """Returns how long it served, and whether it answered any call."""
        try:
            async with self.launcher.start(member._name, member._index, self._size) as child:
                began, replica = self.runtime.now(), _Replica(child.channel)
                member._child, member._is_running = child, True
                self._successors.pop(member, None)
                self.changed.notify()
                if self.owns_members and child.channel.state == "ready":
                    self.encoder = child.channel.encoder  # which knows what members can read
                self._replicas[member] = replica
                try:
                    await self._serve(member, replica)
                finally:
                    self._rotation.discard(self._replicas.pop(member))
                if member._is_leaving:
                    await self._drain(member, child, replica)
                else:
                    make_error = child.channel.make_error
                    member._error = make_error(may_have_run=False) if make_error else None
        except Exception as error:
            if member._is_running:  # a crash of our own
                raise
            member._error = error
            return 0, False
        finally:
            member._is_running = False
            self._successors.pop(member, None)
            if not member._is_leaving:
                self._set_state(member, "lost")
        return self.runtime.now() - began, replica.has_answered

    async def _serve(self, member: Member, replica: _Replica) -> None:
        """Keep it in rotation while it is fit for calls, until it has died or is to leave."""
        channel, runtime = replica.channel, self.runtime
        wait = partial(channel.changed.wait_for, runtime=runtime)

        def is_over() -> bool:
            return channel.is_gone or member._is_leaving

        def is_out() -> bool:
            return is_over() or channel.state != "ready" or replica not in self._rotation

        def has_left(state: str, end: object) -> bool:
            return is_over() or channel.state != state or channel.end is not end

        def has_ended(probe: Probe) -> bool:
            return is_over() or probe.has_ended()

        while not is_over():
            if channel.state != "ready":
                self._rotation.discard(replica)
                self._set_state(member, "starting" if channel.state == "connecting" else "lost")
                is_absent = self.owns_members and channel.end is None
                timeout = _LONGEST_ABSENCE if is_absent else None
                if not await wait(partial(has_left, channel.state, channel.end), timeout=timeout):
                    return
            elif replica not in self._rotation:
                self._put_in_rotation(member, replica)
            elif not replica.load:
                replica.is_watched = True
                await wait(lambda: is_out() or replica.load)
                replica.is_watched = False
            elif (left := _SILENCE_BEFORE_PROBE - replica.silent_for(runtime.now())) > 0:
                await wait(is_out, timeout=left)
            else:
                self._rotation.discard(replica)
                self._set_state(member, "unresponsive")
                await wait(partial(has_ended, Probe(channel)))

    def _put_in_rotation(self, member: Member, replica: _Replica) -> None:
        self._rotation.add(replica)
        self._set_state(member, "ready")
        for call in self._backlog:
            if call in self._runs_of_waiting and self._rotation:
                self._backlog.discard(call)
                self._route(call, self._runs_of_waiting.pop(call))

    def _dismiss(self, member: Member) -> None:
        super()._dismiss(member)
        self._successors.pop(member, None)
        if (replica := self._replicas.get(member)) is not None:
            self._rotation.discard(replica)
            self._set_state(member, "draining")

    async def _drain(self, member: Member, child: Child, replica: _Replica) -> None:
        channel = child.channel
        replica.is_watched = True

        async def wait(is_met: Callable[[], object]) -> None:
            await channel.changed.wait_for(lambda: self.make_error or is_met(), self.runtime)

        # Streams may be waiting to hear that their server stops, so they end after that.
        await wait(lambda: replica.load == replica.streams)
        if child.drain is not None and self.make_error is None:
            if channel.statistics().calls_in_flight:  # they must arrive before the order to stop
                await wait(Probe(channel).has_ended)
            child.drain(math.inf)
            await wait(lambda: channel.end is None)
        await wait(lambda: not replica.load)

    # Changes of the membership.

    async def resize(self, size: int) -> None:
        self.launcher.check_room(size)
        await self._change(partial(self._resize, size))

    async def roll(self) -> None:
        await self._change(self._roll)

    @protected
    def add(self, address: str) -> None:
        if self.make_error is not None:
            raise self.make_error(may_have_run=False)
        if any(member._name == address for member in self.members):
            raise ValueError(f"{address} is already a member of the pool")
        self.members += (self._launch(Member(self, address, 0)),)
        self.changed.notify()

    @protected
    def remove(self, address: str) -> None:
        leaving = [member for member in self.members if member._name == address]
        if not leaving:
            raise ValueError(f"{address} is no member of the pool")
        self.members = tuple(member for member in self.members if member not in leaving)
        self._dismiss(leaving[0])
        self.changed.notify()

    async def _change(self, change: Callable[[], Awaitable[None]]) -> None:
        """One at a time, and after the members of a cancelled one have left."""
        await self._wait_until(
            lambda: not self._is_changing and self._supervised.issubset(self.members)
        )
        self._is_changing = True
        try:
            await change()
        finally:
            self._is_changing = False
            self.changed.notify()

    async def _resize(self, size: int) -> None:
        self._size = size
        try:
            await self._grow(range(len(self.members), size))
            self.members, leaving = self.members[:size], self.members[size:]
            await self._retire(leaving)
        finally:
            self._size = len(self.members)

    async def _roll(self) -> None:
        for index, old in enumerate(self.members):
            if self.launcher.can_overlap:
                [new] = await self._start_members([index])
                self._replace(index, new)
                await self._retire([old])
            else:
                await self._swap(index, old)

    async def _swap(self, index: int, old: Member) -> None:
        """Stop first and start second. If that fails, the place keeps a member that restarts."""
        new = Member(self, old._name, index)
        self._successors[new] = old
        self._replace(index, self._launch(new))
        self._dismiss(old)
        await self._wait_until(lambda: new not in self._successors)
        if new._child is None and new._error is not None:
            raise new._error

    def _replace(self, index: int, new: Member) -> None:
        self.members = (*self.members[:index], new, *self.members[index + 1 :])
        self.changed.notify()

    async def _grow(self, indices: Iterable[int]) -> None:
        self.members += tuple(await self._start_members(indices))
        self.changed.notify()

    async def _start_members(self, indices: Iterable[int]) -> list[Member]:
        """All of them or none."""
        names = {index: f"member {index} of {self._service}" for index in indices}
        new = [self._launch(Member(self, name, index)) for index, name in names.items()]

        def failures() -> list[Exception]:
            return [member._error for member in new if member._error and not member._child]

        try:
            await self._wait_until(lambda: failures() or all(member._child for member in new))
            if failures():
                raise failures()[0]
        except BaseException:
            for member in new:
                self._dismiss(member)
            raise
        return new

    async def _retire(self, members: Collection[Member]) -> None:
        for member in members:
            self._dismiss(member)
        self.changed.notify()
        await self._wait_until(lambda: self._supervised.isdisjoint(members))


def _why_not_ready(member: Member) -> str:
    channel = member._child.channel if member._child and member._is_running else None
    if channel is None:
        return member._named(member._error or "it is starting")
    if channel.make_error is not None:
        return member._named(channel.make_error(may_have_run=False))
    return member._named("it is draining" if member._is_leaving else "it has not answered")
