"""The reading end of a stream, in either direction.

The connection's reader puts items, still encoded, in an `Inlet`. That is a queue which any task or
thread may take from, and which gives credit back each time that half a window has been taken.
A `Stream` is the user's handle on an inlet.
"""

import math
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NoReturn, Self, TypeVar

from .._codec import Decoder
from .._errors import RPCRemoteError, RPCStreamingError, RPCTimeout
from .._runtime import Condition, Runtime, protected, runtime_for_task
from .devices import to_device
from .failures import timed_out
from .tracebacks import drop_our_frames

T_co = TypeVar("T_co", covariant=True)

NO_ITEM: Any = object()
_MOST_STEPS_IN_A_TURN = 128
_LONGEST_TURN = 0.0005


class Pacer:
    """Tells a loop that never has to wait when to let others run. Every step would be too often."""

    __slots__ = ("_now", "_steps", "_until")

    def __init__(self, runtime: Runtime) -> None:
        self._now = runtime.now
        self._steps = 0
        self._until = -math.inf

    def is_due(self) -> bool:
        self._steps += 1
        return self._steps >= _MOST_STEPS_IN_A_TURN or self._now() >= self._until

    def restart(self) -> None:
        self._steps = 0
        self._until = self._now() + _LONGEST_TURN


class Inlet:
    """Items are decoded as they are taken, so that a fast stream costs the loop little."""

    _decode: Callable[[Any], Any]
    _grant: Callable[[int, int], None]
    #: The decoder, if it puts tensors on a GPU. A task must then leave that to a thread.
    gpu_decoder: Decoder | None = None
    #: What the client knows of the session, if the call has opened one in place of a stream.
    open_session: Any = None
    #: Called just before `on_abandon`, by a group, whose order the close takes a place in.
    before_abandon: Callable[[], None] | None = None
    _is_closed = False

    def __init__(self, runtime: Runtime, method: str, changed: Condition | None = None) -> None:
        self.runtime = runtime
        self.method = method
        self.changed = changed or Condition()
        self.is_sent = False
        self.has_ended = False
        self.error: BaseException | None = None
        self.items_put = 0
        #: What each item passes through once it is decoded.
        self.transform: Callable[[Any], Any] | None = None
        #: Called on the loop if the reader leaves before the end.
        self.on_abandon: Callable[[], None] | None = None
        #: A weak reference to the stream, whose callback runs if that is dropped before the end.
        self.guard: object = None
        self._payloads: deque[Any] = deque()
        self._items_read = self._bytes_read = 0

    def attach(
        self,
        decode: Callable[[Any], Any],
        grant: Callable[[int, int], None],
        window_items: int,
        window_bytes: int,
    ) -> None:
        """`grant` is given the totals of items and bytes that the sender may reach."""
        self._decode = decode
        self._grant = grant
        self._window = window_items, window_bytes
        self._items_due, self._bytes_due = -(-window_items // 2), -(-window_bytes // 2)

    def ask_for_items(self) -> None:
        items, size = self._window
        self._items_due = self._items_read + -(-items // 2)
        self._bytes_due = self._bytes_read + -(-size // 2)
        self._grant(self._items_read + items, self._bytes_read + size)

    def mark_sent(self) -> None:
        self.is_sent = True
        self.changed.notify()

    def mark_opened(self, session: object) -> None:
        """The opening counts as an item that was read, since neither can be taken back."""
        self.open_session = session
        self.items_put = self._items_read = 1

    def put(self, payloads: list[Any]) -> None:
        if not self.has_ended:
            self.items_put += len(payloads)
            decoder = self.gpu_decoder
            self._payloads.extend(payloads if decoder is None else map(decoder.hold, payloads))
            self.changed.notify()

    def end(self, error: BaseException | None = None) -> None:
        """The reader gets what has arrived, and then this."""
        if not self.has_ended:
            self.error = error
            self.has_ended = True
            self.on_abandon = self.before_abandon = self.guard = None
            self.changed.notify()

    @protected
    def close(self, error: BaseException | None = None) -> None:
        """Drop what is unread, and stop the sender. For any thread."""
        self.error = error
        self.has_ended = True
        self._payloads = deque(maxlen=0)  # the loop may be in the middle of a `put`
        self._is_closed = True
        self.changed.notify()
        self.runtime.run(self._stop_sender)

    def has_item(self) -> bool:
        return bool(self._payloads)

    def peek(self) -> object:
        try:
            return self._payloads[0]
        except IndexError:
            return None

    def is_readable(self) -> bool:
        return self.has_item() or self.has_ended

    def is_used_up(self) -> bool:
        return self._is_closed or (self.has_ended and self._items_read >= self.items_put)

    def take_encoded(self) -> Any:
        """The next payload, for a reader that decodes it and gives the credit itself."""
        return self._payloads.popleft()

    def take(self) -> Any:
        """The next item, or NO_ITEM."""
        try:
            payload = self._payloads.popleft()
        except IndexError:
            return NO_ITEM
        try:
            item = self._decode(payload)
            if self.transform is not None:
                item = self.transform(item)
        except Exception as error:
            self.close(error)  # to go on would leave a hole in the stream
            return NO_ITEM
        self._items_read += 1
        self._bytes_read += len(payload)
        if self.has_ended:
            self.changed.notify()
        elif self._items_read >= self._items_due or self._bytes_read >= self._bytes_due:
            self.ask_for_items()
        return item

    def _stop_sender(self) -> None:
        on_abandon, self.on_abandon, self.guard = self.on_abandon, None, None
        before_abandon, self.before_abandon = self.before_abandon, None
        if before_abandon is not None:
            before_abandon()
        if on_abandon is not None:
            on_abandon()


class MergedInlet(Inlet):
    """A client's stream under middleware, where each `proceed` is a call with its own inlet."""

    sources: tuple[Inlet, ...] = ()

    def follow(self, source: Inlet) -> None:
        """Its call has been sent. That news may come after middleware has given the call up."""
        if source not in self.sources:
            return
        if self.open_session not in (None, source.open_session):  # two `proceed`s ran at once
            return source.close(self.opened_twice())
        self.gpu_decoder, self.open_session = source.gpu_decoder, source.open_session
        self.mark_sent()

    def opened_twice(self) -> RPCStreamingError:
        """The session's block would not know that the state is new."""
        return RPCStreamingError(f"cannot open the session {self.method!r} a second time")

    def has_item(self) -> bool:
        return not self.has_ended and any(source.has_item() for source in self.sources)

    def peek(self) -> object:
        return next((source.peek() for source in self.sources if source.has_item()), None)

    def take(self) -> Any:
        for source in () if self.has_ended else self.sources:
            if (item := source.take()) is not NO_ITEM:
                return item
        return NO_ITEM


def warn_never_sent(method: str, advice: str, _reference: object) -> None:
    warnings.warn(f"the call of {method!r} was never sent; {advice}", RuntimeWarning, stacklevel=2)


def refuse_to_block(runtime: Runtime) -> None:
    if runtime.runs_in_this_thread():
        raise RuntimeError("this would block the event loop that it waits for; use the async form")


@protected
def _close_dropped(inlet: Inlet, _reference: object) -> None:
    inlet.runtime.post(inlet.close)  # a finalizer may interrupt the loop's own work


class Stream(Generic[T_co]):
    """The items of a remote generator. It holds no cancel scope: any task may read or close it.

    Read it with `async for`, or in a thread with `for`. It is closed by `close()`, by leaving its
    `with` block, or when it is collected.
    """

    # No `__del__`: Python discards a Ctrl-C that lands in one, so only a live stream has a guard.
    __slots__ = ("__weakref__", "_begin", "_client", "_inlet", "_is_implicit", "_pacer", "_timeout")

    def __init__(
        self,
        inlet: Inlet,
        begin: Callable[[Runtime | None, bool], None] | None = None,
        *,
        timeout: float | None = None,
        is_implicit: bool = False,
        client: object = None,
    ) -> None:
        """`begin` sends the call. It is given the reader's loop, or None for a thread, and whether
        the reader's cancel scope covers the whole stream.

        An implicit stream, which has no verb, belongs to its `for` loop, and so closes when a read
        is cancelled. A `client` is kept alive.
        """
        self._inlet = inlet
        self._begin = [begin] if begin else []
        self._timeout = timeout
        self._is_implicit = is_implicit
        self._client = client
        self._pacer = Pacer(inlet.runtime)
        if client is not None:  # a handler may ignore a stream that it is given
            advice = "read its stream, or close it"
            inlet.guard = weakref.ref(self, partial(warn_never_sent, inlet.method, advice))

    def __repr__(self) -> str:
        return f"<trpc.Stream of {self._inlet.method!r}>"

    def __aiter__(self) -> Self:
        return self

    @protected
    async def __anext__(self) -> T_co:
        inlet = self._inlet
        runtime = runtime_for_task(inlet.runtime)
        try:
            if self._begin:
                self._send(runtime, is_scoped=False)
            elif self._pacer.is_due() and inlet.has_item():
                await runtime.checkpoint()
                self._pacer.restart()
            elif runtime.notice_cancellation is not None:
                await runtime.notice_cancellation()
            while True:
                if inlet.gpu_decoder is not None:
                    await to_device(runtime, inlet.gpu_decoder, inlet.peek())
                had_ended = inlet.has_ended  # first: the loop may add the last item and end
                item: T_co = inlet.take()
                if item is not NO_ITEM:
                    return item
                if had_ended:
                    await self._raise_end(runtime)
                self._check_timely(
                    await inlet.changed.wait_for(inlet.is_readable, runtime, self._timeout)
                )
                self._pacer.restart()
        except BaseException as error:
            # Not left to the guard: the exception's traceback keeps this object alive.
            if self._is_implicit and error is not inlet.error:
                self.close()
            if isinstance(error, RPCRemoteError):
                drop_our_frames(error)
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        inlet = self._inlet
        refuse_to_block(inlet.runtime)
        try:
            self._send(None, is_scoped=False)
            while True:
                had_ended = inlet.has_ended
                item: T_co = inlet.take()
                if item is not NO_ITEM:
                    return item
                if had_ended:
                    break
                self._check_timely(inlet.changed.block_until(inlet.is_readable, self._timeout))
        except BaseException as error:  # Ctrl-C, which may have lost an item
            inlet.close(RuntimeError(f"{self!r} was closed by {error!r}"))
            raise
        try:
            self._raise_error_or(StopIteration)
        except RPCRemoteError as error:
            drop_our_frames(error)
            raise

    @protected
    def close(self) -> None:
        """Cancel the remote generator, and drop what has not been read."""
        self._close_with(None)

    async def aclose(self) -> None:
        self.close()
        await runtime_for_task(self._inlet.runtime).checkpoint()

    @protected
    async def __aenter__(self) -> Self:
        inlet = self._inlet
        runtime = runtime_for_task(inlet.runtime)
        try:
            self._send(runtime, is_scoped=True)
            self._check_timely(await inlet.changed.wait_for(self._is_open, runtime, self._timeout))
            if inlet.error is not None and not inlet.is_sent:
                await self._raise_end(runtime)
        except BaseException:
            self.close()
            raise
        return self

    @protected
    async def __aexit__(self, *exc_info: object) -> None:
        self.close()

    def __enter__(self) -> Self:
        inlet = self._inlet
        refuse_to_block(inlet.runtime)
        try:
            self._send(None, is_scoped=True)
            self._check_timely(inlet.changed.block_until(self._is_open, self._timeout))
            if inlet.error is not None and not inlet.is_sent:
                raise inlet.error
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _is_untouched(self) -> bool:
        return bool(self._begin)

    def _close_passed_on(self) -> None:
        cut_short = RuntimeError(f"{self!r} was passed on to a call, which closed it early")
        self._close_with(self._inlet.error if self._inlet.is_used_up() else cut_short)

    def _close_with(self, error: BaseException | None) -> None:
        self._begin.clear()
        self._inlet.guard = None
        self._inlet.close(error)

    def _is_open(self) -> bool:
        return self._inlet.is_sent or self._inlet.has_ended

    def _check_timely(self, was_timely: bool) -> None:
        if not was_timely:
            assert self._timeout is not None
            self._inlet.close(timed_out(self._inlet.method, self._timeout))

    async def _raise_end(self, runtime: Runtime) -> NoReturn:
        await runtime.checkpoint()
        if isinstance(self._inlet.error, RPCTimeout):
            await runtime.yield_to_deadline()
        self._raise_error_or(StopAsyncIteration)

    def _raise_error_or(self, clean_end: type[Exception]) -> NoReturn:
        error = self._inlet.error
        if isinstance(error, StopIteration | StopAsyncIteration):  # it would pass for the end
            raise RuntimeError(f"the middleware of {self!r} raised {error!r}") from error
        raise clean_end if error is None else error

    def _send(self, runtime: Runtime | None, *, is_scoped: bool) -> None:
        if not self._begin:
            return
        try:
            begin = self._begin.pop()
        except IndexError:  # another thread was first
            return
        inlet = self._inlet
        if not inlet.has_ended:
            inlet.guard = weakref.ref(self, partial(_close_dropped, inlet))
        try:
            begin(runtime, is_scoped)
        except Exception as error:
            inlet.end(error)
