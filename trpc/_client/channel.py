"""A client's whole life: one connection after another, and the calls that wait for one.

The dialer task dials, holds the connection's nursery until the connection ends, fails the calls
that were on it, and dials again. Calls never wait for a second connection: while the channel is
"lost", they fail at once with the error that ended the last one.
"""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from .._codec import Parcel
from .._connection.devices import wait_for_device
from .._connection.failures import overloaded, to_error
from .._errors import (
    ProtocolError,
    RPCAuthError,
    RPCCancelled,
    RPCConnectionLost,
    RPCEncodeError,
    RPCError,
)
from .._options import ClientSettings
from .._protocol import Code, Failure, Mode
from .._runtime import Nursery, Runtime, Task
from .._transport import Address, make_dialer
from .call import Backlog, ClientCall
from .destination import Destination, State
from .end import ClientEnd, MakeError

logger = logging.getLogger("trpc")

Step = Literal["connect", "lose", "close"]

# A step that has no entry does not happen.
_NEXT_STATE: dict[State, dict[Step, State]] = {
    "connecting": {"connect": "ready", "lose": "lost", "close": "closed"},
    "ready": {"lose": "lost", "close": "closed"},
    "lost": {"connect": "ready", "lose": "lost", "close": "closed"},
    "closed": {},
}

# Asked when a connection is lost. It says how the server's process ended, if it has.
AskIfDead = Callable[[], Awaitable[str | None]]

# Nothing announces that a server has appeared, so the client has to ask.
_FIRST_REDIAL = 0.005
_SLOWEST_REDIAL = 0.25
_WAIT_BEFORE_LOGGING = 2.0


@dataclass(frozen=True, slots=True)
class ConnectionStatistics:
    calls_in_flight: int
    calls_waiting: int
    buffered_bytes: int
    dropped_replies: int
    connections_made: int


async def _cannot_tell() -> None:
    """The server is no child of ours."""


