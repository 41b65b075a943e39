"""Tracebacks that show the user's frames, and few of ours."""

import os
from traceback import StackSummary, TracebackException
from types import TracebackType

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def drop_our_frames(error: BaseException) -> None:
    """Call this in our outermost frame, and then use a bare `raise`, which adds no frame."""
    kept = []
    entry = error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
            kept.append(entry)
        entry = entry.tb_next
    rest = None
    for entry in reversed(kept):
        rest = TracebackType(rest, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    BaseException.with_traceback(error, rest)


def format_without_our_frames(error: BaseException) -> str:
    """The frame that raised stays, even if it is ours. So it is for causes and groups' members."""
    whole = TracebackException.from_exception(error, lookup_lines=False, compact=True)
    pending: list[TracebackException | None] = [whole]
    while pending:
        if (each := pending.pop()) is not None:
            pending += [each.__cause__, each.__context__, *(each.exceptions or ())]
            users = [f for f in each.stack[:-1] if not f.filename.startswith(_OUR_FOLDER)]
            each.stack = StackSummary.from_list(users + each.stack[-1:])
    return "".join(whole.format())
