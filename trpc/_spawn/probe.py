"""A call that any server answers at once, and that passes none of the client's middleware."""

from .._client import Channel
from .._client.call import ClientCall
from .._codec import Received
from .._protocol import Mode


class Probe(ClientCall):
    """An answer shows that the server's loop runs, and has read all that was sent before.

    Its end, with an answer or without, notifies `channel.changed`.
    """

    def __init__(self, channel: Channel) -> None:
        super().__init__("trpc.setting", ["address"], {}, Mode.UNARY)
        self._channel = channel
        self.payload = channel.encode(self, ())
        self.size = len(self.payload)
        channel.submit(self)

    def has_ended(self) -> bool:
        return self.state == "done"

    def end(
        self, error: BaseException | None = None, reply: bytes | Received | None = None
    ) -> None:
        super().end()
        self._channel.changed.notify()
