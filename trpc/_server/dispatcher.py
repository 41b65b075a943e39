"""What all of a server's connections and calls share: its handlers, its threads and its phase."""

import logging
import math
from collections.abc import Iterable
from difflib import get_close_matches

from .._connection.failures import describe
from .._options import ServerSettings
from .._protocol import Code, Failure, Mode, Offer
from .._runtime import Condition, Line, Nursery
from .endpoints import Handler
from .workers import Workers

# Of the servers that run in this process, so that a background task's batch can find its own.
open_dispatchers: "dict[Dispatcher, None]" = {}

logger = logging.getLogger("trpc")


class Dispatcher:
    def __init__(
        self, server: object, address: str, nursery: Nursery, settings: ServerSettings
    ) -> None:
        self.server = server
        self.address = address
        self.nursery = nursery
        self.runtime = nursery.runtime
        self.settings = settings
        self.middleware = tuple(settings.middleware)
        self.handlers: dict[str, Handler] = {}
        self.workers = Workers(self.runtime, settings)
        self.batch_count = 0  # of the tasks that run a batch
        #: The one-way calls that wait until the server is below max_calls.
        self.waiting_for_place = Line()
        #: How many plain sessions are being opened in threads, and those that wait to be.
        self.opening = 0
        self.waiting_to_open = Line()
        # These three are set at once by whoever stops the server, in any thread or in a signal
        # handler. So no call starts, or passes for finished, before the loop has acted on them.
        self.refusal: Failure | None = None  # the answer to every new call and client
        self.end_of_grace = math.inf
        self.goodbye = Failure(Code.CANCELLED, f"the server at {address} shut down")
        # Notified when those change and, once there is a refusal, as calls, connections and
        # the server itself end.
        self.changed = Condition()
        # The one-way calls that the shutdown has refused or cancelled.
        self._first_stopped, self._stopped_count = "", 0

    def log_failed_one_way_call(self, method: str, failure: Failure) -> None:
        if failure is self.refusal or failure is self.goodbye:  # there may be thousands
            self._first_stopped = self._first_stopped or method
            self._stopped_count += 1
        else:
            text = failure.traceback or failure.message
            logger.error("the one-way call of %r failed: %s", method, text.rstrip())

    def log_stopped_one_way_calls(self) -> None:
        if count := self._stopped_count:
            more = f" and {count - 1} more" if count > 1 else ""
            method, reason = self._first_stopped, self.goodbye.message
            logger.error("the one-way call of %r%s failed: %s", method, more, reason)

    def is_past_grace(self) -> bool:
        return self.refusal is not None and self.runtime.now() >= self.end_of_grace

    def offer(self) -> Offer:
        methods = {name: handler.method for name, handler in self.handlers.items()}
        return Offer(methods, self.settings.num_workers, self.settings.max_stream_threads)

    def held_work(self) -> tuple[int, list[str]]:
        """How many threads work for nobody, and which batched methods are among that work."""
        functions = self.workers.held_batches()
        batches = [
            name
            for name, handler in (self.handlers.items() if functions else ())
            if handler.batching and getattr(handler.function, "__name__", None) in functions
        ]
        return self.workers.held_count, batches

    def not_found(self, method: str, offered: Iterable[str], place: str) -> Failure:
        nearest = get_close_matches(method, offered, 1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        message = f"method {method!r} not found {place}{hint}"
        return describe(Code.NOT_FOUND, message, AttributeError(message))

    def admit(self, handler: Handler, mode: int, live_calls: int) -> Handler | Failure:
        method, message = handler.name, None
        if handler.session and mode != Mode.SESSION:
            message = f"{method!r} is a session; enter it with `async with`, or `with`"
        elif not handler.session and handler.is_stream != (mode in (Mode.STREAM, Mode.SESSION)):
            message = (
                f"{method!r} is a stream; read it with `async for` or remote_streaming()"
                if handler.is_stream
                else f"{method!r} is not a stream (no generator); await it, or use remote()"
            )
        if message is not None:
            return describe(Code.STREAM, message, TypeError(message))
        # A one-way call has nobody to try again, so it waits for a place.
        if live_calls >= (most := self.settings.limits.max_calls) and mode != Mode.ONE_WAY:
            message = f"{self.address} refused {method!r}: it is at max_calls={most}"
            return Failure(Code.OVERLOADED, message)
        return handler
