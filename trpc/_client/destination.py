"""Where a client's calls go: one server's channel, or a pool or a group of servers.

A destination ends in two steps. `close` fails the calls that somebody waits for, and refuses new
ones. The owner of the block then lets the one-way calls go on for a while, in `finish`, after which
`abort` ends whatever is left.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from .._codec import Decoder, Encoder, Parcel, Received, SharedBuffer
from .._connection.failures import summarize
from .._connection.stream import Inlet
from .._errors import RPCCancelled, RPCConnectionLost, RPCError
from .._options import ClientSettings
from .._protocol import Mode
from .._protocol.offer import Offer
from .._runtime import Block, Condition, Nursery
from .request import CallRequest, Encoded, Values

logger = logging.getLogger("trpc")

State = Literal["connecting", "ready", "lost", "closed"]
# Makes a fresh error for one call. It takes one keyword, `may_have_run`.
MakeError = Callable[..., RPCError]

# How long a closing client waits for a server that takes up none of its one-way calls.
_DELIVERY_PATIENCE = 30.0


class Destination(ABC):
    """Its attributes may be read from anywhere. Its methods run on the loop, but for `encode`."""

    def __init__(self, nursery: Nursery, address: str, settings: ClientSettings, name: str) -> None:
        self._name = name
        self.nursery = nursery
        self.runtime = nursery.runtime
        self.address = address
        self.settings = settings
        self.encoder = Encoder(settings.limits, settings.admitted)
        self.state: State = "connecting"
        #: False from `close` on. The state follows once the one-way calls have had their time.
        self.is_open = True
        self.changed = Condition()
        #: Notified as calls are sent and end, which is too often for the waiters of `changed`.
        self.calls_changed = Condition()
        #: Why new calls fail at once, if they do.
        self.make_error: MakeError | None = None
        #: Whether the first attempt has found a listener, or has found that there is none.
        self.has_dialled = False
        #: The thread that is blocked in `RPCClient.close`, if any.
        self.closing_thread: int | None = None
        #: When a server last showed that it takes up one-way calls.
        self.progressed_at = -math.inf
        self.has_had_one_way_calls = False
        # One-way calls whose verbs have not returned yet: in middleware, or waiting for room.
        self._one_way_callers = 0
        self._dropped_count = 0
        self._unlogged_count = 0
        self._owns_server = False

    @abstractmethod
    def call(self, request: CallRequest[Encoded]) -> Awaitable[Any]:
        """The result, within the request's expiry. A one-way call returns once it is taken."""

    @abstractmethod
    def start_stream(self, request: CallRequest[Encoded], inlet: Inlet) -> None:
        """The inlet gets the items and the end. Closing it cancels the call."""

    @abstractmethod
    def offer(self) -> Offer | None:
        """What a server that is connected said in its handshake. For any thread."""

    def share(self, size: int) -> SharedBuffer | None:
        """Memory that the server of the next call can read, if that server is known already."""
        return None

    def encode(self, method: str, values: Values, stream_types: tuple[type, ...]) -> Encoded:
        payload, depth = self.encoder.encode_arguments(method, *values, stream_types)
        return Encoded((payload,), depth)

    def copy_values(self, values: Values, encoded: Encoded) -> Values:
        """What `encode` made of `values`, as values again, which share nothing with them."""
        return self._decode(encoded.payloads[0])

    def refusal(self, request: CallRequest[Any]) -> MakeError | None:
        """Why this call must fail at once, if it must."""
        if not self.is_open and request.mode != Mode.ONE_WAY and self.state != "closed":
            return self._closed_error
        return self.make_error

    def error_if_closed(self, *, may_have_run: bool) -> RPCError | None:
        if self.is_open:
            return None
        make_error = self.make_error if self.state == "closed" else None
        return (make_error or self._closed_error)(may_have_run=may_have_run)

    @contextmanager
    def one_way_caller(self) -> Iterator[None]:
        """Around a one-way call until it is taken, so that a clean exit waits for it."""
        if (refusal := self.error_if_closed(may_have_run=False)) is not None:
            raise refusal
        self._one_way_callers += 1
        try:
            yield
        except RPCError:
            self._dropped_count += not self.is_open  # nobody may look at its future any more
            raise
        finally:
            self._one_way_callers -= 1
            self.calls_changed.notify()

    def note_lost(self, method: str, error: BaseException) -> None:
        """A one-way call did not run, or not to its end, and its caller has moved on."""
        may_have_run = getattr(error, "may_have_run", False)
        if not self.is_open and (self._owns_server or not may_have_run):
            self._dropped_count += 1
            return
        self._unlogged_count += 1
        if self._unlogged_count == 1:  # a death takes thousands at once
            self.runtime.post(self._log_lost, method, str(error))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._fail_awaited_calls(self._closed_error)
            self.changed.notify()

    async def finish(self, block: Block[Any] | None, grace: float | None) -> RPCCancelled | None:
        """Wait for `close`, give the one-way calls their time, and `abort`.

        A server of our own stops next, so its calls get `grace` to end. With None it is another's,
        and only has to take them up. Returns the error for a block that was left cleanly.
        """
        self._owns_server = grace is not None
        await self.changed.wait_for(lambda: not self.is_open, self.runtime)
        wait = self._deliver_one_way_calls if grace is None else partial(self._see_out, grace)
        await (wait() if block is None else block.wait_unless_hurried(wait, None, 0))
        count = self._dropped_count + self._one_way_callers + self._count_one_way_calls()
        self.abort()
        if not count:
            return None
        calls = "1 one-way call was" if count == 1 else f"{count} one-way calls were"
        is_hurried = block is not None and block.is_hurried
        if grace is None:
            problem = f"{calls} not taken up by {self.address} before the client closed"
        else:
            problem = f"{calls} dropped or cancelled as {self._name} closed"
        if is_hurried:
            problem += ", because an exception or a cancellation left its block"
        elif grace is not None:
            problem += f", with grace={grace:g} s"
        if grace == 0 or is_hurried:
            logger.warning("%s", problem)
            return None
        return RPCCancelled(problem)

    def abort(self, make_error: MakeError | None = None) -> None:
        """Fail every call now, and begin to stop in good order."""
        self.is_open = False
        self._abort(make_error or self._closed_error)
        self.calls_changed.notify()

    def on_crash(self, error: BaseException) -> None:
        self.abort(partial(RPCConnectionLost, f"{self._name} failed: {summarize(error)}", error))

    @abstractmethod
    def _fail_awaited_calls(self, make_error: MakeError) -> None:
        """All but the one-way calls."""

    @abstractmethod
    def _abort(self, make_error: MakeError) -> None: ...

    @abstractmethod
    def _count_one_way_calls(self) -> int:
        """Those that have been taken, and that `abort` would lose."""

    async def _deliver_one_way_calls(self) -> None:
        await self._wait_while_progressing(self._has_no_one_way_calls)

    async def _see_out(self, grace: float) -> None:
        await self.calls_changed.wait_for(self._has_no_one_way_calls, self.runtime, grace)

    async def _wait_while_progressing(self, is_met: Callable[[], object]) -> bool:
        began = self.runtime.now()
        while True:
            left = max(began, self._last_progress()) + _DELIVERY_PATIENCE - self.runtime.now()
            if left <= 0:
                return False
            if await self.calls_changed.wait_for(is_met, self.runtime, left):
                return True

    def _last_progress(self) -> float:
        return self.progressed_at

    def _has_no_one_way_calls(self) -> bool:
        return self.state == "closed" or not (self._one_way_callers or self._count_one_way_calls())

    def _closed_error(self, *, may_have_run: bool) -> RPCError:
        return RPCCancelled(f"{self._name} was closed", may_have_run=may_have_run)

    def _log_lost(self, method: str, reason: str) -> None:
        others, self._unlogged_count = self._unlogged_count - 1, 0
        more = f" and {others} more" if others else ""
        logger.warning("the one-way call of %r%s may be lost: %s", method, more, reason)

    def _decode(self, payload: bytes | Parcel) -> Values:
        decoder = Decoder(self.settings.limits, None, self.settings.admitted)
        if isinstance(payload, bytes):
            return Values(*decoder.decode_arguments(payload, []))
        received = Received(payload.body, payload.data_view().toreadonly())
        return Values(*decoder.decode_arguments(received, payload.streams))
