"""Exceptions to the failures that cross the wire, and failures to the errors that callers get."""

import traceback

from .._codec import Decoder, Encoder, exceptions
from .._codec.mixed_errors import remote_error
from .._codec.tags import type_name
from .._errors import (
    ProtocolError,
    RPCCancelled,
    RPCConnectionLost,
    RPCEncodeError,
    RPCError,
    RPCMethodNotFound,
    RPCOverloaded,
    RPCRemoteError,
    RPCStreamingError,
    RPCTimeout,
)
from .._limits import KIB, Limits
from .._protocol import Code, Failure
from .tracebacks import format_without_our_frames

# A failure must always fit into a frame, whatever limits were agreed.
_LONGEST_TEXT = 32 * KIB
_CAUSE_LIMITS = Limits(max_message_size=256 * KIB, max_nesting=32)
_ENCODER = Encoder(_CAUSE_LIMITS)
_DECODER = Decoder(_CAUSE_LIMITS)

_ERRORS: dict[str, type[RPCError]] = {
    Code.STREAM: RPCStreamingError,
    Code.NOT_FOUND: RPCMethodNotFound,
    Code.EXPIRED: RPCTimeout,
    Code.ENCODE: RPCEncodeError,
}


def _fit(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]} [...] {text[-_LONGEST_TEXT // 2 :]}"
    return text.encode("utf-8", "backslashreplace").decode()


def summarize(error: BaseException) -> str:
    text = exceptions.text_of(error)
    return f"{type_name(type(error))}: {text}" if text else type_name(type(error))


def describe(code: str, message: str, error: BaseException | None = None) -> Failure:
    if error is None:
        return Failure(code, _fit(message))
    try:
        if code in (Code.RAISED, Code.STREAM):
            trace = format_without_our_frames(error)
        else:  # the fault may be ours
            trace = "".join(traceback.format_exception(error))
    except Exception:  # the error's own attributes can raise, or be of any type
        trace = "".join([*traceback.format_tb(error.__traceback__), summarize(error)])
    return Failure(code, _fit(message), _fit(trace), _encode_cause(error))


def _encode_cause(error: BaseException) -> bytes:
    try:
        whole = _ENCODER.encode(error, "an exception", lenient=True)
    except Exception:  # the error's own attributes can raise
        whole = None
    if isinstance(whole, bytes):
        return whole
    # The error holds a buffer, or a value that cannot be sent. Send only its type and its message.
    return exceptions.encode_outline(error, _fit(exceptions.text_of(error)))


def _decode_cause(failure: Failure) -> BaseException | None:
    if failure.cause is None:
        return None
    try:
        cause = _DECODER.decode(failure.cause)
    except (ProtocolError, RPCEncodeError) as problem:
        return exceptions.RemoteException("an exception that cannot be rebuilt", str(problem))
    return cause if isinstance(cause, BaseException) else None


def to_error(failure: Failure, *, may_have_run: bool = True) -> RPCError:
    """A fresh error each time, so that callers do not share a traceback."""
    code, message, trace, _ = failure
    cause = _decode_cause(failure)
    if code in (Code.CANCELLED, Code.REFUSED):
        return RPCCancelled(message, may_have_run=may_have_run and code == Code.CANCELLED)
    if code in (Code.FAILED, Code.PROTOCOL):
        return RPCConnectionLost(message, cause, trace, may_have_run=may_have_run)
    if code == Code.OVERLOADED:
        return overloaded(message)
    error = remote_error(_ERRORS.get(code, RPCRemoteError), message, cause, trace)
    if isinstance(cause, exceptions.RemoteException):
        error.add_note(
            f"To catch a {cause.type_name} by its class, trpc.register it on both sides."
        )
    return error


def overloaded(message: str) -> RPCOverloaded:
    error = RPCOverloaded(message)
    error._from_a_call = True
    return error


def invites_retry(error: BaseException) -> bool:
    """Whether the error says that its call never ran."""
    is_interruption = isinstance(error, RPCCancelled | RPCConnectionLost)
    return isinstance(error, RPCOverloaded) or (is_interruption and not error.may_have_run)  # type: ignore[attr-defined]


def is_own_timeout(error: BaseException) -> bool:
    """Whether this process's time ran out. Another handler's TimeoutError is an error like any."""
    return isinstance(error, TimeoutError) and not isinstance(error, RPCRemoteError)


def failed_after_items(method: str, error: BaseException) -> RPCStreamingError:
    """In place of an error that invites a retry, which would repeat the items."""
    return RPCStreamingError(f"{method!r} raised {summarize(error)} after its first item", error)


def source_failed(error: BaseException) -> Exception:
    """The error of a call whose stream argument raised: that same one, unless it would mislead."""
    if isinstance(error, Exception) and not invites_retry(error):
        return error
    message = f"a stream among the arguments raised {error!r}"
    if not isinstance(error, Exception):  # the caller would take an exit or Ctrl-C for its own
        return RuntimeError(message)
    # The source reads from another server, and says that its own call never ran. But our call has.
    kind = RPCStreamingError if isinstance(error, RPCOverloaded) else type(error)
    return kind(message, error)


def timed_out(
    method: str, seconds: float, is_queued: bool = False, queue_of: str | None = None
) -> RPCTimeout:
    """`is_queued` says that it waited on the server, and `queue_of` names a pool or a group."""
    queue = f"the queue of {queue_of}" if queue_of else "the server's queue"
    where = f", and never left {queue}" if is_queued or queue_of else ""
    return RPCTimeout(f"the call of {method!r} timed out after {max(seconds, 0):.3g} s{where}")


def torn(subject: str) -> RPCEncodeError:
    return RPCEncodeError(
        f"cannot send {subject}: a large tensor was changed while it was being sent; "
        "wait until it has been, or send a clone"
    )
