"""What the callers of a batch get of an error that its function raised."""

import gc
import traceback
from contextlib import suppress

from .._codec import exceptions
from .._codec.mixed_errors import MixedError
from .._errors import RPCError


def release_frames(error: BaseException) -> None:
    """Free the local variables in its traceback, such as a model's activations. The lines stay.

    Otherwise they would last as long as any caller holds the error, and so into the next batch.
    """
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (each := pending.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        pending += [each.__cause__, each.__context__]
        if isinstance(each, BaseExceptionGroup):
            pending += each.exceptions
        for frame, _ in traceback.walk_tb(each.__traceback__):
            # CPython tracks a frame only once it has returned. To clear one that is suspended
            # would close its generator or coroutine, which may be another task's.
            if gc.is_tracked(frame):
                frame.clear()


def only_the_type(error: BaseException, message: str) -> BaseException:
    """An error of the same class that holds nothing of any caller's input."""
    kind = type(error)
    if isinstance(error, BaseExceptionGroup):
        return BaseExceptionGroup(message, [only_the_type(e, message) for e in error.exceptions])
    if isinstance(error, MixedError):
        cause = None if error.cause is None else only_the_type(error.cause, message)
        return type(error)(message, cause)
    blank = exceptions.without_state(error, message)
    if isinstance(blank, RPCError) and type(blank) is kind:
        RPCError.__init__(blank, message)
        # These say whether a retry is safe.
        for name in ("may_have_run", "_from_a_call"):
            with suppress(AttributeError):
                setattr(blank, name, getattr(error, name))
    if message not in exceptions.text_of(blank):  # its class has a __str__ of its own
        blank.add_note(message)
    return blank
