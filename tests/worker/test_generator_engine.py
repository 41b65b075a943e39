"""`GeneratorEngine`, and the conformance tests on engines that are right and that are not."""

import itertools
import unittest
from typing import ClassVar

import pytest

import gpu_worker
import gpu_worker.testing
import trpc
from gpu_worker import Delta

from .clients import connected, deltas_of, tokens_of, until_live
from .fleet.toy_engine import ToyEngine


class Bytes:
    eos_token_id = 0

    def encode(self, text):
        return list(text.encode())

    def decode(self, token_ids):
        return bytes(token_ids).decode(errors="replace")


class Parrot(gpu_worker.GeneratorEngine):
    """Repeats the prompt for ever. It ends at a full stop, and some characters are orders."""

    max_batch = 2

    def __init__(self):
        self.tokenizer = Bytes()
        self.closed = []

    def run(self, request):
        try:
            for token in itertools.cycle(request.prompt_token_ids):
                if token == ord("!"):
                    raise LookupError("lost for words")
                yield "text" if token == ord("?") else token
                if token == ord("."):
                    return
        finally:
            self.closed.append(bytes(request.prompt_token_ids))

    @trpc.endpoint
    def closed_so_far(self):
        return self.closed


@pytest.mark.parametrize(
    ("prompt", "options", "text", "reason"),
    [
        ("né", {"max_tokens": 7}, "nénén", "length"),
        ("one. two", {}, "one.", "stop"),
        ("one. two", {"stop": ".."}, "one.", "stop"),
        ("one two", {"stop": "e t"}, "on", "stop"),
        ("one two", {"stop_token_ids": [ord("t")]}, "one ", "stop"),
        ("a\0b", {}, "a", "stop"),
        ("a\0b", {"ignore_eos": True, "max_tokens": 3, "temperature": 0}, "a\0b", "length"),
    ],
)
async def test_the_base_class_makes_the_text_and_ends_the_answer(prompt, options, text, reason):
    async with connected(Parrot) as (llm, _):
        deltas = await deltas_of(llm, prompt, **options)
        assert ("".join(d.text for d in deltas), deltas[-1].finish_reason) == (text, reason)
        assert await llm.closed_so_far() == [prompt.encode()]


async def test_requests_take_turns_and_an_aborted_generator_is_closed(backend):
    async with connected(Parrot) as (llm, _):
        async with llm.generate("endless", max_tokens=10**9).remote_streaming() as endless:
            await anext(endless)
            assert await tokens_of(llm, "ab.") == list(b"ab.")
        await until_live(llm, 0)
        assert await llm.closed_so_far() == [b"ab.", b"endless"]


async def test_a_generator_that_raises_or_yields_nonsense_fails_alone():
    async with connected(Parrot) as (llm, _):
        for prompt, options, message in [
            ("a!", {}, "lost for words"),
            ("a?", {}, "must yield token ids, not str"),
            ([{"role": "user", "content": "hi"}], {}, "no chat template"),
            ("a", {"max_tokens": "2"}, "max_tokens must be int"),
            ("a", {"resume_token_ids": [97]}, "does not support resume_token_ids"),
        ]:
            with pytest.raises(trpc.RPCStreamingError, match=message):
                await deltas_of(llm, prompt, **options)
        assert await tokens_of(llm, ".") == list(b".")


class TestParrot(gpu_worker.testing.EngineTests):
    model = Parrot


class TestAnEngineWithNoFeatures(gpu_worker.testing.EngineTests):
    model = ToyEngine
    options: ClassVar = {"blocks": 100}

    @unittest.expectedFailure
    def test_bad_input_never_makes_a_step_raise(self):
        """It compares `max_tokens` in `step`, unchecked. The tests exist to find such things."""
        super().test_bad_input_never_makes_a_step_raise()


class IgnoresResumedTokens(Parrot):
    supported_features = Parrot.supported_features | {"resume_token_ids"}


class IgnoresAborts(Parrot):
    def abort_request(self, id):
        if id in self._requests and self._requests[id].answer.finish_reason:
            super().abort_request(id)


class NeverHasWork(Parrot):
    def has_work(self):
        return False


class ClaimsLogprobs(Parrot):
    supported_features = Parrot.supported_features | {"logprobs"}


class MixesRequests(Parrot):
    def step(self):
        news = super().step()
        return {id: Delta("", [len(news)], delta.finish_reason) for id, delta in news.items()}


@pytest.mark.parametrize(
    ("engine", "test"),
    [
        (IgnoresResumedTokens, "test_a_resumed_answer"),
        (IgnoresAborts, "test_an_aborted_request"),
        (NeverHasWork, "test_an_answer_is_deltas"),
        (ClaimsLogprobs, "test_each_token_has_its_logprob"),
        (MixesRequests, "test_requests_that_run_together"),
    ],
)
def test_the_conformance_tests_find_a_broken_engine(engine, test):
    case = type("Case", (gpu_worker.testing.EngineTests,), {"model": engine, "timeout": 0.05})
    loader, result = unittest.TestLoader(), unittest.TestResult()
    loader.testMethodPrefix = test
    loader.loadTestsFromTestCase(case).run(result)
    [(failed, _)] = result.failures + result.errors
    assert test in failed.id()
