"""A group: each call runs on every rank, and the ranks live and die together.

Collectives pair up by their order alone, so two rules keep the ranks in step:

- A call is sent once the one before it has been sent to every rank. A small message could otherwise
  overtake a large one on some connections and not on others.
- A plain method's call also waits for its *turn*, which comes when every rank has finished the
  plain call before. The ranks' one thread could not run it sooner anyway. And so a call that is
  cancelled in the queue is dropped everywhere, and a rank whose call failed before its collective
  cannot join that collective with its next call.

Calls take no task here, unless they are in trouble. Each rank's task waits for the rank's end.
"""

from collections.abc import Collection
from functools import partial

from .._client import Channel
from .._client.call import ClientCall
from .._client.destination import Arguments
from .._codec import Parcel
from .._connection.failures import overloaded
from .._errors import RPCConnectionLost, RPCError
from .._options import ClientSettings
from .._protocol import Mode
from .._runtime import Nursery, Task
from .attempt import Attempt
from .broadcast import Broadcast
from .launcher import Launcher
from .member import Member, Supervisor
from .shares import Shares, encode_shares, gather_shares


class Group(Supervisor):
    def __init__(
        self,
        nursery: Nursery,
        settings: ClientSettings,
        launcher: Launcher,
        *,
        service: str,
        size: int,
        straggler_timeout: float,
    ) -> None:
        super().__init__(nursery, f"the group of {service}", settings, launcher)
        self._names = [f"rank {rank} of {service}" for rank in range(size)]
        self._straggler_timeout = straggler_timeout
        self._channels: list[Channel] = []
        self._plain_methods: Collection[str] = ()
        # Calls that are not yet sent: those that need a turn, and the others. Callers bound them.
        self._queues: tuple[dict[ClientCall, None], dict[ClientCall, None]] = {}, {}
        self._broadcasts: dict[ClientCall, Broadcast] = {}
        self._sending: Broadcast | None = None
        self._turn_holders: set[Broadcast] = set()
        self._watched: set[Broadcast] = set()
        self._is_dispatching = False
        self._start_error: Exception | None = None

    async def start(self) -> None:
        self.members = tuple(
            self._launch(Member(self, name, rank)) for rank, name in enumerate(self._names)
        )
        try:
            await self._wait_until(lambda: all(member._child for member in self.members))
        except RPCError as lost:
            raise self._start_error or lost from None
        children = [member._child for member in self.members if member._child]
        self._channels = [child.channel for child in children]
        self._plain_methods = {name for child in children for name in child.plain_methods}
        self.encoder = self._channels[0].encoder
        self.state = "ready"

    def close(self) -> None:
        if self.make_error is None and any(c.mode == Mode.ONE_WAY for c in self._broadcasts):
            self.nursery.start(self._close_after_one_way_calls, "close of a group")
        else:
            super().close()

    async def _close_after_one_way_calls(self, task: Task) -> None:
        await self.changed.wait_for(
            lambda: all(call.mode != Mode.ONE_WAY for call in self._broadcasts),
            self.runtime,
            self.settings.close_timeout,
        )
        super().close()

    # The way of a call.

    def encode(self, call: ClientCall, stream_types: tuple[type, ...]) -> Shares:
        arguments = call.method, call.args, call.kwargs, call.metadata, stream_types
        return encode_shares(self.encoder, len(self._names), *arguments)

    def copy_arguments(self, call: ClientCall, payload: bytes | Parcel) -> Arguments:
        assert isinstance(payload, Shares)
        copy_of = super().copy_arguments
        args, kwargs, metadata = zip(*(copy_of(call, part) for part in payload.parts), strict=True)
        by_place = gather_shares(dict(enumerate(call.args)), [dict(enumerate(a)) for a in args])
        return list(by_place.values()), gather_shares(call.kwargs, kwargs), metadata[0]

    def submit(self, call: ClientCall) -> None:
        if not self._accept(call):
            return
        queue = self._queues[call.method not in self._plain_methods]
        if not call.block and len(queue) >= (most := self.settings.limits.max_in_flight):
            reason = f"{call.method!r} was not sent: {self.address} is at max_in_flight={most}"
            call.end(overloaded(reason))
            return
        queue[call] = None
        self._dispatch()

    def cancel(self, call: ClientCall, error: BaseException | None = None) -> None:
        for queue in self._queues:
            queue.pop(call, None)
        call.end(error)
        if (broadcast := self._broadcasts.get(call)) is not None:
            broadcast.cancel()

    def _unfinished_calls(self) -> list[ClientCall]:
        return [*self._queues[0], *self._queues[1], *self._broadcasts]

    def _dispatch(self) -> None:
        if self._is_dispatching:
            return
        self._is_dispatching = True
        try:
            plain, others = self._queues
            while self._sending is None and self.make_error is None:
                queue = plain if plain and not self._turn_holders else others
                if not queue:
                    break
                del queue[call := next(iter(queue))]
                self._send(call, needs_turn=queue is plain)
        finally:
            self._is_dispatching = False

    def _send(self, call: ClientCall, *, needs_turn: bool) -> None:
        for member, channel in zip(self.members, self._channels, strict=True):
            if channel.make_error is not None:  # it drains, or its task has yet to see its death
                error = channel.make_error(may_have_run=False)
                call.end(_lost(self._why_lost(member, error), error, may_have_run=False))
                return
        broadcast = Broadcast(call, self._channels, self._names, self._on_change)
        self._broadcasts[call] = self._sending = broadcast
        if needs_turn:
            self._turn_holders.add(broadcast)
        broadcast.send()

    def _on_change(self, broadcast: Broadcast, ended: Attempt | None) -> None:
        if ended is not None and ended.error is not None and ended.channel.make_error is not None:
            self._lose_rank(self.members[broadcast.attempts.index(ended)], ended.error)
        if broadcast is self._sending and not broadcast.unsent:
            self._sending = None
        if broadcast.is_in_trouble:
            if broadcast not in self._watched:
                self._watch(broadcast)
            self.changed.notify()
        elif not broadcast.unanswered:
            self._finish(broadcast)
        elif broadcast.rows:  # it has begun everywhere, and may never end
            self._turn_holders.discard(broadcast)
        self._dispatch()

    def _finish(self, broadcast: Broadcast) -> None:
        del self._broadcasts[broadcast.call]
        self._turn_holders.discard(broadcast)
        self._watched.discard(broadcast)
        if broadcast is self._sending:
            self._sending = None
        broadcast.finish()
        if broadcast.call.mode == Mode.ONE_WAY:
            self.changed.notify()

    def _watch(self, broadcast: Broadcast) -> None:
        self._watched.add(broadcast)
        if broadcast.call.method in self._plain_methods:
            self._turn_holders.add(broadcast)
        if self.make_error is None:
            name = f"wait for the ranks of {broadcast.call.method!r}"
            self.nursery.start(partial(self._settle, broadcast), name, self._context.copy())

    async def _settle(self, broadcast: Broadcast, task: Task) -> None:
        """Once one rank has finished a call in trouble, the others have `straggler_timeout`."""
        wait = partial(self.changed.wait_for, runtime=self.runtime)
        unfinished, timeout = broadcast.unfinished_ranks, self._straggler_timeout

        def is_settled() -> object:
            return self.make_error or not unfinished()

        await wait(lambda: self.make_error or len(unfinished()) < len(self._names))
        if not await wait(is_settled, timeout=timeout) and broadcast.is_paused_by_its_reader():
            broadcast.cancel()
            await wait(is_settled, timeout=timeout)
        if self.make_error is not None:
            return
        if stuck := unfinished():
            self._lose_stragglers(broadcast, stuck)
        else:
            self._finish(broadcast)
            self._dispatch()

    def _lose_stragglers(self, broadcast: Broadcast, stuck: list[int]) -> None:
        reason = (
            f"{self.address} was stopped: rank {', '.join(map(str, stuck))} did not finish "
            f"{broadcast.call.method!r} within straggler_timeout={self._straggler_timeout:g} s"
        )
        if (error := broadcast.first_error) is not None:
            error.add_note(reason)
            broadcast.call.end(error)
        after = "it was cancelled" if error is None else f"this error: {error}"
        self.end_with("lost", partial(_lost, f"{reason} after {after}", error))

    # The life of a rank.

    async def _supervise(self, member: Member) -> None:
        try:
            async with self.launcher.start(member._name, member._index, len(self._names)) as child:
                channel = child.channel
                channel.on_room = self.changed.notify
                member._child, member._is_running = child, True
                self._set_state(member, "ready")
                await channel.changed.wait_for(
                    lambda: member._is_leaving or (channel.make_error and channel.end is None),
                    self.runtime,
                )
                if channel.make_error is not None:
                    self._lose_rank(member, channel.make_error(may_have_run=False))
                self._set_state(member, "draining")
        except Exception as error:
            if member._is_running:  # a crash of our own
                raise
            if self.make_error is None:  # later errors follow from the first
                self._start_error = error
            self._lose_rank(member, error)

    def _lose_rank(self, member: Member, error: BaseException) -> None:
        if self.make_error is None:
            self.end_with("lost", partial(_lost, self._why_lost(member, error), error))

    def _why_lost(self, member: Member, error: BaseException) -> str:
        return f"{self.address} was lost: {member._named(error)}"

    def _dismiss(self, member: Member) -> None:
        super()._dismiss(member)
        if self.state == "lost" and member._task is not None:
            member._task.cancel()  # it may be stuck in a collective, so it gets little time


def _lost(message: str, cause: BaseException | None, may_have_run: bool) -> RPCError:
    # A rank's own cause, such as its exit status, says more than the error that carried it here.
    if isinstance(cause, RPCConnectionLost):
        return RPCConnectionLost(message, cause.cause, cause.traceback, may_have_run=may_have_run)
    return RPCConnectionLost(message, cause, may_have_run=may_have_run)
