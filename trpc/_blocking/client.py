"""RPCClient, and the verbs that only it has. Each posts a delegate to the portal's loop."""

import atexit
import logging
import os
import sys
import weakref
from collections.abc import AsyncIterable, Generator, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cache, partial
from threading import get_ident
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload

from .._client import Caller, Channel, Client, Destination, Proxy, client_block
from .._client.caller import AnyRequest
from .._client.delegate import Delegate
from .._client.entering import begin_exit, end_exit
from .._client.proxy import EnterableCall
from .._client.session import OpenSession
from .._client.verbs import Metadata
from .._connection.stream import Stream, refuse_to_block
from .._connection.tracebacks import drop_our_frames
from .._errors import RPCCancelled, RPCEncodeError, RPCRemoteError
from .._limits import check_count
from .._options import ClientOptions, ClientSettings
from .._protocol import Mode
from .._runtime import Block, Condition, Runtime, ThreadPool, is_clean_exit
from .._transport import Address
from .portal import Portal

logger = logging.getLogger("trpc")

Service = TypeVar("Service")
if TYPE_CHECKING:
    import typing_extensions

    # The default lets a program write `RPCClient` with no brackets.
    Class_co = typing_extensions.TypeVar("Class_co", covariant=True, default=object)
else:
    Class_co = TypeVar("Class_co", covariant=True)

_MOST_UNSENT_FUTURES = 4096
# A host that drops our packets must not hold up the constructor for long.
_LONGEST_FIRST_DIAL = 1.0


# The blocks of the clients that are open. Each one's thread keeps it alive until it has closed.
_open_clients: "weakref.WeakKeyDictionary[Portal[Client], weakref.ref[Destination]]"
_open_clients = weakref.WeakKeyDictionary()


@atexit.register
def _deliver_one_way_calls() -> None:
    """A program that never closes its client must not lose them, unless Ctrl-C has ended it."""
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for portal, reference in list(_open_clients.items()):
        if is_interrupted and not hasattr(sys, "ps1"):  # a prompt keeps its last error for ever
            return
        if (destination := reference()) is not None and destination.has_had_one_way_calls:
            destination.closing_thread = get_ident()
            try:
                portal.close()
            except RPCCancelled as error:
                logger.error("%s", error)


@cache
def _deliver_as_worker_exits(pid: int) -> None:
    """A forked worker of multiprocessing runs no atexit handlers, but it does run these."""
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        util.Finalize(None, _deliver_one_way_calls, exitpriority=0)


class BlockingCaller(Caller):
    stream_types = (AsyncIterable, Generator)

    def __init__(self, destination: Destination, finishers: ThreadPool) -> None:
        super().__init__(destination)
        self._finishers = finishers
        # Futures whose calls are not yet sent, with their sizes. No waiting caller bounds them.
        self._unsent: dict[Future[Any], int] = {}
        self._unsent_bytes = 0
        self._unsent_changed = Condition()

    def of_session(self, session: OpenSession) -> Self:
        caller = super().of_session(session)
        caller._unsent, caller._unsent_bytes = {}, 0
        return caller

    def block_on(self, request: AnyRequest) -> Any:
        refuse_to_block(self.runtime)
        delegate = self.delegate(self.with_deadline(request, None))
        try:
            self.runtime.post(delegate.start)
            delegate.block()
        except BaseException:
            self.runtime.post(delegate.cancel)
            raise
        return delegate.result()

    def future(self, request: AnyRequest) -> Future[Any]:
        # Never marked as running: only a pending future can be cancelled.
        future: Future[Any] = Future()
        request = self.with_deadline(request, None)
        try:
            request, size = self.snapshot(request)
        except RPCEncodeError as error:
            future.set_exception(error)
            return future
        request = request._replace(on_sent=partial(self._on_sent, future))
        delegate = self.delegate(request, partial(self._on_done, future))
        future.add_done_callback(partial(_cancel_if_cancelled, self.runtime, delegate))
        try:
            if request.block and not self.runtime.runs_in_this_thread():
                self._unsent_changed.block_until(self._has_room_for_a_future, request.timeout)
            self.runtime.run(self._start_future, future, delegate, size)
        except BaseException:
            future.cancel()
            raise
        return future

    def _has_room_for_a_future(self) -> bool:
        most_bytes = self.destination.settings.limits.max_buffered_bytes
        return len(self._unsent) < _MOST_UNSENT_FUTURES and self._unsent_bytes < most_bytes

    def _start_future(self, future: Future[Any], delegate: Delegate, size: int) -> None:
        self._unsent[future] = size
        self._unsent_bytes += size
        delegate.start()

    def _on_sent(self, future: Future[Any]) -> None:
        self._unsent_bytes -= self._unsent.pop(future, 0)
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
            if isinstance(delegate.error, RPCRemoteError):
                drop_our_frames(delegate.error)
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


