"""RPCClient, and the verbs that only it has. Each posts a delegate to the portal's loop."""

import logging
import weakref
from collections.abc import AsyncIterable, Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any, Self, Unpack

from .._client import Caller, Client, Destination, Proxy, client_block
from .._client.call import ClientCall
from .._client.delegate import Delegate
from .._client.verbs import CallBuilder, Metadata
from .._connection.stream import Stream, refuse_to_block
from .._errors import RPCCancelled, RPCEncodeError
from .._limits import check_count
from .._options import ClientOptions, ClientSettings
from .._protocol import Mode
from .._runtime import Block, Condition, Runtime, ThreadPool
from .._transport import Address, forks
from .portal import Portal

logger = logging.getLogger("trpc")

_MOST_UNSENT_FUTURES = 4096
# A host that drops our packets must not hold up the constructor for long.
_LONGEST_FIRST_DIAL = 1.0


class BlockingCaller(Caller):
    stream_types = (AsyncIterable, Generator)

    def __init__(self, channel: Destination, finishers: ThreadPool) -> None:
        super().__init__(channel)
        self._finishers = finishers
        # Futures whose calls are not yet sent, with their sizes. No waiting caller bounds them.
        self._unsent: dict[Future[Any], int] = {}
        self._unsent_bytes = 0
        self._unsent_one_way: set[Future[Any]] = set()
        self._unsent_changed = Condition()

    def block_on(self, call: ClientCall) -> Any:
        refuse_to_block(self.runtime)
        self.set_deadline(call, None)
        delegate = self.delegate(call)
        try:
            self.runtime.post(delegate.start)
            delegate.block()
        except BaseException:
            self.runtime.post(delegate.cancel)
            raise
        return delegate.result()

    def future(self, call: ClientCall) -> Future[Any]:
        # Never marked as running: only a pending future can be cancelled.
        future: Future[Any] = Future()
        self.set_deadline(call, None)
        try:
            self.snapshot(call)
        except RPCEncodeError as error:
            future.set_exception(error)
            return future
        call.on_sent = partial(self._on_sent, future)
        delegate = self.delegate(call, partial(self._on_done, future))
        future.add_done_callback(partial(_cancel_if_cancelled, self.runtime, delegate))
        try:
            if call.block and not self.runtime.runs_in_this_thread():
                self._unsent_changed.block_until(self._has_room_for_a_future, call.timeout)
            if call.mode == Mode.ONE_WAY:
                self._unsent_one_way.add(future)
            self.runtime.run(self._start_future, future, delegate, call.size)
        except BaseException:
            future.cancel()
            raise
        return future

    def wait_for_one_way_futures(self) -> None:
        """Before a close, which would fail those that are unsent. Nobody may look at them."""
        unsent, timeout = self._unsent_one_way, self.channel.settings.close_timeout
        may_wait = not self.runtime.runs_in_this_thread() and self._pid == forks.pid
        if may_wait and not self._unsent_changed.block_until(lambda: not unsent, timeout):
            message = "%d one-way calls were not sent to %s within %g s; they may be lost"
            logger.warning(message, len(unsent), self.channel.address, timeout)

    def _has_room_for_a_future(self) -> bool:
        most_bytes = self.channel.settings.limits.max_buffered_bytes
        return len(self._unsent) < _MOST_UNSENT_FUTURES and self._unsent_bytes < most_bytes

    def _start_future(self, future: Future[Any], delegate: Delegate, size: int) -> None:
        self._unsent[future] = size
        self._unsent_bytes += size
        delegate.start()

    def _on_sent(self, future: Future[Any]) -> None:
        self._unsent_bytes -= self._unsent.pop(future, 0)
        self._unsent_one_way.discard(future)
        self._unsent_changed.notify()

    def _on_done(self, future: Future[Any], delegate: Delegate) -> None:
        self._on_sent(future)
        if self.runtime.runs_in_this_thread():  # the future's callbacks may make blocking calls
            with suppress(RuntimeError):  # with no thread to be had, they run here after all
                return self._finishers.submit(partial(_complete, future, delegate))
        _complete(future, delegate)


