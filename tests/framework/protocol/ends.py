"""Two wires back to back, with the frames between them in the test's hands."""

from collections import deque

from trpc._codec import Parcel
from trpc._limits import Limits
from trpc._protocol import ClientWire, Offer, ServerWire, events
from trpc._protocol.messages import pack_frame


def payload(number, size):
    """Its content tells it from any other. Past a few bytes, most of it is data beside the body."""
    body = number.to_bytes(4)
    return body if size <= 4 else Parcel(body, [memoryview(bytes([number % 251]) * (size - 4))])


def identify(arrived):
    """The number and the size of an intact payload."""
    if isinstance(arrived, bytes):
        return int.from_bytes(arrived), 4
    number = int.from_bytes(arrived.body)
    assert bytes(arrived.data) == bytes([number % 251]) * len(arrived.data)
    return number, len(arrived)


class _Block:
    def __init__(self, size):
        self.view = memoryview(bytearray(size))


class Carrier:
    def __init__(self, attaches):
        self._attaches = attaches

    def share(self, size):
        return _Block(size) if self._attaches else None

    def carries(self, block):
        return True


class End:
    """A wire, and the events that it has given."""

    def __init__(self, wire_type, attaches=False, **limits):
        self.events = []
        self.sent = deque()
        self.wire = wire_type(Limits(**limits), Carrier(attaches))

    def receive(self, frame, attachment=None):
        """Each event becomes a tuple that starts with its name, and each item one of its own."""
        self.wire.receive(frame, attachment)
        while (event := self.wire.next_event()) is not None:
            if isinstance(event, events.Items):
                self.events += [("item", event.id, payload) for payload in event.payloads]
            else:
                fields = [getattr(event, name) for name in event.__slots__]
                self.events.append((type(event).__name__.lower(), *fields))

    def take_events(self):
        events, self.events = self.events, []
        return [event for event in events if event[0] != "room"]

    def flush(self):
        self.sent.extend(self.wire.outbox.take())

    def deliver_one(self, to):
        frame, block = self.sent.popleft()
        to.receive(frame, block and block.view)

    def hear(self, *messages, tail=b""):
        self.receive(pack_frame(list(messages), [tail]))


def exchange(client, server):
    """Pass frames until neither end has any. Returns whether there were any."""
    passed = False
    while True:
        client.flush()
        server.flush()
        copying = client.wire.outbox.copying or server.wire.outbox.copying
        if not (client.sent or server.sent or copying):
            return passed
        passed = True
        for source, target in ((client, server), (server, client)):
            while source.sent:
                source.deliver_one(target)


def ready_ends(attaches=False, **limits):
    client, server = End(ClientWire, attaches, **limits), End(ServerWire, attaches, **limits)
    exchange(client, server)
    server.wire.welcome(Offer())
    exchange(client, server)
    assert client.take_events() == server.take_events() == [("ready",)]
    return client, server
