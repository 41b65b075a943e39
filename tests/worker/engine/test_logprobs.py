"""Logprobs are transformers' own however a request was scheduled, and the options are vLLM's."""

import math

import pytest

from ..scoring import PENALTIES, assert_scored_as, load_model, penalised_tokens
from ..tiny_models import EOS
from .driving import mixed_prompts, random_prompt, request, run, run_alone, run_batch, tokens_of

pytestmark = pytest.mark.worker

BOTH = {"logprobs": 3, "prompt_logprobs": 3}


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(tiny("llama"))


@pytest.mark.parametrize("kv_blocks", [256, 28])
@pytest.mark.parametrize("options", [{"logprobs": 3}, BOTH], ids=["output", "prompt too"])
def test_in_a_batch_in_chunks_after_hits_and_through_pauses(make_engine, model, kv_blocks, options):
    engine = make_engine(kv_blocks=kv_blocks, block_size=4, prefill_chunk=9)
    prompts = mixed_prompts()
    for _ in range(2):
        plain = [request(f"plain {id}", prompt) for id, prompt in enumerate(prompts[:2])]
        scored = [request(id, prompt, **options) for id, prompt in enumerate(prompts)]
        deltas = run(engine, *plain, *scored)
        for id, prompt in enumerate(prompts):
            assert (deltas[id][0].prompt_logprobs is not None) == ("prompt_logprobs" in options)
            assert_scored_as(model, prompt, deltas[id], top=3)
        assert {delta.logprobs for delta in deltas["plain 0"]} == {None}
    assert (engine.stats()["numPreemptions"] > 0) == (kv_blocks == 28)
    assert engine.stats()["numPrefixHitTokens"] > 0 or options is BOTH


def test_a_request_that_is_paused_while_its_prompt_is_scored_loses_no_score(make_engine, model):
    engine, prompt = make_engine(kv_blocks=12, block_size=4, prefill_chunk=3), random_prompt(0, 40)
    deltas = run(engine, request(0, [5], max_tokens=20), request(1, prompt, max_tokens=2, **BOTH))
    assert engine.stats()["numPreemptions"] > 0
    assert_scored_as(model, prompt, deltas[1], top=3)


def test_they_are_taken_before_temperature_and_penalties(make_engine, model):
    options = {"temperature": 3, "top_k": 50, "repetition_penalty": 2, "logit_bias": {9: 3}}
    for top in (0, 20):
        deltas = run_alone(make_engine(), [5, 6], logprobs=top, **options)
        assert_scored_as(model, [5, 6], deltas, top=top, greedy=False)


def test_max_tokens_of_0_scores_a_prompt_as_long_as_the_context_in_bounded_steps(
    make_engine, model
):
    engine, prompt = make_engine(context_length=600, prefill_chunk=2048), random_prompt(0, 600)
    deltas = run(engine, *(request(id, prompt, max_tokens=0, **BOTH) for id in range(2)))
    for [delta] in deltas.values():
        assert (delta.token_ids, delta.text, delta.finish_reason) == ([], "", "length")
        assert_scored_as(model, prompt, [delta], top=3)
    assert engine.stats()["iter"] == 5


def test_a_resumed_request_scores_its_prompt_alone(make_engine, model):
    [first, *_] = run_alone(make_engine(), [5, 6, 7], resume_token_ids=[8, 9], **BOTH)
    [plain, *_] = run_alone(make_engine(), [5, 6, 7], **BOTH)
    assert first.prompt_logprobs[1:] == pytest.approx(plain.prompt_logprobs[1:], abs=1e-4)


def test_penalties_and_biases_follow_vllms_definitions_in_a_batch_and_when_resumed(
    make_engine, model
):
    engine, prompt = make_engine(), random_prompt(3, 30)
    expected = [penalised_tokens(model, prompt, 12, **options) for options in [*PENALTIES, {}]]
    assert len(set(map(tuple, expected))) == len(expected)
    for cut in (0, 5):
        requests = [
            request(id, prompt, max_tokens=12, resume_token_ids=expected[id][:cut], **options)
            for id, options in enumerate([*PENALTIES, {}])
        ]
        deltas = run(engine, *requests)
        assert [tokens_of(deltas[id]) for id in range(len(expected))] == [e[cut:] for e in expected]


def test_min_tokens_holds_back_the_end_token(make_engine):
    options = {"logit_bias": {EOS: 100}, "ignore_eos": False}
    assert run_batch(make_engine(), [[5]], **options) == [[EOS]]
    [tokens] = run_batch(make_engine(), [[5]], min_tokens=3, **options)
    assert tokens.index(EOS) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": 21},
        {"logprobs": True},
        {"prompt_logprobs": -1},
        {"min_tokens": 9},
        {"min_p": 1.5},
        {"repetition_penalty": 0},
        {"presence_penalty": math.nan},
        {"frequency_penalty": "1"},
        {"logit_bias": {"5": 1}},
        {"logit_bias": {999: 1}},
        {"logit_bias": {5: math.nan}},
        {"logit_bias": [5]},
        {"stop_token_ids": 5},
        {"stop_token_ids": [5] * 65},
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(make_engine, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        make_engine().add_request(request(0, [5], **options))
