"""The group as its client's destination. Its ranks live and die together."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..._client import CallRequest, Channel, Encoded, Values
from ..._client.destination import MakeError
from ..._connection.failures import overloaded
from ..._connection.stream import Inlet
from ..._errors import RPCError, RPCStreamingError
from ..._options import ClientSettings
from ..._protocol import Kind, Mode, Offer
from ..._runtime import Nursery, protected
from ..launcher import Launcher
from ..member import Member
from ..supervisor import Run, Supervisor, lost
from .batches import Batches
from .order import Order
from .shares import copy_shares, encode_shares
from .streams import run_stream
from .ticket import Ticket


class Group(Supervisor):
    def __init__(
        self,
        nursery: Nursery,
        make_client: Callable[[Channel], Any],
        *,
        settings: ClientSettings,
        launcher: Launcher,
        service: str,
        size: int,
        straggler_timeout: float,
        names: Sequence[str] = (),
    ) -> None:
        super().__init__(nursery, f"the group of {service}", settings, launcher, make_client)
        self._names = names or [f"rank {rank} of {service}" for rank in range(size)]
        self._order = Order(self, self._names, straggler_timeout, self._lose_rank, self._lose_group)
        self._batches = Batches(self._order)
        self._offer = Offer()
        self._start_error: Exception | None = None

    async def start(self) -> None:
        self.members = tuple(
            self._launch(self._make_member(name, rank)) for rank, name in enumerate(self._names)
        )
        try:
            await self._wait_until(lambda: all(member._child for member in self.members))
        except RPCError as error:
            raise self._start_error or error from None
        self._order.channels = [member._child.channel for member in self.members if member._child]
        if (end := self._order.channels[0].end) is not None:
            self._offer = end.wire.offer
        self.state = "ready"

    def encode(self, method: str, values: Values, stream_types: tuple[type, ...]) -> Encoded:
        return encode_shares(self.encoder, len(self._names), method, values, stream_types)

    def copy_values(self, values: Values, encoded: Encoded) -> Values:
        return copy_shares(values, encoded, self._decode)

    # The way of a call.

    def _begin(self, request: CallRequest[Encoded], inlet: Inlet | None) -> Run:
        order, name = self._order, request.method
        if self._offer.method(name).kind == Kind.SESSION:
            message = f"{name!r} is a session, which a group cannot open; use one rank's own client"
            raise RPCStreamingError(message, TypeError(message))
        if request.is_entered:  # so that no rank opens a session that was registered later
            request = request._replace(is_entered=False)
        if order.has_room():
            return self._admit(order.issue_ticket(request), request, inlet)
        if not request.block:
            raise overloaded(
                f"{name!r} was not sent: {self.address} has the {order.most_calls} calls "
                "that max_in_flight and max_calls allow"
            )
        order.line_up_for_room(ticket := order.issue_ticket(request))
        return partial(self._admit_and_run, ticket, request, inlet)

    @protected
    async def _admit_and_run(
        self, ticket: Ticket, request: CallRequest[Encoded], inlet: Inlet | None
    ) -> Any:
        try:
            await self._order.wait_for_room(ticket)
        except BaseException:
            self._order.leave(ticket)
            raise
        return await self._admit(ticket, request, inlet)()

    def _admit(self, ticket: Ticket, request: CallRequest[Encoded], inlet: Inlet | None) -> Run:
        order, method = self._order, self._offer.method(request.method)
        order.admit(ticket)
        if method.kind == Kind.BATCHED and inlet is None:
            return self._batches.join(ticket, request, method)
        needs_turn = method.kind == (Kind.FUNCTION if inlet is None else Kind.GENERATOR)
        if needs_turn:
            self._batches.close_all()  # a later call must not overtake this one by joining them
        order.line_up_to_send(ticket, needs_turn=needs_turn)
        if inlet is None:
            return partial(order.call, ticket, request)
        if needs_turn:
            inlet.before_abandon = partial(self._line_up_close, ticket)
        return partial(run_stream, order, ticket, request, inlet, needs_turn=needs_turn)

    def _line_up_close(self, ticket: Ticket) -> None:
        """A generator's cleanup comes before whatever its reader calls next."""
        if ticket in self._order:
            self._batches.close_all()
            ticket.is_closing = True
            self._order.line_up_for_turn(ticket)

    def _fail_awaited_calls(self, make_error: MakeError) -> None:
        for ticket in self._order:
            if ticket.request is not None and ticket.request.mode != Mode.ONE_WAY:
                ticket.interrupt(make_error)

    def _fail_all_calls(self, make_error: MakeError) -> None:
        for ticket in self._order:
            ticket.interrupt(make_error)

    async def _see_out(self, grace: float) -> None:
        """A rank that stops closes its generators in any order, and drops what it has not begun.

        Its teardown's collectives could pair up with those, so the last turns are taken first.
        """
        end_of_grace, order = self.runtime.now() + grace, self._order
        await super()._see_out(grace)
        timeout = min(end_of_grace - self.runtime.now(), order.straggler_timeout)
        await self.calls_changed.wait_for(order.is_empty, self.runtime, timeout)

    # The life of a rank.

    async def _supervise(self, member: Member) -> None:
        try:
            async with self.launcher.start(member._name, member._index, len(self._names)) as child:
                channel = child.channel
                member._child, member._is_running = child, True
                self.set_state(member, "ready")
                await channel.changed.wait_for(
                    lambda: member._is_leaving or (channel.make_error and channel.end is None),
                    self.runtime,
                )
                if channel.make_error is not None:
                    self._lose_rank(member._index, channel.make_error(may_have_run=False))
                self.set_state(member, "draining")
        except Exception as error:
            if member._is_running:  # a crash of our own
                raise
            if self.make_error is None:  # later errors follow from the first
                self._start_error = error
            self._lose_rank(member._index, error)

    def _lose_rank(self, rank: int, error: BaseException) -> None:
        if self.make_error is None:
            member = self.members[rank]
            member._error = error if isinstance(error, Exception) else None
            self._lose_group(f"{self.address} was lost: {member._named(error)}", error)

    def _lose_group(self, message: str, cause: BaseException | None) -> None:
        for member in self.members:
            member._error = member._error or lost(message, cause, False)
        self._end_with("lost", partial(lost, message, cause))

    def _dismiss(self, member: Member) -> None:
        super()._dismiss(member)
        if self.state == "lost" and member._task is not None:
            member._task.cancel()  # it may be stuck in a collective, so it gets little time