class Channel(Destination):
    """Its methods run on the loop. Its attributes may be read from anywhere."""

    def __init__(
        self,
        nursery: Nursery,
        address: Address,
        settings: ClientSettings,
        ask_if_dead: AskIfDead = _cannot_tell,
    ) -> None:
        super().__init__(nursery, str(address), settings, f"the client of {address}")
        self.backlog = Backlog()
        #: Whether the server's process has ended, so that it will never be back.
        self.is_gone = False
        #: Called when the server may have ended a call that was cancelled.
        self.on_room: Callable[[], None] = lambda: None
        self._first_encoder = self.encoder
        self._dialer = make_dialer(address, settings.transport)
        self._ask_if_dead = ask_if_dead
        self._dial_error: OSError | None = None
        self._is_over = False  # whether the dialer has ended
        self._listeners_reached = 0
        self._should_dial_now = False
        self._is_timing_calls = False
        self._has_logged_wait = False
        self._dropped_replies = 0
        self._connections_made = 0
        self._dialer_task = nursery.start(self._keep_connected, "dialer")

    def statistics(self) -> ConnectionStatistics:
        in_flight = buffered = dropped = 0
        if (end := self.end) is not None:
            in_flight, dropped = len(end.session.calls), end.session.dropped_replies
            buffered = end.session.outbox.small_bytes + end.session.outbox.large_bytes
        return ConnectionStatistics(
            in_flight,
            self.backlog.count,
            buffered + self.backlog.size,
            dropped + self._dropped_replies,
            self._connections_made,
        )

    def submit(self, call: ClientCall) -> None:
        if not self._accept(call):
            return
        end = self.end
        if type(call.payload) is Parcel and call.payload.needs_device:
            call.needs_device = True
            self.nursery.start(partial(self._copy_from_gpu, call, call.payload), "copy from a GPU")
        elif end is not None and not self.backlog.count and end.can_send(call.size):
            end.send(call)
            return
        self.backlog.add(call)
        if end is None:
            self._wait_for_first_connection(call)
        else:
            end.admit_waiting()
        is_ready = end is not None and not end.is_closed
        if is_ready or self.backlog.is_overfull(self.settings.limits):
            self._refuse_unless_it_may_wait(call)

    def cancel(self, call: ClientCall, error: BaseException | None = None) -> None:
        if isinstance(call.connection, ClientEnd):
            call.connection.cancel(call, error)
            return
        self.backlog.discard(call)
        call.end(error)
        if self.end is not None:
            self.end.admit_waiting()

    def give_up(self, death: str) -> None:
        """The server's process has ended, as `death` says."""
        self.is_gone = True
        if self.make_error is None:
            self._lose(death, ChildProcessError(death))
        if self.end is not None:
            self.end.close(ChildProcessError(death))
        self.changed.notify()

    async def wait_ready(self, runtime: Runtime) -> None:
        is_first = not self._connections_made
        ends = ("ready", "closed", "lost") if is_first else ("ready", "closed")
        timeout = self.settings.connect_timeout if is_first else None
        has_ended = partial(self.changed.wait_for, lambda: self.state in ends or self.is_gone)
        if not await has_ended(runtime, timeout):
            raise self._no_server_came()
        if (make_error := self.make_error) is not None:
            raise make_error(may_have_run=False)

    async def wait_closed(self) -> None:
        await self.changed.wait_for(lambda: self._is_over, self.runtime)

    def on_ready(self, end: ClientEnd) -> None:
        if self.is_gone:  # it ended as we dialled, so this is another server
            end.close()
        if end.is_closed or not self._take("connect"):
            return
        self.end, self.encoder, self.make_error = end, end.encoder, None
        self._connections_made += 1
        self.changed.notify()
        end.admit_waiting()
        for call in self.backlog:
            self._refuse_unless_it_may_wait(call)

    def on_drain(self, failure: Failure) -> None:
        self._refuse_calls("lose", partial(to_error, failure))

    def linger(self, thread: int | None) -> float:
        """How long to wait for a stopped upload on a thread's loop, which `close` may block."""
        is_blocked = thread is not None and thread == self.closing_thread
        # After a loss, the wait would only hold up the next dial.
        return 0 if is_blocked or self.state == "lost" else self.settings.close_timeout

    def _no_server_came(self) -> RPCError:
        detail = f" ({self._dial_error})" if self._dial_error else ""
        message = (
            f"no server answered at {self.address} within "
            f"connect_timeout={self.settings.connect_timeout:g} s{detail}; is it running?"
        )
        cause = self._dial_error or TimeoutError("nobody answered")
        return RPCConnectionLost(message, cause, may_have_run=False)

    def _take(self, step: Step) -> bool:
        state = _NEXT_STATE[self.state].get(step)
        self.state = state or self.state
        return state is not None

    def _is_closed(self) -> bool:
        return self.state == "closed"

    def _lose(self, message: str, cause: BaseException | None) -> None:
        self._refuse_calls("lose", partial(RPCConnectionLost, message, cause))

    def _close_with(self, make_error: MakeError) -> None:
        """The dialer then delivers the one-way calls, and ends."""
        if not self._refuse_calls("close", make_error):
            return
        if self.end is None:
            self._dialer_task.cancel()
        else:
            self.end.fail_calls(make_error)
            self.end.changed.notify()

    def _refuse_calls(self, step: Step, make_error: MakeError) -> bool:
        """Fail the calls that wait, and all new ones."""
        if not self._take(step):
            return False
        self.make_error = make_error
        for call in self.backlog:
            self.backlog.discard(call)
            call.end(make_error(may_have_run=False))
        self.changed.notify()
        return True

    async def _keep_connected(self, task: Task) -> None:
        self._dialer_task = task  # an eager task is here before `start` has returned
        pause = _FIRST_REDIAL
        try:
            while not self._is_closed() and not self.is_gone:
                end = await self._dial()
                if end is not None:
                    if await self._serve_until_lost(end):
                        break
                    if end.session.is_ready:
                        pause = _FIRST_REDIAL
                self._should_dial_now = False
                await self.changed.wait_for(
                    lambda: self._is_closed() or self._should_dial_now, self.runtime, pause
                )
                pause = min(2 * pause, _SLOWEST_REDIAL)
            await self.changed.wait_for(self._is_closed, self.runtime)
        except Exception as error:
            self.runtime.on_crash(error)  # before the callers are told that we have closed
        finally:
            self.close()
            self._dialer.close()
            self._is_over = self.has_dialled = True
            self.changed.notify()

    async def _dial(self) -> ClientEnd | None:
        reached_before = self._listeners_reached
        try:
            return ClientEnd(self, await self._dialer.dial(self.runtime, self._on_reached))
        except RPCAuthError as error:
            self._refuse_calls("lose", lambda text=str(error), **_: RPCAuthError(text))
        except ProtocolError as error:
            self._lose(f"cannot use {self.address}: {error}", None)
        except OSError as error:
            self._dial_error = error.with_traceback(None)
            has_left = isinstance(error, ConnectionRefusedError | FileNotFoundError) and (
                0 < reached_before == self._listeners_reached
            )
            if self.make_error is None and (death := await self._ask_if_dead()):
                self._lose(death, ChildProcessError(death))
            elif has_left and self.state == "connecting":
                message = f"the server at {self.address} shut down before it had greeted us"
                self._refuse_calls("lose", partial(RPCCancelled, message))
        self.has_dialled = True
        self.changed.notify()
        return None

    def _on_reached(self) -> None:
        self._listeners_reached += 1
        self.has_dialled = True
        self.changed.notify()

    async def _serve_until_lost(self, end: ClientEnd) -> bool:
        """Returns whether the server is a child that has ended. Another may take its address."""
        death = None
        async with end.running():
            await end.changed.wait_for(lambda: end.is_closed or self._is_closed(), self.runtime)
            if self._is_closed():
                await self._deliver_one_way_calls(end)
            elif end.goodbye is not None:
                self.on_drain(end.goodbye)
            elif end.session.is_ready or isinstance(end.close_reason, ProtocolError):
                # Calls wait in the backlog for the moment that it takes to find out why.
                death = await self._ask_if_dead()
                message = f"the connection to {self.address} was lost: {end.close_reason}"
                self._lose(
                    death or message, ChildProcessError(death) if death else end.close_reason
                )
            if self.make_error is not None:
                end.fail_calls(self.make_error)
            self.end, self.encoder = None, self._first_encoder
            self._dropped_replies += end.session.dropped_replies
            self.changed.notify()
        has_stopped = end.goodbye is not None and end.goodbye.code != Code.PROTOCOL
        return bool(death) or (has_stopped and self._ask_if_dead is not _cannot_tell)

    async def _deliver_one_way_calls(self, end: ClientEnd) -> None:
        if end.is_closed or Mode.ONE_WAY not in end.session.calls.values():
            return
        end.say_goodbye(Failure(Code.CANCELLED, "the client was closed"))
        timeout = self.settings.close_timeout
        if not await end.changed.wait_for(lambda: end.is_closed, self.runtime, timeout):
            logger.warning(
                "%s did not confirm %d one-way calls within %g s; they may be lost",
                self.address,
                list(end.session.calls.values()).count(Mode.ONE_WAY),
                timeout,
            )

    async def _copy_from_gpu(self, call: ClientCall, payload: Parcel, task: Task) -> None:
        try:
            await wait_for_device(self.runtime, payload)
        except RPCEncodeError as error:
            self.cancel(call, error)
        call.needs_device = False
        if self.end is not None:
            self.end.admit_waiting()
            self._refuse_unless_it_may_wait(call)

    def _refuse_unless_it_may_wait(self, call: ClientCall) -> None:
        if not call.block and call.state == "unsent" and not call.needs_device:
            limits = self.end.session.limits if self.end else self.settings.limits
            message = (
                f"{call.method!r} was not sent: the connection to {self.address} is at "
                f"max_in_flight={limits.max_in_flight} or "
                f"max_buffered_bytes={limits.max_buffered_bytes}"
            )
            self.cancel(call, overloaded(message))

    def _wait_for_first_connection(self, call: ClientCall) -> None:
        call.waiting_since = self.runtime.now()
        if not self._is_timing_calls:
            self._is_timing_calls = self._should_dial_now = True
            self.changed.notify()
            self.nursery.start(self._time_waiting_calls, "connect timer")

    async def _time_waiting_calls(self, task: Task) -> None:
        """One timer serves all the waiting calls: it is set for the one that has waited longest."""
        limit = self.settings.connect_timeout
        while self.state == "connecting" and (call := self.backlog.oldest()):
            # Instants, since a duration can round to a wait that is too short to move the clock.
            now, expiry = self.runtime.now(), call.waiting_since + limit
            warning = expiry if self._has_logged_wait else call.waiting_since + _WAIT_BEFORE_LOGGING
            if (left := min(warning, expiry) - now) > 0:
                await self.changed.wait_for(lambda: self.state != "connecting", self.runtime, left)
            elif now < expiry:
                self._has_logged_wait = True
                logger.warning("still waiting for a server at %s", self.address)
            else:
                self.cancel(call, self._no_server_came())
        self._is_timing_calls = False
