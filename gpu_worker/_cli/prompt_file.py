"""Reads `--prompts`: text lines or JSON Lines, as editors on any system save them."""

import codecs
import dataclasses
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._options import BASIC_OPTIONS

_OPTIONS = BASIC_OPTIONS - {"resume_token_ids"}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Not str.splitlines, which also cuts at characters that may stand inside a JSON string.
_LINE_END = re.compile("\r*\n|\r")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One prompt. `id` is the file's own, or else the number of its line."""

    id: Any
    prompt: Any
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


def read_prompts(path: str, encoding: str | None, warn: Callable[[str], None]) -> list[Entry]:
    """Every prompt in the file, or in standard input for `-`. A bad line refuses the whole file."""
    name = "standard input" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise OSError(f"cannot read the prompts in {name}: {error.strerror}") from error
    text = _decode(data, encoding, name)
    # Files that were joined have a byte-order mark in the middle, and DOS ends one with Ctrl-Z.
    stripped = (line.lstrip("\ufeff").strip() for line in _LINE_END.split(text.rstrip("\x1a")))
    lines = [(number, line) for number, line in enumerate(stripped, 1) if line]
    if not lines:
        raise ValueError(f"{name} holds no prompts: put one on each line")
    if not _is_json(path, lines[0][1]):
        return [Entry(number, line) for number, line in lines]

    ignored: set[str] = set()
    entries = [
        _entry(_parse(line, f"{name}, line {number}"), number, f"{name}, line {number}", ignored)
        for number, line in lines
    ]
    if ignored:
        warn(f"{name}: ignoring the unknown keys {', '.join(sorted(ignored))}")
    return entries


def _decode(data: bytes, encoding: str | None, name: str) -> str:
    encoding = encoding or _guess_encoding(data)
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not a known text encoding") from error
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(data[: error.start].decode(encoding, "replace")))
        raise ValueError(
            f"{name}, line {number}: byte {data[error.start]:#04x} is not valid {encoding}: "
            "save the file as UTF-8, or name its encoding, as in --encoding cp1252"
        ) from error
    if "\0" in text:
        number = len(_LINE_END.split(text[: text.index("\0")]))
        raise ValueError(
            f"{name}, line {number}: a NUL character, so this is not a text file in {encoding}: "
            "remove it, or name the file's --encoding"
        )
    return text


def _guess_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows by its many zero bytes.
    if data.count(0) > max(1, len(data) // 4):
        return "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    return "utf-8"


def _is_json(path: str, first_line: str) -> bool:
    if path.lower().endswith(_JSON_SUFFIXES):
        return True
    return first_line in ("{", "[") or re.match(r'(\[\s*)?\{\s*"', first_line) is not None


def _parse(line: str, where: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{where}, column {error.colno}: {error.msg}: JSON Lines has one whole value a line"
        ) from error
    except RecursionError:
        raise ValueError(f"{where}: nested too deeply") from None


def _entry(value: Any, number: int, where: str, ignored: set[str]) -> Entry:
    record = value if isinstance(value, dict) else {"prompt": value}
    prompts = [record[key] for key in ("prompt", "messages") if record.get(key) is not None]
    if len(prompts) != 1:
        keys = ", ".join(key for key in record if record[key] is not None) or "nothing"
        raise ValueError(f'{where}: expected either "prompt" or "messages", and found {keys}')
    [prompt] = prompts
    if not isinstance(prompt, str) and not _is_ids_or_messages(prompt):
        raise ValueError(
            f"{where}: a prompt is text, a list of token ids or a list of chat messages, "
            "and each prompt has a line of its own"
        )
    ignored.update(record.keys() - _OPTIONS - {"id", "prompt", "messages"})
    options = {key: record[key] for key in _OPTIONS if record.get(key) is not None}
    for key in ("max_tokens", "top_k", "seed"):
        # pandas writes whole numbers as 12.0 in a column that has gaps.
        if isinstance(options.get(key), float) and options[key].is_integer():
            options[key] = int(options[key])
    return Entry(record.get("id", number), prompt, options)


def _is_ids_or_messages(prompt: Any) -> bool:
    return isinstance(prompt, list) and (
        all(type(item) is int for item in prompt)
        or all(isinstance(item, dict) and "role" in item for item in prompt)
    )