def _complete(future: Future[Any], delegate: Delegate) -> None:
    try:
        if delegate.error is None:
            future.set_result(delegate.value)
        else:
            future.set_exception(delegate.error)
    except InvalidStateError:  # it was cancelled; concurrent.futures.wait must hear of that
        with suppress(RuntimeError):
            future.set_running_or_notify_cancel()
    delegate.value = delegate.error = None  # the future refers to it, through its callback


def _cancel_if_cancelled(runtime: Runtime, delegate: Delegate, future: Future[Any]) -> None:
    if future.cancelled():
        runtime.run(delegate.cancel)


def _stop_if_running(reference: "weakref.ref[Portal[Client]]") -> None:
    """The reference is weak, since a portal's block may refer to the caller that is to be freed."""
    if (portal := reference()) is not None:  # its thread keeps it alive for as long as it runs
        portal.stop_nowait()


class BlockingCallBuilder(CallBuilder):
    _caller: BlockingCaller

    def remote(
        self,
        timeout: float | None = None,
        need_response: bool = True,
        *,
        block: bool = True,
        metadata: Metadata = None,
    ) -> Any:
        """Wait for the result in this thread."""
        mode = Mode.UNARY if need_response else Mode.ONE_WAY
        return self._caller.block_on(self._make(mode, timeout, block, metadata))

    def remote_future(
        self,
        timeout: float | None = None,
        need_response: bool = True,
        *,
        block: bool = True,
        metadata: Metadata = None,
    ) -> Future[Any]:
        """A future for the result or the error. Its `cancel()` cancels the handler."""
        mode = Mode.UNARY if need_response else Mode.ONE_WAY
        return self._caller.future(self._make(mode, timeout, block, metadata))

    def __iter__(self) -> Stream[Any]:
        return self.__aiter__()


def merge_key(hmac_key: bytes | str | None, options: Any) -> dict[str, Any]:
    if hmac_key is not None and options.get("key") is not None:
        raise TypeError("give the key once: as hmac_key, or as key=")
    return dict(options) if hmac_key is None else {**options, "key": hmac_key}


class RPCClient(Proxy):
    """A client for any number of threads and event loops. It may be made before its server.

    `timeout` is the default of every verb. `num_workers` threads run the callbacks of futures.
    Every public name but the three below is a remote method.
    """

    _caller: BlockingCaller
    _call_type = BlockingCallBuilder

    def __init__(
        self,
        address: str,
        hmac_key: bytes | str | None = None,
        timeout: float | None = None,
        num_workers: int = 4,
        **options: Unpack[ClientOptions],
    ) -> None:
        settings = ClientSettings.parse(merge_key(hmac_key, options) | {"timeout": timeout})
        self._open(client_block(Address.parse(address), settings), num_workers)

    def _open(self, block: Block[Client], num_workers: int = 4) -> Self:
        check_count("num_workers", num_workers)
        self._finishers = ThreadPool("future", num_workers)
        portal = self._portal = Portal("client", block, afterwards=self._finishers.close)
        try:
            channel = portal.enter()._caller.channel
            self._caller = BlockingCaller(channel, self._finishers)
            # Calls, streams and futures refer to the caller, so this waits for the last of them.
            weakref.finalize(self._caller, _stop_if_running, weakref.ref(portal)).atexit = False
            # A server that is up now is then known to have been, even if it stops before we call.
            channel.changed.block_until(lambda: channel.has_dialled, _LONGEST_FIRST_DIAL)
            return self
        except BaseException:
            portal.close(hurry=True)
            raise

    def close(self) -> None:
        """Deliver the one-way calls, fail the others with RPCCancelled, and end the thread."""
        self._close(hurry=False)

    def _close(self, *, hurry: bool) -> None:
        channel = self._caller.channel
        channel.closing_thread = get_ident()
        try:
            try:
                if not hurry:
                    self._caller.wait_for_one_way_futures()
            finally:
                self._portal.close(hurry=hurry)
        finally:
            if not channel.runtime.runs_in_this_thread():
                self._finishers.join(channel.settings.close_timeout)

    def shutdown_server(self) -> None:
        """Ask the server to shut down."""
        try:
            self["trpc.shutdown"]().remote()
        except RPCCancelled:
            if self._caller.channel.state == "closed":  # if not, the server has already begun
                raise

    def get_server_attr(self, name: str) -> Any:
        """One of the server's harmless settings, such as `address` or `num_workers`."""
        return self["trpc.setting"](name).remote()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
