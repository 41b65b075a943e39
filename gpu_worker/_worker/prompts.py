"""The three forms of a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]


def token_ids_of(prompt: Any, engine: Any) -> list[int]:
    """Token ids pass through; text and chat messages go to the engine's tokenizer."""
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if isinstance(prompt, list | tuple) and all(type(item) is int for item in prompt):
        return list(prompt)
    if not hasattr(engine, "tokenize"):
        raise TypeError(f"{type(engine).__qualname__} has no tokenize method: send it token ids")
    return list(engine.tokenize(prompt))
