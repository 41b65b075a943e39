"""The serving side of `tcp://`, `ipc://` and `inproc://`: one ROUTER for all clients.

The acceptor reads the ROUTER, and queues each frame at its client's link, which it makes for an
identity that it has not seen. libzmq does not say which client has disconnected, so the monitor
notes the descriptor, and the prober sends to the links that had it: a send to a lost client fails.
"""

import errno
import logging
import socket as sockets
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import zmq
from zmq.utils import z85

from .._codec import SharedBuffer
from .._runtime import Condition, Nursery, Runtime, Task
from . import forks
from .address import Address
from .base import Arrival, Link, Listener, TransportSettings
from .binding import Binding
from .zmq_socket import (
    DONTWAIT,
    HANG_UP,
    MESSAGES_PER_TURN,
    MORE,
    PROBE,
    Context,
    Monitor,
    Receiver,
    Socket,
    curve_pair,
    inproc_endpoints,
    make_context,
    make_socket,
    milliseconds,
    receive,
    send,
    shared_context,
    unique_endpoint,
)

logger = logging.getLogger("trpc")

# A disconnection is reported a moment before the ROUTER knows of it, and names only a descriptor,
# which a new client may have by then. So suspects are probed: now, and after each of these waits.
_PROBE_WAITS = (0.002, 0.02, 0.1, 0.3, 2.0)


class _RouterLink(Link):
    def __init__(self, listener: "ZmqListener", identity: bytes, fd: int | None) -> None:
        self.identity = identity
        self.fd = fd
        self._listener = listener
        # The connection's reader takes them on the next turn, and the acceptor adds few in a turn.
        self._arrivals: list[Arrival] = []
        self._is_lost = False
        self._changed = Condition()

    def deliver(self, frame: memoryview) -> None:
        if not self.is_closed:
            self._arrivals.append((frame, None))
            self._changed.notify()

    def lose(self) -> None:
        self._is_lost = True
        self._changed.notify()

    async def receive(self) -> list[Arrival]:
        await self._changed.wait_for(self._is_readable, self._listener.runtime)
        arrivals, self._arrivals = self._arrivals, []
        if not arrivals:
            raise ConnectionResetError("the client has gone, or fallen silent")
        return arrivals

    def send(self, frame: bytes | memoryview, attachment: SharedBuffer | None = None) -> None:
        if not self.is_closed:
            self._listener.send(self, frame)

    def send_borrowed(self, frame: memoryview) -> None:
        self.send(frame)  # libzmq makes the one copy

    def _is_readable(self) -> bool:
        return self._is_lost or bool(self._arrivals)

    def _release(self) -> None:
        # libzmq cannot hang up on one peer. This asks it to go, and what else it sends is ignored.
        self._listener.send(self, HANG_UP)
        self._arrivals.clear()
        self.lose()


