"""Where a call is: in its coroutines, or in its thread."""

import sys
import traceback
from types import FrameType

from .call import ServerCall

_MOST_FRAMES = 40

_Frames = list[tuple[FrameType, int]]


def waiting_place(call: ServerCall) -> str:
    """The lines at which a call's coroutines wait, from its handler inwards."""
    lines = traceback.StackSummary.extract(_awaited_by(call.activity), lookup_lines=False)
    return " > ".join(f"{f.filename}:{f.lineno} in {f.name}" for f in lines) or "its middleware"


def stack_of(call: ServerCall) -> str:
    """As the text of a traceback, with the innermost frame last."""
    frames = _in_thread(call) or _awaited_by(call.activity)
    if not frames and call.task is not None:  # it is in its middleware, or in the queue
        task = call.task.native
        frames = _awaited_by(task.get_coro() if hasattr(task, "get_coro") else task.coro)
    return "".join(traceback.StackSummary.extract(frames[-_MOST_FRAMES:]).format())


def _awaited_by(link: object) -> _Frames:
    frames = []
    while frame := getattr(link, "cr_frame", None) or getattr(link, "ag_frame", None):
        frames.append((frame, frame.f_lineno))
        link = getattr(link, "cr_await", None) or getattr(link, "ag_await", None)
    return frames


def _in_thread(call: ServerCall) -> _Frames:
    job, shared = call.running_job, call.dispatcher.workers.one_thread
    at_work = job or call.batch
    thread = None if at_work is None else at_work.thread
    if shared is not None and (step := shared.steps.get(thread)) and not step.is_done:
        thread = step.thread or thread
    frame = None if thread is None else sys._current_frames().get(thread.ident or 0)
    frames = [] if frame is None else list(traceback.walk_stack(frame))[::-1]
    # What leads up to the handler is the same for every call.
    outer = ("threading", "trpc._")
    is_outer = [str(frame.f_globals.get("__name__")).startswith(outer) for frame, _ in frames]
    return frames[is_outer.index(False) :] if False in is_outer else frames
