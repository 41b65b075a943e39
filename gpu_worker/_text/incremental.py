"""Tokens to text as they come: whole characters only, and no part of a stop string."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

# What a decoder gives for bytes that are not, or not yet, a character.
_UNFINISHED = "\ufffd"
_MAX_PROMPT_CONTEXT = 8


class IncrementalText:
    """Decodes a short window of tokens, since a token's text can depend on the one before it."""

    def __init__(self, decode: Decode, prompt_token_ids: list[int]) -> None:
        self._decode = decode
        self._window: list[int] = []
        self._context = 0  # Tokens at the window's start that are only there for what follows.
        self._sent = 0  # Characters of the window's text that need not be returned again.
        for length in range(1, _MAX_PROMPT_CONTEXT + 1):
            tail = prompt_token_ids[-length:]
            text = decode(tail)
            if text and _UNFINISHED not in text:
                self._start_window(tail, text)
                break

    def add(self, token_id: int) -> str:
        self._window.append(token_id)
        text = self._decode(self._window)
        finished = text.rstrip(_UNFINISHED)
        new = finished[self._sent :]
        self._sent += len(new)
        if new and finished == text:
            tail = self._window[self._context :]
            # A decoder may strip the first space of its text, so context must have some text.
            if tail_text := self._decode(tail):
                self._start_window(tail, tail_text)
        return new

    def flush(self) -> str:
        """What is left when no more tokens will come."""
        return self._decode(self._window)[self._sent :]

    def _start_window(self, token_ids: list[int], text: str) -> None:
        self._window, self._context, self._sent = token_ids, len(token_ids), len(text)


class StopStrings:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = (stops,) if isinstance(stops, str) else tuple(stops)
        self._held = ""

    def add(self, text: str) -> tuple[str, bool]:
        """Return the text that is safe to send, and whether a stop string follows it."""
        text = self._held + text
        if matches := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._held = ""
            return text[: min(matches)], True
        safe = min((_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe], False

    def flush(self) -> str:
        return self._held


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` starts with begins."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
