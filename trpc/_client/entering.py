"""Leaving a session's block, in a task or in a thread."""

from .._connection.stream import Stream
from .._errors import RPCError, RPCRemoteError, RPCTimeout
from .delegate import Delegate
from .session import OpenSession


def begin_exit(stream: Stream[object], error: BaseException | None) -> OpenSession | None:
    """Returns the session, if the block must now wait for the end of its generator.

    A caller that was cancelled waits for nothing more, as with any other call. Nor does one that
    has timed out waiting for a call of the session, since the generator would wait for that call.
    """
    session: OpenSession | None = stream._inlet.open_session
    if session is None or not isinstance(error, Exception | None):
        return None
    if not session.has_cancelled_call:
        stream._timeout = None  # a call's timeout is too short for all that the exit may wait for
    elif isinstance(error, TimeoutError) and not isinstance(error, RPCRemoteError):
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
    elif error is None and isinstance(outcome, RPCTimeout):
        message = f"the exit of the session {session.method!r} timed out; its outcome is unknown"
        raise RPCTimeout(message, outcome) from None
    elif error is None or isinstance(outcome, RPCRemoteError) or not isinstance(outcome, RPCError):
        raise outcome
