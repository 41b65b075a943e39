"""An engine gets the options that it says it supports, and any other is refused by name."""

import dataclasses
import inspect

import numpy as np
import pytest

import trpc
from gpu_worker import GenerationRequest, RpcWorker, SamplingParams

from .clients import connected, deltas_of, tokens_of
from .small_engines import Bare

NEW_OPTIONS = {
    "logprobs": 0,
    "prompt_logprobs": 0,
    "stop_token_ids": [1],
    "min_tokens": 1,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "logit_bias": {1: 1},
    "chat_options": {"tools": []},
    "extra": {"a": 1},
}


async def test_with_no_features_the_basic_options_pass_and_the_rest_is_refused_by_name():
    async with connected(Bare, allow_updates=True) as (llm, _):
        assert await tokens_of(llm, [0], seed=1, stop="x", cache_salt="s", logit_bias={}) == [0]
        for name, value in NEW_OPTIONS.items():
            with pytest.raises(trpc.RPCStreamingError, match=f"Bare does not support {name}:"):
                await deltas_of(llm, [0], **{name: value})
        with pytest.raises(trpc.RPCRemoteError, match="does not support update_weights"):
            await llm.update_weights({})
        with pytest.raises(trpc.RPCRemoteError, match="unexpected keyword argument 'tempo'"):
            await deltas_of(llm, [0], tempo=1)
        await llm.submit(GenerationRequest(1, [0], SamplingParams(min_p=0.5)))
        [response] = await llm.fetch_responses()
        assert "does not support min_p" in response.error


class Echo(Bare):
    supported_features = frozenset(["max_tokens", "extra", "chat_options", "typo"])

    def tokenize(self, prompt, chat_options=None):
        return [len(chat_options or ())]

    def step(self):
        extra = {
            **self.request.extra,
            "type": type(self.request.sampling_params.max_tokens).__name__,
        }
        return {id: dataclasses.replace(d, extra=extra) for id, d in super().step().items()}


async def test_an_engine_gets_the_features_that_it_names_and_no_other(caplog):
    chat = [{"role": "user", "content": "hi"}]
    async with connected(Echo) as (llm, _):
        [delta] = await deltas_of(llm, [0], extra={"a": 1}, max_tokens=np.int64(2), top_p=1)
        assert delta.extra == {"a": 1, "type": "int"}
        assert await llm.tokenize(chat, chat_options={"a": 1, "b": 2}) == [2]
        for prompt, options, message in [
            ([0], {"seed": 0, "temperature": 0}, "does not support seed, temperature"),
            ([0], {"extra": 7}, "extra must be"),
            ("hi", {"chat_options": {"a": 1}}, "chat messages only"),
            (chat, {"chat_options": {"chat_template": "{{ 1 }}"}}, "cannot set 'chat_template'"),
            (chat, {"chat_options": {"tools": [[]] * 100_000}}, "too large"),
        ]:
            with pytest.raises(trpc.RPCStreamingError, match=message):
                await deltas_of(llm, prompt, **options)
    assert "names that mean nothing: ['typo']" in caplog.text


def test_generate_shows_every_sampling_option_with_its_default():
    shown = inspect.signature(RpcWorker.generate).parameters
    for option in dataclasses.fields(SamplingParams):
        assert shown[option.name].default == option.default