class ZmqListener(Listener):
    runtime: Runtime
    _on_link: Callable[[Link], None]
    _router: Socket
    _receiver: Receiver

    def __init__(self, address: Address, settings: TransportSettings) -> None:
        self._settings = settings
        self._resources = ExitStack()
        self._links: dict[bytes, _RouterLink] = {}
        self._links_by_fd: dict[int | None, set[_RouterLink]] = {}
        # Peers that have gone, until the ROUTER is next empty: it may still hold their frames.
        self._lost: set[bytes] = set()
        self._accepted: set[int] = set()
        self._suspect_fds: dict[int, int] = {}  # how many probes each has had
        self._suspected = Condition()
        self._binding: Binding | None = None
        if address.scheme == "inproc":
            # Under a fresh name, since libzmq frees an old one only some time after its close.
            self._endpoint = unique_endpoint()
            if inproc_endpoints.setdefault(address.place, self._endpoint) != self._endpoint:
                raise OSError(errno.EADDRINUSE, f"cannot serve on {address}: it is in use")
            self._resources.callback(inproc_endpoints.pop, address.place, None)
        else:
            self._binding = Binding(address)
            self._resources.callback(self._binding.close)
            address = self._binding.address
            self._endpoint = str(address)
        self.address = str(address)

    async def start(self, nursery: Nursery, on_link: Callable[[Link], None]) -> None:
        runtime = self.runtime = nursery.runtime
        self._on_link = on_link
        key = self._settings.key
        keys = None if key is None else await key.derive(runtime)
        if self._binding is None:
            context = shared_context.acquire()
            self._resources.callback(shared_context.release)
        else:
            context = make_context()  # its own, since a context has one ZAP handler
            self._resources.callback(context.term)
        router = self._router = make_socket(context, zmq.ROUTER, self._settings.heartbeat_timeout)
        self._receiver = Receiver(runtime, router)
        self._resources.callback(self._receiver.close)
        router.router_mandatory = True
        if keys is not None:
            self._admit_only(nursery, context, curve_pair(keys.client_secret)[0])
            router.curve_server = True
            router.curve_secretkey = curve_pair(keys.server_secret)[1]
        if self._binding is not None:
            # With a domain, even without a key, libzmq no longer takes junk for its oldest
            # protocol, which has no heartbeat and would stay connected for ever.
            router.zap_domain = b"trpc"
            # A keyed handshake needs the loop. To give up on it would look like a wrong key.
            router.handshake_ivl = milliseconds(max(self._settings.heartbeat_timeout, 30))
            events = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
            monitor = Monitor(runtime, router, events)
            self._resources.callback(monitor.close)
            nursery.start(partial(self._note_disconnections, monitor), "monitor")
            nursery.start(self._probe, "prober")
            router.ipv6 = self._binding.socket.family == sockets.AF_INET6
            router.use_fd = fd = self._binding.socket.dup().detach()  # libzmq closes it
            forks.guard(fd, self)
            self._accepted.add(fd)
        router.bind(self._endpoint)
        nursery.start(self._accept, "acceptor")
        self._resources.callback(self._hang_up_on_the_unheard)

    def close(self) -> None:
        for fd in self._accepted:
            forks.forget(fd, self)
        self._accepted.clear()
        self._resources.close()
        self._links.clear()
        self._links_by_fd.clear()

    def send(self, link: _RouterLink, frame: bytes | memoryview) -> None:
        if self._links.get(link.identity) is not link:
            return
        try:
            send(self._router, link.identity, MORE)
            send(self._router, frame, DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno not in (errno.EHOSTUNREACH, errno.EAGAIN):
                raise
            self._lose(link)
        self._receiver.recheck()

    def _admit_only(self, nursery: Nursery, context: Context, client_key: bytes) -> None:
        """Without a ZAP handler, CURVE admits any client key."""
        handler = Receiver(self.runtime, make_socket(context, zmq.REP))
        self._resources.callback(handler.close)
        handler.socket.bind("inproc://zeromq.zap.01")
        expected = z85.decode(client_key)

        async def check_keys(task: Task) -> None:
            while not handler.is_closed:
                await handler.wait()
                if not handler.has_message():
                    continue
                version, request, _, origin, _, mechanism, *keys = handler.socket.recv_multipart()
                is_admitted = mechanism == b"CURVE" and keys == [expected]
                if not is_admitted:
                    logger.warning(
                        "refused a client at %s from %r: wrong key", self.address, origin
                    )
                status = b"200" if is_admitted else b"400"
                handler.socket.send_multipart([version, request, status, *[b""] * 3])

        nursery.start(check_keys, "checker of keys")

    async def _accept(self, task: Task) -> None:
        while not self._receiver.is_closed:
            await self._receiver.wait()
            for _ in range(MESSAGES_PER_TURN):
                if not self._receiver.has_message():
                    break
                self._read_frame()

    def _hang_up_on_the_unheard(self) -> None:
        """On inproc://, nothing else tells a client whose greeting is unread that we have gone."""
        self._on_link = Link.close
        while self._binding is None and self._receiver.has_message():
            self._read_frame()

    def _read_frame(self) -> None:
        identity = receive(self._router, DONTWAIT)
        message: Any = receive(self._router, DONTWAIT, False)
        frame = message.buffer
        if message.more:  # no trpc client does that, so let the protocol refuse it
            frame = memoryview(b"several parts")
            while receive(self._router, DONTWAIT, False).more:
                pass
        if self._lost:
            is_from_the_lost = identity in self._lost
            self._forget_lost()
            if is_from_the_lost:
                return
        link = self._links.get(identity)
        if len(frame) <= len(PROBE):
            if link is not None and not frame:
                self._lose(link)
            return
        if link is None:
            fd = None if self._binding is None else message.get(zmq.SRCFD)
            link = self._links[identity] = _RouterLink(self, identity, fd)
            if self.address.startswith("tcp://"):
                link.peer_address = message.get("Peer-Address").removeprefix("::ffff:")
            self._links_by_fd.setdefault(fd, set()).add(link)
            self._on_link(link)
        link.deliver(frame)

    def _lose(self, link: _RouterLink) -> None:
        if self._links.get(link.identity) is link:
            del self._links[link.identity]
            self._links_by_fd[link.fd].remove(link)
            if not self._links_by_fd[link.fd]:
                del self._links_by_fd[link.fd]
            self._lost.add(link.identity)
            self._forget_lost()
            link.lose()

    def _forget_lost(self) -> None:
        if self._receiver.has_message():
            self._receiver.recheck()
        else:
            self._lost.clear()

    async def _note_disconnections(self, monitor: Monitor, task: Task) -> None:
        while (event := await monitor.next_event()) is not None:
            kind, fd = event
            if kind == zmq.EVENT_ACCEPTED:
                forks.guard(fd, self)
                self._accepted.add(fd)
            else:
                forks.forget(fd, self)
                self._accepted.discard(fd)
                self._suspect_fds[fd] = 0
                self._suspected.notify()

    async def _probe(self, task: Task) -> None:
        suspects = self._suspect_fds
        while True:
            pause = _PROBE_WAITS[min(suspects.values()) - 1] if suspects else None
            await self._suspected.wait_for(lambda: 0 in suspects.values(), self.runtime, pause)
            for fd, probes in list(suspects.items()):
                for link in list(self._links_by_fd.get(fd, ())):
                    self.send(link, PROBE)
                if probes < len(_PROBE_WAITS):
                    suspects[fd] += 1
                else:
                    del suspects[fd]
