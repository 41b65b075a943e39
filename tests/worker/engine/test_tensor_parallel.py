import json
import os
import signal
import subprocess
import sys
from collections import defaultdict

import pytest
import torch

from gpu_worker.engines._torch.tensor_parallel import _share_of_heads

from ..tiny_models import build_model, reference_tokens
from .driving import GPT2, SMOL, mixed_prompts, run_batch

pytestmark = pytest.mark.worker

BIASED = {"attention_bias": True, "mlp_bias": True, "intermediate_size": 81, "vocab_size": 321}
TINY = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "gemma": ("gemma", {"pad_token_id": 300}),
    "biases and odd sizes": ("llama", BIASED),
    "one key head": ("llama", {"num_key_value_heads": 1, "num_attention_heads": 3}),
}
UPDATED = {"updated gpt2": ("gpt2", {}), "updated, with biases": ("llama", BIASED)}
# "The steam engine" and some more words, for SmolLM2. They serve as well for GPT-2.
REAL_PROMPTS = [[504, 11298, 2327], [504, 3575, 282, 4649, 314, 7042, 30, 378, 3575, 282]]


def on_two_ranks(folder, device, jobs):
    """For each job, what ranks 0 and 1 reported."""
    command = [sys.executable, "-m", f"{__package__}.two_ranks", folder / "store", device]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with subprocess.Popen(
        [*command, json.dumps(jobs)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback},
        stdout=subprocess.PIPE,
        process_group=0,
    ) as ranks:
        try:
            output, _ = ranks.communicate()
        except BaseException:
            os.killpg(ranks.pid, signal.SIGKILL)
            raise
    assert ranks.returncode == 0
    reports = defaultdict(lambda: [None, None])
    for name, rank, report in map(json.loads, output.splitlines()):
        reports[name][rank] = report
    return dict(reports)


def tight_job(model, **sampling):
    options = {"kv_blocks": 30, "block_size": 4, "prefill_chunk": 40}
    sampling = {"max_tokens": 10} | sampling
    return {"model": model, "options": options, "prompts": mixed_prompts(), "sampling": sampling}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    def build(family, config):
        return build_model(tmp_path_factory.mktemp(family), family, **config)

    jobs = {name: tight_job(build(*recipe)) for name, recipe in TINY.items()}
    jobs["seeded"] = tight_job(jobs["llama"]["model"], temperature=1, top_p=0.9, seed=3)
    for name, (family, config) in UPDATED.items():
        update = build(family, config | {"seed": 1})
        jobs[name] = tight_job(build(family, config)) | {"update": update}
    jobs["unsplittable"] = tight_job(build("phi3", {}))
    for model in (SMOL, GPT2):
        sampling = {"max_tokens": 4}
        jobs[model] = {"model": model, "options": {}, "prompts": REAL_PROMPTS, "sampling": sampling}
    return jobs


@pytest.fixture(scope="module")
def reports(jobs, tmp_path_factory):
    return on_two_ranks(tmp_path_factory.mktemp("ranks"), "cpu", jobs)


@pytest.mark.parametrize("name", [*TINY, *UPDATED, "seeded"])
def test_two_ranks_give_the_tokens_of_one_through_hits_and_pauses(make_engine, jobs, reports, name):
    job, report = jobs[name], reports[name][0]
    engine = make_engine(job.get("update", job["model"]))
    assert report["tokens"] == run_batch(engine, job["prompts"], **job["sampling"])
    assert report["stats"]["numPreemptions"] > 0 < report["stats"]["numPrefixHitTokens"]


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_two_ranks_give_the_tokens_of_generate_on_real_models(reports, model):
    expected = [reference_tokens(model, prompt, 4, ignore_eos=True) for prompt in REAL_PROMPTS]
    assert reports[model][0]["tokens"] == expected


@pytest.mark.parametrize(
    ("model", "parameters", "kv_heads"), [(SMOL, 134_515_008, [1, 2]), (GPT2, 81_912_576, [6, 6])]
)
def test_each_rank_holds_only_its_share_of_weights_and_cache(reports, model, parameters, kv_heads):
    assert [report["kv_heads"] for report in reports[model]] == kv_heads
    shares = [report["weight_bytes"] / (4 * parameters) for report in reports[model]]
    assert max(shares) < 0.55
    assert sum(shares) == pytest.approx(1, abs=0.02)


def test_a_family_whose_split_is_unknown_is_refused_on_every_rank(reports):
    for report in reports["unsplittable"]:
        assert "'phi3' run on one rank only" in report["error"]


@pytest.mark.parametrize(("heads", "key_heads"), [(9, 3), (12, 12), (32, 8), (14, 2), (8, 1)])
def test_every_head_goes_to_one_rank_along_with_its_key_head(heads, key_heads):
    for size in range(1, heads + 1):
        shares = [_share_of_heads(heads, key_heads, rank, size) for rank in range(size)]
        assert [head for queries, _ in shares for head in queries] == list(range(heads))
        for queries, keys in shares:
            assert {head // (heads // key_heads) for head in queries} == set(keys)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_give_the_tokens_of_one_cpu(make_engine, tiny, tmp_path):
    job = tight_job(tiny("llama"))
    [report, _] = on_two_ranks(tmp_path, "cuda", {"job": job})["job"]
    assert report["tokens"] == run_batch(make_engine(), job["prompts"], **job["sampling"])
