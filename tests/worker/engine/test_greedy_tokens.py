"""Greedy float32 tokens are those of transformers' `generate`, however they were scheduled."""

import functools

import pytest
import torch

from gpu_worker.engines import TorchEngine, TransformersEngine

from ..tiny_models import build_model, reference_tokens
from .driving import (
    GPT2,
    SMOL,
    mixed_prompts,
    random_prompt,
    run_alone,
    run_batch,
    text_of,
    tokens_of,
)

pytestmark = pytest.mark.worker

MAX_TOKENS = 6
STORY = (
    "The steam engine turns heat into motion. A boiler makes the steam, the steam drives a piston,"
    " and the piston turns a wheel. The first engines pumped water out of mines, and later ones"
    " pulled trains over the land and pushed ships across the sea."
)


class Subject:
    """One engine with a cache of 48 tokens, so that every test can share it, and its oracle."""

    def __init__(self, model):
        self.engine = TorchEngine(model, device="cpu", kv_blocks=12, block_size=4, prefill_chunk=16)
        story = self.engine.tokenize(STORY)
        self.short, self.medium, self.long = (
            tuple(story[:3]),
            tuple(story[22:34]),
            tuple(story[:22]),
        )
        self.expected = functools.cache(
            lambda prompt: reference_tokens(model, prompt, MAX_TOKENS, ignore_eos=True)
        )

    @property
    def pauses(self):
        return self.engine.stats()["numPreemptions"]


@pytest.fixture(scope="module", params=[SMOL, GPT2, "llama", "qwen2", "qwen3", "mistral"])
def subject(request, tiny):
    subject = Subject(request.param if "/" in request.param else tiny(request.param))
    yield subject
    subject.engine.close()


def test_alone_and_after_a_prefix_hit(subject):
    for cached_tokens in (0, 20):
        deltas = run_alone(subject.engine, subject.long, max_tokens=MAX_TOKENS, cache_salt="hit")
        assert tokens_of(deltas) == subject.expected(subject.long)
        assert {delta.cached_tokens for delta in deltas} == {cached_tokens}


def test_in_a_mixed_batch(subject):
    prompts, pauses = [subject.short, subject.long], subject.pauses
    tokens = run_batch(subject.engine, prompts, max_tokens=MAX_TOKENS, cache_salt="mixed")
    assert tokens == [subject.expected(prompt) for prompt in prompts]
    assert subject.pauses == pauses


def test_after_a_pause_and_recompute_in_a_tight_cache(subject):
    prompts, pauses = [subject.long, subject.short, subject.medium], subject.pauses
    tokens = run_batch(subject.engine, prompts, max_tokens=MAX_TOKENS, cache_salt="tight")
    assert tokens == [subject.expected(prompt) for prompt in prompts]
    assert subject.pauses > pauses


@pytest.mark.parametrize("subject", [SMOL], indirect=True)
def test_a_real_chat_ends_where_generate_ends(subject):
    engine = subject.engine
    prompt = engine.tokenize([{"role": "user", "content": "What is the capital of France?"}])
    deltas = run_alone(engine, prompt, max_tokens=10, ignore_eos=False)
    assert tokens_of(deltas) == reference_tokens(SMOL, prompt, 10)
    assert text_of(deltas) == "The capital of France is Paris."
    assert deltas[-1].finish_reason == "stop"


MIXED_LAYERS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
MULTI_HEAD = {"num_key_value_heads": ..., "head_dim": ...}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 1.0, "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": 9}),
        ("qwen2", {"use_sliding_window": True, **MIXED_LAYERS}),
        ("gemma3_text", MIXED_LAYERS),
        ("mixtral", {"num_local_experts": 4}),
        ("phi3", {}),
        ("gpt_neox", MULTI_HEAD),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, **MULTI_HEAD}),
    ],
)
def test_other_architectures_with_long_shared_prefixes(make_engine, tmp_path, family, config):
    model = build_model(tmp_path, family, **config)
    prompts = mixed_prompts()
    expected = [reference_tokens(model, prompt, 8, ignore_eos=True) for prompt in prompts]
    assert run_batch(make_engine(model, prefill_chunk=40), prompts) == expected


