"""From the words of `--arg` to a factory's arguments."""

import ast
import inspect
import json
import warnings
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from .call_arguments import parse_arguments

_EXAMPLES = {"int": "3", "float": "0.01", "bool": "true or false"}


def parse_keywords(words: list[str]) -> dict[str, Any]:
    pairs = [word.partition("=") for word in words]
    for name, equals, text in pairs:
        if not (equals and name.isidentifier()):
            raise ValueError(f"--arg takes NAME=JSON, not {name + equals + text!r}")
    keywords = parse_arguments(words)[1]
    for name, _, text in pairs:
        if keywords[name] == text and (spelling := _spell_as_json(text)):
            raise ValueError(
                f"--arg {name}={text} is Python, not JSON; write {spelling}, or "
                f"{name}='{json.dumps(text)}' for text"
            )
    return keywords


def _spell_as_json(text: str) -> str | None:
    """None unless Python would read the text as a number, True, False, None or a container."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about the syntax of what is only text
            value = ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    if isinstance(value, str | bytes) or value is ...:
        return None
    try:
        return json.dumps(value)
    except TypeError:
        return "it in JSON"


def refuse_misplaced_text(factory: Callable[..., Any], keywords: dict[str, Any]) -> None:
    try:
        parameters = inspect.signature(factory).parameters
    except ValueError:  # some that are written in C have no signature
        return
    for name, value in keywords.items():
        if isinstance(value, str) and name in parameters:
            kinds = [kind for kind in _kinds(parameters[name].annotation) if kind != "None"]
            if kinds and all(kind in _EXAMPLES for kind in kinds):
                raise ValueError(
                    f"--arg {name} takes {' or '.join(kinds)}, not the text {value!r}; write it "
                    f"in JSON, such as {_EXAMPLES[kinds[0]]}"
                )


def _kinds(annotation: Any) -> list[str]:
    """The names of the types that it allows. One that was left as text is not evaluated."""
    if isinstance(annotation, str):
        return annotation.replace(" ", "").split("|")
    if get_origin(annotation) in (UnionType, Union):
        return [kind for member in get_args(annotation) for kind in _kinds(member)]
    return ["None" if annotation is NoneType else inspect.formatannotation(annotation)]
