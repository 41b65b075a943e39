"""The client's end of one connection: the calls that it has sent, and their answers."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from .._codec import Parcel, Received
from .._connection.base import COPIED_AT_ONCE, Connection
from .._connection.failures import (
    failed_after_items,
    invites_retry,
    source_failed,
    timed_out,
    to_error,
)
from .._connection.outlet import Outlet
from .._errors import ProtocolError, RPCConnectionLost, RPCEncodeError, RPCError
from .._limits import LARGE
from .._options import ClientSettings
from .._protocol import ClientSession, Code, Failure, Mode, events
from .._runtime import Runtime, Task, is_cancellation
from .._transport import Link
from .call import Backlog, ClientCall
from .upload import Upload

logger = logging.getLogger("trpc")

# Makes a fresh error for one call. It takes one keyword, `may_have_run`.
MakeError = Callable[..., RPCError]


class Owner(Protocol):
    """What an end needs of its channel."""

    runtime: Runtime
    address: str
    settings: ClientSettings
    backlog: Backlog
    on_room: Callable[[], None]

    def on_ready(self, end: "ClientEnd") -> None: ...

    def on_drain(self, failure: Failure) -> None: ...

    def linger(self, thread: int | None) -> float: ...


class ClientEnd(Connection[ClientSession]):
    def __init__(self, channel: Owner, link: Link) -> None:
        settings = channel.settings
        session = ClientSession(settings.limits, link)
        super().__init__(channel.runtime, link, session, settings)
        self.goodbye: Failure | None = None
        self._channel = channel
        self._calls: dict[int, ClientCall] = {}  # those that somebody waits for
        self._uploads: dict[int, Task] = {}
        self._is_admitting = False

    def can_send(self, size: int) -> bool:
        return not self.is_closed and self.session.has_slot() and self.session.has_room(size)

    def send(self, call: ClientCall) -> None:
        payload, session = call.payload, self.session
        assert payload is not None
        time_left = None if call.deadline == math.inf else call.deadline - self.runtime.now()
        if time_left is not None and time_left <= 0:
            call.end(timed_out(call.method, call.timeout or 0))
            return
        sources: list[Any] = []
        limits = session.limits
        if call.size > limits.max_message_size or call.depth > limits.max_nesting:
            try:
                self.encoder.check_arguments(call.method, payload, call.depth)
            except RPCEncodeError as error:
                call.end(error)
                return
        if isinstance(payload, Parcel):
            sources = payload.streams
            if call.size <= COPIED_AT_ONCE:
                payload.snapshot(self.link.share)
        call.take("begin to send")
        call.connection, call.payload, call.args, call.kwargs = self, None, (), {}
        call.id = session.start_call(
            call.method, payload, call.mode, time_left, len(sources), call.window or 0
        )
        is_alone = not self._calls
        self._calls[call.id] = call
        if call.inlet is not None:
            self.attach(call.inlet, call.id, call.window)
        if sources:
            self._start_uploads(call, sources)
        if call.mode == Mode.ONE_WAY:  # its caller may go on to block the loop
            self.flush()
        else:
            self.flush_or_batch(not is_alone)
        if call.size <= LARGE:
            self._mark_sent(call)

    def cancel(self, call: ClientCall, error: BaseException | None) -> None:
        """End a call from this side, and tell the server if it has heard of it."""
        if call.id in self._calls:
            self.session.cancel(call.id)
            self.flush()  # now: a cancelled caller may go on to block the loop
            self._end_call(call.id, error)
            if call.size > LARGE or call.upload_ids:
                self.on_room()

    def fail_calls(self, make_error: MakeError) -> None:
        for call in list(self._calls.values()):
            self.cancel(call, make_error(may_have_run=call.state == "sent"))

    def admit_waiting(self) -> None:
        backlog = self._channel.backlog
        if backlog.count and not self._is_admitting:
            self._is_admitting = True
            try:
                while not self.is_closed and (call := backlog.take_next(self.session)):
                    self.send(call)
            finally:
                self._is_admitting = False

    def malformed(self, error: ProtocolError) -> Exception:
        return RPCConnectionLost(f"dropped the server at {self._channel.address}: {error}", error)

    def on_event(self, event: events.Event) -> None:
        if type(event) is events.Result:
            self._end_call(event.id, None, self.decoder.hold(event.payload))
            return
        match event:
            case events.End():
                self._end_call(event.id)
            case events.Error():
                self._on_error(event.id, event.failure)
            case events.Cancel():
                self._stop_upload(event.id)
                self.on_room()
            case events.Queued() if event.id in self._calls:
                self._calls[event.id].note_queued(event.is_queued)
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
        if (call := self._calls.get(id)) is not None:
            self._mark_sent(call)

    def _mark_sent(self, call: ClientCall) -> None:
        if call.mode == Mode.ONE_WAY:
            self._calls.pop(call.id, None)
        call.mark_sent()

    def _on_error(self, id: int, failure: Failure) -> None:
        error: BaseException = to_error(failure)
        call = self._calls.get(id)
        if call is not None and call.inlet and call.inlet.items_put and invites_retry(error):
            error = failed_after_items(call.method, error)
        self._end_call(id, error)

    def _end_call(
        self, id: int, error: BaseException | None = None, reply: bytes | Received | None = None
    ) -> None:
        if (call := self._calls.pop(id, None)) is not None:
            self.inlets.pop(id, None)
            for upload_id in call.upload_ids:
                self._stop_upload(upload_id)
            call.end(error, reply)
        if self._channel.backlog.count:
            self.admit_waiting()

    def _start_uploads(self, call: ClientCall, sources: list[Any]) -> None:
        if call.spent_sources is not None:
            call.spent_sources += sources
        call.upload_ids = range(call.id + 1, call.id + 1 + len(sources))
        for id, source in zip(call.upload_ids, sources, strict=True):
            outlet = Outlet(self, id, f"an item of a stream passed to {call.method!r}")
            upload = Upload(self.runtime, outlet, source, partial(self._end_upload, call, id))
            run = partial(upload.run, call.sources_runtime, self._channel.linger)
            name, context = f"upload to {call.method!r}", call.sources_context.copy()
            self._uploads[id] = self.nursery.start(run, name, context)

    def _end_upload(self, call: ClientCall, id: int, error: BaseException | None) -> None:
        self._uploads.pop(id, None)  # so that its task is not cancelled in its last moments
        if error is None:
            self.session.end_stream(id)
            self.flush_soon()
        elif call.state != "done":
            self.cancel(call, source_failed(error))
        elif not is_cancellation(error):  # a loop that ends cancels its sources
            logger.error("a stream passed to %r failed", call.method, exc_info=error)

    def _stop_upload(self, id: int) -> None:
        if (outlet := self.outlets.get(id)) is not None:
            outlet.close()
        if (task := self._uploads.pop(id, None)) is not None:
            task.cancel()
