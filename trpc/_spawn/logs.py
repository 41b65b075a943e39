"""Log records, from a child's `logging` to its parent's."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from .names import CHILD_MAIN

Fields = dict[str, Any]


def levels() -> dict[str, int]:
    """The levels that this process has set, so that a child sends no more than it wants."""
    loggers = list(logging.root.manager.loggerDict.items())
    named = {name: logger.level for name, logger in loggers if isinstance(logger, logging.Logger)}
    if "__main__" in named:
        named[CHILD_MAIN] = named["__main__"]
    return {"": logging.root.level} | {name: level for name, level in named.items() if level}


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[Fields], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # which sets `message` and `exc_text`
            plain = (str, int, float, bool, type(None))
            fields = {name: value for name, value in vars(record).items() if type(value) in plain}
            self._send(fields | {"msg": record.message})
        except Exception:
            self.handleError(record)


def forward(parents_levels: Mapping[str, int], send: Callable[[Fields], None]) -> None:
    """In a child. Like a full pipe, a parent that does not read makes `send` wait."""
    for name, level in parents_levels.items():
        logging.getLogger(name).setLevel(level)
    logging.root.addHandler(handler := _Forwarder(send))
    os.register_at_fork(after_in_child=lambda: logging.root.removeHandler(handler))


def deliver(fields: Fields, child: str) -> None:
    """In the parent."""
    record = logging.makeLogRecord(fields)
    record.msg, record.args, record.processName = f"[{child}] {record.msg}", None, child
    if record.name == CHILD_MAIN:
        record.name = "__main__"
    if record.levelno > logging.root.manager.disable:
        logging.getLogger(record.name).handle(record)
