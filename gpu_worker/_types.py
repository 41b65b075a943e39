"""The values that cross the engine boundary and the wire."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import trpc

FinishReason = Literal["stop", "length", "cancelled"]
RequestId = int | str


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How to choose tokens, and when to stop. `temperature=0` is greedy."""

    max_tokens: int = 256
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """One sequence to generate.

    `resume_token_ids` is output that the caller already has. It counts as output in every way,
    and neither it nor its text is sent again.
    """

    id: RequestId
    prompt_token_ids: Sequence[int]
    sampling_params: SamplingParams = field(default_factory=SamplingParams)
    cache_salt: str | None = None
    resume_token_ids: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Delta:
    """What one step added to a request. `cached_tokens` is how much of the prompt was reused."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Response:
    """News of a submitted request: a delta, or the error that ended it."""

    client_id: RequestId
    delta: Delta | None = None
    error: str | None = None


def register_wire_types() -> None:
    trpc.register(GenerationRequest, name="gpu_worker.GenerationRequest")
    trpc.register(SamplingParams, name="gpu_worker.SamplingParams")
    # These two go with every token, and a list of fields costs half of what a dict of them does.
    # Fields that a later release appends are ignored.
    trpc.register(
        Delta,
        name="gpu_worker.Delta",
        encode=lambda d: [d.text, d.token_ids, d.finish_reason, d.cached_tokens],
        decode=lambda fields: Delta(*fields[:4]),
    )
    trpc.register(
        Response,
        name="gpu_worker.Response",
        encode=lambda r: [r.client_id, r.delta, r.error],
        decode=lambda fields: Response(*fields[:3]),
    )