class BlockingCallBuilder(EnterableCall):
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
        try:
            return self._caller.block_on(self._make(mode, timeout, block, metadata))
        except RPCRemoteError as error:
            drop_our_frames(error)
            raise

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

    def __enter__(self) -> Any:
        return self._enter(self._open().__enter__())

    def __exit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        stream = self._leave()
        try:
            if (session := begin_exit(stream, error)) is not None:
                try:
                    next(stream)
                except Exception as outcome:
                    end_exit(session, error, outcome)
        finally:
            stream.close()


def merge_key(hmac_key: bytes | str | None, options: Any) -> dict[str, Any]:
    if hmac_key is not None and options.get("key") is not None:
        raise TypeError("give the key once: as hmac_key, or as key=")
    return dict(options) if hmac_key is None else {**options, "key": hmac_key}


class RPCClient(Proxy, Generic[Class_co]):
    """A client for any number of threads and event loops. It may be made before its server.

    `timeout` is the default of every verb. `num_workers` threads run the callbacks of futures.
    `service` is as in `connect`; type checkers see its methods on what `with` gives.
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
        *,
        service: Class_co | None = None,
        **options: Unpack[ClientOptions],
    ) -> None:
        if not isinstance(service, type | None):
            raise TypeError(f"service takes the class whose methods are served, not {service!r}")
        merged = merge_key(hmac_key, options) | {"timeout": timeout}
        settings = ClientSettings.for_service(service, merged)
        check_count("num_workers", num_workers)
        finishers = ThreadPool("future", num_workers)
        self._open(client_block(Address.parse(address), settings), finishers)

    def _open(self, block: Block[Client], finishers: ThreadPool) -> Self:
        self._finishers = finishers
        portal = self._portal = Portal("client", block, afterwards=self._finishers.close)
        try:
            destination = portal.enter()._caller.destination
            self._caller = BlockingCaller(destination, self._finishers)
            # Calls, streams and futures refer to the caller, so this waits for the last of them.
            weakref.finalize(self._caller, _stop_if_running, weakref.ref(portal)).atexit = False
            _open_clients[portal] = weakref.ref(destination)
            _deliver_as_worker_exits(os.getpid())
            # A server that is up now is then known to have been, even if it stops before we call.
            destination.changed.block_until(lambda: destination.has_dialled, _LONGEST_FIRST_DIAL)
            return self
        except BaseException:
            portal.close(hurry=True)
            raise

    def _remote_names(self) -> Iterable[str]:
        # The constructor does not wait for the handshake, which brings the names.
        channel = self._caller.destination
        if isinstance(channel, Channel) and not channel.runtime.runs_in_this_thread():
            channel.changed.block_until(lambda: not channel.is_greeting(), _LONGEST_FIRST_DIAL)
        return super()._remote_names()

    def close(self) -> None:
        """Deliver the one-way calls, fail the others with RPCCancelled, and end the thread.

        Raises RPCCancelled if a one-way call could not be delivered.
        """
        self._close(hurry=False)

    def _close(self, *, hurry: bool) -> None:
        destination = self._caller.destination
        destination.closing_thread = get_ident()
        try:
            self._portal.close(hurry=hurry)
        finally:
            if not destination.runtime.runs_in_this_thread():
                self._finishers.join(destination.settings.close_timeout)

    def shutdown_server(self) -> None:
        """Ask the server to shut down."""
        try:
            self["trpc.shutdown"]().remote()
        except RPCCancelled:
            if not self._caller.destination.is_open:  # if not, the server has already begun
                raise

    def get_server_attr(self, name: str) -> Any:
        """One of the server's harmless settings, such as `address` or `num_workers`."""
        return self["trpc.setting"](name).remote()

    @overload
    def __enter__(self: "RPCClient[type[Service]]") -> type[Service]: ...  # type: ignore[overload-overlap]
    @overload
    def __enter__(self) -> Self: ...
    def __enter__(self) -> Any:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        self._close(hurry=not is_clean_exit(error))
