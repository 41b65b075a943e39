"""What the verbs do.

A task on the client's own loop makes its call itself, with `call`: it runs the middleware, submits
the call to the channel, and waits. Whoever cannot do that gets a `Delegate` that does it for them.

Without middleware, arguments are encoded by the verb's own thread, so that is when they are read.
"""

import math
from collections.abc import AsyncIterable, Awaitable, Callable
from functools import partial
from typing import Any

import anyio

from .._codec import Parcel
from .._connection.devices import wait_for_device
from .._connection.failures import timed_out
from .._connection.stream import Inlet, MergedInlet, Stream
from .._errors import RPCEncodeError, RPCTimeout
from .._limits import MAX_METHOD_NAME, check_count, check_seconds
from .._middleware import Request, run_chain
from .._protocol import Mode
from .._runtime import Runtime, current_runtime, portable_context, protected
from .._transport import forks
from .call import ClientCall
from .delegate import Delegate
from .destination import Destination

_MIDDLEWARE_LEEWAY = 0.05


class Caller:
    stream_types: tuple[type, ...] = (AsyncIterable,)

    def __init__(self, channel: Destination) -> None:
        self.channel = channel
        self.runtime = channel.runtime
        self.middleware = tuple(channel.settings.middleware)
        self._pid = forks.pid
        self._has_tensor_device = channel.settings.tensor_device is not None
        self._default_timeout = channel.settings.timeout

    @protected
    async def call(self, call: ClientCall) -> Any:
        """Make a call that is no stream, from a task of any loop."""
        runtime = self.runtime
        if not runtime.runs_in_this_thread():
            return await self._call_from_other_loop(call, current_runtime())
        if call.timeout is not None or call.parent or self._default_timeout is not None:
            self.set_deadline(call, runtime)
        return await (self._intercept(call) if self.middleware else self._send(call))

    @protected
    def stream(self, call: ClientCall, *, is_bare: bool) -> Stream[Any]:
        """A bare call's stream is read at once, and belongs to the loop that reads it."""
        self._check_not_forked()
        if call.window is not None:
            check_count("window", call.window)
        timeout = self._timeout_of(call)  # for each item, so it sets no deadline
        call.timeout = None
        inlet = (MergedInlet if self.middleware else Inlet)(self.runtime, call.method)
        if not is_bare:  # the verb returns before the call is sent, and the caller moves on
            try:
                self.snapshot(call)
            except RPCEncodeError as error:
                inlet.end(error)
                return Stream(inlet)
        begin = partial(self._begin_stream, call, inlet)
        return Stream(inlet, begin, timeout=timeout, is_bare=is_bare, client=self)

    def set_deadline(self, call: ClientCall, runtime: Runtime | None) -> None:
        """From the verb's timeout and the parent's deadline. `runtime` is the caller's loop."""
        has_own_timeout = call.timeout is not None
        timeout = None if call.mode == Mode.STREAM else self._timeout_of(call)
        if call.parent is not None and not (runtime and runtime.scopes_carry_deadlines):
            inherited = call.parent.time_left_to_inherit()
            timeout = inherited if timeout is None else min(timeout, inherited)
        if timeout is None or timeout == math.inf:
            return
        now = self.runtime.now()
        call.expiry = now + timeout
        if call.mode != Mode.ONE_WAY:
            call.deadline = call.expiry
        elif has_own_timeout:  # it may outlive its caller, and so all else that bounds that
            call.deadline = now + (call.timeout or 0)
        call.timeout = timeout

    def delegate(
        self, call: ClientCall, on_done: Callable[[Delegate], None] | None = None
    ) -> Delegate:
        """Make a call that is no stream for a caller who is not on the loop. Post its `start`."""
        self._check_not_forked()
        if not self.middleware and call.payload is None:
            self._encode(call)
        body = partial(self._intercept if self.middleware else self._send, call)
        return Delegate(self.channel, call.method, body, on_done)

    def snapshot(self, call: ClientCall) -> None:
        """Put the arguments beyond the reach of later changes to the caller's values."""
        payload = self._encode(call)
        if not self.middleware or (type(payload) is Parcel and payload.needs_device):
            if isinstance(payload, Parcel):
                end = self.channel.end
                payload.snapshot(end.link.share if end else None)
            return
        call.args, call.kwargs, call.metadata = self.channel.copy_arguments(call, payload)
        call.payload = None

    def _timeout_of(self, call: ClientCall) -> float | None:
        if call.timeout is None:
            return self._default_timeout
        check_seconds("timeout", call.timeout)
        return call.timeout

    def _check_not_forked(self) -> None:
        if self._pid != forks.pid:
            raise RuntimeError("this client was made before a fork; make a new one in this process")

    def _encode(self, call: ClientCall) -> bytes | Parcel:
        self._check_not_forked()
        method, metadata = call.method, call.metadata
        if len(method) > MAX_METHOD_NAME or not method.isprintable():
            raise RPCEncodeError(f"{method[:60]!r} is too long or too strange for a method's name")
        if metadata is not None and not (
            isinstance(metadata, dict) and all(type(key) is str for key in metadata)
        ):
            raise TypeError(f"metadata must be a dict with str keys, not {metadata!r}")
        # A stream would outlive a one-way call's caller.
        streams = () if call.mode == Mode.ONE_WAY else self.stream_types
        call.payload = payload = self.channel.encode(call, streams)
        call.size = len(payload)
        if isinstance(payload, Parcel) and payload.streams:
            call.sources_context = portable_context()
            # A handler would take a spent stream for an empty one.
            if not set(map(id, call.spent_sources or ())).isdisjoint(map(id, payload.streams)):
                raise RPCEncodeError(
                    f"cannot send the arguments of {method!r} again: an earlier attempt has "
                    "spent their stream; put a fresh one in request.args"
                )
        return payload

    @protected
    async def _send(self, call: ClientCall) -> Any:
        runtime, channel = self.runtime, self.channel
        timeout = None if call.expiry == math.inf else call.expiry - runtime.now()
        scope_left = runtime.time_left()
        if scope_left != math.inf and call.mode != Mode.ONE_WAY:
            call.deadline = min(call.deadline, runtime.now() + scope_left)
        try:
            if scope_left > 0 and (timeout is None or timeout > 0):
                if call.payload is None:
                    self._encode(call)
                if runtime.notice_cancellation and (
                    call.mode == Mode.ONE_WAY or channel.make_error
                ):
                    await runtime.notice_cancellation()  # it will not wait, where Ctrl-C would come
                waiter = call.waiter = runtime.waiter()
                channel.submit(call)
                await waiter.wait(timeout)
                if call.state == "done":
                    if self._has_tensor_device:
                        await call.move_result_to_device(runtime)
                    return call.result()
                channel.cancel(call)
            raise timed_out(call.method, call.timeout or 0, call.is_queued)
        except RPCTimeout:
            await runtime.yield_to_deadline()
            raise
        finally:
            if call.state != "done":
                channel.cancel(call)

    async def _call_from_other_loop(self, call: ClientCall, runtime: Runtime) -> Any:
        self.set_deadline(call, runtime)
        if (scope_left := runtime.time_left()) <= 0:
            await runtime.yield_to_deadline()
        if call.mode != Mode.ONE_WAY:
            call.deadline = min(call.deadline, self.runtime.now() + scope_left)
        call.sources_runtime = runtime
        delegate = self.delegate(call)
        try:
            self.runtime.post(delegate.start)
            await delegate.wait(runtime)
            return delegate.result()
        except RPCTimeout:
            await runtime.yield_to_deadline()
            raise
        finally:
            if not delegate.is_done:
                self.runtime.post(delegate.cancel)

    def _begin_stream(
        self, call: ClientCall, inlet: Inlet, runtime: Runtime | None, is_scoped: bool
    ) -> None:
        self.set_deadline(call, runtime)
        if is_scoped and runtime is not None:
            call.deadline = min(call.deadline, self.runtime.now() + runtime.time_left())
        if runtime is not self.runtime:
            call.sources_runtime = runtime
        if isinstance(inlet, MergedInlet):
            body = partial(self._run_middleware, call, inlet)
            delegate = Delegate(self.channel, call.method, body, lambda done: inlet.end(done.error))
            inlet.on_abandon = delegate.cancel
        else:
            if call.payload is None:
                self._encode(call)
            call.inlet = inlet
            inlet.on_abandon = partial(self.channel.cancel, call)
            if runtime is self.runtime:
                self.channel.submit(call)
                return
            # Through a task, like this thread's other calls, so that it overtakes none of them.
            body = partial(self._submit_stream, call)
            delegate = Delegate(self.channel, call.method, body, partial(_end_if_failed, inlet))
        if not inlet.has_ended:  # another thread may have closed it meanwhile
            self.runtime.run(delegate.start)

    async def _submit_stream(self, call: ClientCall) -> None:
        if call.state == "unsent":
            self.channel.submit(call)

    async def _intercept(self, call: ClientCall) -> Any:
        if call.expiry == math.inf:
            return await self._run_middleware(call)
        # A little later than the call's own timeout, which middleware should get to see.
        with anyio.move_on_after(call.expiry - self.runtime.now() + _MIDDLEWARE_LEEWAY):
            return await self._run_middleware(call)
        raise timed_out(call.method, call.timeout or 0)

    @protected
    async def _attempt_stream(
        self, merged: MergedInlet, call: ClientCall, request: Request
    ) -> None:
        """The reader takes this attempt's items itself. We only wait until it has had them all."""
        inlet = call.inlet = Inlet(self.runtime, call.method, merged.changed)
        if (transform := request._item_transform()) is not None:
            context = portable_context()
            inlet.transform = lambda item: context.copy().run(transform, item)
        inlet.on_abandon = partial(self.channel.cancel, call)
        call.on_sent = partial(merged.follow, inlet)
        call.deadline = min(call.deadline, self.runtime.now() + self.runtime.time_left())
        self._encode(call)
        merged.sources += (inlet,)
        try:
            self.channel.submit(call)
            await merged.changed.wait_for(inlet.is_used_up, self.runtime)
            # If the reader has left, middleware is to see a cancellation. And it may retry a call
            # that was refused at once, which must not keep the dialer from running.
            if merged.has_ended or inlet.error is not None:
                await self.runtime.checkpoint()
            if isinstance(inlet.error, RPCTimeout):
                await self.runtime.yield_to_deadline()
            if inlet.error is not None:
                raise inlet.error
        finally:
            merged.sources = tuple(source for source in merged.sources if source is not inlet)
            inlet.close()

    async def _run_middleware(self, call: ClientCall, merged: MergedInlet | None = None) -> Any:
        if type(payload := call.payload) is Parcel:  # `snapshot` could not wait for a GPU
            await wait_for_device(self.runtime, payload)
            call.args, call.kwargs, call.metadata = self.channel.copy_arguments(call, payload)
        arguments = list(call.args), dict(call.kwargs), dict(call.metadata or {})
        is_stream = call.mode == Mode.STREAM
        request = Request("client", call.method, *arguments, is_stream, self.channel.address)
        call.spent_sources = []

        def proceed() -> Awaitable[Any]:
            attempt = call.with_arguments(request.args, request.kwargs, request.metadata)
            return self._attempt_stream(merged, attempt, request) if merged else self._send(attempt)

        return await run_chain(self.middleware, request, proceed)


def _end_if_failed(inlet: Inlet, delegate: Delegate) -> None:
    if delegate.error is not None:
        inlet.end(delegate.error)
