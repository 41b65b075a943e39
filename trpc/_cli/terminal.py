"""All that the command writes. Text from a peer is spelt out wherever a terminal would obey it."""

import json
import logging
import sys
from collections.abc import Callable
from typing import Any

from .._connection.failures import summarize
from .._errors import RPCError


class ReaderLeft(Exception):
    """Standard output was closed. A BrokenPipeError could as well be the service's own."""


def _escape(text: str, spell: Callable[[str], str], spared: str = "\n") -> str:
    if text.isprintable():
        return text
    return text.translate(
        {ord(c): spell(c)[1:-1] for c in set(text) if not (c.isprintable() or c in spared)}
    )


def _encoding() -> str:
    return getattr(sys.stdout, "encoding", "utf-8")  # a daemon may have no output at all


def _write(text: str) -> None:
    encoding = _encoding()
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError as error:
        raise ReaderLeft from error


def write_text(text: str) -> None:
    _write(_escape(text, ascii))


def write_json(value: Any) -> None:
    """One line. Its escapes are JSON's own, so a parser gets the text back unchanged."""
    is_unicode = _encoding().lower().startswith("utf")
    _write(_escape(json.dumps(value, ensure_ascii=not is_unicode, allow_nan=False), json.dumps))


def remark(text: str) -> None:
    print(_escape(text, ascii), file=sys.stderr, flush=True)


def one_line(error: BaseException) -> str:
    is_plain = isinstance(error, RPCError | OSError) or type(error) is ValueError
    text = (str(error) if is_plain else "") or summarize(error)
    return " ".join(line.strip() for line in text.strip().split("\n"))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _escape(super().format(record), ascii)


def guard_logging() -> None:
    """Log lines quote peers too. A service that sets up logging of its own is left to it."""
    if logging.lastResort is not None:
        logging.lastResort.setFormatter(_Formatter())