@pytest.mark.parametrize(("block_size", "prefill_chunk"), [(1, 7), (5, 1), (16, 256), (128, 33)])
def test_at_any_size_of_block_and_chunk(make_engine, tiny, block_size, prefill_chunk):
    prompts = mixed_prompts()
    expected = [reference_tokens(tiny("llama"), prompt, 8, ignore_eos=True) for prompt in prompts]
    engine = make_engine(block_size=block_size, prefill_chunk=prefill_chunk)
    assert run_batch(engine, prompts) == expected


def test_on_every_path_where_a_prompt_ends_at_the_edge_of_a_tile(make_engine, tiny, path):
    prompts = [random_prompt(n, n) for n in (63, 64, 65, 66, 127, 128, 129, 130)]
    expected = [reference_tokens(tiny("llama"), prompt, 3, ignore_eos=True) for prompt in prompts]
    engine = make_engine(dtype="float32", **path)
    assert [run_batch(engine, [prompt], max_tokens=3)[0] for prompt in prompts] == expected


@pytest.mark.parametrize(
    ("family", "config", "kv_blocks"),
    [("llama", {}, 8), ("qwen3", {}, 256), ("gemma3_text", MIXED_LAYERS, 256)],
)
def test_on_every_path_in_a_mixed_batch(make_engine, tmp_path, path, family, config, kv_blocks):
    model = build_model(tmp_path, family, **config)
    prompts = mixed_prompts()
    expected = [reference_tokens(model, prompt, 4, ignore_eos=True) for prompt in prompts]
    engine = make_engine(model, dtype="float32", prefill_chunk=40, kv_blocks=kv_blocks, **path)
    assert run_batch(engine, prompts, max_tokens=4) == expected


def test_when_decoding_is_cut_into_many_groups(make_engine, monkeypatch):
    prompts = [random_prompt(n % 3, 80)[: 10 * n] + random_prompt(n, 1 + 7 * n) for n in range(14)]
    expected = [run_batch(make_engine(), [prompt])[0] for prompt in prompts[::3]]
    monkeypatch.setattr("gpu_worker.engines._torch.torch_attention._GROUP_BYTES", {"cpu": 50_000})
    assert run_batch(make_engine(prefill_chunk=2048), prompts)[::3] == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_mostly_agrees_with_float32(make_engine, dtype):
    prompts = mixed_prompts()
    engine = make_engine(dtype=dtype)
    assert engine.info()["dtype"] == dtype
    half, full = (run_batch(each, prompts, max_tokens=2) for each in (engine, make_engine()))
    assert sum(a == b for a, b in zip(half, full, strict=True)) >= 3


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
class TestOnCuda:
    def test_defaults_are_half_precision_triton_and_a_cache_sized_from_free_memory(
        self, make_engine, tmp_path
    ):
        model = build_model(tmp_path, num_attention_heads=16, num_key_value_heads=8, head_dim=128)
        free, _total = torch.cuda.mem_get_info(0)
        engine = make_engine(model, device=None, kv_blocks=None, block_size=64)
        info = engine.info()
        assert (info["device"], info["attention"]) == ("cuda:0", "triton")
        assert info["dtype"] in ("bfloat16", "float16")
        assert free / 2 < engine.stats()["gpuMemUsage"] < free
        assert len(run_alone(engine, [5])) == 8
        engine.close()
        assert engine.stats()["gpuMemUsage"] < free / 10

    def test_a_seed_fixes_the_tokens(self, make_engine):
        engine = make_engine(device="cuda", dtype="float32")
        sampling = {"temperature": 1.0, "top_k": 50, "top_p": 0.9, "seed": 1}
        alone = [run_batch(engine, [prompt], **sampling)[0] for prompt in mixed_prompts()]
        assert run_batch(engine, mixed_prompts(), **sampling) == alone


def test_the_transformers_engine_gives_them_too():
    engine = TransformersEngine(SMOL, device="cpu")
    prompts = [engine.tokenize("The steam engine"), engine.tokenize("A kettle")]
    expected = [reference_tokens(SMOL, prompt, 4, ignore_eos=True) for prompt in prompts]
    assert run_batch(engine, prompts, max_tokens=4) == expected
    engine.close()
