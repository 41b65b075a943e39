"""Log records, from a child's `logging` to its parent's.

A child that forwards its records has no handler for that, and no level is set for it. Programs
look at both: `basicConfig` does nothing if the root logger has a handler, and `dictConfig` removes
the handlers that it finds. So the forwarding wraps methods of `Logger`, where no set-up sees it.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .names import CHILD_MAIN

Fields = dict[str, Any]

_PLAIN_TYPES = (str, int, float, bool, type(None))


class _Forwarder(logging.Handler):
    """It is attached to no logger."""

    def __init__(self, parents_levels: Mapping[str, int], send: Callable[[Fields], None]) -> None:
        super().__init__()
        self.parents_levels = parents_levels
        self._send = send

    def level_of(self, logger: logging.Logger) -> int:
        """From which level the logger's records go to the parent."""
        name = logger.name
        while name:
            own = getattr(logging.root.manager.loggerDict.get(name), "level", 0)
            if level := own or self.parents_levels.get(name):
                return level
            name = name.rpartition(".")[0]
        return self.parents_levels[""]

    def forward(self, record: logging.LogRecord, is_printed: bool) -> None:
        try:
            self.format(record)  # which sets `message` and `exc_text`
            fields = {k: v for k, v in vars(record).items() if type(v) in _PLAIN_TYPES}
            self._send(fields | {"msg": record.message, "is_printed": is_printed})
        except Exception:
            self.handleError(record)


_forwarder: _Forwarder | None = None


def levels() -> dict[str, int]:
    """The levels that this process has set, so that a child sends no more than it wants."""
    loggers = list(logging.root.manager.loggerDict.items())
    named = dict(_forwarder.parents_levels) if _forwarder else {}
    named |= {name: level for name, each in loggers if (level := getattr(each, "level", 0))}
    if "__main__" in named:
        named[CHILD_MAIN] = named["__main__"]
    return named | {"": logging.root.getEffectiveLevel()}


def forward(parents_levels: Mapping[str, int], send: Callable[[Fields], None]) -> None:
    """In a child. Like a full pipe, a parent that does not read makes `send` wait."""
    forwarder = _Forwarder(parents_levels, send)
    own_level, call_own_handlers = logging.Logger.getEffectiveLevel, logging.Logger.callHandlers
    basic_config = logging.basicConfig

    def effective_level(logger: logging.Logger) -> int:
        if not _is_forwarded(logger):
            return own_level(logger)
        return min(own_level(logger), forwarder.level_of(logger))

    def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        if not _is_forwarded(logger):
            return call_own_handlers(logger, record)
        handlers = list(_handlers(logger, record))
        if record.levelno >= forwarder.level_of(logger):
            if record.levelno < own_level(logger):  # it was made for the parent alone
                handlers = []
            forwarder.forward(record, is_printed=any(map(_prints, handlers)))
        if handlers:  # with none, `logging` would print the record as a last resort
            call_own_handlers(logger, record)

    def basic_config_if_asked(**options: Any) -> None:
        # `logging.info` and its kin call this when there is no handler, so that their record is
        # not lost. That is not the child's own set-up, and the record goes to the parent.
        if _forwarder is None or sys._getframe(1).f_globals is not vars(logging):
            basic_config(**options)

    logging.Logger.getEffectiveLevel = effective_level  # type: ignore[method-assign, assignment]
    logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign, assignment]
    logging.basicConfig = basic_config_if_asked
    _use(forwarder)
    os.register_at_fork(after_in_child=lambda: _use(None))


def _use(forwarder: _Forwarder | None) -> None:
    global _forwarder
    _forwarder = forwarder
    logging.root.setLevel(logging.root.level)  # which empties every logger's cache of its level


def deliver(fields: Fields, child: str) -> None:
    """In the parent. A record that the child has printed is not printed a second time."""
    is_printed = fields.pop("is_printed")
    record = logging.makeLogRecord(fields)
    record.msg, record.args, record.processName = f"[{child}] {record.msg}", None, child
    if record.name == CHILD_MAIN:
        record.name = "__main__"
    logger = logging.getLogger(record.name)
    if record.levelno <= logging.root.manager.disable:
        return
    if not is_printed:
        logger.handle(record)
    elif not logger.disabled and logger.filter(record):
        for handler in _handlers(logger, record):
            if not _prints(handler):
                handler.handle(record)
        if _forwarder and _is_forwarded(logger) and record.levelno >= _forwarder.level_of(logger):
            _forwarder.forward(record, is_printed=True)


def _is_forwarded(logger: logging.Logger) -> bool:
    return _forwarder is not None and logging.root in _ancestors(logger)


def _ancestors(logger: logging.Logger) -> Iterator[logging.Logger]:
    """The logger, and those that its records propagate to."""
    yield logger
    if logger.propagate and logger.parent is not None:
        yield from _ancestors(logger.parent)


def _handlers(logger: logging.Logger, record: logging.LogRecord) -> Iterator[logging.Handler]:
    for ancestor in _ancestors(logger):
        yield from (handler for handler in ancestor.handlers if record.levelno >= handler.level)


def _prints(handler: logging.Handler) -> bool:
    """Whether it writes to the standard streams, which a child shares with its parent."""
    return isinstance(handler, logging.StreamHandler) and handler.stream in (sys.stdout, sys.stderr)
