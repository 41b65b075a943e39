"""One request inside the engine: its tokens so far, its blocks, and when it is finished."""

import secrets
from collections.abc import Collection

from ..._text.incremental import Decode, IncrementalText, StopStrings
from ..._types import Delta, FinishReason, GenerationRequest
from .block_cache import BlockTable


class Sequence:
    def __init__(
        self,
        request: GenerationRequest,
        decode: Decode,
        eos_token_ids: Collection[int],
        context_length: int,
    ) -> None:
        self.id = request.id
        self.params = params = request.sampling_params
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        self.token_ids = list(request.prompt_token_ids)
        self.prompt_length = len(self.token_ids)
        self.max_length = min(self.prompt_length + params.max_tokens, context_length)
        self.table = BlockTable(request.cache_salt)
        # How many tokens have keys and values in the cache, once the scheduled step has run.
        self.computed = 0
        self.started = False
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self._eos_token_ids = () if params.ignore_eos else eos_token_ids
        self._text = IncrementalText(decode, self.token_ids)
        self._stops = StopStrings(params.stop)
        # Replaying leaves the same text held back as the engine that made these tokens had.
        for token_id in request.resume_token_ids:
            if self.append(token_id).finish_reason:
                break

    def append(self, token_id: int) -> Delta:
        """Add one token of output, and return what the caller gets for it."""
        self.token_ids.append(token_id)
        text = ""
        if token_id in self._eos_token_ids:
            self.finish_reason = "stop"
        else:
            text = self._text.add(token_id)
            if len(self.token_ids) >= self.max_length:
                self.finish_reason = "length"
        if self.finish_reason:
            text += self._text.flush()
        text, stopped = self._stops.add(text)
        if stopped:
            self.finish_reason = "stop"
        elif self.finish_reason:
            text += self._stops.flush()
        return Delta(text, [token_id], self.finish_reason, self.cached_tokens)
