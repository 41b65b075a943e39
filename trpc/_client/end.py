"""The client's end of one connection: the attempts that it has sent, and their answers."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from .._codec import Parcel, Received
from .._connection.base import Connection
from .._connection.failures import (
    failed_after_items,
    invites_retry,
    source_failed,
    timed_out,
    to_error,
    torn,
)
from .._connection.outlet import Outlet
from .._errors import ProtocolError, RPCConnectionLost, RPCEncodeError
from .._limits import KIB, LARGE
from .._options import ClientSettings
from .._protocol import ClientWire, Code, Failure, Kind, Mode, Offer, events
from .._runtime import Condition, Runtime, Task, is_cancellation
from .._transport import Link
from .attempt import Attempt, Backlog
from .destination import MakeError
from .request import Encoded
from .session import OpenSession, feeding
from .spent import check_unspent, spend
from .upload import Upload

logger = logging.getLogger("trpc")

_NO_ARGUMENTS = Encoded((b"",), 0)
# With these a server says that it did not run a one-way call to its end. It logs other failures.
_NOT_DONE = (Code.REFUSED, Code.CANCELLED, Code.FAILED)


class Owner(Protocol):
    """What an end needs of its channel."""

    runtime: Runtime
    address: str
    settings: ClientSettings
    backlog: Backlog
    changed: Condition
    calls_changed: Condition
    progressed_at: float
    on_room: Callable[[], None]

    def on_ready(self, end: "ClientEnd") -> None: ...

    def on_drain(self, failure: Failure) -> None: ...

    def note_lost(self, method: str, error: BaseException) -> None: ...

    def linger(self, thread: int | None) -> float: ...


class ClientEnd(Connection[ClientWire]):
    def __init__(self, channel: Owner, link: Link) -> None:
        settings = channel.settings
        super().__init__(channel.runtime, link, ClientWire(settings.limits, link), settings)
        self.goodbye: Failure | None = None
        #: The methods of the one-way calls that the server has not finished, by their ids.
        self.one_way_calls: dict[int, str] = {}
        #: Those among them that wait for a place in a server that is full.
        self.waiting_for_place: set[int] = set()
        #: After `watch_threads`: who uses the server's threads past the pool, with how many calls.
        #: That is a session, whose calls share one thread, or a call of the member's own client.
        self.thread_users: Counter[int] = Counter()
        self._thread_user_of: dict[int, int] | None = None
        self._channel = channel
        self._attempts: dict[int, Attempt] = {}  # those that somebody waits for
        self._cancelled: dict[int, Attempt] = {}  # supervised ones that the server may still run
        self._uploads: dict[int, Task] = {}
        self._is_admitting = False

    def watch_threads(self) -> None:
        if self._thread_user_of is None:
            self._thread_user_of = {}
            self.wire.watch_threads()
            self.flush()

    def can_send(self, size: int) -> bool:
        return not self.is_closed and self.wire.has_slot() and self.wire.has_room(size)

    def send(self, attempt: Attempt) -> None:
        request, payload, limits = attempt.request, attempt.payload, self.wire.limits
        arguments, method = request.arguments, request.method
        time_left = None if request.deadline == math.inf else request.deadline - self.runtime.now()
        # What goes to one rank in a turn must go to them all.
        if time_left is not None and time_left <= 0 and not attempt.turn:
            return attempt.end(timed_out(method, request.timeout or 0))
        mode, within = request.mode, request.within
        if within is not None and (within.has_ended or within.has_said_leave):
            return attempt.end(within.make_error(may_have_run=False))
        if request.is_entered and (within or self.wire).offer.may_be_session(method):
            mode, attempt.is_session = Mode.SESSION, True
        streams = payload.streams if isinstance(payload, Parcel) else []
        try:
            if attempt.size > limits.max_message_size or arguments.depth > limits.max_nesting:
                self.encoder.check_arguments(method, payload, arguments.depth)
            if streams:
                check_unspent(method, streams)  # another call may have been sent meanwhile
        except RPCEncodeError as error:
            return attempt.end(error)
        attempt.state, attempt.is_running, attempt.connection = "being read", True, self
        attempt.id = id = self.wire.start_call(
            method,
            payload,
            mode,
            time_left,
            len(streams),
            request.window or 0,
            attempt.turn,
            -1 if within is None else within.id,
        )
        if self._thread_user_of is not None and not attempt.is_supervised:
            self._count_thread_user(attempt, self._thread_user_of)
        is_alone = not self._attempts
        self._attempts[id] = attempt
        if attempt.inlet is not None:
            self.attach(attempt.inlet, id, request.window)
        if streams:
            self._start_uploads(attempt, streams)
        if attempt.size > KIB:  # a stream may last long
            attempt.request, attempt.payload = request.with_arguments(_NO_ARGUMENTS), b""
        if request.mode == Mode.ONE_WAY:  # its caller may go on to block the loop
            self.flush()
        else:
            self.flush_or_batch(not is_alone)
        if attempt.size <= LARGE:
            self._mark_sent(attempt)

    def cancel(self, attempt: Attempt, error: BaseException | None) -> None:
        """End an attempt from this side, and tell the server if it has heard of it."""
        id = attempt.id
        if id not in self._attempts:
            return
        if attempt.request.within is not None:
            attempt.request.within.has_cancelled_call = True
        self.wire.cancel(id)
        self.flush()  # now: a cancelled caller may go on to block the loop
        is_running = attempt.is_supervised and id in self.wire.calls and not self.is_closed
        if is_running:
            self._cancelled[id] = attempt
        self._end_attempt(id, error, is_running=is_running)
        if attempt.size > LARGE or attempt.upload_ids:
            self.on_room()

    def detach(self, attempt: Attempt) -> None:
        """Stop waiting for a one-way call that has been sent, and let it run."""
        if self._attempts.pop(attempt.id, None) is not None:
            self.one_way_calls[attempt.id] = attempt.request.method
            attempt.is_running = False
            attempt.end()

    def fail_attempts(self, make_error: MakeError, *, but_one_way: bool = False) -> None:
        for attempt in list(self._attempts.values()):
            if not (but_one_way and attempt.request.mode == Mode.ONE_WAY):
                self.cancel(attempt, make_error(may_have_run=attempt.state == "sent"))

    def forget_calls(self, make_error: MakeError | None) -> None:
        """No answer will come any more. With `make_error`, the one-way calls count as lost."""
        for id in list(self._cancelled):
            self._confirm(id, has_failed=True)
        if make_error is not None:
            for id, method in self.one_way_calls.items():
                error = make_error(may_have_run=id not in self.waiting_for_place)
                self._channel.note_lost(method, error)
        self.one_way_calls.clear()
        self.waiting_for_place.clear()

    def admit_waiting(self) -> None:
        backlog = self._channel.backlog
        if backlog.count and not self._is_admitting:
            self._is_admitting = True
            try:
                while not self.is_closed and (attempt := backlog.take_next(self.wire)):
                    self.send(attempt)
            finally:
                self._is_admitting = False
            self._channel.calls_changed.notify()

    def malformed(self, error: ProtocolError) -> Exception:
        return RPCConnectionLost(f"dropped the server at {self._channel.address}: {error}", error)

    def on_event(self, event: events.Event) -> None:
        if type(event) is events.Result:
            self._end_attempt(event.id, None, self.decoder.hold(event.payload))
            return
        match event:
            case events.End():
                if (attempt := self._attempts.get(event.id)) and attempt.open_session:
                    attempt.open_session.is_confirmed = True
                self._end_one_way_call(event.id)
                self._end_attempt(event.id)
            case events.Error():
                self._on_error(event.id, event.failure)
            case events.Opened():
                self._on_opened(self._attempts[event.id], event.offer)
            case events.Confirmed():
                self._confirm(event.id, has_failed=event.has_failed)
                self.on_room()
            case events.Cancel():
                self._stop_upload(event.id)
                if event.has_made_room:
                    self.on_room()
            case events.Queued():
                self._on_queued(event.id, event.is_queued)
            case events.Status():
                self._channel.changed.notify()
                self._channel.calls_changed.notify()
                self._channel.on_room()
            case events.Drain():
                self._channel.on_drain(event.failure)
            case events.Goodbye(failure=failure):
                is_known = failure.code in (Code.CANCELLED, Code.REFUSED, Code.PROTOCOL)
                self.goodbye = failure if is_known else failure._replace(code=Code.FAILED)
                self.close()
            case _:
                super().on_event(event)

    def on_ready(self) -> None:
        super().on_ready()
        self._channel.on_ready(self)

    def on_room(self) -> None:
        super().on_room()
        self.admit_waiting()
        self._channel.on_room()

    def on_payload_read(self, id: int) -> None:
        super().on_payload_read(id)
        if (attempt := self._attempts.get(id)) is not None:
            self._mark_sent(attempt)

    def on_payload_torn(self, id: int) -> None:
        if (attempt := self._attempts.get(id)) is None:
            return super().on_payload_torn(id)
        self.cancel(attempt, torn(f"the arguments of {attempt.request.method!r}"))

    def _count_thread_user(self, attempt: Attempt, user_of: dict[int, int]) -> None:
        within, method = attempt.request.within, attempt.request.method
        if (within or self.wire).offer.method(method).kind == Kind.FUNCTION:
            user_of[attempt.id] = user = attempt.id if within is None else within.id
            self.thread_users[user] += 1

    def _mark_sent(self, attempt: Attempt) -> None:
        attempt.mark_sent()
        if attempt.request.mode == Mode.ONE_WAY:
            self._channel.progressed_at = self.runtime.now()
            if not attempt.is_supervised:
                self.detach(attempt)

    def _on_opened(self, attempt: Attempt, offer: Offer | None) -> None:
        if offer is None:
            return attempt.mark_as_stream()
        method = attempt.request.method
        attempt.mark_opened(OpenSession(self._channel, self, attempt.id, method, offer))
        self.on_room()

    def _on_queued(self, id: int, is_queued: bool) -> None:
        attempt = self._attempts.get(id)
        if attempt is not None:
            attempt.is_queued = is_queued
            if attempt.request.mode != Mode.ONE_WAY:
                return
        if is_queued:
            self.waiting_for_place.add(id)
        else:
            self._take_up(id)

    def _take_up(self, id: int) -> None:
        self.waiting_for_place.discard(id)
        self._channel.progressed_at = self.runtime.now()
        self._channel.calls_changed.notify()

    def _end_one_way_call(self, id: int) -> str | None:
        """Returns its method, if it is a one-way call that nobody waits for."""
        self.waiting_for_place.discard(id)
        if (method := self.one_way_calls.pop(id, None)) is not None:
            self._take_up(id)
        return method

    def _on_error(self, id: int, failure: Failure) -> None:
        attempt, method = self._attempts.get(id), self._end_one_way_call(id)
        if attempt is None:
            if method is not None and failure.code in _NOT_DONE:
                self._channel.note_lost(method, to_error(failure))
            return self._end_attempt(id)
        error: BaseException = to_error(failure)
        if attempt.inlet and attempt.inlet.items_put and invites_retry(error):
            error = failed_after_items(attempt.request.method, error)
        attempt.has_failed_there = True
        self._end_attempt(id, error)

    def _confirm(self, id: int, *, has_failed: bool) -> None:
        self.waiting_for_place.discard(id)
        if (attempt := self._cancelled.pop(id, None)) is not None:
            attempt.is_running, attempt.has_failed_there = False, has_failed
            attempt.notify()

    def _end_attempt(
        self,
        id: int,
        error: BaseException | None = None,
        reply: bytes | Received | None = None,
        *,
        is_running: bool = False,
    ) -> None:
        if (attempt := self._attempts.pop(id, None)) is not None:
            self.inlets.pop(id, None)
            for upload_id in attempt.upload_ids:
                self._stop_upload(upload_id)
            attempt.is_running = is_running
            attempt.end(error, reply)
        if self._thread_user_of and (user := self._thread_user_of.pop(id, None)) is not None:
            self.thread_users[user] -= 1
            if not self.thread_users[user]:
                del self.thread_users[user]
        if self._channel.backlog.count:
            self.admit_waiting()
        if attempt is None or not attempt.is_supervised:  # a supervisor knows of its own calls
            self._channel.on_room()

    def _start_uploads(self, attempt: Attempt, sources: list[Any]) -> None:
        request = attempt.request
        spend(sources)
        attempt.upload_ids = range(attempt.id + 1, attempt.id + 1 + len(sources))
        for id, source in zip(attempt.upload_ids, sources, strict=True):
            outlet = Outlet(self, id, f"an item of a stream passed to {request.method!r}")
            upload = Upload(self.runtime, outlet, source, partial(self._end_upload, attempt, id))
            run = partial(upload.run, request.streams_runtime, self._channel.linger)
            name, context = f"upload to {request.method!r}", request.arguments.context.copy()
            if request.within is not None and request.within.is_plain(request.method):
                context.run(feeding.set, request.within)
            self._uploads[id] = self.nursery.start(run, name, context)

    def _end_upload(self, attempt: Attempt, id: int, error: BaseException | None) -> None:
        self._uploads.pop(id, None)  # so that its task is not cancelled in its last moments
        if error is None:
            self.wire.end_stream(id)
            self.flush_soon()
        elif attempt.state != "done":
            self.cancel(attempt, source_failed(error))
        elif not is_cancellation(error):  # a loop that ends cancels its sources
            logger.error("a stream passed to %r failed", attempt.request.method, exc_info=error)

    def _stop_upload(self, id: int) -> None:
        if (outlet := self.outlets.get(id)) is not None:
            outlet.close()
        if (task := self._uploads.pop(id, None)) is not None:
            task.cancel()
