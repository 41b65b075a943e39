"""Prompts of every form to token ids, and token ids to text."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from numpy import ndarray
from torch import Tensor

from .._validation import check_token_ids, check_type

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Tensor | ndarray

# Tokenizing holds up every running stream, so text that could never fit is refused unread.
_MAX_CHARACTERS_PER_TOKEN = 128


class Tokenizer:
    def __init__(self, tokenizer: Any, vocab_size: int, context_length: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._context_length = context_length

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, Tensor | ndarray):
            prompt = prompt.tolist()
        if isinstance(prompt, str):
            bos = self._tokenizer.bos_token
            return self._encode(prompt, add_special_tokens=not (bos and prompt.startswith(bos)))
        if not isinstance(prompt, list | tuple):
            raise TypeError(
                "the prompt must be text, a list of token ids or a list of chat messages, "
                f"not {type(prompt).__name__}"
            )
        if prompt and isinstance(prompt[0], Mapping):
            return self._encode(self._render_chat(prompt), add_special_tokens=False)
        check_token_ids("the prompt", prompt, self._vocab_size)
        return list(prompt)

    def decode(self, token_ids: list[int]) -> str:
        # Cleaning up would take back spaces that have already been streamed.
        text: str = self._tokenizer.decode(
            token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > _MAX_CHARACTERS_PER_TOKEN * self._context_length:
            raise ValueError(
                f"the prompt is too long: it has {len(text)} characters, and the context length "
                f"is {self._context_length} tokens. Shorten it"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the prompt is not valid Unicode: character {error.start} is a lone surrogate. "
                "Check the encoding that it was read with"
            ) from None
        token_ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return token_ids

    def _render_chat(self, messages: Sequence[Any]) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError(
                f"{self._tokenizer.name_or_path} has no chat template: "
                "send the prompt as text, or serve a chat model"
            )
        conversation = [_plain_message(index, message) for index, message in enumerate(messages)]
        try:
            text: str = self._tokenizer.apply_chat_template(
                conversation, add_generation_prompt=True, tokenize=False
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template refused the messages: {error}") from error
        return text


def _plain_message(index: int, message: Any) -> dict[str, Any]:
    name = f"chat message {index}"
    check_type(name, message, Mapping)
    if "role" not in message or not ("content" in message or "tool_calls" in message):
        raise ValueError(f"{name} needs the keys 'role' and 'content'")
    check_type(f"the role of {name}", message["role"], str)
    content = message.get("content")
    if isinstance(content, list):  # OpenAI's clients may send text in parts.
        content = "".join(_text_of_part(name, part) for part in content)
    elif content is None and "tool_calls" in message:
        content = ""
    check_type(f"the content of {name}", content, str)
    return {**message, "content": content}


def _text_of_part(name: str, part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError(f"each part of {name} must be {{'type': 'text', 'text': ...}}")
