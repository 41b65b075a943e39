"""A session on the server: a call that enters a context manager, and serves what that gives.

Its task holds a nursery for the session's calls. However the session ends, the task first cancels
and joins those, and then leaves the context manager, exactly once. Once the session is open, its
caller's end and a shutdown only ask the task to do that, so that a rollback can still `await`.
"""

import math
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from typing import Any

from .._errors import RPCCancelled, RPCOverloaded, RPCStreamingError
from .._protocol import Code, Failure, Mode
from .._runtime import (
    Condition,
    Line,
    Nursery,
    Task,
    ThreadJob,
    interruptible,
    is_cancellation,
    portable_context,
    protected,
)
from .call import CALLER_LEFT, Outcome, ServerCall
from .endpoints import Handler
from .yielded import Yielded

SESSION_HAS_ENDED = Failure(Code.REFUSED, "the call was refused: its session has ended")
_ENDED_FIRST = Failure(Code.CANCELLED, "the call was cancelled: its session has ended")
_CUT_SHORT = Failure(
    Code.STREAM, "the session was cut short on the server, by middleware or by a cancel scope"
)


class ServedSession(ServerCall):
    #: While it is open: what it serves, and the nursery of its calls.
    yielded: Yielded | None = None
    _nursery: Nursery
    #: None until its caller has left the block, and then whether that was clean.
    _is_left_cleanly: bool | None = None
    _is_running = _has_opened = _is_resumed = _has_closed_as_asked = _is_abandoned = False
    _running_batches = 0
    #: Around an async generator. It becomes a shield if the caller leaves as the session opens.
    _scope: Any = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.calls: dict[ServerCall, None] = {}
        #: Its plain methods start in the order of their calls, and run one at a time.
        self.order = Line()
        self.lock = threading.RLock()
        #: Streams whose readers have left, and whose generators are still to be closed.
        self.closing: set[ServerCall] = set()
        self._changed = Condition()

    def find(self, method: str) -> Handler | None:
        """Any server's own methods, such as `describe`, work in a session too."""
        assert self.yielded is not None
        if method.startswith("trpc."):
            return self.dispatcher.handlers.get(method)
        return self.yielded.handler(method)

    def adopt(self, call: ServerCall) -> Nursery:
        self.calls[call], call.within = None, self
        if call.handler.is_threaded or call.handler.session == "plain":
            place = call.place = Condition()
            self.order.join(place)
            is_first = partial(self.order.is_first, place)
            call.wait_for_place = partial(place.wait_for, is_first, self.dispatcher.runtime)
        # A generator's cleanup comes before whatever its reader does next, as it would locally. But
        # an `async def` may be what lets a plain generator's last step end.
        earlier = [each for each in self.closing if call.place or not each.handler.is_threaded]
        if earlier:
            call.wait_for_place = partial(self._wait_for_cleanup, earlier, call.wait_for_place)
        return self._nursery

    async def _wait_for_cleanup(
        self, streams: list[ServerCall], wait_for_turn: Callable[[], Awaitable[object]] | None
    ) -> None:
        await self._changed.wait_for(
            partial(self.closing.isdisjoint, streams), self.dispatcher.runtime
        )
        if wait_for_turn is not None:
            await wait_for_turn()

    def forget(self, call: ServerCall) -> None:
        del self.calls[call]
        if call.place is not None:
            self.order.leave(call.place)
        if self.yielded is None or call in self.closing:
            self.closing.discard(call)
            self._changed.notify()

    @contextmanager
    def running_batch(self) -> Iterator[None]:
        """A batch of one of its methods may outlast its callers, but not the session."""
        self._running_batches += 1
        try:
            yield
        finally:
            self._running_batches -= 1
            self._changed.notify()

    def time_left_to_inherit(self) -> float:
        """The calls that a rollback makes must not expire with the deadline that caused it."""
        return math.inf if self.reason is not None else super().time_left_to_inherit()

    def on_leave(self, is_clean: bool) -> None:
        if self._is_left_cleanly is None:
            self._is_left_cleanly, self.yielded = is_clean, None
            self._changed.notify()

    def cancel(self, reason: Failure) -> None:
        if not self._has_opened:
            return super().cancel(reason)
        if self._take("cancel"):
            self.reason, self.yielded = self.reason or reason, None
            self._close_streams()
            self._changed.notify()

    def abandon(self) -> None:
        self._is_abandoned = True
        super().abandon()
        self._changed.notify()
        if self._scope is not None:
            self._scope.shield = False
        if self.task is not None:
            self.task.cancel()

    def _start_timer(self, task: Task) -> None:
        """The wait in `_serve` has the deadline."""

    def _encode(self, value: Any) -> Outcome:
        return None if self._has_closed_as_asked else _CUT_SHORT

    @interruptible
    async def _invoke(self, args: list[Any], kwargs: dict[str, Any], transform: Any = None) -> None:
        if self._has_opened or self._is_running:
            raise RPCStreamingError(f"cannot open the session {self.handler.name!r} a second time")
        self._is_running = True
        rollback = RPCCancelled(f"the session {self.handler.name!r} ended without a clean exit")
        try:
            if self.handler.session == "plain":
                with self.dispatcher.workers.kept_open():
                    await self._hold_plain(args, kwargs, rollback)
            else:
                self._start()
                with self.dispatcher.runtime.cancel_scope() as self._scope:
                    async with self.handler.function(*args, **kwargs) as service:
                        await self._serve(service, rollback)
        except RPCCancelled as error:
            if error is not rollback:
                raise
        except BaseExceptionGroup as group:  # from a task group around the `yield`
            if (others := _without(group, rollback)) is not None:
                raise others from None
        finally:
            self._is_running, self._scope = False, None
            del rollback  # its traceback holds this frame
        self._has_closed_as_asked = self._is_resumed or self._is_left_cleanly is False

    @protected
    async def _serve(self, service: object, rollback: RPCCancelled) -> None:
        """Returns if the caller has left its block cleanly, and raises if not."""
        runtime, changed = self.dispatcher.runtime, self._changed
        if self.reason is not None or (self.task is not None and self.task.cancel_called):
            # The caller left as the session opened, and that has cancelled this task.
            if self._scope is not None:
                self._scope.shield = not self._is_abandoned
            raise rollback
        async with runtime.open_nursery() as self._nursery:
            try:
                self.yielded = Yielded(service, self.dispatcher)
                self._has_opened = True
                self._connection.wire.send_opened(self.id, self.yielded.methods)
                self._connection.flush_or_batch(False)
                await self._wait_until(lambda: self._is_left_cleanly is not None)
                if self._is_left_cleanly:  # one-way calls are children of the block
                    self._cancel_calls(but_one_way=True)
                    await self._wait_until(lambda: not self.calls)
            finally:
                self.yielded = None
                if not self._is_idle():
                    self._cancel_calls(but_one_way=False)
                    await runtime.shielded(partial(changed.wait_for, self._is_idle, runtime))
        if self.reason is not None or not self._is_left_cleanly:
            raise rollback
        self._is_resumed = True

    def _is_idle(self) -> bool:
        return not self.calls and (self._is_abandoned or not self._running_batches)

    async def _wait_until(self, is_met: Callable[[], object]) -> None:
        """Or until the session is cancelled."""
        left = None if self._deadline == math.inf else self.time_left()
        runtime = self.dispatcher.runtime
        if not await self._changed.wait_for(lambda: self.reason or is_met(), runtime, left):
            self.cancel(self._expiry())

    def _cancel_calls(self, *, but_one_way: bool) -> None:
        reason = None if self.reason is CALLER_LEFT else self.reason
        for call in list(self.calls):
            if not (but_one_way and call.mode == Mode.ONE_WAY):
                call.cancel(reason or _ENDED_FIRST)

    # A plain generator takes a worker thread for each of its two steps, and none between them.
    # In another session, each step also takes its turn among that session's plain methods.

    @protected
    async def _hold_plain(
        self, args: list[Any], kwargs: dict[str, Any], rollback: RPCCancelled
    ) -> None:
        context = portable_context()
        # A server that ends waits for no thread. Then whichever comes second here rolls back.
        entered: dict[str, Any] = {}

        def enter() -> Any:
            manager, modes = self.handler.function(*args, **kwargs), _torch_modes()
            service = manager.__enter__()
            if _torch_modes() != modes:  # other calls on this thread would get them, and ours not
                error = RuntimeError(
                    f"the session {self.handler.name!r} cannot yield inside no_grad, "
                    "inference_mode or autocast, which belong to a thread; use them in its methods"
                )
                manager.__exit__(type(error), error, None)
                raise error
            if entered.setdefault("manager", manager) is None:
                manager.__exit__(type(rollback), rollback, None)
            return service

        try:
            service = await self._open_in_thread(partial(context.run, enter))
            self._end_turn()
            await self._serve(service, rollback)
        except BaseException as error:
            if (manager := entered.setdefault("manager", None)) is not None:
                thrown = rollback if is_cancellation(error) else error
                await self._exit_plain(manager, context, thrown)
            raise
        await self._exit_plain(entered["manager"], context, None)

    async def _open_in_thread(self, enter: Callable[[], Any]) -> Any:
        """Generators that wait for a lock must leave a thread for the session that holds it."""
        dispatcher, place = self.dispatcher, Condition()
        line, most = dispatcher.waiting_to_open, max(dispatcher.settings.num_workers - 1, 1)
        if self.within is None:
            line.join(place)
            try:
                await place.wait_for(
                    lambda: line.is_first(place) and dispatcher.opening < most, dispatcher.runtime
                )
            finally:
                line.leave(place)
        dispatcher.opening += 1
        try:
            return await self._invoke_in_thread(enter)
        finally:
            try:
                for job in self._jobs:  # a thread cannot be interrupted, so it may yet yield
                    await job.see_through(dispatcher.runtime)
            finally:
                dispatcher.opening -= 1
                line.notify_first()

    def _end_turn(self) -> None:
        if self.within is not None and self.place is not None:
            self.within.order.leave(self.place)

    async def _exit_plain(
        self, manager: Any, context: Context, error: BaseException | None
    ) -> None:
        workers, runtime = self.dispatcher.workers, self.dispatcher.runtime
        outer, place = self.within, self.place
        if outer is not None and place is not None:
            outer.order.join(place)

        def has_turn() -> bool:
            return outer is None or place is None or outer.order.is_first(place)

        def leave() -> None:
            with self.lock if outer is None else outer.lock, self.lock:
                context.run(manager.__exit__, error and type(error), error, None)

        async def wait_for_thread(task: Task) -> None:
            try:
                if place is not None:
                    await place.wait_for(has_turn, runtime)
                await workers.reserve(self._connection, self.handler.name)
            finally:
                wait.finish()

        try:
            if not workers.are_all_busy and has_turn():
                await workers.reserve(self._connection, self.handler.name)  # which does not wait
            elif not self._is_abandoned:
                # The wait is in a task of its own, since ours may have been cancelled.
                wait: ThreadJob[Any] = ThreadJob(lambda: None)
                self._jobs = (wait,)  # so that a server that ends can cut it short
                self.dispatcher.nursery.start(wait_for_thread, f"close of {self.handler.name!r}")
                await wait.see_through(runtime)
        finally:  # a server that ends gives no more turns, so this queues at the threads themselves
            await self._run_to_its_end(leave)

    async def _run_to_its_end(self, leave: Callable[[], None]) -> None:
        self._jobs = ()
        try:
            job = self.dispatcher.workers.start_function(leave, self)
        except RPCOverloaded as refusal:
            raise RuntimeError(f"the session could not be closed: {refusal}") from None
        self._jobs = (job,)  # so that a server that has shut down can leave it behind
        patience = self.dispatcher.settings.thread_timeout if self._is_abandoned else None
        try:
            await job.see_through(self.dispatcher.runtime, patience)
        finally:
            if not job.is_done:
                self._jobs = ()
        self._result_of(job)


def _without(group: BaseExceptionGroup[Any], error: BaseException) -> BaseException | None:
    return group.split(lambda part: part is error)[1]


def _torch_modes() -> object:
    if (torch := sys.modules.get("torch")) is None or not hasattr(torch, "is_grad_enabled"):
        return True, False, False, False  # a thread's defaults, if the generator imports it
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda"),
        torch.is_autocast_enabled("cpu"),
    )
