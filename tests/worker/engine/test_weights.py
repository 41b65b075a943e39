"""The torch engine after an update is the model that was sent."""

from pathlib import Path

import pytest
import torch

from ..scoring import assert_scored_as, load_model, perturbed
from ..tiny_models import build_model
from .driving import SMOL, random_prompt, request, run, run_alone, tokens_of

pytestmark = pytest.mark.worker

PROMPT = random_prompt(0, 40)


def update(engine, weights):
    engine.update_weights(engine.prepare_weights(weights))
    engine.reset_prefix_cache()


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "mixtral"])
def test_whole_and_partial_updates_give_the_new_models_logprobs(make_engine, tiny, family):
    engine, model = make_engine(tiny(family)), load_model(tiny(family))
    saved = Path(tiny(family), "model.safetensors").read_bytes()
    run_alone(engine, PROMPT)
    for seed, only in enumerate(["", ".1."]):
        changed = perturbed(model, seed, only)
        update(engine, changed if only else model.state_dict())
        deltas = run_alone(engine, PROMPT, logprobs=2)
        assert deltas[0].cached_tokens == 0
        assert_scored_as(model, PROMPT, deltas, top=2)
    assert Path(tiny(family), "model.safetensors").read_bytes() == saved


def test_tied_weights_take_either_name_and_any_precision_but_not_two_values(make_engine, tmp_path):
    folder = build_model(tmp_path, tie_word_embeddings=True)
    engine, model = make_engine(folder), load_model(folder)
    head = model.lm_head.weight.copy_(model.lm_head.weight.flip(0).bfloat16())
    update(engine, {"lm_head.weight": head.bfloat16()})
    assert_scored_as(model, PROMPT, run_alone(engine, PROMPT, logprobs=0), top=0)
    for weights, message in [
        ({"lm_head.weight": head, "model.embed_tokens.weight": head + 1}, "is tied to"),
        ({"lm_head.weight": head.long()}, "cannot be loaded from torch.int64"),
        ({"lm_head.weight": head.numpy()}, "dense torch tensor"),
        ({"lm_head.weight": torch.empty_like(head, device="meta")}, "holds its values"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            engine.prepare_weights(weights)


def test_a_reset_under_running_requests_forgets_their_blocks_and_changes_no_token(make_engine):
    engine = make_engine(kv_blocks=40, block_size=4)
    expected = tokens_of(run_alone(engine, PROMPT, max_tokens=20))
    run_alone(engine, random_prompt(1, 30))
    for id in range(2):
        engine.add_request(request(id, PROMPT, max_tokens=20))
    first = engine.step()
    engine.take_kv_cache_events()
    engine.reset_prefix_cache()
    later = run(engine)
    assert [tokens_of([first[id], *later[id]]) for id in range(2)] == [expected] * 2
    assert [event["data"]["type"] for event in engine.take_kv_cache_events()] == ["created"]
    assert engine.stats()["kvCacheStats"]["freeNumBlocks"] == 40
    assert [run_alone(engine, PROMPT)[0].cached_tokens for _ in range(2)] == [0, 36]


def test_on_a_real_model_logprobs_are_right_alone_in_a_batch_after_a_hit_and_an_update(make_engine):
    engine, model = make_engine(SMOL), load_model(SMOL)
    options, prompt = {"max_tokens": 2, "logprobs": 3}, PROMPT[:18]
    alone = run_alone(engine, prompt, **options)
    batch = run(
        engine, request(0, prompt, **options), request(1, [5, 6], prompt_logprobs=3, **options)
    )
    assert (alone[0].cached_tokens, batch[0][0].cached_tokens) == (0, 16)
    for asked, deltas in [(prompt, alone), (prompt, batch[0]), ([5, 6], batch[1])]:
        assert_scored_as(model, asked, deltas, top=3)
    update(engine, perturbed(model, 0, "self_attn"))
    assert_scored_as(model, prompt, run_alone(engine, prompt, **options), top=3)
