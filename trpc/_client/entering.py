"""Leaving a session's block, in a task or in a thread."""

from .._connection.stream import Stream
from .._errors import RPCConnectionLost, RPCError, RPCRemoteError
from .delegate import Delegate
from .session import OpenSession


def begin_exit(stream: Stream[object], error: BaseException | None) -> OpenSession | None:
    """Returns the session, if the block must now wait for the end of its generator.

    A caller that was cancelled or has timed out waits for nothing more, as with any other call.
    """
    session: OpenSession | None = stream._inlet.open_session
    has_given_up = isinstance(error, TimeoutError | RPCConnectionLost) or not isinstance(
        error, Exception | None
    )
    if session is None or has_given_up:
        return None
    runtime = session.connection.runtime
    if runtime.runs_in_this_thread():
        session.leave(error is None)
    else:  # through a task, like this thread's calls, so that it overtakes none of them

        async def leave() -> None:
            session.leave(error is None)

        runtime.post(Delegate(session.channel, session.method, leave).start)
    return session


def end_exit(session: OpenSession, error: BaseException | None, outcome: Exception) -> None:
    """`outcome` is how the session's stream ended. An error of the block's own comes first."""
    if isinstance(outcome, StopIteration | StopAsyncIteration):
        if error is None and not session.is_confirmed:  # middleware has hidden how it ended
            raise session.make_error(may_have_run=True)
    elif error is None or isinstance(outcome, RPCRemoteError) or not isinstance(outcome, RPCError):
        raise outcome
