"""Turns an engine's own `@trpc.endpoint` methods into handlers that run them on its thread."""

import contextvars
import functools
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import trpc

from .thread import EngineThread, Job

logger = logging.getLogger("gpu_worker")

Admission = Callable[[], AbstractContextManager[None]]

# The worker's endpoints of these names already ask the engine.
_FORWARDED = ("tokenize", "info")
_EXHAUSTED = object()


def engine_endpoints(
    engine: object, thread: EngineThread, admit: Admission, taken: Collection[str]
) -> dict[str, Callable[..., Any]]:
    handlers: dict[str, Callable[..., Any]] = {}
    for name, method in trpc.endpoints(engine, marked_only=True).items():
        if name in _FORWARDED:
            continue
        where = f"{type(engine).__qualname__}.{name}"
        if name in taken:
            raise ValueError(f"the worker has its own endpoint {name!r}: rename {where}")
        if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
            raise TypeError(f"{where} runs on the engine's thread: make it `def`, not `async def`")
        wrap = _stream_handler if inspect.isgeneratorfunction(method) else _call_handler
        handlers[name] = functools.wraps(method)(wrap(method, thread, admit))
    return handlers


def _call_handler(
    method: Callable[..., Any], thread: EngineThread, admit: Admission
) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        context = contextvars.copy_context()  # Carries trpc.current_call() along.
        with admit():
            return await thread.call(lambda _: context.run(method, *args, **kwargs))

    return call


def _stream_handler(
    method: Callable[..., Any], thread: EngineThread, admit: Admission
) -> Callable[..., Any]:
    def log_failed_close(_: None, error: BaseException | None) -> None:
        if error is not None:
            logger.error("closing the stream %s failed", method.__name__, exc_info=error)

    async def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        context = contextvars.copy_context()
        with admit():
            generator = method(*args, **kwargs)

            def advance(_: object) -> Any:
                return context.run(next, generator, _EXHAUSTED)

            try:
                while (item := await thread.call(advance)) is not _EXHAUSTED:
                    yield item
            finally:
                thread.post(Job(lambda _: context.run(generator.close), log_failed_close))

    return stream
