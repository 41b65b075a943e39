"""libzmq's sockets and contexts, made safe to use from an event loop."""

import math
import os
import struct
import threading
from collections.abc import Awaitable
from contextlib import ExitStack
from itertools import count
from typing import Any

import zmq
from zmq.backend import Socket as _Native
from zmq.utils import z85

from .._limits import MAX_FRAME_SIZE
from .._runtime import Runtime

# Frames of the transport's own. The protocol's are longer.
HANG_UP = b""
PROBE = b"\0"

# As plain ints, and through the native class: pyzmq's enums cost more than the calls themselves.
_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)
DONTWAIT = int(zmq.DONTWAIT)
MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
send = _Native.send
receive = _Native.recv

MESSAGES_PER_TURN = 16
# A context's threads and a connection's first sockets take fewer than these.
_DESCRIPTORS_TO_START = 12
_MOST_SOCKETS = 60_000
_numbers = count()

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

# From the name in an inproc:// address to its libzmq endpoint.
inproc_endpoints: dict[str, str] = {}


def unique_endpoint() -> str:
    return f"inproc://trpc-{next(_numbers)}"


def make_context() -> Context:
    """libzmq aborts the process if a context's threads find no descriptors, so look first."""
    with ExitStack() as spare:
        try:
            for _ in range(_DESCRIPTORS_TO_START):
                spare.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            raise OSError(error.errno, f"cannot start ZeroMQ: {error.strerror}") from None
    context: Context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, min(_MOST_SOCKETS, context.get(zmq.SOCKET_LIMIT)))
    context.socket(zmq.PAIR).close()  # the threads start with the first socket
    return context


class _SharedContext:
    """The context of every client and of inproc://. Its threads end with its last user."""

    def __init__(self) -> None:
        self._abandoned: list[Context | None] = []
        self._context: Context | None = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._abandoned.append(self._context)  # a child can neither use nor end its parent's
        self._context = None
        self._users = 0
        self._lock = threading.Lock()
        inproc_endpoints.clear()

    def acquire(self) -> Context:
        with self._lock:
            if self._context is None:
                self._context = make_context()
            self._users += 1
            return self._context

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._context is not None:
                self._context.term()
                self._context = None


shared_context = _SharedContext()


def milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds * 1000, 2**31 - 1))


def make_socket(context: Context, kind: int, heartbeat_timeout: float | None = None) -> Socket:
    try:
        socket = context.socket(kind)
    except zmq.ZMQError as error:
        raise OSError(error.errno, f"cannot make a socket: {error}") from None
    socket.linger = 0
    # Heartbeats that meet a full queue abort the process. Our own credit bounds the queues.
    socket.sndhwm = socket.rcvhwm = 0
    if heartbeat_timeout is not None:
        socket.maxmsgsize = MAX_FRAME_SIZE + 1024
        socket.handshake_ivl = milliseconds(heartbeat_timeout)
        # They run on libzmq's thread, so a peer that holds the GIL still answers them.
        socket.heartbeat_ivl = milliseconds(heartbeat_timeout / 5)
        socket.heartbeat_timeout = milliseconds(heartbeat_timeout * 3 / 4)
    return socket


def curve_pair(secret: bytes) -> tuple[bytes, bytes]:
    """(public, secret), as Z85 text."""
    text = z85.encode(secret)
    return zmq.curve_public(text), text


class Receiver:
    """Lets one task wait for a socket's messages. It owns the socket.

    The socket's descriptor is edge-triggered, and any operation can swallow an edge. So the task
    looks before it waits, and after any other operation we `recheck`.
    """

    def __init__(self, runtime: Runtime, socket: Socket) -> None:
        self.socket = socket
        self.is_closed = False
        self._runtime = runtime
        self._watch = runtime.watch(socket.fileno())

    def has_message(self) -> bool:
        return not self.is_closed and bool(_Native.get(self.socket, _EVENTS) & _READABLE)  # type: ignore[operator]

    def wait(self) -> Awaitable[Any]:
        """Let other tasks run, until there may be a message or `wake` is called."""
        if self.is_closed or self.has_message():
            return self._runtime.checkpoint()
        return self._watch.wait()

    def wake(self) -> None:
        self._watch.wake()

    def recheck(self) -> None:
        if self.has_message():
            self._watch.wake()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._watch.close()
            self.socket.close()


class Monitor:
    """A socket's events. Unread, they would freeze libzmq's thread."""

    def __init__(self, runtime: Runtime, socket: Socket, events: int) -> None:
        self._watched = socket
        reports = make_socket(socket.context, zmq.PAIR)
        endpoint = unique_endpoint()
        try:
            socket.monitor(endpoint, events)
        except zmq.ZMQError as error:
            reports.close()
            raise OSError(error.errno, f"cannot watch a socket: {error}") from None
        reports.connect(endpoint)
        self._receiver = Receiver(runtime, reports)

    async def next_event(self) -> tuple[int, int] | None:
        """The event and its value, or None once this is closed."""
        receiver = self._receiver
        while not receiver.has_message():
            if receiver.is_closed:
                return None
            await receiver.wait()
        event, value = struct.unpack("=HI", receive(receiver.socket, DONTWAIT))
        receive(receiver.socket, DONTWAIT)  # the endpoint
        return event, value

    def close(self) -> None:
        # First: libzmq's thread would wait for ever to report to a reader that has gone.
        self._watched.disable_monitor()
        self._receiver.close()
