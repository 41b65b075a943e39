"""What pools and groups have in common: a task for each member, and one coroutine for each call.

A call's coroutine runs in its caller's task. A stream and a one-way call have no such task, so each
gets one in the supervisor's nursery.
"""

import math
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from typing import Any, Literal

from .._client import Caller, CallRequest, Channel, Client, Destination, Encoded
from .._client.destination import MakeError
from .._connection.failures import overloaded, timed_out
from .._connection.stream import Inlet
from .._errors import RPCConnectionLost, RPCError, RPCRemoteError
from .._options import ClientSettings
from .._protocol import Mode
from .._protocol.offer import Offer
from .._runtime import Job, Nursery, Task, TaskBody
from .launcher import Launcher
from .member import Member, MemberState

# Runs one call to its end. It must be awaited, since the call has already taken its place in line.
Run = Callable[[], Awaitable[Any]]


def async_client(channel: Channel) -> Client:
    return Client(Caller(channel))


class Supervisor(Destination):
    """Each member has a task in its nursery, which holds that member's block open."""

    def __init__(
        self,
        nursery: Nursery,
        name: str,
        settings: ClientSettings,
        launcher: Launcher,
        make_client: Callable[[Channel], Any],
    ) -> None:
        super().__init__(nursery, name, settings, name)
        self.has_dialled = True
        self.launcher = launcher
        self.owns_members = launcher.owns_members
        self.make_client = make_client
        #: Replaced and never changed, since any thread may read it.
        self.members: tuple[Member, ...] = ()
        #: What went wrong as the members stopped with the block.
        self.stop_errors: list[Exception] = []
        self._supervised: dict[Member, None] = {}  # which includes those that are joining
        self._one_way_count = self._one_way_bytes = 0
        self._callers_waiting = 0  # of those calls
        self._context = copy_context()

    @abstractmethod
    async def start(self) -> None:
        """Return once calls can be made."""

    def offer(self) -> Offer | None:
        children = filter(None, (member._child for member in self.members))
        return next(filter(None, (child.channel.offer() for child in children)), None)

    # The way of a call.

    @abstractmethod
    def _begin(self, request: CallRequest[Encoded], inlet: Inlet | None) -> Run:
        """Give the call its place at once, so that calls keep their order whoever runs first."""

    def _can_take_calls(self) -> bool:
        return True

    async def call(self, request: CallRequest[Encoded]) -> Any:
        if request.mode == Mode.ONE_WAY:
            return await self._call_one_way(request)
        if not request.arguments.parcels:
            return await self._begin(request, None)()
        with request.arguments.unchanging():
            return await self._begin(request, None)()

    def start_stream(self, request: CallRequest[Encoded], inlet: Inlet) -> None:
        request.arguments.snapshot()  # its reader moves on, while it may be sent again
        try:
            # Its reader has no timer for the deadline, and no server has one while it is queued.
            run = self._begin(request._replace(expiry=request.deadline), inlet)
        except RPCError as error:
            return inlet.end(error)

        async def stream(task: Task) -> None:
            try:
                await run()
                inlet.end()
            except Exception as error:
                inlet.end(error)
            finally:
                inlet.end(self.error_if_closed(may_have_run=True))

        task = self.start_task(stream, f"stream of {request.method!r}")
        if not inlet.has_ended:
            inlet.on_abandon = task.cancel

    async def _call_one_way(self, request: CallRequest[Encoded]) -> None:
        """Its caller moves on at once. Past the limits, it waits until the call has been sent."""
        limits, method, size = self.settings.limits, request.method, request.arguments.size
        is_full = self._one_way_count >= limits.max_in_flight or (
            self._one_way_bytes >= limits.max_buffered_bytes
        )
        if is_full and not request.block:
            raise overloaded(f"{method!r} was not sent: {self.address} has too many one-way calls")
        request.arguments.snapshot()
        handover: Job[None] = Job()
        waiter = self.runtime.waiter()

        def hand_over(error: BaseException | None = None) -> None:
            if not handover.is_done:
                handover.finish(error)
                waiter.wake()
            self.progressed_at = self.runtime.now()
            self.calls_changed.notify()

        async def run_detached(task: Task) -> None:
            try:
                await run()
            except RPCError as error:
                # A member logs the errors of its own handlers, and `finish` counts what it ends.
                is_lost = self.state != "closed" and not isinstance(error, RPCRemoteError)
                if handover.is_done and is_lost:
                    self.note_lost(method, error)
                hand_over(error)
            finally:
                self._one_way_count -= 1
                self._one_way_bytes -= size
                hand_over(self.error_if_closed(may_have_run=False))

        run = self._begin(request._replace(expiry=math.inf, parent=None, on_sent=hand_over), None)
        if not is_full and self._can_take_calls():
            hand_over()
        self._one_way_count += 1
        self._one_way_bytes += size
        task = self.start_task(run_detached, f"call of {method!r}")
        self._callers_waiting += 1
        try:
            await waiter.wait(request.time_left(self.runtime))
        finally:
            self._callers_waiting -= 1
            if not handover.is_done:
                task.cancel()
        if not handover.is_done:
            raise timed_out(method, request.timeout or 0, queue_of=self.address)
        handover.result()

    def _count_one_way_calls(self) -> int:
        return self._one_way_count - self._callers_waiting

    # The members' tasks.

    def start_task(self, body: TaskBody, name: str) -> Task:
        """In the block's context, and not in that of the caller who happens to need it."""
        return self.nursery.start(body, name, self._context.copy())

    def has_ended(self) -> bool:
        return self.make_error is not None and not self._supervised

    async def wait_stopped(self) -> None:
        await self.changed.wait_for(lambda: not self._supervised, self.runtime)

    def set_state(self, member: Member, state: MemberState) -> None:
        member._state = state
        self.changed.notify()

    def _abort(self, make_error: MakeError) -> None:
        self._end_with("closed", make_error)

    def _end_with(self, state: Literal["lost", "closed"], make_error: MakeError) -> None:
        if self.state == "closed":
            return
        self.state, self.make_error = state, make_error
        self._fail_all_calls(make_error)
        for member in list(self._supervised):
            self._dismiss(member)
        self.changed.notify()

    @abstractmethod
    def _fail_all_calls(self, make_error: MakeError) -> None: ...

    @abstractmethod
    async def _supervise(self, member: Member) -> None: ...

    def _make_member(self, name: str, index: int) -> Member:
        return Member(name, index, self.make_client, is_ours=self.owns_members)

    def _launch(self, member: Member) -> Member:
        self._supervised[member] = None
        supervise = partial(self._supervise_until_stopped, member)
        member._task = self.start_task(supervise, f"supervisor of {member._name}")
        return member

    async def _supervise_until_stopped(self, member: Member, task: Task) -> None:
        try:
            if not member._is_leaving:
                await self._supervise(member)
        finally:
            del self._supervised[member]
            if self.state == "closed" and member._child and member._child.stop_error:
                self.stop_errors.append(member._child.stop_error)
            self.set_state(member, "stopped")

    def _dismiss(self, member: Member) -> None:
        """Its task ends it in good order if it runs, and is cancelled if it does not."""
        member._is_leaving = True
        if member._is_running and member._child is not None:
            member._child.channel.changed.notify()
        elif member._task is not None:
            member._task.cancel()

    async def _wait_until(self, is_met: Callable[[], object]) -> None:
        """Raises what a call would, if the end comes first."""
        await self.changed.wait_for(lambda: self.make_error or is_met(), self.runtime)
        if self.make_error is not None:
            raise self.make_error(may_have_run=False)


def lost(message: str, cause: BaseException | None, may_have_run: bool) -> RPCError:
    # A member's own cause, such as its exit status, says more than the error that carried it here.
    if isinstance(cause, RPCConnectionLost):
        return RPCConnectionLost(message, cause.cause, cause.traceback, may_have_run=may_have_run)
    return RPCConnectionLost(message, cause, may_have_run=may_have_run)
