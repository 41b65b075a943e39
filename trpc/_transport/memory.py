"""`memory://`: a network of one address, for tests. No sockets, and only the loop's clock."""

import errno
import weakref
from collections import deque
from collections.abc import Callable
from itertools import count

from .._codec import SharedBuffer
from .._limits import check_seconds
from .._runtime import Condition, Nursery, Runtime, Task, Waiter, protected, run_on_loop
from .address import Address
from .base import Arrival, Dialer, Link, Listener

_networks: weakref.WeakValueDictionary[str, "Network"] = weakref.WeakValueDictionary()
_numbers = count()


class Network:
    """Joins a server and its clients, all on one event loop, through the real codec."""

    def __init__(self, *, delay: float = 0.0) -> None:
        check_seconds("delay", delay)
        #: How long each frame that is sent from now on takes to arrive. Frames keep their order.
        self.delay = delay
        #: What to give to `serve` and `connect`.
        self.address = f"memory://{next(_numbers)}"
        # The server's ends of new connections, until it accepts them. None while nobody listens.
        self._backlog: deque[_MemoryLink] | None = None
        self._runtime: Runtime | None = None  # the latest server's
        self._is_bound = False
        self._is_cut = False
        self._changed = Condition()
        self._links: dict[_MemoryLink, None] = {}
        _networks[self.address] = self

    @protected
    def cut(self) -> None:
        """Break every connection, lose what is on its way, and allow none until `heal`."""
        self._is_cut = True
        if self._runtime is not None:
            run_on_loop(self._runtime, self._sever_links)

    @protected
    def heal(self) -> None:
        self._is_cut = False
        self._changed.notify()

    def _sever_links(self) -> None:
        for link in list(self._links):
            link.sever()


def _find(address: Address) -> Network:
    network = _networks.get(str(address))
    if network is None:
        raise ValueError(f"{address} is not the address of a live trpc.testing.Network")
    return network


class _MemoryLink(Link):
    peer: "_MemoryLink"

    def __init__(self, runtime: Runtime, network: Network) -> None:
        self._runtime = runtime
        self._network = network
        # Each frame with the time of its arrival. None ends the connection.
        self._arriving: deque[tuple[float, bytes | None]] = deque()
        self._receiver: Waiter | None = None
        self._is_severed = False
        network._links[self] = None

    async def receive(self) -> list[Arrival]:
        arriving, now = self._arriving, self._runtime.now
        wait = arriving[0][0] - now() if arriving else None
        if wait is not None and wait <= 0:
            await self._runtime.checkpoint()
        else:
            self._receiver = self._runtime.waiter()
            await self._receiver.wait(wait)
        if not arriving or arriving[0][0] > now():
            return []
        if (frame := arriving.popleft()[1]) is None:
            raise ConnectionResetError("the link was closed or cut")
        return [(frame, None)]

    def send(self, frame: bytes, attachment: SharedBuffer | None = None) -> None:
        if not self.is_closed:
            self.peer._expect(frame, self._network.delay)

    def sever(self) -> None:
        self._arriving.clear()
        self._is_severed = False
        self._expect(None, 0)
        self._is_severed = True

    def _release(self) -> None:
        del self._network._links[self]
        self.sever()
        self.peer._expect(None, self._network.delay)

    def _expect(self, frame: bytes | None, delay: float) -> None:
        if not self._is_severed:
            self._arriving.append((self._runtime.now() + delay, frame))
            if len(self._arriving) == 1 and self._receiver is not None:
                self._receiver.wake()


class MemoryListener(Listener):
    def __init__(self, address: Address) -> None:
        self.address = str(address)
        network = _find(address)
        if network._is_bound:
            raise OSError(errno.EADDRINUSE, f"cannot serve on {address}: it is in use")
        network._is_bound = True
        self._network: Network | None = network

    async def start(self, nursery: Nursery, on_link: Callable[[Link], None]) -> None:
        network = self._network
        assert network is not None
        network._runtime = nursery.runtime
        backlog = network._backlog = deque()

        async def accept(task: Task) -> None:
            while await network._changed.wait_for(lambda: backlog, nursery.runtime):
                on_link(backlog.popleft())

        nursery.start(accept, "acceptor")
        network._changed.notify()

    def close(self) -> None:
        if self._network is not None:
            for link in self._network._backlog or ():
                link.close()
            self._network._backlog = None
            self._network._is_bound = False
            self._network = None


class MemoryDialer(Dialer):
    def __init__(self, address: Address) -> None:
        self._network = _find(address)

    async def dial(self, runtime: Runtime, on_reached: Callable[[], None]) -> Link:
        network = self._network
        await network._changed.wait_for(
            lambda: network._backlog is not None and not network._is_cut, runtime
        )
        assert network._backlog is not None
        link, peer = _MemoryLink(runtime, network), _MemoryLink(runtime, network)
        link.peer, peer.peer = peer, link
        network._backlog.append(peer)
        network._changed.notify()
        on_reached()
        return link
