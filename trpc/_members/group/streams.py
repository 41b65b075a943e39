"""A group's stream. A plain generator takes a turn for each step, and an async one runs freely."""

from ..._client import CallRequest, Encoded
from ..._connection.stream import Inlet
from ..._errors import RPCTimeout
from ..._runtime import protected
from .broadcast import Broadcast
from .order import Order
from .rows import Rows
from .ticket import Ticket


@protected
async def run_stream(
    order: Order, ticket: Ticket, request: CallRequest[Encoded], reader: Inlet, *, needs_turn: bool
) -> None:
    broadcast = None
    try:
        await order.wait_to_send(ticket)
        first_window = 1 if needs_turn else request.window
        broadcast = order.make_broadcast(ticket, [request._replace(window=first_window)])
        await order.send(broadcast)
        if broadcast.has_reached_every_rank():
            reader.mark_sent()
            rows = Rows(broadcast, reader, request.window)
            await (_take_steps if needs_turn else _run_freely)(order, ticket, rows)
            await _wait_for_other_refusals(order, broadcast, rows)
        broadcast.is_suspect = True
        broadcast.cancel()
        await order.wait_for_ranks(broadcast)
    finally:
        # A step that was sent in a turn runs on every rank, so it may be long and healthy on one.
        has_expired = request.expiry <= order.group.runtime.now()
        is_suspect = not needs_turn or has_expired or isinstance(reader.error, RPCTimeout)
        # The close needs a turn, since a generator's cleanup may use collectives too.
        order.finish(ticket, broadcast, is_suspect=is_suspect, needs_turn=needs_turn)
    if (error := broadcast.error()) is not None:
        raise error


async def _take_steps(order: Order, ticket: Ticket, rows: Rows) -> None:
    """The generator gets credit for one item in each turn. This returns within a turn."""
    while True:
        await ticket.wait(rows.has_finished_step)
        await rows.deliver()
        if rows.is_ending():
            return
        if not ticket.is_closing:  # this task may learn only at its next wait that its reader left
            order.end_turn(ticket)
        await ticket.wait(lambda: rows.has_room() or rows.is_ending())
        await order.wait_for_turn(ticket)
        if rows.is_ending():
            return
        rows.allow_one_step()


async def _run_freely(order: Order, ticket: Ticket, rows: Rows) -> None:
    while True:
        await ticket.wait(rows.has_work)
        await rows.deliver()
        rows.pass_on_credit()
        if rows.is_ending():
            break
    await ticket.wait(rows.has_caught_up, order.straggler_timeout)
    await rows.deliver()


async def _wait_for_other_refusals(order: Order, broadcast: Broadcast, rows: Rows) -> None:
    """The reader may retry only if every rank refuses, and a cancellation would hide that."""
    if not rows.count and broadcast.was_refused():
        await broadcast.ticket.wait(rows.has_heard_from_every_rank, order.straggler_timeout)
