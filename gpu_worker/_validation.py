"""Checks what callers send before any of it joins a batch, so that a bad request fails alone."""

import math
import reprlib
from collections.abc import Sequence

from ._types import GenerationRequest, SamplingParams

# Every step searches for each stop string, so one request could slow the whole batch.
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024


def check_request(request: GenerationRequest, vocab_size: int, context_length: int) -> None:
    check_type("the request", request, GenerationRequest)
    check_type("the request's id", request.id, int, str)
    if request.cache_salt is not None:
        check_type("cache_salt", request.cache_salt, str)
    _check_sampling(request.sampling_params)
    check_token_ids("the prompt", request.prompt_token_ids, vocab_size)
    check_token_ids("resume_token_ids", request.resume_token_ids, vocab_size)
    length = len(request.prompt_token_ids)
    if not length:
        raise ValueError("the prompt is empty: give at least one token")
    if length >= context_length:
        raise ValueError(
            f"the prompt is too long: it has {length} tokens, and the context length is "
            f"{context_length}, output included. Shorten it"
        )


def check_token_ids(name: str, token_ids: Sequence[int], vocab_size: int) -> None:
    if isinstance(token_ids, str | bytes | bytearray) or not isinstance(token_ids, Sequence):
        raise TypeError(f"{name} must be a list of token ids, not {type(token_ids).__name__}")
    for index, token_id in enumerate(token_ids):
        if type(token_id) is not int:
            check_type(f"the token id at index {index} of {name}", token_id, int)
        if not 0 <= token_id < vocab_size:
            raise ValueError(
                f"token id {_show(token_id)} at index {index} of {name} is out of range: "
                f"this model's ids are 0 to {vocab_size - 1}"
            )


def check_count(name: str, value: int) -> None:
    check_type(name, value, int)
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {_show(value)}")


def check_type(name: str, value: object, *types: type) -> None:
    if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
        expected = " or ".join(kind.__name__ for kind in types)
        raise TypeError(f"{name} must be {expected}, not {type(value).__name__} {_show(value)}")


def _check_sampling(params: SamplingParams) -> None:
    check_type("sampling_params", params, SamplingParams)
    check_count("max_tokens", params.max_tokens)
    check_type("temperature", params.temperature, float, int)
    if not 0 <= params.temperature < math.inf:
        raise ValueError(
            "temperature must be a finite number, 0 (greedy) or more, "
            f"not {_show(params.temperature)}"
        )
    if params.top_k is not None:
        check_count("top_k (None for no limit)", params.top_k)
    check_type("top_p", params.top_p, float, int)
    if not 0 < params.top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {_show(params.top_p)}")
    if params.seed is not None:
        check_type("seed", params.seed, int)
    check_type("ignore_eos", params.ignore_eos, bool)
    check_type("stop", params.stop, list, tuple, str)
    stops = [params.stop] if isinstance(params.stop, str) else params.stop
    if len(stops) > MAX_STOP_STRINGS:
        raise ValueError(f"stop has {len(stops)} strings: give at most {MAX_STOP_STRINGS}")
    for stop in stops:
        check_type("each stop string", stop, str)
        if not 0 < len(stop) <= MAX_STOP_LENGTH:
            raise ValueError(
                f"a stop string must have 1 to {MAX_STOP_LENGTH} characters, not {len(stop)}"
            )


def _show(value: object) -> str:
    # Python refuses to print an integer of more than a few thousand digits.
    if isinstance(value, int) and value.bit_length() > 128:
        return f"(an integer of {value.bit_length()} bits)"
    return reprlib.repr(value)
