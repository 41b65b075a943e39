"""The calling side of `tcp://`, `ipc://` and `inproc://`.

Each connection has a fresh DEALER. One that reconnected by itself would hand its queued calls to
a restarted server.
"""

import errno
from collections.abc import Callable
from typing import Any

import zmq

from .._codec import SharedBuffer
from .._errors import RPCAuthError
from .._runtime import Nursery, Runtime, Task, run_in_thread
from . import forks
from .address import Address
from .base import HANG_UPS_TO_BLAME_THE_PEER, Arrival, Dialer, Link, TransportSettings
from .zmq_socket import (
    DONTWAIT,
    HANG_UP,
    MESSAGES_PER_TURN,
    PROBE,
    Context,
    Monitor,
    Receiver,
    Socket,
    curve_pair,
    inproc_endpoints,
    make_socket,
    milliseconds,
    receive,
    send,
    shared_context,
)

_EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_CONNECT_RETRIED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
)
# Not -1: with that, a disconnection discards the replies that have not been read.
_NEVER_RECONNECT = 2**30


class _DealerLink(Link):
    def __init__(self, runtime: Runtime, socket: Socket, *, is_inproc: bool) -> None:
        self._socket = socket
        self._monitor = None if is_inproc else Monitor(runtime, socket, _EVENTS)
        self._receiver = Receiver(runtime, socket)
        self._fd: int | None = None
        # Why the connection has ended. What arrived before that is still read.
        self._end: OSError | None = None

    async def wait_connected(self) -> bool:
        if self._monitor is None:
            return True
        event = await self._monitor.next_event()
        if event is None or event[0] != zmq.EVENT_CONNECTED:
            return False
        self._fd = event[1]
        forks.guard(self._fd, self)
        return True

    async def wait_greeted(self) -> bool:
        if self._monitor is None:
            return True
        event = await self._monitor.next_event()
        return event is not None and event[0] == zmq.EVENT_HANDSHAKE_SUCCEEDED

    async def open(self, nursery: Nursery, wake_sender: Callable[[], None]) -> bool:
        if self._monitor is not None:
            nursery.start(self._wait_disconnected, "monitor")
        return True

    async def receive(self) -> list[Arrival]:
        receiver = self._receiver
        if self._end is None or receiver.has_message():
            await receiver.wait()
        arrivals: list[Arrival] = []
        while len(arrivals) < MESSAGES_PER_TURN and receiver.has_message():
            message: Any = receive(self._socket, DONTWAIT, False)
            if len(frame := message.buffer) > len(PROBE):
                arrivals.append((frame, None))
            elif not frame:
                self._end = ConnectionResetError("the server hung up")
        if self._end is not None and not arrivals:
            raise self._end
        return arrivals

    def send(self, frame: bytes | memoryview, attachment: SharedBuffer | None = None) -> None:
        if self._receiver.is_closed:
            return
        try:
            send(self._socket, frame, DONTWAIT)
        except zmq.Again:  # there is no high-water mark, so the connection is gone
            self._on_disconnected()
        self._receiver.recheck()

    def send_borrowed(self, frame: memoryview) -> None:
        self.send(frame)  # libzmq makes the one copy

    def _release(self) -> None:
        self.send(HANG_UP)
        if self._monitor is not None:
            self._monitor.close()
        self._on_disconnected()
        self._receiver.close()

    async def _wait_disconnected(self, task: Task) -> None:
        assert self._monitor is not None
        await self._monitor.next_event()
        self._on_disconnected()

    def _on_disconnected(self) -> None:
        if self._fd is not None:
            forks.forget(self._fd, self)
        self._end = self._end or ConnectionResetError("the server has gone, or fallen silent")
        self._receiver.wake()


class ZmqDialer(Dialer):
    def __init__(self, address: Address, settings: TransportSettings) -> None:
        self._address = address
        self._settings = settings
        self._context: Context | None = None
        self._failed_handshakes = 0

    async def dial(self, runtime: Runtime, on_reached: Callable[[], None]) -> Link:
        failed_before, self._failed_handshakes = self._failed_handshakes, 0
        for endpoint in await self._endpoints(runtime):
            link = await self._open(runtime, endpoint)
            began = runtime.now()
            try:
                if is_connected := await link.wait_connected():
                    on_reached()
                    if await link.wait_greeted():
                        return link
            except BaseException:
                link.close()
                raise
            link.close()
            was_silent = runtime.now() - began > 0.9 * min(self._settings.heartbeat_timeout, 30)
            if is_connected and not was_silent:
                break
        else:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "nobody answers")
        self._failed_handshakes = failed_before + 1
        if self._failed_handshakes < HANG_UPS_TO_BLAME_THE_PEER:
            raise ConnectionResetError(errno.ECONNRESET, "the handshake failed")
        raise RPCAuthError(
            f"every handshake with {self._address} fails. Either the keys differ or one side has "
            "none, or what listens there is no trpc server of this scheme (is it on tls://, or "
            "a port-forward with nothing behind it?)"
        )

    def close(self) -> None:
        if self._context is not None:
            self._context = None
            shared_context.release()

    async def _endpoints(self, runtime: Runtime) -> list[str]:
        address = self._address
        if address.scheme == "inproc":
            endpoint = inproc_endpoints.get(address.place)
            return [] if endpoint is None else [endpoint]
        if not address.needs_lookup:
            return [str(address)]
        # libzmq would look it up on the thread that also answers every heartbeat.
        return list(map(str, await run_in_thread(runtime, "name lookup", address.look_up)))

    async def _open(self, runtime: Runtime, endpoint: str) -> _DealerLink:
        key = self._settings.key
        keys = None if key is None else await key.derive(runtime)
        self._context = self._context or shared_context.acquire()
        socket = make_socket(self._context, zmq.DEALER, self._settings.heartbeat_timeout)
        try:
            socket.reconnect_ivl = _NEVER_RECONNECT
            socket.connect_timeout = milliseconds(min(self._settings.heartbeat_timeout, 3))
            socket.ipv6 = endpoint.startswith("tcp://[")
            if keys is not None:
                socket.curve_serverkey = curve_pair(keys.server_secret)[0]
                socket.curve_publickey, socket.curve_secretkey = curve_pair(keys.client_secret)
            link = _DealerLink(runtime, socket, is_inproc=self._address.scheme == "inproc")
        except BaseException:
            socket.close()
            raise
        try:
            socket.connect(endpoint)
        except zmq.ZMQError as error:
            link.close()
            raise OSError(error.errno, str(error)) from None
        return link
