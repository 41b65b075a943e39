"""From the words of a command line to a call's arguments."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .json_values import from_json

_AS_TEXT = "to send it as text, write it as a JSON string"


def parse_arguments(words: list[str]) -> tuple[list[Any], dict[str, Any]]:
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    has_read_input = False
    for word in words:
        name, equals, text = word.partition("=")
        if not (equals and name.isidentifier()):
            name, text = "", word
        if name in keywords:
            raise ValueError(f"the argument {name}= is given twice")
        if text in ("-", "@-"):
            if has_read_input:
                raise ValueError("only one argument can come from standard input")
            if sys.stdin is None:
                raise ValueError(f"the argument {text} reads standard input, which is closed")
            has_read_input = True
        if name:
            keywords[name] = _value(text)
        else:
            positional.append(_value(text))
    return positional, keywords


def _value(text: str) -> Any:
    if text == "-":
        return _input_lines()
    if text == "@-":
        return _parse(sys.stdin.buffer.read(), "standard input")
    if text.startswith("@"):
        try:
            return _parse(Path(text[1:]).read_bytes(), text[1:])
        except OSError as error:
            raise ValueError(f"cannot read {text}: {error.strerror}; {_AS_TEXT}") from error
    try:
        return from_json(text)
    except json.JSONDecodeError as error:
        if text.lstrip().startswith(("[", "{", '"')):  # more likely a slip than meant as text
            raise ValueError(f"{text[:60]!r} is not JSON: {error}; {_AS_TEXT}") from error
        return text


def _parse(document: bytes, source: str) -> Any:
    try:
        return from_json(document.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8; convert it to that") from error
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if error.lineno > 1 else ""
        raise ValueError(
            f"{source} is not JSON: {error.msg} ({line}column {error.colno})"
        ) from error
    except ValueError as error:
        raise ValueError(f"cannot read {source}: {error}") from error


def _input_lines() -> Iterator[Any]:
    # Not sys.stdin: Python aborts at exit if a thread is still blocked in that.
    with open(0, "rb", closefd=False) as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield _parse(line.rstrip(), f"line {number} of standard input")
