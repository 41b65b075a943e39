"""What a group's call waits on, from its arrival until its ranks have finished it."""

from collections.abc import Callable

from ..._client import CallRequest, Encoded
from ..._client.destination import MakeError
from ..._connection.failures import timed_out
from ..._runtime import Condition, Runtime


class Ticket(Condition):
    """It is the call's place in the group's lines, and its ranks' attempts notify it."""

    def __init__(
        self, request: CallRequest[Encoded] | None, runtime: Runtime, name_queue: Callable[[], str]
    ) -> None:
        """A batch, and the wait for a call whose caller has left, have no request of their own."""
        super().__init__()
        self.request = request
        #: What it sends, once that is known. It outlasts `request`.
        self.method = None if request is None else request.method
        #: Set if the group closes or is lost, to end the call.
        self.interruption: MakeError | None = None
        #: Whether the call has been handed to any rank's channel.
        self.has_begun = False
        #: Whether it is a generator's, and its place in the line of turns is now for the close.
        self.is_closing = False
        self._runtime = runtime
        self._name_queue = name_queue

    def interrupt(self, make_error: MakeError) -> None:
        self.interruption = self.interruption or make_error
        self.notify()

    async def wait(self, is_met: Callable[[], object], timeout: float | None = None) -> bool:
        """Returns False after `timeout`. Raises if the call is interrupted, or has expired."""
        request = self.request
        left = None if request is None else request.time_left(self._runtime)
        expires_first = left is not None and (timeout is None or left <= timeout)
        was_timely = await self.wait_for(
            lambda: self.interruption or is_met(), self._runtime, left if expires_first else timeout
        )
        if self.interruption is not None:
            raise self.interruption(may_have_run=self.has_begun)
        if expires_first and not was_timely and request is not None:
            queue = None if self.has_begun else self._name_queue()
            raise timed_out(request.method, request.timeout or 0, queue_of=queue)
        return was_timely
