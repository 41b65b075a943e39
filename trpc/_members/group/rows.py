"""A group's stream: one item of each rank makes a row, and the reader's credit goes to them all."""

from collections.abc import Sequence
from typing import Any, cast

from ..._client import Attempt
from ..._codec import Received
from ..._connection.base import Connection
from ..._connection.devices import to_device
from ..._connection.stream import Inlet
from ..._errors import RPCStreamingError
from .broadcast import Broadcast


class _Row:
    __slots__ = ("payloads", "totals")

    def __init__(self, payloads: Sequence[bytes | Received], totals: Sequence[int]) -> None:
        """`totals` are each rank's bytes, up to and including this row."""
        self.payloads = payloads
        self.totals = totals

    def __len__(self) -> int:
        return sum(map(len, self.payloads))


class Rows:
    """The ranks' own inlets hold only the items that wait for the rest of their row."""

    def __init__(self, broadcast: Broadcast, reader: Inlet, window: int | None) -> None:
        """Make it once the call has been sent to every rank."""
        self.count = 0
        self._broadcast = broadcast
        self._reader = reader
        self._attempts: list[Attempt] = [attempts[0] for attempts in broadcast.attempts]
        self._inlets = [cast(Inlet, attempt.inlet) for attempt in self._attempts]
        self._connections = [cast(Connection[Any], each.connection) for each in self._attempts]
        limits = self._connections[0].wire.limits
        items = min(limits.max_stream_items, window or limits.max_stream_items)
        self._window_bytes = limits.max_stream_bytes
        # Each rank's bytes: that have gone into rows, and that the reader has taken.
        self._totals: Sequence[int] = [0] * len(self._attempts)
        self._totals_read: Sequence[int] = self._totals
        # What the reader allows: so many rows, and a window beyond so many bytes of each rank.
        self._credit: tuple[int, Sequence[int]] = items, self._totals
        self._credit_passed_on: object = self._credit
        reader.attach(self._decode, self._on_credit, items, self._window_bytes)

    def has_work(self) -> bool:
        has_row = all(inlet.has_item() for inlet in self._inlets)
        return has_row or self._credit is not self._credit_passed_on or self.is_ending()

    def has_finished_step(self) -> bool:
        """Whether each rank has yielded or ended, or one has failed."""
        return self._broadcast.has_failed() or self.has_heard_from_every_rank()

    def has_heard_from_every_rank(self) -> bool:
        return all(
            attempt.state == "done" or inlet.has_item()
            for attempt, inlet in zip(self._attempts, self._inlets, strict=True)
        )

    def is_ending(self) -> bool:
        """Whether no more rows can come."""
        ranks = list(zip(self._attempts, self._inlets, strict=True))
        ended = [
            r for r, (each, i) in enumerate(ranks) if each.state == "done" and not i.has_item()
        ]
        if not ended or self._broadcast.has_failed():
            return self._broadcast.has_failed()
        if any(inlet.has_item() for inlet in self._inlets):
            message = (
                f"{self._broadcast.names[ended[0]]} ended the stream {self._broadcast.method!r} "
                f"after {self.count} items, and another rank went on; every rank must yield the "
                "same number"
            )
            self._broadcast.fail(ended[0], RPCStreamingError(message))
            return True
        return len(ended) == len(ranks)

    def has_caught_up(self) -> bool:
        """After a failure: whether the others have sent as many items as the failed rank."""
        ranks = list(zip(self._attempts, self._inlets, strict=True))
        ended = [inlet.items_put for attempt, inlet in ranks if attempt.state == "done"]
        rows = min(ended, default=0)
        return all(inlet.items_put >= rows for _, inlet in ranks)

    async def deliver(self) -> None:
        """Give the reader the rows that are complete."""
        rows = []
        while all(inlet.has_item() for inlet in self._inlets):
            payloads = [inlet.take_encoded() for inlet in self._inlets]
            for connection, payload in zip(self._connections, payloads, strict=True):
                if connection.decoder.is_for_gpu:
                    await to_device(connection.runtime, connection.decoder, payload)
            self._totals = [total + len(p) for total, p in zip(self._totals, payloads, strict=True)]
            rows.append(_Row(payloads, self._totals))
        self.count += len(rows)
        if rows:
            self._reader.put(rows)

    def pass_on_credit(self) -> None:
        if (credit := self._credit) is not self._credit_passed_on:
            self._credit_passed_on = credit
            self._grant(*credit)

    def has_room(self) -> bool:
        items, totals_read = self._credit
        return self.count < items and all(
            total < read + self._window_bytes
            for total, read in zip(self._totals, totals_read, strict=True)
        )

    def allow_one_step(self) -> None:
        self._grant(self.count + 1, self._totals)

    def _grant(self, items: int, totals: Sequence[int]) -> None:
        for connection, attempt, total in zip(
            self._connections, self._attempts, totals, strict=True
        ):
            connection.grant(attempt.id, items, total + self._window_bytes)

    # These two run in the reader's thread.

    def _decode(self, row: _Row) -> list[Any]:
        self._totals_read = row.totals
        return [
            connection.decode(payload)
            for connection, payload in zip(self._connections, row.payloads, strict=True)
        ]

    def _on_credit(self, items: int, _size: int) -> None:
        self._credit = items, self._totals_read
        self._broadcast.ticket.notify()
